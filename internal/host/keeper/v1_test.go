package keeper

import (
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// v1Record is what testdata/v1 holds, without the zeros that pad each copy.
var v1Record = record{
	Sequence: 1, Epoch: 7, Informed: true, Denials: []denial{{Host: "host-3", Serial: 1767323000}},
	Deadline: deadline{Serial: 1767323045, BootID: "boot-1", SinceBoot: time.Hour},
	Terms: terms{Serial: 1767323045, Duration: 20 * time.Second, Witnesses: []witness{
		{Name: "host-2", Address: netip.MustParseAddrPort("192.0.2.2:7446"), KeyFingerprint: "sha256:bb"},
	}},
}

func TestARecordOfVersion1OpensWhole(t *testing.T) {
	s, loaded, err := load(layoutOf("testdata/v1"), "boot-1")
	require.NoError(t, err)
	require.NoError(t, s.damage)
	renewed := v1Record
	renewed.Deadline.SinceBoot = 2 * time.Hour
	assert.Equal(t, renewed, loaded)
}
