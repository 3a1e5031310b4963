package moves

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestAMoveAgesFromItsTurnThroughItsFailures(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := NewBoard(Limits{PerHost: 1, PerPool: 1})
		b.Ask("p", Request{Cause: Drain, From: "a"})
		time.Sleep(time.Hour)
		assert.Zero(t, b.Oldest(), "a long drain's queue is not stuck")

		for _, status := range []Status{{State: NoTarget}, {State: Moving}, {State: Failed, Failures: 1}, {State: Queued, Failures: 1}} {
			b.Report("p", status)
			time.Sleep(time.Minute)
		}
		assert.Equal(t, 4*time.Minute, b.Oldest())

		b.Wanted("p", "b")
		assert.Zero(t, b.Oldest())
	})
}
