// Package podclock keeps the pod's own time, which stands still while the pod is frozen.
package podclock

import (
	"context"
	"sync"
	"time"
)

// Clock is safe for concurrent use. Its zero value is running.
type Clock struct {
	mu sync.Mutex
	// resumed is nil while the clock runs.
	resumed   chan struct{}
	stoppedAt time.Time
	resumedAt time.Time
	lost      time.Duration
}

// Stop stops a running clock.
func (c *Clock) Stop() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.resumed, c.stoppedAt = make(chan struct{}), time.Now()
}

// Resume starts a stopped clock again.
func (c *Clock) Resume() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.resumedAt = time.Now()
	c.lost += c.resumedAt.Sub(c.stoppedAt)
	close(c.resumed)
	c.resumed = nil
}

// Now is comparable only with other readings of this clock.
func (c *Clock) Now() time.Time {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.resumed != nil {
		return c.stoppedAt.Add(-c.lost)
	}
	return time.Now().Add(-c.lost)
}

// RanSince reports whether the clock has run without a stop since a reading of time.Now.
func (c *Clock) RanSince(moment time.Time) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.resumed == nil && c.resumedAt.Before(moment)
}

// Await returns once the clock runs, or with ctx's error.
func (c *Clock) Await(ctx context.Context) error {
	for ctx.Err() == nil {
		c.mu.Lock()
		resumed := c.resumed
		c.mu.Unlock()
		if resumed == nil {
			return nil
		}
		select {
		case <-resumed:
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}

// SleepUntil returns once the clock runs and has reached a moment, or with ctx's error.
func (c *Clock) SleepUntil(ctx context.Context, moment time.Time) error {
	for {
		if err := c.Await(ctx); err != nil {
			return err
		}
		left := moment.Sub(c.Now())
		if left <= 0 {
			return nil
		}
		select {
		case <-time.After(left):
		case <-ctx.Done():
		}
	}
}

// Sleep waits until the clock has run for a while, or returns ctx's error.
func (c *Clock) Sleep(ctx context.Context, duration time.Duration) error {
	return c.SleepUntil(ctx, c.Now().Add(duration))
}
