package worker

import (
	"context"
	"slices"
	"time"
)

// signal wakes one goroutine. Several raises before it looks count as one.
type signal chan struct{}

func newSignal() signal { return make(signal, 1) }

func (s signal) raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// gate is a lock that one can give up waiting for, and that another goroutine may leave.
type gate chan struct{}

func newGate() gate { return make(gate, 1) }

func (g gate) enter(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	select {
	case g <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (g gate) tryEnter() bool {
	select {
	case g <- struct{}{}:
		return true
	default:
		return false
	}
}

func (g gate) leave() { <-g }

// backoff doubles a delay up to a limit.
type backoff struct{ first, limit, last time.Duration }

func (b *backoff) next() time.Duration {
	b.last = min(max(2*b.last, b.first), b.limit)
	return b.last
}

func (b *backoff) reset() { b.last = 0 }

func sleep(ctx context.Context, duration time.Duration) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(duration):
		return nil
	}
}

// alarm fires at the earliest of the times that are not zero, or never.
func alarm(times ...time.Time) <-chan time.Time {
	if first := earliest(times...); !first.IsZero() {
		return time.After(time.Until(first))
	}
	return nil
}

func earliest(times ...time.Time) time.Time {
	var first time.Time
	for _, at := range times {
		if !at.IsZero() && (first.IsZero() || at.Before(first)) {
			first = at
		}
	}
	return first
}

func latest(times ...time.Time) time.Time { return slices.MaxFunc(times, time.Time.Compare) }

func passed(at, now time.Time) bool { return !at.IsZero() && !now.Before(at) }
