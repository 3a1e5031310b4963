package hosts

import (
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/pool/addresses"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/moves"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/scheduler"
)

func TestARequestedMoveIsForOnePlacement(t *testing.T) {
	span, err := addresses.NewRange(netip.MustParsePrefix("10.0.0.0/16"), 24)
	require.NoError(t, err)
	k := &Keeper{notes: map[string]notes{}, Config: Config{
		Ledger: ledger.New(ledger.Config{Range: span, Now: time.Now}), Moves: moves.NewBoard(moves.Limits{}),
	}}
	place := func(host string, generation uint64) {
		k.Ledger.Record("p", placement.Placement{Host: host, Generation: generation, Address: netip.MustParseAddr("10.0.0.2")}, scheduler.Resources{})
	}
	ask := func(name string, requests map[string]v1alpha1.MoveRequest) {
		host := &v1alpha1.VMHost{Spec: v1alpha1.VMHostSpec{Moves: requests}}
		host.Name = name
		k.askForMoves(host)
	}
	wanted := func(host string) moves.Request {
		request, _ := k.Moves.Wanted("p", host)
		return request
	}
	first := map[string]v1alpha1.MoveRequest{"p": {Generation: 1, To: "b"}, "unknown": {Generation: 1}}

	place("a", 1)
	ask("a", first)
	assert.Equal(t, moves.Request{Cause: moves.Operator, From: "a", To: "b"}, wanted("a"))
	ask("a", nil)
	assert.Zero(t, wanted("a"), "it is withdrawn")

	ask("a", first)
	place("b", 2)
	ask("b", map[string]v1alpha1.MoveRequest{"p": {Generation: 2}})
	ask("a", first)
	assert.Equal(t, moves.Request{Cause: moves.Operator, From: "b"}, wanted("b"), "the old host leaves the new one's request alone")

	place("a", 3)
	ask("a", first)
	assert.Zero(t, wanted("a"), "a request that was left behind does not move the pod again")
	assert.Empty(t, k.Moves.Count())
}
