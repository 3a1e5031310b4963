package pods

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/pool/copies"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/internal/pool/podcache"
)

// situation is all that the next step for a pod depends on.
type situation struct {
	pod *corev1.Pod
	// placed is the pod's record, without its host if that host has refused it.
	placed placement.Placement
	link   ledger.Link
	lease  ledger.Lease
	// report is what the pod's own host says of this placement.
	report *hostv1.PodReport
	// contested is true when another pod has the same address.
	contested bool
	now       time.Time
	// settling is true while hosts may have yet to answer a new leader.
	settling bool

	// sleep is the pod's other record, and copies is the state of the snapshot that it names.
	sleep      placement.Hibernation
	copies     copies.Status
	wantsSleep bool
	save       saveMemo
	// unsaved is true while the pod's deletion waits for its VMSnapshot.
	unsaved bool

	move moveView
}

type step string

const (
	// await only keeps readiness true to the host: what that has is unknown, and no other may be tried.
	await step = "await"
	// place finds the pod a host, or says why it has none.
	place step = "place"
	// start sends the pod to its host, which does not have it yet.
	start step = "start"
	// follow copies the host's report to the pod, and changes in the pod to the host.
	follow step = "follow"
	// finish writes the last report of a VM that is gone.
	finish step = "finish"
	// withdraw takes back a placement that has not started, so that it can be made anew.
	withdraw step = "withdraw"
	// cancel and expire fail a pod without a VM that is being deleted, or is past its deadline.
	cancel step = "cancel"
	expire step = "expire"
	// failLost fails a pod that its host no longer has, and giveUp one whose host is gone or given up.
	failLost step = "failLost"
	giveUp   step = "giveUp"
	// destroy removes the VM of a pod that has ended in Kubernetes.
	destroy step = "destroy"
	// retire frees what an ended pod held, and completes its deletion.
	retire step = "retire"
)

func decide(s situation) step {
	if podcache.Ended(s.pod) {
		if ledger.HasVM(s.report) {
			return destroy
		}
		return retire
	}
	if s.move.UnderWay() {
		return decideMove(s)
	}
	if s.placed.Placed() {
		switch {
		case s.report != nil && !ledger.HasVM(s.report):
			return finish
		case s.report.GetVmState() == hostv1.VMState_VM_STATE_NOT_RESTORED:
			return restoreElsewhere
		case s.held() && (over(s.link, s.lease) || s.lease.Silent && s.link == ledger.Unreachable):
			return leaveHost
		case over(s.link, s.lease):
			return decideWithoutVM(s, giveUp)
		case s.link != ledger.Known:
			return await
		case s.report != nil:
			return decideWithVM(s)
		case hasRun(s.pod) && !s.held():
			return decideWithoutVM(s, failLost)
		}
	}
	switch {
	case s.deleted():
		return cancel
	case s.expired():
		return expire
	case s.resting():
		return rest
	case !s.placed.Placed() && hasRun(s.pod) && !s.sleep.Stage.Saved():
		// Something has erased its record. Starting it again could make a second copy.
		return failLost
	case !s.placed.Placed():
		return place
	case s.contested && !s.sleep.Stage.Saved():
		return withdraw
	}
	return start
}

// over reports whether a host's pods may be given up: its lease has run out, or the operator has
// deleted it or declared it dead. A dead host is first given the time to answer a new leader.
func over(link ledger.Link, lease ledger.Lease) bool {
	return link == ledger.Absent || lease.GivenUp && (!lease.Dead || link != ledger.Awaited)
}

// hasRun reports whether the pod's status shows that any of its containers has started.
func hasRun(pod *corev1.Pod) bool {
	ran := func(container corev1.ContainerStatus) bool {
		return container.State.Running != nil || container.State.Terminated != nil || container.LastTerminationState.Terminated != nil
	}
	return pod.Status.Phase == corev1.PodRunning ||
		slices.ContainsFunc(pod.Status.InitContainerStatuses, ran) || slices.ContainsFunc(pod.Status.ContainerStatuses, ran)
}

// superseded reports whether a host's report is of a placement that the pod's record has left
// behind. One from a later generation is not: the record may be a stale copy.
func superseded(host string, report *hostv1.PodReport, record placement.Placement) bool {
	if host == record.Host {
		return report.GetGeneration() < record.Generation
	}
	return report.GetGeneration() <= record.Generation
}

// knownDeleted reports whether the VM's pod was deleted, as opposed to being unaccountably missing.
// namesake is the pod that the API server now has under that name, if any.
func knownDeleted(report *hostv1.PodReport, namesake *corev1.Pod) bool {
	return report.GetStopping() || !ledger.HasVM(report) || namesake != nil && string(namesake.UID) != report.GetUid()
}
