package ledger

import (
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/types"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/pool/addresses"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/scheduler"
)

func TestALeaseOpensItsHostAndWakesItsPods(t *testing.T) {
	podRange, err := addresses.NewRange(netip.MustParsePrefix("10.0.0.0/16"), 24)
	require.NoError(t, err)
	l := New(Config{Range: podRange, Now: time.Now, Leased: true})
	l.SetHosts(map[string]HostSpec{"a": {}})
	session := l.Begin("a")
	assert.False(t, l.Host("a").Empty(), "it has not said so")
	session.Observe(&hostv1.WatchResponse{InventoryComplete: true, Pods: []*hostv1.PodReport{{Uid: "orphan"}}})
	session.Routed(nil)
	l.Record("placed", placement.Placement{Host: "a", Generation: 1, Address: netip.MustParseAddr("10.0.0.9")}, scheduler.Resources{})
	var woken []types.UID
	l.Listen(Listener{Pod: func(uid types.UID) { woken = append(woken, uid) }})

	assert.Equal(t, LeasePending, l.Host("a").Obstacle)
	l.SetLease("a", Lease{Reason: "KeeperUnreachable"})
	assert.Equal(t, NoLease, l.Host("a").Obstacle)
	l.SetLease("a", Lease{Open: true})
	assert.Empty(t, l.Host("a").Obstacle)
	assert.Empty(t, woken)

	l.SetLease("a", Lease{Silent: true, GivenUp: true})
	assert.Equal(t, NoLease, l.Host("a").Obstacle)
	assert.ElementsMatch(t, []types.UID{"orphan", "placed"}, woken)
	assert.True(t, l.Pod("placed", "a").Lease.GivenUp)

	l.Release("placed")
	assert.False(t, l.Host("a").Empty())
	session.Removed("orphan", 0, nil)
	assert.True(t, l.Host("a").Empty())
}
