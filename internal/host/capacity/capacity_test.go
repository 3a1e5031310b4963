package capacity

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"pgregory.net/rapid"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

func TestOffer(t *testing.T) {
	machine := &podv1.Resources{MilliCpu: 8000, MemoryBytes: 16 << 30, DiskBytes: 100 << 30}
	policy := Policy{
		CPU:     Share{Reserve: 500, Overcommit: 4},
		Memory:  Share{Fixed: 4 << 30, Reserve: 1 << 30, Overcommit: 1.5},
		Disk:    Share{Reserve: 10 << 30, Overcommit: 1},
		MaxPods: 7,
	}
	offer, err := policy.Offer(machine)
	require.NoError(t, err)
	assert.True(t, proto.Equal(&podv1.Resources{MilliCpu: 7500, MemoryBytes: 4 << 30, DiskBytes: 90 << 30, Pods: 7}, offer.SetAside), offer.SetAside)
	assert.True(t, proto.Equal(&podv1.Resources{MilliCpu: 30000, MemoryBytes: 6 << 30, DiskBytes: 90 << 30, Pods: 7}, offer.Offered), offer.Offered)

	machine.DiskBytes = 8 << 30
	_, err = policy.Offer(machine)
	assert.EqualError(t, err, "the machine has 8192Mi of disk and 10240Mi is reserved, which leaves none for VMs: lower reserve-disk, or set disk")
}

func TestDetect(t *testing.T) {
	machine, err := Detect(t.TempDir())
	require.NoError(t, err)
	assert.GreaterOrEqual(t, machine.MilliCpu, int64(1000))
	assert.Greater(t, machine.MemoryBytes, int64(64<<20))
	assert.Positive(t, machine.DiskBytes)
}

func TestTheLedgerNeverGivesMoreThanItOffers(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		ledger := NewLedger(&podv1.Resources{MilliCpu: 100, MemoryBytes: 100, DiskBytes: 100, Pods: 4}, 0)
		amount := rapid.OneOf(rapid.Int64Range(0, 60), rapid.Int64Min(0))
		for i := range 30 {
			before := ledger.Capacity()
			if rapid.Bool().Draw(t, "release") {
				ledger.Release(fmt.Sprint(rapid.IntRange(0, i).Draw(t, "pod")))
			} else {
				charge := &podv1.Resources{MilliCpu: amount.Draw(t, "cpu"), MemoryBytes: amount.Draw(t, "memory"), DiskBytes: amount.Draw(t, "disk")}
				ledger.Admit(fmt.Sprint(i), Claim{Charge: charge, Address: fmt.Sprint(i)})
			}
			after := ledger.Capacity()
			used := after.Used
			require.LessOrEqual(t, max(used.MilliCpu, used.MemoryBytes, used.DiskBytes, 25*used.Pods), int64(100))
			require.GreaterOrEqual(t, min(used.MilliCpu, used.MemoryBytes, used.DiskBytes), int64(0))
			require.Equal(t, !proto.Equal(before.Used, used), after.Version > before.Version)
		}
	})
}
