package pods

import (
	"crypto/sha256"
	"fmt"
	"time"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/moves"
	"github.com/vmpool/vmpool/internal/pool/placement"
)

const (
	// beginMove reserves a target and records the move, or says why it cannot.
	beginMove step = "beginMove"
	// adoptMove writes the record of an earlier term's move again, before this term starts it.
	adoptMove step = "adoptMove"
	// followMove keeps both hosts at the move.
	followMove step = "followMove"
	// cancelMove asks the source to stop. Its report then says whether that was in time.
	cancelMove step = "cancelMove"
	// dropMove records that the source will never hand the pod over, and switchHost that it has.
	dropMove   step = "dropMove"
	switchHost step = "switchHost"
	// breakMove drops a move whose source cannot say how it ended, once the target cannot run the pod.
	breakMove step = "breakMove"
	// prove tells a target in doubt that the pod is its own.
	prove step = "prove"
)

// moveView is what the next step of a move depends on.
type moveView struct {
	placement.Move
	moveMemo
	// request is zero when the pod is not asked to move, and calledOff is set if it was until now.
	request   moves.Request
	calledOff bool
	// These are to the target what link, lease and report are to the source.
	targetLink   ledger.Link
	targetLease  ledger.Lease
	targetReport *hostv1.PodReport
	// forwarding is true while the host that the pod has left still passes its traffic on.
	forwarding bool
}

// moveMemo is what a term remembers of its tries at moving one pod from one host.
type moveMemo struct {
	attempt
	failures    int
	lastFailure string
	// failedOn has each target that a try has failed on, the latest last.
	failedOn []string
	retryAt  time.Time
}

// attempt is what it remembers of the move that has one generation.
type attempt struct {
	generation uint64
	cause      moves.Cause
	began      time.Time
	// recorded is set once this term has written the record, so that no earlier write can land.
	recorded bool
	// offered and ordered are set once the target and the source have a description. offer is the
	// digest of the target's.
	offered, ordered bool
	offer            [sha256.Size]byte
	// stop is why the move is being cancelled, which is never taken back. stopped is set once the
	// source has accepted that.
	stop    string
	stopped bool
	// told counts the events about its progress.
	told   int
	toldAt time.Time
}

// decideMove is for a pod whose record has a move under way. Only the source can say that the pod
// is still its own, and either host that it is the target's.
func decideMove(s situation) step {
	target, step := s.move.targetReport, s.moveReport().GetStep()
	switch {
	case step == hostv1.MoveReport_STEP_HANDED_OVER || target != nil && target.GetVmState() != hostv1.VMState_VM_STATE_INCOMING:
		return switchHost
	case (over(s.link, s.lease) || s.link == ledger.Known && s.report == nil) &&
		(s.move.targetLink == ledger.Known || over(s.move.targetLink, s.move.targetLease)):
		// What the target has may be older than the pod's last write.
		return breakMove
	case s.report == nil:
		return await
	case step == hostv1.MoveReport_STEP_FAILED || !ledger.HasVM(s.report):
		return dropMove
	case s.move.stopped && s.moveReport() == nil:
		return dropMove
	case s.moveObstacle() != "":
		return cancelMove
	case s.move.targetLink != ledger.Known:
		return await
	case !s.move.recorded && s.moveReport() == nil:
		// An earlier leader may have seen that the source knows nothing of the move, and be dropping it.
		return adoptMove
	}
	return followMove
}

// moveObstacle says why a move that is under way must be cancelled, or is empty.
func (s situation) moveObstacle() string {
	switch {
	case s.move.stop != "":
		return s.move.stop
	case s.move.calledOff || s.ending():
		return stopNotNeeded
	case s.report.GetVmState() != hostv1.VMState_VM_STATE_RUNNING:
		return "the pod's VM is not running"
	case s.lease.GivenUp:
		return fmt.Sprintf("host %s was given up", s.move.From)
	case s.move.targetLease.GivenUp:
		return fmt.Sprintf("host %s was given up", s.move.To)
	case s.settling && (s.move.targetLink == ledger.Awaited || s.move.targetLink == ledger.Absent):
		return ""
	case s.move.targetLink == ledger.Absent:
		return fmt.Sprintf("host %s was removed from the pool", s.move.To)
	case s.move.targetLink != ledger.Known || s.move.targetLease.Silent:
		return fmt.Sprintf("host %s does not answer", s.move.To)
	case s.move.targetReport == nil && (s.move.offered || s.moveReport() != nil):
		return fmt.Sprintf("host %s no longer waits for the pod", s.move.To)
	}
	return ""
}

const stopNotNeeded = "it is no longer needed"

// moveReport is the source's word on the recorded move. It is nil if the source knows nothing of it.
func (s situation) moveReport() *hostv1.MoveReport {
	if report := s.report.GetMove(); report.GetGeneration() == s.move.Generation {
		return report
	}
	return nil
}

// unsteady says why a pod cannot begin to move now, or is empty.
func (s situation) unsteady() string {
	switch {
	case s.link != ledger.Known || s.lease.Silent:
		return "its host does not answer"
	case s.ending() || s.report.GetStopping() || ended(s.report.GetStatus()):
		return "it is ending"
	case s.sleep.Stage != placement.Awake || s.report.GetSuspension() != nil:
		return "it is falling asleep or waking"
	case s.report.GetVmState() != hostv1.VMState_VM_STATE_RUNNING:
		return "its VM is not running"
	case s.move.forwarding || sending(s.report):
		return "its last move is not quite over"
	}
	return ""
}

func (s situation) mayBeginMove() bool {
	return s.move.request != moves.Request{} && s.unsteady() == "" && !s.now.Before(s.move.retryAt)
}

// sending reports whether the host is in the middle of moving the pod away.
func sending(report *hostv1.PodReport) bool {
	step := report.GetMove().GetStep()
	return report.GetMove() != nil && step != hostv1.MoveReport_STEP_FAILED && step != hostv1.MoveReport_STEP_HANDED_OVER
}

// leftBehind reports whether a host's report is of the target of a move that was dropped.
func leftBehind(host string, report *hostv1.PodReport, record placement.Placement, move placement.Move) bool {
	return !move.UnderWay() && host != record.Host && report.GetGeneration() <= move.Generation
}
