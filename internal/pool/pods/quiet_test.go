package pods

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestOnlyFastPlacementsAreABurst(t *testing.T) {
	b, now := newBurst(), time.Now()
	place := func(count int, gap time.Duration) {
		for range count {
			now = now.Add(gap)
			b.notePlacement(now)
		}
	}
	place(1000, time.Second/burstPerSecond)
	assert.False(t, b.lasts(now))
	place(100, time.Millisecond)
	assert.True(t, b.lasts(now))
	assert.False(t, b.lasts(now.Add(burstLinger)))
}

func TestStepsTowardsReadyGoUnwrittenForLongerInABurst(t *testing.T) {
	now, r := time.Now(), &Reconciler{burst: newBurst()}
	started := false
	left := func(admittedAgo time.Duration) time.Duration {
		noted := &memo{placedAt: now.Add(-time.Minute), admittedAt: now.Add(-admittedAgo)}
		return (&pass{Reconciler: r, memo: noted, situation: situation{now: now}}).quietLeft(started)
	}
	assert.Equal(t, quietStart, left(0), "the wait for a worker does not count")
	assert.Zero(t, left(quietStart))

	r.burst.until = now.Add(burstLinger)
	assert.Equal(t, quietStart, left(2*time.Second))
	assert.Zero(t, left(burstQuietStart))

	started = true
	assert.Zero(t, left(quietStart))
}
