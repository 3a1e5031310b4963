package snapshots

import (
	"context"
	"time"

	"golang.org/x/sync/semaphore"
)

// guestPatience is how long a job keeps its slot while it waits for a guest.
const guestPatience = 2 * time.Second

// Slot is a job's place among the few that a host runs at a time. It is for one goroutine.
type Slot struct {
	slots *semaphore.Weighted
	held  bool
}

func (s *Slot) take(ctx context.Context) error {
	if !s.held && s.slots.Acquire(ctx, 1) != nil {
		return context.Cause(ctx)
	}
	s.held = true
	return nil
}

func (s *Slot) release() {
	if s.held {
		s.slots.Release(1)
	}
	s.held = false
}

// Lend runs a step that lasts as long as a guest likes, and lets other jobs have the slot if that
// is long. It returns with the slot unless it fails.
func (s *Slot) Lend(ctx context.Context, step func() error) error {
	held := s.held
	impatience := time.AfterFunc(guestPatience, func() {
		if held {
			s.slots.Release(1)
		}
	})
	err := step()
	if s.held = impatience.Stop() && held; err != nil {
		return err
	}
	return s.take(ctx)
}
