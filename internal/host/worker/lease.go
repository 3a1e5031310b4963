package worker

import (
	"context"
	"errors"
	"sync"
	"time"
)

// ErrPaused says that the keeper has stopped the host's VMs.
var ErrPaused = errors.New("the pod is paused until its host has a lease again")

// Lease tells workers whether the keeper lets VMs run. They pause nothing themselves: they only
// start no VM meanwhile, and blame no guest for its silence. The zero Lease is held.
type Lease struct {
	mu    sync.Mutex
	state leaseState
}

type leaseState struct {
	paused bool
	// since is when paused last changed, or zero.
	since time.Time
	// changed is closed when it next does.
	changed chan struct{}
}

// SetPaused says whether the VMs are paused.
func (l *Lease) SetPaused(paused bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if paused != l.state.paused {
		if l.state.changed != nil {
			close(l.state.changed)
		}
		l.state = leaseState{paused: paused, since: time.Now()}
	}
}

func (l *Lease) now() leaseState {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.state.changed == nil {
		l.state.changed = make(chan struct{})
	}
	return l.state
}

// await returns once VMs may run, or with ctx's error.
func (l *Lease) await(ctx context.Context) error {
	for state := l.now(); state.paused; state = l.now() {
		select {
		case <-state.changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// heldSince reports whether VMs have been let run all the time since a moment.
func (l *Lease) heldSince(moment time.Time) bool {
	state := l.now()
	return !state.paused && !state.since.After(moment)
}

// noticeLease tells the pod's owner of a pause and of its end.
func (s *supervisor) noticeLease(lease leaseState) {
	switch {
	case lease.paused && s.pausedAt.IsZero():
		s.pausedAt = lease.since
		s.warn("HostPaused", "", "The VM is paused, since its host's lease has run out or its keeper has ended")
	case !lease.paused && !s.pausedAt.IsZero():
		s.inform("HostResumed", "", "The VM runs again after about %v", lease.since.Sub(s.pausedAt).Round(100*time.Millisecond))
		s.pausedAt, s.heldSince = time.Time{}, time.Time{}
		s.link.resumed.raise()
	}
}
