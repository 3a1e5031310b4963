package host

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/snapshot"
)

// held returns the snapshots in the host's inventory.
func (f *fixture) held() map[string]*hostv1.SnapshotReport {
	held := map[string]*hostv1.SnapshotReport{}
	ctx, cancel := context.WithCancel(f.t.Context())
	defer cancel()
	_ = f.host.feed.Watch(ctx, func(page *hostv1.WatchResponse) error {
		for _, report := range page.Snapshots {
			held[report.Name.Id] = report
		}
		if page.InventoryComplete {
			cancel()
		}
		return nil
	})
	return held
}

func (f *fixture) capture(order *hostv1.Order, uid, id string) (*hostv1.SnapshotReport, error) {
	reply, err := f.host.CapturePod(f.t.Context(), &hostv1.CapturePodRequest{Order: order, Uid: uid, Generation: 1, Save: saveAs(id)})
	return reply.GetSnapshot(), err
}

func (f *fixture) hold(order *hostv1.Order, name *hostv1.SnapshotName, source *snapshotv1.Source) (*hostv1.HoldSnapshotResponse, error) {
	return f.host.HoldSnapshot(f.t.Context(), &hostv1.HoldSnapshotRequest{Order: order, Name: name, Source: source})
}

func (f *fixture) mustHold(id, manifest string) *hostv1.HoldSnapshotResponse {
	f.t.Helper()
	reply, err := f.hold(f.nextOrder(), nameOf(id), sourceOf(manifest))
	require.NoError(f.t, err)
	return reply
}

func (f *fixture) drop(order *hostv1.Order, id string) error {
	_, err := f.host.DropSnapshot(f.t.Context(), &hostv1.DropSnapshotRequest{Order: order, Id: id})
	return err
}

func (f *fixture) push(id string) {
	f.t.Helper()
	_, err := f.host.PushSnapshot(f.t.Context(), &hostv1.PushSnapshotRequest{Order: f.nextOrder(), Id: id, Artifact: &snapshotv1.Artifact{}})
	require.NoError(f.t, err)
}

func TestACopyIsReportedKeptAndCollected(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		manifest, _ := f.sleeper()
		assert.Positive(t, f.mustHold("s1", manifest).FetchedBytes)
		assert.Zero(t, f.mustHold("s1", manifest).FetchedBytes)
		assert.Zero(t, f.mustHold("twin", manifest).FetchedBytes)
		f.restart()
		assert.Len(t, f.held(), 2)

		watch := newPipe[hostv1.WatchRequest, hostv1.WatchResponse](t.Context())
		go func() { _ = f.host.Watch(&hostv1.WatchRequest{Epoch: 1}, watch) }()
		<-watch.sent
		require.NoError(t, f.drop(f.nextOrder(), "twin"))
		assert.Equal(t, []string{"twin"}, (<-watch.sent).RemovedSnapshotIds)
		f.pass(2 * time.Second)
		tail := int64(1)
		text, err := f.readLog(&hostv1.ReadLogRequest{SnapshotId: "s1", Container: "main", Run: 1, TailLines: &tail})
		require.NoError(t, err)
		assert.Equal(t, "run 1\n", text)
		for _, request := range []*hostv1.ReadLogRequest{{SnapshotId: "s1", Container: "main", Run: 2}, {SnapshotId: "twin", Container: "main"}} {
			_, err = f.readLog(request)
			assert.Equal(t, codes.NotFound, status.Code(err))
		}

		require.NoError(t, f.drop(f.nextOrder(), "s1"))
		f.pass(2 * time.Second)
		assert.Zero(t, f.process.store.Stats().Chunks)
		_, err = f.host.PushSnapshot(t.Context(), &hostv1.PushSnapshotRequest{Order: f.nextOrder(), Id: "s1", Artifact: &snapshotv1.Artifact{}})
		assert.Equal(t, codes.NotFound, status.Code(err))
	})
}

func TestALateHoldOrDropChangesNothing(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		manifest, _ := f.sleeper()
		f.mustHold("s1", manifest)
		lateDrop := f.nextOrder()
		f.mustHold("s1", manifest)
		f.restart()
		require.NoError(t, f.drop(lateDrop, "s1"))
		assert.Contains(t, f.held(), "s1")

		lateHold := f.nextOrder()
		require.NoError(t, f.drop(f.nextOrder(), "s1"))
		f.restart()
		_, err := f.hold(lateHold, nameOf("s1"), sourceOf(manifest))
		f.refused(err, hostv1.Refusal_REASON_STALE_PLACEMENT)

		f.pass(7 * time.Hour)
		assert.NoFileExists(t, filepath.Join(f.dir, "state/snapshots/s1"))
		_, err = f.hold(lateHold, nameOf("s1"), sourceOf(manifest))
		assert.Equal(t, codes.Aborted, status.Code(err))
		assert.Empty(t, f.held())

		deposed := f.nextOrder()
		f.order.Epoch++
		f.mustHold("s1", manifest)
		f.refused(f.drop(deposed, "s1"), hostv1.Refusal_REASON_STALE_EPOCH)
	})
}

func TestATransferOutlivesItsCallerButNotADropAndHoldsUpNoNewLeader(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		manifest, _ := f.sleeper()
		f.change(func() { f.slowFetch = true })
		for _, id := range []string{"kept", "dropped"} {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			_, err := f.host.HoldSnapshot(ctx, &hostv1.HoldSnapshotRequest{Order: f.nextOrder(), Name: nameOf(id), Source: sourceOf(manifest)})
			cancel()
			require.Error(t, err)
		}
		f.order.Epoch++
		require.NoError(t, f.drop(f.nextOrder(), "dropped"))
		f.change(func() { f.slowFetch = false })
		assert.Contains(t, f.held(), "kept")
		assert.Len(t, f.held(), 1)
	})
}

func TestAHoldThatIsWrongOrHasNoRoomIsRefused(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		manifest, _ := f.sleeper()
		artifact := &snapshotv1.Source{Artifact: &snapshotv1.Artifact{Reference: manifest}}
		_, err := f.hold(f.nextOrder(), &hostv1.SnapshotName{Id: "s2", Namespace: "other"}, artifact)
		assert.Contains(t, f.refused(err, hostv1.Refusal_REASON_INVALID).Message, "namespace")
		f.pass(2 * time.Second)
		assert.Zero(t, f.process.store.Stats().Chunks)

		f.change(func() { f.freeBytes = 1 << 20 })
		_, err = f.hold(f.nextOrder(), nameOf("s2"), artifact)
		f.refused(err, hostv1.Refusal_REASON_NO_DISK)
		f.change(func() { f.freeBytes = 1 << 30 })
		reply, err := f.hold(f.nextOrder(), nameOf("s2"), artifact)
		require.NoError(t, err)
		assert.Equal(t, manifest, reply.Snapshot.Manifest)

		for _, source := range []*snapshotv1.Source{nil, sourceOf("latest"), sourceOf(snapshot.Sum(nil).String())} {
			_, err = f.hold(f.nextOrder(), nameOf("s2"), source)
			f.refused(err, hostv1.Refusal_REASON_INVALID)
		}
		f.refused(f.drop(f.nextOrder(), "../fence"), hostv1.Refusal_REASON_INVALID)
	})
}

func TestDamageIsFoundReportedAndMended(t *testing.T) {
	for name, find := range map[string]func(*fixture){
		"scrub": func(f *fixture) { f.pass(62 * time.Minute) },
		"read": func(f *fixture) {
			_, err := f.readLog(&hostv1.ReadLogRequest{SnapshotId: "s1", Container: "main"})
			require.Error(f.t, err)
			f.pass(2 * time.Second)
		},
	} {
		withHost(t, func(t *testing.T, f *fixture) {
			manifest, _ := f.sleeper()
			f.mustHold("s1", manifest)
			f.flipBits()
			find(f)
			assert.NotEmpty(t, f.held()["s1"].Damage, name)
			f.restart()
			require.NoError(t, testutil.GatherAndCompare(f.registry, strings.NewReader(`
# HELP vmpool_host_snapshots Snapshots that the host holds, by the state of its copy.
# TYPE vmpool_host_snapshots gauge
vmpool_host_snapshots{state="damaged"} 1
vmpool_host_snapshots{state="unreadable"} 0
vmpool_host_snapshots{state="whole"} 0
`), "vmpool_host_snapshots"))

			repeated, err := f.capture(f.nextOrder(), "uid-1", "s1")
			require.NoError(t, err)
			assert.NotEmpty(t, repeated.Damage)

			assert.Empty(t, f.mustHold("s1", manifest).Snapshot.Damage)
			f.settle()
			assert.Empty(t, f.held()["s1"].Damage)
			digest, err := snapshot.ParseDigest(manifest)
			require.NoError(t, err)
			assert.NoError(t, f.process.store.Verify(t.Context(), digest))
		})
	}
}

func TestOnlyASnapshotWithoutAnyRecordIsCollected(t *testing.T) {
	for outcome, harm := range map[string]func(state string) error{
		"held":      func(state string) error { return os.Remove(state + "/store/pins/snapshot-s1") },
		"kept":      func(state string) error { return os.Truncate(state+"/snapshots/s1", 30) },
		"collected": func(state string) error { return os.Remove(state + "/snapshots/s1") },
	} {
		withHost(t, func(t *testing.T, f *fixture) {
			manifest, _ := f.sleeper()
			f.mustHold("s1", manifest)
			f.kill()
			require.NoError(t, harm(filepath.Join(f.dir, "state")))
			f.start()
			assert.Equal(t, outcome == "collected", len(f.held()) == 0, outcome)
			assert.Equal(t, outcome == "collected", f.mustHold("s1", manifest).FetchedBytes > 0, outcome)
		})
	}
}

func TestACopyWithACorruptRecordIsReportedSoThatItIsMendedOrDropped(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		manifest, _ := f.sleeper()
		ids := []string{"mended", "dropped", "dropped-before"}
		for _, id := range ids {
			f.mustHold(id, manifest)
		}
		require.NoError(t, f.drop(f.nextOrder(), "dropped-before"))
		f.kill()
		for _, id := range ids {
			require.NoError(t, os.Truncate(filepath.Join(f.dir, "state/snapshots", id), 0))
		}
		f.start()
		require.Len(t, f.held(), 2)
		assert.Contains(t, f.held()["mended"].GetDamage(), "corrupt record")
		assert.Equal(t, manifest, f.held()["mended"].GetManifest())

		f.mustHold("mended", manifest)
		require.NoError(t, f.drop(f.nextOrder(), "dropped"))
		require.Len(t, f.held(), 1)
		assert.Empty(t, f.held()["mended"].GetDamage())
		assert.NoFileExists(t, filepath.Join(f.dir, "state/store/pins/snapshot-dropped"))
		f.pass(7 * time.Hour)
		assert.NoFileExists(t, filepath.Join(f.dir, "state/snapshots/dropped-before"))
	})
}

func TestADamagedCacheDoesNotStopCollection(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		manifest, _ := f.sleeper()
		f.mustHold("s1", manifest)
		f.kill()
		require.NoError(t, os.WriteFile(filepath.Join(f.dir, "state/store/pins/image-1"), []byte("noise"), 0o600))
		f.start()
		require.NoError(t, f.drop(f.nextOrder(), "s1"))
		f.pass(2 * time.Second)
		assert.Zero(t, f.process.store.Stats().Chunks)
	})
}

func TestTheStoreAndPodsNeverCountOnTheSameDisk(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		manifest, _ := f.sleeper()
		f.diskReserve = 0
		f.restart()
		wholeDisk := func(number int) *podv1.Pod {
			pod := testPod(number)
			pod.Machine.Charge.DiskBytes = 10 << 30
			return pod
		}
		f.ensure(wholeDisk(2))
		_, err := f.hold(f.nextOrder(), nameOf("s1"), sourceOf(manifest))
		assert.Contains(t, f.refused(err, hostv1.Refusal_REASON_NO_DISK).Message, "promised to pods")

		f.remove("uid-2")
		f.mustHold("s1", manifest)
		f.refused(f.send(f.nextOrder(), 1, wholeDisk(3)), hostv1.Refusal_REASON_NO_DISK)
		require.NoError(t, f.drop(f.nextOrder(), "s1"))
		f.pass(time.Minute)
		assert.EqualValues(t, 10<<30, f.host.Capacity().Offered.DiskBytes)
	})
}
