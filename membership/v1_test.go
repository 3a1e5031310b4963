package membership

import (
	"os"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/testing/protocmp"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

var v1Record = Record{
	Role: RoleHost, Architecture: "amd64", Labels: map[string]string{"zone": "a"},
	Capacity: &hostv1.Capacity{Version: 9, Offered: &podv1.Resources{MilliCpu: 4000, MemoryBytes: 4 << 30, DiskBytes: 1 << 40, Pods: 250}, Used: &podv1.Resources{Pods: 1}},
}

func TestARecordOfVersion1OpensWhole(t *testing.T) {
	encoded, err := os.ReadFile("testdata/v1/record")
	require.NoError(t, err)
	// Gossip only advises, so a field that a later release adds is passed over.
	for _, added := range [][]byte{nil, {15 << 3, 1}} {
		record, leaving, err := decode(append(encoded, added...))
		require.NoError(t, err)
		assert.True(t, leaving)
		assert.Empty(t, cmp.Diff(v1Record, record, protocmp.Transform()))
	}
}
