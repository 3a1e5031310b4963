package pods

import (
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/pool/moves"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/internal/pool/podcache"
)

// A fault begins on or near a host, and returns what ends it, or nil.
type fault func(w *world, h *simHost) (undo func())

var (
	// gentleFaults must neither pause a VM, nor fail a pod, nor make one not Ready.
	gentleFaults = []fault{crashHostd, crashLeader, stopLeader, freezeLeader, cutAPIServer, stallCaches, loseLeader, markPodsNotReady}
	harshFaults  = []fault{
		isolate, isolate, isolate, cutOneWay, splitPool, loseMostWitnesses, cutPower, cutPower, stopKeeper, dropMessages,
		delayMessages, damageRecord, declareDead, deleteHost, deleteElectionLease,
	}
	chores = []func(*world, *simPod){movePod, movePod, movePod, toggleSleep, toggleSleep, toggleSleep, deletePod, forceDeletePod, finishPod}
)

// plan gives each run a few kinds of fault, so that those meet each other often. Half of them strike
// just after a pod was told to do something, at a host that has to do with it.
func (w *world) plan() {
	all := slices.Concat(gentleFaults, harshFaults, harshFaults)
	if w.gentle = w.oneIn(8); w.gentle {
		all = gentleFaults
	}
	kinds := make([]fault, 2+w.rand.IntN(3))
	for i := range kinds {
		kinds[i] = pick(w, all)
	}
	strike := func(h *simHost) {
		if w.healed || h.object == nil {
			return
		}
		if undo := pick(w, kinds)(w, h); undo != nil {
			undo = sync.OnceFunc(undo)
			w.undo = append(w.undo, undo)
			w.after(w.upTo(pick(w, []time.Duration{3 * time.Second, 30 * time.Second, 50 * time.Second})), undo)
		}
	}
	moment := func() time.Duration {
		return troubleBegins + w.upTo(troubleEnds-troubleBegins)*time.Duration(w.rand.Int64N(100))/100
	}
	for range 1 + w.rand.IntN(3) {
		w.after(moment(), func() { strike(pick(w, w.hosts)) })
	}
	for range 3 + w.rand.IntN(4) {
		w.after(moment(), func() {
			pod := pick(w, w.slots)
			if pod == nil || pod.object == nil || podcache.Ended(pod.object) {
				return
			}
			if pick(w, chores)(w, pod); w.oneIn(2) {
				w.after(w.brief(), func() { strike(w.hostNear(pod)) })
			}
		})
	}
}

func pick[T any](w *world, from []T) T { return from[w.rand.IntN(len(from))] }

func (w *world) hostNear(pod *simPod) *simHost {
	near := slices.DeleteFunc(slices.Clone(w.hosts), func(h *simHost) bool { return !claims(pod.object, h) })
	if len(near) == 0 {
		near = w.hosts
	}
	return pick(w, near)
}

func (w *world) heal() {
	w.logf("all is healed")
	w.healed = true
	for _, undo := range w.undo {
		undo()
	}
}

// cut drops what each of some nodes sends to each of the others.
func (w *world) cut(from, to []node, bothWays bool) func() {
	change := func(what string, by int) {
		w.logf("%s: nodes %v to %v, both ways %t", what, from, to, bothWays)
		for _, a := range from {
			for _, b := range to {
				if w.cuts[a][b] += by; bothWays {
					w.cuts[b][a] += by
				}
			}
		}
	}
	change("cut", 1)
	return func() { change("healed", -1) }
}

func (w *world) nodesBut(left ...node) []node {
	nodes := []node{replicaA, replicaB}
	for _, h := range w.hosts {
		nodes = append(nodes, h.node)
	}
	return slices.DeleteFunc(nodes, func(n node) bool { return slices.Contains(left, n) })
}

func isolate(w *world, h *simHost) func() { return w.cut([]node{h.node}, w.nodesBut(h.node), true) }

func cutOneWay(w *world, h *simHost) func() {
	if w.oneIn(2) {
		return w.cut([]node{h.node}, w.nodesBut(h.node), false)
	}
	return w.cut(w.nodesBut(h.node), []node{h.node}, false)
}

func splitPool(w *world, h *simHost) func() {
	side := slices.DeleteFunc(w.nodesBut(), func(n node) bool { return n != h.node && !w.oneIn(3) })
	return w.cut(side, w.nodesBut(side...), true)
}

// loseMostWitnesses leaves a host with another that the leader cannot reach either.
func loseMostWitnesses(w *world, h *simHost) func() {
	side := slices.Compact([]node{h.node, pick(w, w.hosts).node})
	return w.cut(side, w.nodesBut(side...), true)
}

// loseLeader spares the other hosts, which can then speak for this one.
func loseLeader(w *world, h *simHost) func() {
	if w.leaderLost || len(w.hosts) < 3 || w.now < 2*troubleBegins {
		return nil
	}
	w.leaderLost = true
	return w.cut([]node{h.node}, []node{replicaA, replicaB}, true)
}

func cutAPIServer(w *world, _ *simHost) func() {
	return w.cut([]node{apiServer}, pick(w, [][]node{{replicaA}, {replicaB}, {replicaA, replicaB}}), true)
}

func (w *world) count(what string, faults *int) func() {
	w.logf("%s begins", what)
	*faults++
	return func() {
		w.logf("%s ends", what)
		*faults--
	}
}

func dropMessages(w *world, _ *simHost) func()  { return w.count("loss", &w.lossy) }
func delayMessages(w *world, _ *simHost) func() { return w.count("delay", &w.slow) }

func stopKeeper(w *world, h *simHost) func() {
	return w.count("the absence of the keeper of "+h.name, &h.keeper.stopped)
}

// stallCaches often comes with a change of leader, which then starts from an old view.
func stallCaches(w *world, h *simHost) func() {
	if w.oneIn(2) {
		w.after(w.upTo(5*time.Second), func() { stopLeader(w, h) })
	}
	return w.count("a stall of a pod cache", &pick(w, w.replicas[:]).stalled)
}

func crashHostd(_ *world, h *simHost) func() {
	h.stopHostd()
	return h.startHostd
}

func damageRecord(w *world, h *simHost) func() {
	if h.stopHostd(); len(h.vms) > 0 {
		vm := pick(w, h.vms)
		w.logf("%s damages its record of %s", h.name, vm.pod.uid)
		vm.damaged = true
	}
	return h.startHostd
}

func cutPower(_ *world, h *simHost) func() {
	h.powerOff()
	return h.powerOn
}

// declareDead and deleteHost are the word of an operator who has made sure that the machine is off.
func declareDead(w *world, h *simHost) func() {
	if w.operatorSpoke {
		return nil
	}
	w.operatorSpoke = true
	setDead := func(dead bool) {
		w.logf("%s has spec.dead %t", h.name, dead)
		w.editHost(h, func(host *v1alpha1.VMHost) { host.Spec.Dead = dead })
	}
	h.powerOff()
	setDead(true)
	// The word has to hold until the pool has acted on it.
	waits := func(pod *simPod) bool {
		return pod != nil && claims(pod.object, h)
	}
	var takeBack func()
	takeBack = func() {
		if slices.ContainsFunc(w.slots, waits) {
			w.after(time.Second, takeBack)
			return
		}
		setDead(false)
		h.powerOn()
	}
	return takeBack
}

func deleteHost(w *world, h *simHost) func() {
	if !w.operatorSpoke && len(w.hosts) > 2 {
		w.logf("%s is deleted", h.name)
		h.powerOff()
		w.operatorSpoke, h.object = true, nil
	}
	return nil
}

func crashLeader(w *world, _ *simHost) func() {
	if w.leader != nil {
		w.leader.end("it has crashed")
	}
	return nil
}

func stopLeader(w *world, _ *simHost) func() {
	if t := w.leader; t != nil && !t.ended {
		t.end("it is stopped")
		w.leaseEnds = w.now
	}
	return nil
}

// deleteElectionLease lets the next term begin while the last still believes that it leads.
func deleteElectionLease(w *world, _ *simHost) func() {
	w.logf("the Lease is deleted")
	w.leader, w.leaseEnds = nil, w.now
	return nil
}

func freezeLeader(w *world, _ *simHost) func() {
	t := w.leader
	if t == nil {
		return nil
	}
	thaw := w.count("a freeze of the leader", &t.frozen)
	return func() {
		thaw()
		t.thaw()
	}
}

// markPodsNotReady is the node lifecycle controller.
func markPodsNotReady(w *world, _ *simHost) func() {
	for _, pod := range w.slots {
		if pod != nil && pod.object != nil {
			w.editPod(pod, "is marked not Ready", markNotReady)
		}
	}
	return nil
}

func movePod(w *world, pod *simPod) {
	if t := w.leader; t != nil && t.reconciler != nil {
		placed, _ := placement.Of(pod.object)
		w.logf("%s is asked to move", pod.uid)
		t.reconciler.Moves.Ask(pod.uid, moves.Request{Cause: moves.Drain, From: placed.Host})
	}
}

func toggleSleep(w *world, pod *simPod) {
	pod.sleepy = !pod.sleepy
	value := map[bool]string{true: "true", false: "false"}[pod.sleepy]
	w.editPod(pod, "has hibernate="+value, annotated(api.AnnotationHibernate, value))
}

func deletePod(w *world, pod *simPod) {
	w.editPod(pod, "is deleted", func(object *corev1.Pod) {
		object.DeletionTimestamp, object.DeletionGracePeriodSeconds = &metav1.Time{Time: w.began.Add(w.now)}, new(int64(30))
	})
}

func forceDeletePod(w *world, pod *simPod) {
	w.logf("%s is deleted by force", pod.uid)
	pod.forced = true
	w.storePod(pod, nil)
}

func finishPod(w *world, pod *simPod) {
	if h := pod.runsOn; h != nil && h.hostdRuns() {
		if vm := h.find(pod.uid); vm != nil && h.runs(vm) && !vm.damaged {
			w.logf("%s exits on %s", pod.uid, h.name)
			h.end(vm)
		}
	}
}
