package snapshots

import (
	"cmp"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"

	"github.com/vmpool/vmpool/api"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/pool/copies"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/internal/pool/podcache"
	"github.com/vmpool/vmpool/kubelet/podspec"
)

// freshFor is how long a failure may hold up the save of a deleted pod before it is taken again.
const freshFor = 30 * time.Second

// situation is all that the next step of a VMSnapshot without a manifest depends on.
type situation struct {
	snapshot *v1alpha1.VMSnapshot
	now      time.Time
	// copies is the state of the attempt that the status names, if it names one.
	copies copies.Status
	// pending is true while that attempt may yet turn up on a host without another order.
	pending bool
	// silent is true while the host of that attempt does not answer.
	silent bool
	// failure is why its last capture failed.
	failure string
	// refusal is why the artifact cannot be imported, and quota why the namespace has no room.
	refusal, quota error

	// pod has the name in the spec, and is nil if there is none. inPool says that this pool runs it.
	pod    *corev1.Pod
	inPool bool
	placed placement.Placement
	sleep  placement.Hibernation
	// unreadable is why the pod's records cannot be read.
	unreadable error
	link       ledger.Link
	report     *hostv1.PodReport
}

type action int

const (
	wait action = iota
	// begin records a new attempt, before any host hears of it.
	begin
	// capture has the attempt's host save the pod.
	capture
	// adopt gives the snapshot of a sleeping pod a second name.
	adopt
	// abandon takes the attempt out of the status, and only then lets its copies go.
	abandon
	// commit records the manifest. From then on the snapshot never changes.
	commit
)

// step is what to do, and what the Ready condition says meanwhile.
type step struct {
	action
	reason, message string
}

func stepf(do action, reason, format string, args ...any) step {
	return step{do, reason, fmt.Sprintf(format, args...)}
}

func decide(s *situation) step {
	attempted := s.snapshot.Status.ID != ""
	switch {
	case s.copies.OverQuota:
		return stepf(abandon, reasonQuotaExceeded, "Not kept: %s", s.copies.Why)
	case s.outdated():
		return stepf(abandon, reasonCapturing, "Saving pod %s again, since it ran on while the last try was held up", s.snapshot.Spec.PodName)
	case s.copies.Durable && s.copies.Origin != nil:
		return step{action: commit}
	case s.copies.Origin != nil && (len(s.copies.Holders) > 0 || s.pending):
		if s.copies.Failing || len(s.copies.Holders) == 0 {
			return stepf(wait, reasonCopyFailed, "Saved, but not yet on enough hosts: %s", s.copies.Why)
		}
		return stepf(wait, reasonCopying, "Saved, and being copied to other hosts")
	case s.snapshot.Spec.Artifact != "":
		return decideImport(s)
	case s.copies.Origin != nil:
		return stepf(abandon, reasonCaptureFailed, "The only copy was lost before another was made")
	}

	next := decidePod(s)
	switch {
	case attempted && (next.action == capture && s.placed.Host == s.snapshot.Status.Host || next.action == adopt && s.snapshot.Status.Host == ""):
		if s.failure != "" {
			next.reason, next.message = reasonCaptureFailed, fmt.Sprintf("Host %s could not save the pod, and is asked again: %s", s.placed.Host, s.failure)
		}
	case attempted && s.pending:
		// Whatever has become of the pod, the attempt may have saved it.
		if next.reason != reasonHostUnreachable && s.silent {
			next = stepf(wait, reasonHostUnreachable, "Host %s, which may have saved pod %s, does not answer", s.snapshot.Status.Host, s.snapshot.Spec.PodName)
		} else if next.reason != reasonHostUnreachable {
			next = stepf(wait, reasonCapturing, "Saving pod %s", s.snapshot.Spec.PodName)
		}
	case attempted:
		next.action = abandon
	case next.action == capture && s.quota != nil:
		return stepf(wait, reasonQuotaExceeded, "Not taken: %v", s.quota)
	case next.action != wait:
		next.action = begin
	}
	return next
}

// outdated reports whether a save that a deletion waits for has got past a failure only after the
// pod has run on for long. To commit it would be to lose all that the pod has done since.
func (s *situation) outdated() bool {
	ready := meta.FindStatusCondition(s.snapshot.Status.Conditions, v1alpha1.SnapshotReady)
	recovered := ready != nil && !inProgress(ready.Reason) && len(s.copies.Holders) > 0 && !s.copies.Failing
	return s.snapshot.Annotations[api.AnnotationSnapshotOnDelete] != "" && recovered &&
		s.now.Sub(s.copies.Origin.GetTaken().AsTime()) > freshFor && decidePod(s).action == capture
}

func decideImport(s *situation) step {
	reference := s.snapshot.Spec.Artifact
	switch attempted := s.snapshot.Status.ID != ""; {
	case s.refusal != nil:
		return stepf(wait, reasonImportFailed, "%s cannot be imported: %v", reference, s.refusal)
	case !attempted && s.quota != nil:
		return stepf(wait, reasonQuotaExceeded, "Not imported: %v", s.quota)
	case !attempted:
		return stepf(begin, reasonImporting, "Fetching %s", reference)
	case s.copies.Failure != "":
		return stepf(wait, reasonImportFailed, "%s is not imported yet: %s", reference, s.copies.Failure)
	}
	return stepf(wait, reasonImporting, "Fetching %s", reference)
}

// decidePod says how the pod could be saved now, or why it cannot. While no pool has claimed the
// snapshot, every pool writes these messages, so they name no pool.
func decidePod(s *situation) step {
	name, uid := s.snapshot.Spec.PodName, cmp.Or(s.snapshot.Spec.PodUID, s.snapshot.Status.PodUID)
	switch {
	case s.pod == nil && uid == "":
		return stepf(wait, reasonPodNotFound, "Pod %s does not exist. It is saved if it appears", name)
	case s.pod == nil || uid != "" && s.pod.UID != uid:
		return stepf(wait, reasonPodNotFound, "Pod %s with the UID %s does not exist, and no other of its name is saved", name, uid)
	case podcache.Ended(s.pod):
		return stepf(wait, reasonPodEnded, "Pod %s has ended, and has no VM to save", name)
	case s.pod.Spec.NodeName == "":
		return stepf(wait, reasonPodNotRunning, "Pod %s is not scheduled yet. It is saved once it runs in a pool", name)
	case !s.inPool:
		return stepf(wait, reasonPodNotInPool, "Pod %s is on node %s, which is no pool, so it has no VM to save", name, s.pod.Spec.NodeName)
	case podspec.DiskBoot(s.pod) != nil:
		return stepf(wait, reasonCaptureFailed, "Pod %s cannot be saved: %s", name, podspec.NoForks)
	case s.unreadable != nil:
		return stepf(wait, reasonCaptureFailed, "Pod %s cannot be saved: %v", name, s.unreadable)
	case s.sleep.Stage == placement.Asleep:
		return stepf(adopt, reasonCapturing, "Taking over the snapshot in which pod %s sleeps", name)
	case s.sleep.Stage != placement.Awake:
		return stepf(wait, reasonCapturing, "Pod %s is going to sleep or waking, and is saved after that", name)
	case s.placed.Placed() && s.link != ledger.Known:
		return stepf(wait, reasonHostUnreachable, "Host %s, which runs pod %s, does not answer", s.placed.Host, name)
	case s.report.GetStopping():
		return stepf(wait, reasonPodEnded, "Pod %s has been told to stop, and can no longer be saved", name)
	case s.pod.Status.Phase != corev1.PodRunning || s.report.GetVmState() != hostv1.VMState_VM_STATE_RUNNING:
		return stepf(wait, reasonPodNotRunning, "Pod %s is not running yet. It is saved once it is", name)
	}
	return stepf(capture, reasonCapturing, "Saving pod %s", name)
}
