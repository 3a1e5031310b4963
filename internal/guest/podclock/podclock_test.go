package podclock

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestSleepLeavesOutStops(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var clock Clock
		began, beganByClock := time.Now(), clock.Now()
		time.AfterFunc(4*time.Second, clock.Stop)
		time.AfterFunc(time.Hour, clock.Resume)
		require.NoError(t, clock.Sleep(t.Context(), 10*time.Second))
		assert.Equal(t, time.Hour+6*time.Second, time.Since(began))
		assert.Equal(t, 10*time.Second, clock.Now().Sub(beganByClock))
		assert.False(t, clock.RanSince(began))
		assert.True(t, clock.RanSince(began.Add(time.Hour+time.Second)))
	})
}

func TestStoppedClockHoldsWhatIsDue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var clock Clock
		clock.Stop()
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		assert.ErrorIs(t, clock.Sleep(ctx, 0), context.DeadlineExceeded)
		assert.False(t, clock.RanSince(time.Now()))
	})
}
