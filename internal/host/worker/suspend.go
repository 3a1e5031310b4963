package worker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/clip"
	"github.com/vmpool/vmpool/internal/host/records"
	"github.com/vmpool/vmpool/internal/host/snapshots"
	"github.com/vmpool/vmpool/snapshot"
)

// A suspension's snapshot is the pod only for as long as its VM does not run. So its record says
// Paused before the VM is captured, and is deleted before the VM may run again. A snapshot whose
// record has gone is never reported as a suspension's, since its ID is refused from then on.

var (
	errWithdrawn = errors.New("the order to suspend the pod was withdrawn")
	errUsedID    = errors.New("the snapshot's ID has been used before")
)

// describeSuspension returns the outcome of the suspension that is asked for, or nil.
func describeSuspension(asked *hostv1.Save, current records.Suspension, state hostv1.VMState) *hostv1.Suspension {
	report := &hostv1.Suspension{SnapshotId: asked.GetName().GetId()}
	switch own := current.ID == report.SnapshotId; {
	case asked == nil:
		return nil
	case IsFinal(state):
		report.Outcome = &hostv1.Suspension_Failure{Failure: errEnded.Error()}
	case own && current.Failure != "":
		report.Outcome = &hostv1.Suspension_Failure{Failure: current.Failure}
	case own && current.Manifest != "":
		report.Outcome = &hostv1.Suspension_Manifest{Manifest: current.Manifest}
	default:
		return nil
	}
	return report
}

// asleep reports whether a suspension keeps the VM from running.
func (w *Worker) asleep() bool { return w.suspensionNow().Paused }

func (w *Worker) suspensionNow() records.Suspension {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.suspension
}

// noticeWithdrawal fails a suspension that is no longer asked for. It needs the lock.
func (w *Worker) noticeWithdrawal() {
	if current := &w.suspension; current.ID != "" && current.Failure == "" && current.ID != w.desired.Save().GetName().GetId() {
		current.Manifest, current.Failure = "", errWithdrawn.Error()
		if w.abortSave != nil {
			w.abortSave()
		}
	}
}

// changeSuspension changes and reports a suspension, unless it has failed.
func (w *Worker) changeSuspension(change func(*records.Suspension)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.suspension.Failure == "" {
		change(&w.suspension)
		w.announce()
	}
}

// failSuspension ends the current suspension, after which the VM may run. It fails only when ctx ends.
func (w *Worker) failSuspension(ctx context.Context, why error) error {
	if err := w.insist(ctx, "end the pod's suspension", func() error { return w.env.Records.DeleteSuspension(w.uid) }); err != nil {
		return err
	}
	current := w.suspensionNow()
	if current.Failure == "" {
		w.logger.Warn("cannot suspend the pod", "snapshot", current.ID, "error", why)
		current.Failure = clip.Text(why.Error(), maxEventBytes)
	}
	w.recordFailure(records.Suspension{ID: current.ID, Failure: current.Failure})
	return nil
}

// refuseSuspension fails a suspension that has not begun.
func (w *Worker) refuseSuspension(save *hostv1.Save, why error) {
	if current := w.suspensionNow(); current.ID != save.Name.Id || current.Failure == "" {
		w.recordFailure(records.Suspension{ID: save.Name.Id, Failure: why.Error()})
	}
}

// recordFailure does without the disk if it must. The next hostd may then try once more.
func (w *Worker) recordFailure(failed records.Suspension) {
	if err := w.env.Records.PutSuspension(w.uid, failed); err != nil {
		w.logger.Error("cannot record that a suspension failed", "error", err)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.suspension = failed
	w.announce()
}

// outliveVM settles the suspension of a VM that was lost. A pod that is saved has lost nothing, so
// it stays as it is until it is removed or asked to run. It returns errEnded, ctx's error or nil.
func (w *Worker) outliveVM(ctx context.Context, why error) error {
	if w.suspensionNow().Manifest != "" {
		w.publish(hostv1.VMState_VM_STATE_DOWN)
		w.settle()
	}
	for w.suspensionNow().Manifest != "" {
		pod := w.pod()
		if mustEnd(pod, time.Now()) {
			return errEnded
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-w.wake:
		case <-alarm(deadline(pod)):
		}
	}
	if current := w.suspensionNow(); current.Paused || current.ID != "" && current.Failure == "" {
		return w.failSuspension(ctx, fmt.Errorf("the VM was lost: %w", why))
	}
	return nil
}

// keepSuspended makes the VM follow the leader's `suspend`. st is set while the VM may not run.
func (s *saver) keepSuspended(st *stay) {
	w := s.worker
	for s.ctx.Err() == nil {
		ctx, cancel := context.WithCancel(s.ctx)
		save, current := w.nextSuspension(cancel)
		var err error
		if save != nil {
			st, err = s.suspend(ctx, st, save, current)
		}
		cancel()
		switch {
		case s.ctx.Err() != nil:
			// The next hostd carries on from the record, and the VM stays as it is.
		case err != nil, st != nil && w.suspensionNow().Failure != "":
			if w.failSuspension(s.ctx, err) == nil && st != nil {
				st.leave()
				st = nil
			}
		default:
			select {
			case <-s.ctx.Done():
			case <-w.saveWake:
			}
		}
	}
}

// nextSuspension returns the save that is due, if any, and lets a withdrawal abort it.
func (w *Worker) nextSuspension(abort context.CancelFunc) (*hostv1.Save, records.Suspension) {
	w.mu.Lock()
	defer w.mu.Unlock()
	save := w.desired.Save()
	if save != nil && save.Name.Id != w.suspension.ID && !w.suspension.Paused {
		w.suspension = records.Suspension{ID: save.Name.Id}
	}
	if save == nil || w.suspension.Manifest != "" || w.suspension.Failure != "" {
		return nil, w.suspension
	}
	w.abortSave = abort
	return save, w.suspension
}

// suspend saves the pod, or finishes the save that an earlier hostd began, and leaves the VM paused.
// It returns its stay also when it fails.
func (s *saver) suspend(ctx context.Context, st *stay, save *hostv1.Save, current records.Suspension) (*stay, error) {
	w := s.worker
	if !current.Paused && w.env.Snapshots.Knows(current.ID) {
		return st, errUsedID
	}
	take := func(ctx context.Context, slot *snapshots.Slot) (*moment, error) {
		// No move gets past a VM that is asleep, and one that tries must not fail its suspension.
		if current.Paused {
			return st.capture(ctx, current.Status.Message)
		}
		h, err := s.halt(ctx, slot, suspendLogWait)
		defer h.vacate()
		if st = cmp.Or(h.stay, st); err != nil {
			return nil, err
		}
		current.Paused, current.Status = true, records.WireOf(h.status)
		// Set before the write, which may take effect even though it fails.
		w.mu.Lock()
		w.suspension.Paused = true
		w.mu.Unlock()
		if err := w.env.Records.PutSuspension(w.uid, current); err != nil {
			return nil, err
		}
		return st.capture(ctx, h.status)
	}
	job, err := w.env.Snapshots.Save(ctx, records.Order{}, save.Name, func(ctx context.Context, lease *snapshot.Lease, slot *snapshots.Slot) (snapshot.Digest, error) {
		m, err := take(ctx, slot)
		if err != nil {
			return snapshot.Digest{}, err
		}
		return w.store(ctx, lease, m, save)
	})
	if err != nil {
		return st, err
	}
	// The job ends with ctx, and has the stay until it has.
	outcome, err := job.Wait(context.WithoutCancel(ctx))
	if err != nil {
		return st, err
	}
	if !current.Paused {
		return st, errUsedID
	}
	current.Manifest = outcome.Report.Manifest
	if err := w.env.Records.PutSuspension(w.uid, current); err != nil {
		return st, err
	}
	w.changeSuspension(func(s *records.Suspension) { s.Manifest = current.Manifest })
	w.logger.Info("pod suspended", "snapshot", current.ID, "manifest", current.Manifest)
	return st, nil
}
