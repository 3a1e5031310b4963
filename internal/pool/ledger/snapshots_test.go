package ledger

import (
	"errors"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/pool/addresses"
)

func TestSnapshotsCountOnlyWithAWholeInventoryAndStayWhileAHostIsSilent(t *testing.T) {
	podRange, err := addresses.NewRange(netip.MustParsePrefix("10.0.0.0/16"), 24)
	require.NoError(t, err)
	l := New(Config{Range: podRange, Now: time.Now})
	l.SetHosts(map[string]HostSpec{"a": {}})
	page := func(id string, last bool) *hostv1.WatchResponse {
		report := &hostv1.SnapshotReport{Name: &hostv1.SnapshotName{Id: id}, Manifest: "m", StoredBytes: 10}
		return &hostv1.WatchResponse{Snapshots: []*hostv1.SnapshotReport{report}, InventoryComplete: last}
	}
	session := l.Begin("a")
	session.Observe(page("one", false))
	assert.Empty(t, l.SnapshotIDs())
	assert.False(t, l.Snapshot("one", "").Stores[0].Heard)
	session.Observe(page("two", true))
	assert.EqualValues(t, 20, l.Host("a").SnapshotBytes)
	assert.Equal(t, "two", l.Snapshot("one", "m").Twins["a"].GetName().GetId())

	session.End(errors.New("gone"))
	held := l.Snapshot("one", "")
	assert.Contains(t, held.Copies, "a")
	assert.False(t, held.Stores[0].Known)
	l.Begin("a").End(errors.New("still gone"))
	assert.Equal(t, held.Stores, l.Snapshot("one", "").Stores, "a failed attempt does not restart the wait")

	l.Begin("a").Observe(page("two", true))
	assert.Equal(t, []string{"two"}, l.SnapshotsOn("a"))
	l.RemoveHost("a")
	assert.Empty(t, l.SnapshotIDs())
	assert.Empty(t, l.Snapshot("one", "m").Twins)
}
