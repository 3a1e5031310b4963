package worker

import (
	"context"
	"errors"
	"fmt"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	"github.com/vmpool/vmpool/internal/clip"
	"github.com/vmpool/vmpool/internal/guestlink"
)

var errNotThawed = errors.New("the guest did not thaw the pod")

// call makes one call to a guest whose pod runs. While a save has the turn it waits, and the wait
// does not count against the guest.
func (l *link) call(ctx context.Context, guest Guest, call func(context.Context) error) error {
	if err := l.turn.enter(ctx); err != nil {
		return err
	}
	defer l.turn.leave()
	if err := l.revive(ctx, guest); err != nil {
		return err
	}
	if err := withTimeout(ctx, call); err != nil {
		return err
	}
	// The call may have found the pod frozen.
	return l.revive(ctx, guest)
}

// revive undoes whatever a save has left, in this hostd or the last. It needs the turn.
func (l *link) revive(ctx context.Context, guest Guest) error {
	l.resume(ctx)
	if !l.frozen {
		return nil
	}
	return l.thaw(ctx, guest)
}

// resume needs the turn. Its failure is not the caller's, since the VM may be running after all:
// if it is not, the guest's silence will show.
func (l *link) resume(ctx context.Context) {
	if !l.paused {
		return
	}
	err := withTimeout(ctx, l.vm.Resume)
	if l.paused = err != nil; l.paused && ctx.Err() == nil {
		l.worker.logger.Error("cannot resume the VM", "error", err)
	}
}

// thaw needs the turn.
func (l *link) thaw(ctx context.Context, guest Guest) error {
	step := l.worker.trace.Step("thaw guest")
	err := withTimeout(ctx, func(ctx context.Context) error {
		// Without a description, a fork would run on as the pod that it was saved from.
		select {
		case <-l.directed:
			return guest.Thaw(ctx, &guestv1.Thaw{Prepare: l.preparation(), Sync: l.newest()})
		case <-ctx.Done():
			return ctx.Err()
		}
	})
	step.End(err)
	if err == nil {
		l.frozen, l.neverThawed = false, false
		return nil
	}
	if _, refused := errors.AsType[*guestlink.Error](err); refused && l.neverThawed {
		return fmt.Errorf("%w: its guest refused to thaw the pod: %s", errNotRestored, clip.Text(err.Error(), maxEventBytes))
	}
	if ctx.Err() == nil && l.worker.eventLimit.Allow() {
		l.worker.warn("FailedThaw", "", "The pod's processes are still frozen: %v", err)
	}
	return fmt.Errorf("%w: %w", errNotThawed, err)
}
