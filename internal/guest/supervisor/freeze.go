package supervisor

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/guest/lifecycle"
	"github.com/vmpool/vmpool/internal/guestlink"
)

// freezeTimeout outlasts spool.Patience, for which a reader that has gone can hold up a log.
const freezeTimeout = 20 * time.Second

// Frozen reports whether the pod waits for a Thaw.
func (s *Supervisor) Frozen() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.frozen != nil
}

// order has the loop do work, even while the pod is frozen. ctx bounds only the wait for its turn.
func (s *Supervisor) order(ctx context.Context, work func() error) error {
	result := make(chan error, 1)
	select {
	case s.orders <- func() { result <- work() }:
		return <-result
	case <-ctx.Done():
		return fmt.Errorf("the guest is still busy with a container's start: %w", ctx.Err())
	}
}

// Freeze stops the pod's processes and its clock, and completes its logs. After an error it runs.
func (s *Supervisor) Freeze(ctx context.Context) (frozen *guestv1.Frozen, err error) {
	ctx, cancel := context.WithTimeout(ctx, freezeTimeout)
	defer cancel()
	err = s.order(ctx, func() (err error) {
		if s.frozen == nil {
			err = s.freeze(ctx)
		}
		frozen = s.frozen
		return err
	})
	return frozen, err
}

func (s *Supervisor) freeze(ctx context.Context) error {
	s.reconcile()
	if s.current == nil || s.status.Phase.IsTerminal() {
		return guestlink.Errorf(guestv1.Error_CODE_INVALID, "the VM runs no pod: it has ended or not begun")
	}
	s.frozenAt = time.Now()
	s.clock.Stop()
	if err := s.runtime.Cgroup.Freeze(ctx); err != nil {
		s.resume()
		return fmt.Errorf("freeze the pod: %w", err)
	}
	frozen := &guestv1.Frozen{Status: s.status}
	for _, name := range slices.Sorted(maps.Keys(s.runs)) {
		for _, r := range s.runs[name] {
			if err := r.container.FlushLog(ctx); err != nil {
				defer s.resume()
				return errors.Join(fmt.Errorf("the output of container %q is not being read: %w", name, err), s.runtime.Cgroup.Thaw())
			}
			frozen.Logs = append(frozen.Logs, &guestv1.LogEnd{Container: name, Run: r.number, Offset: r.container.Log.End()})
		}
	}
	// A pod that is deleted in its sleep never gets to write what is only in its memory.
	if err := s.runtime.Claims.Sync(ctx); err != nil {
		s.emit(&podv1.Event{Warning: true, Reason: "FailedVolumeSync", Message: "The pod was saved with writes that its volumes lack: " + err.Error()})
	}
	s.setFrozen(frozen)
	return nil
}

func (s *Supervisor) setFrozen(frozen *guestv1.Frozen) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.frozen = frozen
	s.notify()
}

func (s *Supervisor) resume() {
	s.state.Resume(s.frozenAt, time.Now())
	s.clock.Resume()
}

// Thaw brings a frozen pod up to date with desired, if that is not nil, and only then lets it run.
// renewVM does the part that concerns the VM. After an error the pod is still frozen.
func (s *Supervisor) Thaw(desired *guestv1.Sync, renewVM func(fork bool) error) error {
	return s.order(context.Background(), func() error {
		if s.frozen == nil {
			return nil
		}
		if desired != nil {
			if err := s.take(desired); err != nil {
				return guestlink.Errorf(guestv1.Error_CODE_INVALID, "%v", err)
			}
		}
		if s.forking {
			if err := s.completeFork(renewVM); err != nil {
				return fmt.Errorf("give the fork its identity: %w", err)
			}
		} else {
			// The same pod is better off running with what it had than not at all.
			if err := renewVM(false); err != nil {
				s.Warn("NetworkNotRenewed", "Failed to update the pod's network: "+err.Error())
			}
			_ = s.setUp(s.current.Pod) // reports its failures, and tries again
		}
		if err := s.runtime.Cgroup.Thaw(); err != nil {
			return err
		}
		s.resume()
		s.publish(lifecycle.Report(s.current, s.state, time.Now()))
		s.setFrozen(nil)
		return nil
	})
}

// take makes desired the pod's description, or changes nothing.
func (s *Supervisor) take(desired *guestv1.Sync) error {
	pod, original := desired.GetPod(), s.current.Pod
	if pod.GetUid() == original.Uid && !s.forking {
		if err := validate(pod, original); err != nil {
			s.Warn("FailedSync", "The pod goes on as it was described before: "+err.Error())
			return nil
		}
	} else {
		heirs, err := validateFork(pod, original)
		if err != nil {
			return fmt.Errorf("the pod does not match the snapshot: %w", err)
		}
		s.beginFork(original, heirs)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.desired, s.current = desired, desired
	return nil
}
