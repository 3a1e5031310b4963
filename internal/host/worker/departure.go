package worker

import (
	"context"
	"errors"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/clip"
	"github.com/vmpool/vmpool/internal/host/records"
	"github.com/vmpool/vmpool/snapshot"
)

// A move is recorded before it begins, and marked in that record when it is handed over. So a move
// that the next hostd finds unmarked has failed, and none is tried twice.

const (
	// settleTimeout is how long a source tries to tell its target how a move ended. The leader can too.
	settleTimeout = 10 * time.Minute
	// firstMoments is how long both hosts leave a VM that has just moved in peace, to work off the
	// packets that waited for it.
	firstMoments = 250 * time.Millisecond
)

var (
	// ErrMoved says that the pod has been handed to another host.
	ErrMoved = errors.New("the pod has moved to another host")

	errMoving    = errors.New("the pod is being moved to another host")
	errCancelled = errors.New("the move was cancelled")
)

// departure is the last move that the pod was asked to make. It needs the worker's lock.
type departure struct {
	name *hostv1.MoveName
	to   *hostv1.MoveTo
	// report is replaced, never changed.
	report *hostv1.MoveReport
	cancel context.CancelCauseFunc
	// manifest is what the target may fetch.
	manifest snapshot.Digest
}

func (w *Worker) newDeparture(generation uint64, to *hostv1.MoveTo, step hostv1.MoveReport_Step) departure {
	return departure{
		name:   &hostv1.MoveName{Uid: w.uid, SourceGeneration: generation, TargetGeneration: to.Generation},
		to:     to,
		report: &hostv1.MoveReport{Generation: to.Generation, Target: to.Target.GetHost(), Step: step},
	}
}

func (w *Worker) inheritDeparture(record records.Departure) {
	switch to := record.To.Message; {
	case to == nil:
	case record.HandedOver:
		w.departure = w.newDeparture(record.Generation, to, hostv1.MoveReport_STEP_HANDED_OVER)
		w.setDeparted()
	default:
		w.departure = w.newDeparture(record.Generation, to, hostv1.MoveReport_STEP_FAILED)
		w.departure.report.Failure = "hostd was restarted on the source"
	}
}

// undoDeparture gives the pod back the traffic that an earlier hostd may have diverted.
func (w *Worker) undoDeparture() {
	if w.departureNow().to == nil {
		return
	}
	if err := w.env.Network.Undivert(w.address); err != nil {
		w.logger.Warn("cannot take back the pod's traffic after a move that failed", "error", err)
	}
}

func (w *Worker) departureNow() departure {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.departure
}

func (w *Worker) handedOver() bool { return w.departed.Err() != nil }

func (w *Worker) moving() bool {
	step := w.departureNow().report.GetStep()
	return step != hostv1.MoveReport_STEP_UNSPECIFIED && step != hostv1.MoveReport_STEP_FAILED
}

// Outbound returns the manifest of what the pod's VM runs on, while it is being moved away.
func (w *Worker) Outbound() (snapshot.Digest, bool) {
	manifest := w.departureNow().manifest
	return manifest, manifest != snapshot.Digest{}
}

func (w *Worker) setOutbound(manifest snapshot.Digest) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.departure.manifest = manifest
}

func (w *Worker) reportMove(change func(*hostv1.MoveReport)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.departure.report = proto.CloneOf(w.departure.report)
	change(w.departure.report)
	w.announce()
}

// noticeCancellation ends a move that is no longer asked for. It needs the lock.
func (w *Worker) noticeCancellation() {
	if d := w.departure; d.cancel != nil && w.desired.Move().GetGeneration() != d.to.Generation {
		d.cancel(errCancelled)
	}
}

// beginMove reports the move that is due, if any. A move that is cancelled before that never begins.
func (w *Worker) beginMove(cancel context.CancelCauseFunc) (due bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	to := w.desired.Move()
	if to.GetGeneration() <= w.departure.to.GetGeneration() || w.handedOver() {
		return false
	}
	w.departure = w.newDeparture(w.desired.Generation, to, hostv1.MoveReport_STEP_PREPARING)
	w.departure.cancel = cancel
	w.announce()
	return true
}

// keepMoving tries each move that the leader asks for once, until ctx ends.
func (w *Worker) keepMoving(ctx context.Context) {
	var settling sync.WaitGroup
	defer settling.Wait()
	select {
	case <-w.settled:
	case <-ctx.Done():
	}
	if last := w.departureNow(); last.to != nil {
		settling.Go(func() { w.tellTarget(ctx, last) })
	}
	for ctx.Err() == nil {
		wanted, cancel := context.WithCancelCause(ctx)
		if w.beginMove(cancel) {
			w.move(ctx, wanted)
			last := w.departureNow()
			settling.Go(func() { w.tellTarget(ctx, last) })
		} else {
			select {
			case <-ctx.Done():
			case <-w.moveWake:
			}
		}
		cancel(nil)
	}
}

// move runs the move that has begun to its end. wanted ends if it is cancelled.
func (w *Worker) move(ctx, wanted context.Context) {
	d := w.departureNow()
	// Without the record a later hostd would try again, so no failure may be reported meanwhile.
	err := w.insist(wanted, "record a move", func() error { return w.env.Records.PutDeparture(w.uid, d.name.SourceGeneration, d.to) })
	if err == nil {
		err = w.send(ctx, wanted, d)
	}
	if err == nil || ctx.Err() != nil {
		return
	}
	w.logger.Warn("the move failed", "target", d.to.Target.GetHost(), "error", err)
	w.env.Metrics.moves.WithLabelValues(moveFailed).Inc()
	w.reportMove(func(report *hostv1.MoveReport) {
		report.Step, report.Failure = hostv1.MoveReport_STEP_FAILED, clip.Text(err.Error(), maxEventBytes)
	})
}

// tellTarget ends a target's doubt without the leader, who may be away.
func (w *Worker) tellTarget(ctx context.Context, d departure) {
	step := d.report.Step
	if step != hostv1.MoveReport_STEP_HANDED_OVER && step != hostv1.MoveReport_STEP_FAILED {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, settleTimeout)
	defer cancel()
	tell := func() error {
		target, err := w.env.DialTarget(d.to.Target)
		if err != nil {
			return err
		}
		defer target.Close()
		return target.Settle(ctx, d.name, step == hostv1.MoveReport_STEP_HANDED_OVER)
	}
	delay := backoff{first: 100 * time.Millisecond, limit: 5 * time.Second}
	for err := tell(); err != nil && sleep(ctx, delay.next()) == nil; err = tell() {
		w.logger.Debug("telling a move's target again how it ended", "error", err)
	}
}

// retire frees the VM of a pod that was handed over. Its forwarding and its logs stay until it is removed.
func (w *Worker) retire(ctx context.Context) {
	if w.insist(ctx, "free the VM of a pod that has moved", func() error {
		if err := w.env.Machines.Destroy(ctx, w.uid); err != nil {
			return err
		}
		return w.env.Images.Release(w.uid)
	}) == nil {
		w.observer.Freed(w.uid)
	}
}

// insist is retry without events. It fails only when ctx ends.
func (w *Worker) insist(ctx context.Context, what string, step func() error) error {
	for delay := (backoff{first: 250 * time.Millisecond, limit: 30 * time.Second}); ; {
		err := step()
		if err == nil {
			return nil
		}
		w.logger.Error("cannot "+what, "error", err)
		if sleep(ctx, delay.next()) != nil {
			return context.Cause(ctx)
		}
	}
}
