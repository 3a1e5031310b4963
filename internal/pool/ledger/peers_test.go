package ledger

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/vmpool/vmpool/internal/pool/placement"
)

func TestNoRoutesAreWorkedOutBeforeThereAreHosts(t *testing.T) {
	l := newLedger(t, "10.0.0.0/16")
	l.Record("p", placement.Placement{Host: "a", Generation: 1, Address: netip.MustParseAddr("10.0.3.1")}, onePod.Resources)
	assert.Zero(t, testing.AllocsPerRun(1, func() { l.Peers() }))

	l.SetHosts(map[string]HostSpec{"a": {Address: hostSpec.Address, Block: netip.MustParsePrefix("10.0.3.0/24")}})
	assert.Equal(t, []string{"10.0.3.0/24"}, l.Peers()[0].GetPrefixes())
}
