package ledger

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/pool/placement"
)

func TestAMoveHoldsRoomOnItsTargetAndDrawsTheRouteOnlyOnceItRuns(t *testing.T) {
	l := newLedger(t, "10.0.0.0/16")
	source := report("p", 1)
	source.Address = "10.0.0.9"
	connect(l, "a", 1, source)
	target := connect(l, "b", 1)
	l.Record("p", placement.Placement{Host: "a", Generation: 1, Address: netip.MustParseAddr(source.Address)}, onePod.Resources)

	_, err := l.ReserveMove("p", onePod, "c")
	require.Error(t, err)
	to, err := l.ReserveMove("p", onePod, "")
	require.NoError(t, err)
	require.Equal(t, "b", to)
	l.RecordMove("p", placement.Move{From: "a", To: "b", Generation: 2}, onePod.Resources)
	_, err = l.Reserve("other", onePod)
	require.ErrorContains(t, err, "2 have too many pods")

	for version, state := range []hostv1.VMState{hostv1.VMState_VM_STATE_INCOMING, hostv1.VMState_VM_STATE_RUNNING} {
		arrived := &hostv1.PodReport{Uid: "p", Generation: 2, Version: uint64(version), Address: source.Address, VmState: state}
		target.Observe(&hostv1.WatchResponse{Capacity: capacity(2, 1, 2), Pods: []*hostv1.PodReport{arrived}})
		assert.Len(t, l.Peers()[1].GetPrefixes()[1:], version)
	}
	_, err = l.Reserve("other", onePod)
	require.NoError(t, err, "the pod counts once on its target")
	l.ReleaseMove("p")
	assert.Len(t, l.PodsOn("b"), 1)
}
