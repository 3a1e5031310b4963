package pods

import (
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/api"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/pool/copies"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/kubelet/podspec"
	"github.com/vmpool/vmpool/kubelet/podstatus"
)

// Why a pod that starts from a snapshot has no host.
const (
	reasonNoSnapshot = "WaitingForSnapshot"
	reasonMismatch   = "SnapshotMismatch"
)

// longestShun is the most that a host which keeps failing to restore a pod is passed over for it.
const longestShun = 5 * time.Minute

// restoreMemo is what a term remembers of its tries at restoring one pod.
type restoreMemo struct {
	began       time.Time
	failures    int
	lastFailure string
}

// base is the snapshot that a waking pod or a fork starts from. A pod that boots has none.
type base struct {
	id   string
	fork bool
	copies.Status
}

// obstacle is why a pod cannot start from its snapshot now.
type obstacle struct{ reason, message string }

func (p *pass) findBase() (*base, *obstacle) {
	if p.sleep.Stage.Saved() {
		switch {
		case p.copies.Lost:
			return nil, &obstacle{reasonSnapshotLost, noCopyLeft}
		case p.copies.Origin == nil:
			return nil, &obstacle{reasonNoSnapshot, "No host that has the pod's snapshot answers"}
		}
		return &base{id: p.sleep.SnapshotID, Status: p.copies}, nil
	}
	if !p.forking() {
		return nil, nil
	}
	name, err := podspec.SnapshotName(p.pod, api.AnnotationRestoreFrom)
	if err != nil {
		return nil, &obstacle{reasonInvalidAnnotation, err.Error()}
	}
	found, err := p.Snapshots.Lookup(p.pod.Namespace, name)
	if err != nil {
		return nil, &obstacle{reasonNoSnapshot, err.Error()}
	}
	if found.Origin.GetMachine().GetDiskBoot() != nil {
		return nil, &obstacle{reasonMismatch, fmt.Sprintf("The pod cannot start from VMSnapshot %s: %s", name, podspec.NoForks)}
	}
	if err := podspec.CheckFork(p.pod, found.Origin.GetSpecDigests()); err != nil {
		return nil, &obstacle{reasonMismatch, fmt.Sprintf("The pod cannot start from VMSnapshot %s: %v", name, err)}
	}
	return &base{id: found.ID, fork: true, Status: found.Status}, nil
}

// lackBase gives up a placement that cannot be told where its snapshot is, unless the hosts that
// have that may only be slow to answer.
func (p *pass) lackBase() error {
	if p.settling || p.sleep.Stage.Saved() && !p.copies.Lost {
		p.queue.AddAfter(p.pod.UID, settleTime)
		return nil
	}
	return p.withdraw()
}

// adopt gives the pod the size of its snapshot, since the pool's defaults may have changed.
func (p *pass) adopt(from *base) {
	if p.memo.machine = nil; from != nil {
		p.memo.machine = from.Origin.GetMachine()
	}
}

func (p *pass) machine() *podv1.Machine {
	if p.memo.machine != nil {
		return p.memo.machine
	}
	return podspec.Size(p.pod, p.Sizing)
}

// restoreOrder carries a fresh grant each time, which the host keeps in memory only.
func (p *pass) restoreOrder(from *base) (*hostv1.Restore, error) {
	if from == nil {
		return nil, nil
	}
	source, err := p.Copies.Source(from.id, p.placed.Host)
	if err != nil {
		return nil, fmt.Errorf("tell host %s where the snapshot is: %w", p.placed.Host, err)
	}
	return &hostv1.Restore{Source: source, Fork: from.fork, Hold: p.held()}, nil
}

// followRestore leaves the pod's status alone, since its host knows nothing of the containers yet.
func (p *pass) followRestore(ctx context.Context) error {
	down := p.report.GetVmState() == hostv1.VMState_VM_STATE_DOWN
	from, blocked := p.findBase()
	switch {
	case blocked != nil && (!down || p.sleep.Stage.Saved()):
		// The host may have all that it needs, and for a wake all that is left of the pod.
		if description := p.describe(ctx).Pod; down && p.copies.Lost && digest(description) != p.memo.sent {
			return p.resend(ctx, &hostv1.EnsurePodRequest{Pod: description})
		}
		return nil
	case blocked != nil:
		return p.lackBase()
	}
	p.adopt(from)
	description := p.describe(ctx)
	// A fork must not be left with the files of the pod that was saved.
	if description.Held && from.fork || !down && digest(description.Pod) == p.memo.sent {
		return nil
	}
	restore, err := p.restoreOrder(from)
	if err != nil {
		return err
	}
	return p.resend(ctx, &hostv1.EnsurePodRequest{Pod: description.Pod, Restore: restore})
}

// restoreElsewhere gives up a placement that its host has promised never to run.
func (p *pass) restoreElsewhere(ctx context.Context) error {
	if p.released() {
		// Once the placement is removed, only the record can tell that it never ran.
		return p.recordRelease(ctx, 0)
	}
	if err := p.withdraw(); err != nil {
		return err
	}
	restore := &p.memo.restore
	restore.lastFailure = fmt.Sprintf("Host %s could not restore the snapshot: %.500s", p.placed.Host, p.report.GetRestoreFailure())
	p.shun(backOff(shunTime, longestShun, restore.failures))
	restore.failures++
	p.metrics.restores.WithLabelValues(p.restoreKind(), "failed").Inc()
	p.Recorder.Event(p.pod, corev1.EventTypeWarning, "RestoreFailed", restore.lastFailure)
	return nil
}

// release records that the pod may run before its host is told so. Up to that write the loss of the
// host costs nothing. After it the snapshot may be out of date, and is never restored again.
func (p *pass) release(ctx context.Context) error {
	if err := p.recordRelease(ctx, p.placed.Generation); err != nil {
		return err
	}
	// The VM is restored, so the host needs no source.
	return p.resend(ctx, &hostv1.EnsurePodRequest{Pod: p.describe(ctx).Pod, Restore: &hostv1.Restore{}})
}

func (p *pass) recordRelease(ctx context.Context, generation uint64) error {
	p.sleep.Released = generation
	return p.write(ctx, p.status(podstatus.Observation{HostIP: p.hostIP}))
}

// leaveHost puts a waking pod back to sleep, to wake elsewhere. Its host will never be told to
// release it, since only one of the two writes can succeed.
func (p *pass) leaveHost(ctx context.Context) error {
	if p.link == ledger.Absent {
		if err := p.confirmRemoved(ctx, p.placed.Host); err != nil {
			return err
		}
	}
	message := fmt.Sprintf("Host %s was lost before the pod woke there", p.placed.Host)
	p.placed = placement.Placement{Generation: p.placed.Generation}
	unplaced := placement.Unplaced(p.placed.Generation, string(placement.Asleep), message)
	if err := p.write(ctx, p.status(podstatus.Observation{Conditions: []corev1.PodCondition{unplaced}})); err != nil {
		return err
	}
	p.metrics.restores.WithLabelValues(p.restoreKind(), "failed").Inc()
	p.Recorder.Event(p.pod, corev1.EventTypeWarning, "RestoreFailed", message)
	return nil
}

// awaken takes the snapshot out of the record of a pod that runs again.
func (p *pass) awaken(ctx context.Context) error {
	p.sleep = placement.Hibernation{}
	if err := p.write(ctx, p.status(p.observed(placement.NotHibernated(placement.ReasonAwake, "")))); err != nil {
		// Its description must not wait for its status.
		return errors.Join(err, p.update(ctx))
	}
	p.restored("wake")
	p.Recorder.Eventf(p.pod, corev1.EventTypeNormal, "Woken", "The pod runs again, on %s", p.placed.Host)
	return nil
}

func (p *pass) restored(kind string) {
	p.metrics.restores.WithLabelValues(kind, "ok").Inc()
	if began := p.memo.restore.began; !began.IsZero() {
		p.metrics.restoreDuration.WithLabelValues(kind).Observe(time.Since(began).Seconds())
	}
	p.memo.restore = restoreMemo{}
}

func (p *pass) restoreKind() string {
	if p.sleep.Stage.Saved() {
		return "wake"
	}
	return "fork"
}
