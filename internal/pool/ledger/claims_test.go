package ledger

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAWokenPodsAddressFollowsItPastAVMThatLingers(t *testing.T) {
	l := newLedger(t, "10.0.0.0/16")
	paused := report("p", 1)
	paused.Address = "10.0.0.9"
	connect(l, "a", 1, paused)
	connect(l, "b", 1)
	routedToB := func() []string { return l.Peers()[1].GetPrefixes()[1:] }

	l.KeepAddress("p", netip.MustParseAddr(paused.Address))
	assert.Empty(t, routedToB())
	woken, err := l.Reserve("p", onePod)
	require.NoError(t, err)
	assert.Equal(t, paused.Address, woken.Address.String())
	assert.False(t, l.Pod("p", "b").Contested)
	assert.Equal(t, []string{"10.0.0.9/32"}, routedToB())

	l.Release("p")
	l.RemoveHost("a")
	held, exceptions, _ := l.Addresses()
	assert.Equal(t, []int{1, 0}, []int{held, exceptions})
	l.ForgetAddress("p")
	held, _, _ = l.Addresses()
	assert.Zero(t, held)
}
