package pods

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/internal/pool/podcache"
)

// checkVMs follows every event after which a VM may have begun to run, or a pod have ended.
func (w *world) checkVMs() {
	for _, pod := range w.pods {
		pod.runsOn = nil
	}
	for _, h := range w.hosts {
		for _, vm := range h.vms {
			if h.runs(vm) {
				w.checkRunning(h, vm)
			}
		}
	}
}

func (w *world) checkRunning(h *simHost, vm *simVM) {
	pod := vm.pod
	switch {
	case pod.runsOn != nil:
		w.violate("%s: %s, on %s and %s", pod.uid, twoCopies, pod.runsOn.name, h.name)
	// A StatefulSet makes the replacement as soon as either is so.
	case pod.exited || !pod.forced && (pod.object == nil || podcache.Ended(pod.object)):
		w.violate("%s %s, on %s", pod.uid, runsAfterEnd, h.name)
	case vm.writes != pod.writes:
		w.violate("%s %s, on %s", pod.uid, lostWrites, h.name)
	}
	for _, other := range w.pods {
		if other.runsOn != nil && other.address == vm.address && !other.forced && !pod.forced {
			w.violate("%s %s, that of %s", pod.uid, sharedAddress, other.uid)
		}
	}
	pod.runsOn, pod.address = h, vm.address
	pod.writes++
	vm.writes = pod.writes
}

// checkWrite judges a leader's write of a pod's status.
func (w *world) checkWrite(before, after *corev1.Pod) {
	if podcache.Ended(before) && after.Status.Phase != before.Status.Phase {
		w.violate("%s %s", before.UID, revived)
	}
	placed, _ := placement.Of(before)
	if after.Status.Phase == corev1.PodFailed && before.Status.Phase != corev1.PodFailed && before.DeletionTimestamp == nil {
		if sleep, _ := placement.HibernationOf(before); (situation{sleep: sleep, placed: placed}).held() {
			w.violate("%s %s", before.UID, lostSnapshot)
		} else if w.gentle {
			w.violate("%s %s: it is failed", before.UID, needlessHarm)
		}
	}
	if w.gentle && isReady(&before.Status) && unreachable(after) {
		w.violate("%s %s: it is not Ready", before.UID, needlessHarm)
	}
	// A later leader may lack a placement that its host has yet to hear of. The host then refuses.
	if w.epoch == 1 {
		for _, h := range w.hosts {
			if claims(after, h) && !claims(before, h) && w.claimsOn(h) >= h.room {
				w.violate("%s %s", h.name, overcommitted)
			}
		}
	}
}

func unreachable(pod *corev1.Pod) bool {
	for _, condition := range pod.Status.Conditions {
		if condition.Type == corev1.PodReady {
			return condition.Reason == "HostUnreachable"
		}
	}
	return false
}

func claims(pod *corev1.Pod, h *simHost) bool {
	if pod == nil || podcache.Ended(pod) {
		return false
	}
	placed, _ := placement.Of(pod)
	move, _ := placement.MoveOf(pod)
	return placed.Host == h.name || move.To == h.name
}

// claimsOn counts the pods that have room on a host, or are still to get it.
func (w *world) claimsOn(h *simHost) (count int) {
	for _, pod := range w.pods {
		vm := h.find(pod.uid)
		if claims(pod.object, h) && (vm == nil && h.tombstones[pod.uid].generation == 0 || vm != nil && vm.charged()) {
			count++
		}
	}
	return count
}

// unsettled says how the pool differs from one at rest, or is empty.
func (w *world) unsettled() string {
	t := w.leader
	if t == nil || t.ended || t.reconciler == nil {
		return "there is no leader"
	}
	live, placed := 0, map[string]int{}
	for _, pod := range w.pods {
		if pod.object == nil {
			continue
		}
		live++
		at, _ := placement.Of(pod.object)
		placed[at.Host]++
		if why := pod.unsettled(at); why != "" {
			return fmt.Sprintf("%s %s", pod.uid, why)
		}
	}
	for _, h := range w.hosts {
		switch known := t.ledger.Host(h.name); {
		case h.object == nil:
		case known.Obstacle != "" || h.keeper.paused():
			return fmt.Sprintf("%s takes no pods: %s %s", h.name, known.Obstacle, known.Detail)
		case len(h.vms) != placed[h.name] || known.Placed != placed[h.name]:
			return fmt.Sprintf("%s has %d pods, %d VMs and %d claims", h.name, placed[h.name], len(h.vms), known.Placed)
		}
	}
	if held, _, _ := t.ledger.Addresses(); held != live || len(t.reconciler.memos) != live || live != len(w.slots) {
		return fmt.Sprintf("%d pods have %d addresses and %d memos", live, held, len(t.reconciler.memos))
	}
	return ""
}

func (p *simPod) unsettled(at placement.Placement) string {
	sleep, _ := placement.HibernationOf(p.object)
	move, _ := placement.MoveOf(p.object)
	switch {
	case p.object.DeletionTimestamp != nil || podcache.Ended(p.object):
		return "is not gone"
	case move.UnderWay():
		return "is moving"
	case p.sleepy && sleep.Stage != placement.Asleep:
		return "is not asleep"
	case p.sleepy:
		return ""
	case sleep.Stage != placement.Awake:
		return "is not awake"
	case p.runsOn == nil || p.runsOn.name != at.Host || p.runsOn.find(p.uid).state != hostv1.VMState_VM_STATE_RUNNING:
		return "does not run where it is placed"
	case !isReady(&p.object.Status):
		return "is not Ready"
	}
	return ""
}
