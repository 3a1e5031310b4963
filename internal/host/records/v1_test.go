package records

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/testing/protocmp"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
)

// What testdata/v1 holds. Every field is set, whether or not a real pod could have them all.
var (
	v1Order  = Order{Epoch: 7, Sequence: 12}
	v1Time   = time.Date(2026, 1, 2, 3, 4, 5, 6, time.UTC)
	v1Status = &podv1.Status{Phase: podv1.Phase_PHASE_RUNNING, Containers: []*podv1.ContainerStatus{{Name: "main", RestartCount: 2}}}
	v1Name   = &hostv1.SnapshotName{Id: "s-1", OwnerKind: hostv1.SnapshotName_OWNER_KIND_POD, Namespace: "team", OwnerName: "web", OwnerUid: "uid-1"}
	v1MoveTo = &hostv1.MoveTo{Target: &snapshotv1.PeerAddress{Host: "b", Address: "192.0.2.2:7443"}, Generation: 4}
	v1Fence  = Fence{Epoch: 7, Floor: Order{Epoch: 5, Sequence: 9}, Incarnation: 1767323045}
	v1Pod    = Pod{
		UID: "uid-1",
		Desired: Desired{
			Order: v1Order, Generation: 3,
			Pod:      WireOf(&podv1.Pod{Uid: "uid-1", Namespace: "team", Name: "web", Containers: []*podv1.Container{{Name: "main"}}}),
			Suspend:  new(WireOf(&hostv1.Save{Name: v1Name})),
			Restore:  &Restore{Manifest: "sha256:aa", Fork: true, Held: true},
			MoveTo:   new(WireOf(v1MoveTo)),
			Incoming: &Incoming{Host: "a", Generation: 2, Proven: true},
		},
		Progress: Progress{
			Report:  WireOf(&hostv1.PodReport{Uid: "uid-1", Generation: 3, VmState: hostv1.VMState_VM_STATE_RUNNING, Status: v1Status}),
			Started: true, Crashed: true, Restored: true, Prepared: true, Arrived: true, Thawing: true, Finished: true,
			Images: map[string]Image{"main": {
				Reference: "web:1", Name: "docker.io/library/web:1", ID: "docker.io/library/web@sha256:bb", DiskPath: "/images/disks/sha256-cc.ext4",
				Filesystem: "ext4", Config: WireOf(&guestv1.ImageConfig{Entrypoint: []string{"web"}}), Run: 2,
			}},
		},
		Suspension: Suspension{ID: "s-1", Paused: true, Status: WireOf(v1Status), Manifest: "sha256:dd", Failure: "no room"},
		Departure:  Departure{Generation: 3, To: WireOf(v1MoveTo), HandedOver: true},
	}
	v1Tombstone = Tombstone{Generation: 2, Finished: true, Reason: hostv1.Refusal_REASON_NO_CPU, Message: "no CPU", Order: v1Order, Written: v1Time}
	v1Snapshot  = Snapshot{Order: v1Order, Dropped: true, Report: WireOf(&hostv1.SnapshotReport{Name: v1Name, Manifest: "sha256:dd"}), Checked: v1Time}
)

func copyOfV1(t *testing.T) string {
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, os.DirFS("testdata/v1")))
	return dir
}

func TestRecordsOfVersion1OpenWhole(t *testing.T) {
	s, err := Open(copyOfV1(t))
	require.NoError(t, err)
	defer s.Close()
	same := func(want, got any, err error) {
		t.Helper()
		require.NoError(t, err)
		assert.Empty(t, cmp.Diff(want, got, protocmp.Transform()))
	}
	fence, err := s.Fence()
	same(v1Fence, fence, err)
	pods, err := s.Pods()
	same([]Pod{v1Pod}, pods, err)
	tombstone, err := s.Tombstone("uid-2")
	same(v1Tombstone, tombstone, err)
	snapshot, err := s.Snapshot("s-1")
	same(v1Snapshot, snapshot, err)
}

func TestANewerHostdsDirectoryIsNotOpened(t *testing.T) {
	dir := copyOfV1(t)
	newer, unfinished := []byte("vmpool-record 2 anything"), filepath.Join(dir, "pods/uid-1/.desired.tmp1")
	require.NoError(t, os.WriteFile(filepath.Join(dir, "fence"), newer, 0o600))
	require.NoError(t, os.WriteFile(unfinished, nil, 0o600))

	_, err := Open(dir)
	require.ErrorIs(t, err, ErrNewer)
	assert.ErrorContains(t, err, "go back to the newer hostd")
	assert.False(t, InUse(dir))
	assert.FileExists(t, unfinished)
	kept, err := os.ReadFile(filepath.Join(dir, "fence"))
	require.NoError(t, err)
	assert.True(t, bytes.Equal(newer, kept))
}
