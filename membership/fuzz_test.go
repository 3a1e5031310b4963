package membership

import (
	"testing"

	"github.com/hashicorp/memberlist"
	"github.com/stretchr/testify/require"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// FuzzGossipRecord checks that a record is ignored whole, or is one that a member could have written.
func FuzzGossipRecord(f *testing.F) {
	for _, pods := range []int64{1, -1} {
		capacity := &hostv1.Capacity{Version: 1, Offered: &podv1.Resources{Pods: pods}, Used: &podv1.Resources{MilliCpu: 1}}
		seed, err := encode(Record{Role: RoleHost, Labels: map[string]string{"a": "b"}, Capacity: capacity}, true)
		require.NoError(f, err)
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		// Encoding may double a map's entry that leaves out its key and value.
		record, leaving, err := decode(data[:min(len(data), memberlist.MetaMaxSize/2)])
		if err != nil {
			require.Zero(t, record)
			require.False(t, leaving)
			return
		}
		for _, amount := range []*podv1.Resources{record.Capacity.GetOffered(), record.Capacity.GetUsed()} {
			require.GreaterOrEqual(t, min(amount.GetMilliCpu(), amount.GetMemoryBytes(), amount.GetDiskBytes(), amount.GetPods()), int64(0))
		}
		encoded, err := encode(record, leaving)
		require.NoError(t, err)
		again, stillLeaving, err := decode(encoded)
		require.NoError(t, err)
		reencoded, err := encode(again, stillLeaving)
		require.NoError(t, err)
		require.Equal(t, encoded, reencoded)
	})
}
