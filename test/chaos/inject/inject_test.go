package inject

import (
	"io"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/vmpool/vmpool/test/chaos/history"
	"github.com/vmpool/vmpool/test/chaos/schedule"
)

func TestTheFullDeckHasEveryKindThatCanBeInjected(t *testing.T) {
	dealt := map[history.Kind]bool{}
	for _, card := range schedule.FullDeck() {
		dealt[card.Kind] = true
		assert.NotEqual(t, controlFaults[card.Kind] == nil, hostFaults[card.Kind] == nil, card.Kind)
	}
	assert.Len(t, dealt, len(controlFaults)+len(hostFaults))
}

func TestFaultsWaitTheirTurn(t *testing.T) {
	i := &Injector{Log: history.NewLog(io.Discard, history.Settings{}), struck: map[string]history.Kind{}}
	for _, name := range []string{"a", "b", "c"} {
		i.Log.Add(history.Entry{Host: &history.Host{Name: name, Lease: "Held"}})
	}
	claims := func(kinds ...history.Kind) (got []bool) {
		for kind := range slices.Values(kinds) {
			_, ok := i.claim(schedule.Fault{Kind: kind})
			got = append(got, ok)
		}
		return got
	}
	assert.Equal(t, []bool{true, false}, claims(history.LeaderKill, history.APIDown), "one on the control plane")
	assert.Equal(t, []bool{true, true, false}, claims(history.Cut, history.PowerLoss, history.Cut), "two silent hosts")
	assert.Equal(t, []bool{true, false}, claims(history.HostdKill, history.HostdKill), "one on each host")
	i.release("a")
	assert.Equal(t, []bool{true}, claims(history.Cut))
}
