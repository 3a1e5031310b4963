package pods

import (
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/api"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/internal/pool/podcache"
	"github.com/vmpool/vmpool/kubelet/podspec"
	"github.com/vmpool/vmpool/kubelet/podstatus"
)

const (
	// beginSave, followSave, commit and abandon put a pod to sleep, or call that off.
	beginSave  step = "beginSave"
	followSave step = "followSave"
	commit     step = "commit"
	abandon    step = "abandon"
	// rest looks after a pod that is asleep and stays so.
	rest step = "rest"
	// followRestore keeps a host that is restoring the pod supplied, release lets the restored pod
	// run, and awaken ends a wake.
	followRestore step = "followRestore"
	release       step = "release"
	awaken        step = "awaken"
	// restoreElsewhere and leaveHost give up a host that cannot restore the pod, or is silent or gone.
	restoreElsewhere step = "restoreElsewhere"
	leaveHost        step = "leaveHost"
)

// decideWithVM is for a pod whose host answers, and has it.
func decideWithVM(s situation) step {
	state := s.report.GetVmState()
	switch {
	case state == hostv1.VMState_VM_STATE_INCOMING && s.report.GetGeneration() == s.placed.Generation:
		return prove
	case state == hostv1.VMState_VM_STATE_INCOMING || state == hostv1.VMState_VM_STATE_HANDED_OVER:
		// The record is a stale copy from before a move, and any order now could pass for a proof.
		return await
	case s.sleep.Stage == placement.Saving:
		return decideSave(s)
	case state != hostv1.VMState_VM_STATE_RUNNING && (s.sleep.Stage.Saved() || s.forking()):
		// Nothing runs yet that could be asked to stop.
		if s.deleted() {
			return cancel
		} else if s.expired() {
			return expire
		} else if s.report.GetAwaitsRelease() && s.sleep.Stage.Saved() {
			return release
		}
		return followRestore
	case s.sleep.Stage.Saved():
		return awaken
	case s.wantsSleep && !s.ending() && !s.now.Before(s.save.retryAt) &&
		s.pod.Status.Phase == corev1.PodRunning && containersRun(s.report) && s.report.GetSuspension() == nil && !sending(s.report):
		return beginSave
	case s.mayBeginMove():
		return beginMove
	}
	return follow
}

func decideSave(s situation) step {
	saved := s.sleep.Manifest != "" && s.sleep.Manifest == s.suspension().GetManifest()
	switch {
	case s.deleted() || s.expired() || ended(s.report.GetStatus()):
		return abandon
	case !s.diedPaused() && (s.ending() || !s.wantsSleep):
		return abandon
	// Unless this term's last order was the suspension, one that resumes the VM may be on its way.
	case saved && s.copies.Durable && !s.copies.OverQuota && s.save.suspended == s.sleep.SnapshotID:
		return commit
	case s.saveFailure() != "":
		return abandon
	}
	return followSave
}

// decideWithoutVM is for a placed pod whose host is over or has lost it. One that was saved by then
// has not run since, so it can sleep on what other hosts have.
func decideWithoutVM(s situation, fail step) step {
	switch {
	case s.sleep.Stage != placement.Saving || s.sleep.Manifest == "":
		return fail
	case s.report != nil && s.suspension().GetManifest() != s.sleep.Manifest:
		return fail
	case s.copies.Durable:
		return commit
	case !s.deleted() && !s.expired() && (len(s.copies.Holders) > 0 || s.settling):
		return await
	}
	return fail
}

// saveFailure says why the save in progress will come to nothing, or is empty.
func (s situation) saveFailure() string {
	until, waiting := s.patienceEnds()
	switch failure := s.suspension().GetFailure(); {
	case failure != "":
		return fmt.Sprintf("host %s could not save it: %.500s", s.placed.Host, failure)
	case s.sleep.Manifest != "" && s.sleep.Manifest != s.suspension().GetManifest() && s.save.suspended == s.sleep.SnapshotID:
		return fmt.Sprintf("host %s no longer has it paused as it was saved", s.placed.Host)
	case s.copies.OverQuota:
		return s.copies.Why
	case waiting && !s.now.Before(until):
		return "its snapshot did not get enough copies: " + s.copies.Why
	}
	return ""
}

// patienceEnds says until when a paused pod waits for copies, if it is waiting.
func (s situation) patienceEnds() (_ time.Time, waiting bool) {
	switch {
	case s.copies.Durable || s.diedPaused():
		return time.Time{}, false
	case !s.save.failingSince.IsZero():
		return s.save.failingSince.Add(failingPatience), true
	}
	return s.save.copyingSince.Add(copyPatience), !s.save.copyingSince.IsZero()
}

// diedPaused reports whether the pod's memory is only in its snapshot by now. To call the save off
// would reboot the pod, so its way back is through sleep.
func (s situation) diedPaused() bool {
	return s.suspension().GetManifest() != "" && s.report.GetVmState() != hostv1.VMState_VM_STATE_RUNNING
}

// suspension is the outcome of the recorded save. It is nil while there is none.
func (s situation) suspension() *hostv1.Suspension {
	if suspension := s.report.GetSuspension(); suspension.GetSnapshotId() == s.sleep.SnapshotID {
		return suspension
	}
	return nil
}

// released reports whether the host of a waking pod may have let it run.
func (s situation) released() bool {
	return s.sleep.Stage.Saved() && s.placed.Placed() && s.sleep.Released == s.placed.Generation
}

// held reports whether the pod's snapshot is still all of it, so that any host may restore that.
func (s situation) held() bool { return s.sleep.Stage.Saved() && !s.released() }

// forking reports whether the pod is to start from a VMSnapshot, and has not been seen to.
func (s situation) forking() bool {
	name, _ := podspec.SnapshotName(s.pod, api.AnnotationRestoreFrom) // A bad name must not let the pod boot.
	return name != "" && !hasRun(s.pod) && !podcache.Ended(s.pod)
}

// resting reports whether the pod needs no room: it is asleep, and not waiting to wake.
func (s situation) resting() bool {
	return s.sleep.Stage.Saved() && !s.placed.Placed() && (s.wantsSleep || s.unsaved)
}

// deleted reports whether the pod's deletion may go ahead.
func (s situation) deleted() bool { return s.pod.DeletionTimestamp != nil && !s.unsaved }

func (s situation) expired() bool {
	deadline, hasDeadline := podstatus.Deadline(s.pod)
	return hasDeadline && !s.now.Before(deadline) && !s.unsaved
}

func (s situation) ending() bool { return s.pod.DeletionTimestamp != nil || s.expired() }

func containersRun(report *hostv1.PodReport) bool {
	return report.GetVmState() == hostv1.VMState_VM_STATE_RUNNING && report.GetStatus().GetPhase() == podv1.Phase_PHASE_RUNNING
}
