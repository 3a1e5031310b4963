package host

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

func TestAdmissionRefusesWithAReason(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*podv1.Pod)
		reason hostv1.Refusal_Reason
	}{
		"cpu":              {func(p *podv1.Pod) { p.Machine.Charge.MilliCpu = 3001 }, hostv1.Refusal_REASON_NO_CPU},
		"memory":           {func(p *podv1.Pod) { p.Machine.Charge.MemoryBytes = 1 << 62 }, hostv1.Refusal_REASON_NO_MEMORY},
		"disk":             {func(p *podv1.Pod) { p.Machine.Charge.DiskBytes = 10 << 30 }, hostv1.Refusal_REASON_NO_DISK},
		"address":          {func(p *podv1.Pod) { p.Network.Address = "10.208.0.1" }, hostv1.Refusal_REASON_ADDRESS_IN_USE},
		"path in uid":      {func(p *podv1.Pod) { p.Uid = "../fence" }, hostv1.Refusal_REASON_INVALID},
		"path in name":     {func(p *podv1.Pod) { p.Name = "a/../b" }, hostv1.Refusal_REASON_INVALID},
		"path in a log's":  {func(p *podv1.Pod) { p.Containers[0].Name = ".." }, hostv1.Refusal_REASON_INVALID},
		"negative charge":  {func(p *podv1.Pod) { p.Machine.Charge.MilliCpu = -1 }, hostv1.Refusal_REASON_INVALID},
		"no machine":       {func(p *podv1.Pod) { p.Machine = nil }, hostv1.Refusal_REASON_INVALID},
		"no network":       {func(p *podv1.Pod) { p.Network = nil }, hostv1.Refusal_REASON_INVALID},
		"no image":         {func(p *podv1.Pod) { p.Containers[0].Image = nil }, hostv1.Refusal_REASON_INVALID},
		"a name used once": {func(p *podv1.Pod) { p.Containers = append(p.Containers, p.Containers[0]) }, hostv1.Refusal_REASON_INVALID},
	} {
		t.Run(name, func(t *testing.T) {
			withHost(t, func(t *testing.T, f *fixture) {
				f.ensure(testPod(1))
				pod := testPod(2)
				c.change(pod)
				refusal := f.refused(f.send(f.nextOrder(), 1, pod), c.reason)
				assert.EqualValues(t, 1, refusal.Capacity.Used.Pods)
				assert.Len(t, f.vms, 1)
			})
		})
	}
}

func TestARefusalOutlastsItsCauseAndARestart(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		for number := 1; number <= 3; number++ {
			f.ensure(testPod(number))
		}
		f.refused(f.send(f.nextOrder(), 1, testPod(4)), hostv1.Refusal_REASON_TOO_MANY_PODS)
		f.remove("uid-1")
		f.restart()
		f.refused(f.send(f.nextOrder(), 1, testPod(4)), hostv1.Refusal_REASON_TOO_MANY_PODS)
		require.NoError(t, f.send(f.nextOrder(), 2, testPod(4)), "a later placement is judged afresh")
	})
}

func TestAHostWithAProblemAdmitsNothingButStillStops(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(testPod(1))
		f.host.SetInfo(&hostv1.HostInfo{Problem: "KVM does not work"})
		assert.Equal(t, "KVM does not work", f.refused(f.send(f.nextOrder(), 1, testPod(2)), hostv1.Refusal_REASON_UNAVAILABLE).Message)
		f.ensure(stopping(testPod(1), time.Minute))
		f.requireAllFreed()
	})
}

func TestADeposedLeaderChangesNothing(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(testPod(1))
		ended := make(chan error, 1)
		go func() {
			ended <- f.host.Watch(&hostv1.WatchRequest{Epoch: 1}, newPipe[hostv1.WatchRequest, hostv1.WatchResponse](t.Context()))
		}()
		f.settle()
		require.NoError(t, f.send(&hostv1.Order{Epoch: 5}, 1, testPod(1)))
		f.refused(<-ended, hostv1.Refusal_REASON_STALE_EPOCH)

		f.restart()
		assert.EqualValues(t, 5, f.refused(f.send(f.nextOrder(), 1, testPod(2)), hostv1.Refusal_REASON_STALE_EPOCH).HighestEpoch)
		f.refused(f.tryRemove("uid-1", 1), hostv1.Refusal_REASON_STALE_EPOCH)
		_, err := f.host.SetRoutes(t.Context(), &hostv1.SetRoutesRequest{Order: f.nextOrder(), Routes: &hostv1.Routes{}})
		f.refused(err, hostv1.Refusal_REASON_STALE_EPOCH)
		assert.Len(t, f.vms, 1)
		assert.Nil(t, f.routes)
	})
}

func TestAnOrderFromBeforeAWatchAdmitsNoPodAfterIt(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		late := f.nextOrder()
		go func() {
			request := &hostv1.WatchRequest{Epoch: late.Epoch, Sequence: late.Sequence}
			_ = f.host.Watch(request, newPipe[hostv1.WatchRequest, hostv1.WatchResponse](t.Context()))
		}()
		f.settle()
		require.ErrorIs(t, f.send(late, 1, testPod(1)), errTooOld)
		assert.Empty(t, f.vms)
		f.ensure(testPod(1))
	})
}

func TestALateOrderUndoesNothing(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		late, newer := f.nextOrder(), testPod(1)
		newer.Network.Hostname = "newer"
		f.ensure(newer)
		f.restart()
		require.NoError(t, f.send(late, 1, testPod(1)))
		assert.Equal(t, "newer", f.vms["uid-1"].sync.Pod.Network.Hostname)

		for vni, order := range []*hostv1.Order{f.nextOrder(), late} {
			_, err := f.host.SetRoutes(t.Context(), &hostv1.SetRoutesRequest{Order: order, Routes: &hostv1.Routes{Vni: uint32(vni)}})
			require.NoError(t, err)
		}
		assert.Zero(t, f.routes.Vni)
	})
}

func TestARemovedPlacementNeverStarts(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		late := f.nextOrder()
		f.remove("uid-1")
		f.restart()
		f.refused(f.send(late, 1, testPod(1)), hostv1.Refusal_REASON_STALE_PLACEMENT)

		f.pass(tombstoneAge + 2*sweepInterval)
		tombstones, err := f.host.records.Tombstones()
		require.NoError(t, err)
		assert.Empty(t, tombstones)
		f.restart()
		assert.Equal(t, codes.Aborted, status.Code(f.send(late, 1, testPod(1))))
		assert.Empty(t, f.vms)
		f.ensure(testPod(2))
	})
}

func TestPlacementsAreToldApart(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		require.NoError(t, f.send(f.nextOrder(), 2, testPod(1)))
		f.refused(f.send(f.nextOrder(), 1, testPod(1)), hostv1.Refusal_REASON_STALE_PLACEMENT)
		f.remove("uid-1")
		require.NoError(t, f.send(f.nextOrder(), 3, testPod(1)))
		assert.Equal(t, 1, f.boots["uid-1"], "the same address keeps its VM")

		moved := testPod(1)
		moved.Network.Address = "10.208.0.99"
		require.NoError(t, f.send(f.nextOrder(), 4, moved))
		assert.Equal(t, 2, f.boots["uid-1"])
		assert.Len(t, f.taps, 1)
		assert.Equal(t, "10.208.0.99", f.report("uid-1").Address)
	})
}

func TestAStopIsNeverTakenBackOrBlocked(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(testPod(1))
		f.change(func() { f.vms["uid-1"].ignoresStop = true })
		f.ensure(stopping(&podv1.Pod{Uid: "uid-1"}, time.Minute))
		f.ensure(testPod(1))
		f.ensure(stopping(testPod(1), time.Hour))
		assert.True(t, f.report("uid-1").Stopping)
		assert.Equal(t, time.Minute, f.vms["uid-1"].sync.Pod.Stop.GracePeriod.AsDuration())
	})
}

func TestAStopForAnUnknownPodTakesNothingFromAnother(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(testPod(1))
		stranger := stopping(testPod(2), time.Minute)
		stranger.Network.Address = "10.208.0.1"
		f.ensure(stranger)
		f.restart()
		f.requireState("uid-2", gone, podv1.Phase_PHASE_FAILED)
		f.remove("uid-2")
		assert.Len(t, f.taps, 1)
		assert.Equal(t, map[string]int{"uid-1": 1}, f.boots)
	})
}

func TestVersionsRiseAcrossRestarts(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(testPod(1))
		report, capacity := f.report("uid-1").Version, f.host.Capacity().Version
		f.restart()
		assert.Greater(t, f.report("uid-1").Version, report)
		assert.Greater(t, f.host.Capacity().Version, capacity)
	})
}

func TestADamagedRecordIsLeftAloneAndHarmsNoOther(t *testing.T) {
	for _, c := range []struct {
		file  string
		newer bool
	}{{"desired", false}, {"progress", false}, {"desired", true}, {"progress", true}} {
		withHost(t, func(t *testing.T, f *fixture) {
			f.ensure(testPod(1))
			f.ensure(testPod(2))
			f.kill()
			path := filepath.Join(f.dir, "state/pods/uid-1", c.file)
			content, err := os.ReadFile(path)
			require.NoError(t, err)
			if content = content[:len(content)-9]; c.newer {
				content = bytes.Replace(content, []byte("vmpool-record 1"), []byte("vmpool-record 2"), 1)
			}
			require.NoError(t, os.WriteFile(path, content, 0o600))
			f.start()

			f.requireState("uid-2", running, podv1.Phase_PHASE_RUNNING)
			assert.Equal(t, down, f.report("uid-1").VmState)
			assert.Equal(t, "pod-1", f.report("uid-1").Name)
			assert.EqualValues(t, 2, f.host.Capacity().Used.Pods)
			assert.Contains(t, f.events(), "RecordDamaged")
			assert.Equal(t, codes.DataLoss, status.Code(f.send(f.nextOrder(), 1, testPod(1))))
			assert.False(t, f.vms["uid-1"].dead)

			if err := f.tryRemove("uid-1", 1); c.newer {
				assert.Equal(t, codes.DataLoss, status.Code(err))
			} else {
				require.NoError(t, err)
				assert.Nil(t, f.vms["uid-1"])
				kept, _ := filepath.Glob(filepath.Join(f.dir, "state/damaged/*", c.file))
				require.Len(t, kept, 1)
				path = kept[0]
			}
			after, err := os.ReadFile(path)
			require.NoError(t, err)
			assert.Equal(t, content, after)
		})
	}
}
