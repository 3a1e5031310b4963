package moves

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/types"
)

func to(host string) func([]string) string { return func([]string) string { return host } }

func TestLimitsHoldMovesBackUntilOthersEnd(t *testing.T) {
	b := NewBoard(Limits{PerHost: 1, PerPool: 2})
	var woken []types.UID
	b.Ask("second", Request{Cause: Drain, From: "a"})
	b.Serve(func(uid types.UID) { woken = append(woken, uid) })

	require.True(t, b.Admit("first", "a", to("b")))
	assert.False(t, b.Admit("second", "a", to("c")), "its source is busy")
	require.True(t, b.Admit("third", "c", func(busy []string) string {
		assert.ElementsMatch(t, []string{"a", "b"}, busy)
		return "d"
	}))
	assert.False(t, b.Admit("fourth", "e", to("f")), "the pool is busy")
	assert.Equal(t, map[State]int{Moving: 2, Queued: 1}, b.Count())

	b.Report("first", Status{})
	assert.Equal(t, []types.UID{"second"}, woken)
	assert.True(t, b.Admit("second", "a", to("b")))
}

func TestARequestLapsesWhenThePodHasLeft(t *testing.T) {
	b := NewBoard(Limits{PerHost: 1, PerPool: 1})
	var told []string
	b.OnChange(func(_ types.UID, from string) { told = append(told, from) })
	b.Ask("p", Request{Cause: Gap, From: "a", To: "b"})
	b.Ask("p", Request{Cause: Drain, From: "a"})
	request, _ := b.Wanted("p", "a")
	assert.Equal(t, Drain, request.Cause)

	request, _ = b.Wanted("p", "b")
	assert.Zero(t, request)
	assert.Empty(t, b.Count())
	assert.Contains(t, told, "a")
}

func TestOnlyTheLastWithdrawalCallsAMoveOff(t *testing.T) {
	b := NewBoard(Limits{PerHost: 1, PerPool: 1})
	calledOff := func() bool { _, off := b.Wanted("p", "a"); return off }
	b.Report("p", Status{State: Moving, From: "a", To: "b"})
	b.Withdraw("p", Selector)
	assert.False(t, calledOff(), "a move of an earlier term goes on")

	b.Ask("p", Request{Cause: Gap, From: "a"})
	b.Ask("p", Request{Cause: Drain, From: "a"})
	b.Withdraw("p", Gap)
	assert.False(t, calledOff())
	b.Withdraw("p", Drain)
	assert.True(t, calledOff())
	b.Report("p", Status{State: Failed})
	assert.Empty(t, b.Count())
}

func TestAStalledMoveHoldsUpNoOther(t *testing.T) {
	b := NewBoard(Limits{PerHost: 1, PerPool: 1})
	require.True(t, b.Admit("first", "a", to("b")))
	b.Report("first", Status{State: Moving, From: "a", To: "b", Stalled: true})
	assert.True(t, b.Admit("second", "b", to("c")))
}
