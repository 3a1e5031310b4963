package schedule

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/vmpool/vmpool/test/chaos/history"
)

func TestASeedRepeatsItsSteps(t *testing.T) {
	faults := func(seed uint64) []Fault { return Faults(seed, FullDeck(), time.Minute, time.Second) }
	assert.Equal(t, faults(1), faults(1))
	assert.NotEqual(t, faults(1), faults(2))
	assert.Equal(t, Orders(1, time.Minute, time.Second), Orders(1, time.Minute, time.Second))
	assert.NotEqual(t, Orders(1, time.Minute, time.Second), Orders(2, time.Minute, time.Second))
}

func TestEveryCardIsDealtBeforeAnyComesAgain(t *testing.T) {
	deck := FullDeck()
	var want, got []history.Kind
	var last history.Time
	for i, fault := range Faults(7, deck, time.Duration(len(deck))*time.Second, time.Second) {
		want, got = append(want, deck[i].Kind), append(got, fault.Kind)
		assert.GreaterOrEqual(t, fault.At, last)
		last = fault.At
		assert.True(t, fault.Kind.Has(^history.Effect(0)), "%s has no effect", fault.Kind)
		if fault.Kind == history.APIDown {
			assert.Greater(t, fault.For, NodeGracePeriod)
		}
	}
	assert.Len(t, got, len(deck))
	assert.ElementsMatch(t, want, got)
}
