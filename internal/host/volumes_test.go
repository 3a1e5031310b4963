package host

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

func (f *fixture) keepVolumes() {
	f.keepsVolumes = true
	f.restart()
}

// withClaim returns the order that admits a pod with a blank volume of 1 MiB.
func (f *fixture) withClaim(number int, serial uint64) *hostv1.EnsurePodRequest {
	pod := testPod(number)
	pod.Volumes = []*podv1.Volume{{Name: "data", Source: &podv1.Volume_Claim{Claim: &podv1.Claim{Block: true}}}}
	return &hostv1.EnsurePodRequest{Generation: serial, Pod: pod, Volumes: []*hostv1.VolumeUse{{
		Id: "pvc-1", Serial: serial, SizeBytes: 1 << 20, Store: f.host.config.Workers.Volumes.ID(),
		Start: &hostv1.VolumeUse_Blank_{Blank: &hostv1.VolumeUse_Blank{Block: true}},
	}}}
}

func (f *fixture) closeVolume(serial uint64) *hostv1.CloseVolumeResponse {
	f.t.Helper()
	reply, err := f.host.CloseVolume(f.t.Context(), &hostv1.CloseVolumeRequest{Order: f.nextOrder(), Id: "pvc-1", Serial: serial})
	require.NoError(f.t, err)
	return reply
}

func TestAVolumeIsItsPodsAcrossRestartsUntilTheVMIsGone(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.keepVolumes()
		order := f.withClaim(1, 1)
		require.NoError(t, f.request(order))
		f.requireState("uid-1", running, podv1.Phase_PHASE_RUNNING)
		assert.EqualValues(t, 10<<30-1<<20, f.host.Capacity().Offered.DiskBytes)

		// The leader names the uses only until they have begun.
		order.Volumes = nil
		require.NoError(t, f.request(order))
		f.restart()
		assert.True(t, f.closeVolume(1).InUse)
		f.remove("uid-1")
		reply := f.closeVolume(1)
		assert.False(t, reply.InUse)
		assert.EqualValues(t, 1, reply.Serial)

		_, err := f.host.DropVolume(t.Context(), &hostv1.DropVolumeRequest{Order: &hostv1.Order{}, Id: "pvc-1", Serial: 1})
		f.refused(err, hostv1.Refusal_REASON_STALE_EPOCH)
		_, err = f.host.DropVolume(t.Context(), &hostv1.DropVolumeRequest{Order: f.nextOrder(), Id: "pvc-1", Serial: 1})
		require.NoError(t, err)
		assert.EqualValues(t, 10<<30, f.host.Capacity().Offered.DiskBytes)
	})
}

func TestAPodIsRefusedUnlessItCanHaveItsVolumes(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.keepVolumes()
		for i, c := range []struct {
			change  func(*hostv1.EnsurePodRequest)
			reason  hostv1.Refusal_Reason
			message string
		}{
			{func(r *hostv1.EnsurePodRequest) { r.Volumes = nil }, hostv1.Refusal_REASON_INVALID, "the pod has 1 claims"},
			{func(r *hostv1.EnsurePodRequest) { r.Volumes[0].Id = "../pods" }, hostv1.Refusal_REASON_INVALID, `"../pods" is not`},
			{func(r *hostv1.EnsurePodRequest) { r.Volumes[0].Start = nil }, hostv1.Refusal_REASON_INVALID, "to start from"},
			{func(r *hostv1.EnsurePodRequest) { r.Volumes[0].Store = "wiped" }, hostv1.Refusal_REASON_UNAVAILABLE, "another state directory"},
			{func(r *hostv1.EnsurePodRequest) { r.Volumes[0].SizeBytes = 10 << 30 }, hostv1.Refusal_REASON_NO_DISK, "need 10240Mi of disk and 9216Mi is free"},
			{func(r *hostv1.EnsurePodRequest) { r.Pod.Machine.Charge.MilliCpu = 9000 }, hostv1.Refusal_REASON_NO_CPU, "CPU"},
		} {
			order := f.withClaim(i+1, 1)
			c.change(order)
			assert.Contains(t, f.refused(f.request(order), c.reason).Message, c.message)
			assert.Zero(t, f.host.volumeBytes())
		}
	})
}

func TestATargetRunsAMovedPodOnlyIfItsVolumeHasBegunThere(t *testing.T) {
	for name, closed := range map[string]bool{"begun": false, "closed": true} {
		t.Run(name, func(t *testing.T) {
			withPair(t, func(t *testing.T, source, target *fixture) {
				target.keepVolumes()
				require.NoError(t, target.expect(2, 1, source.name))
				// The same order, with a volume.
				order, desired := target.withClaim(1, 3), target.host.pod("uid-1").worker.Desired()
				order.Incoming = &hostv1.Incoming{Generation: 1, Source: desired.Incoming.Source}
				order.Volumes[0].Start = &hostv1.VolumeUse_Moved_{Moved: &hostv1.VolumeUse_Moved{}}
				require.NoError(t, target.request(order))
				if closed {
					require.Zero(t, target.closeVolume(3).Serial)
				}
				require.NoError(t, source.moveTo(1, 3))
				source.pass(time.Minute)
				assert.Equal(t, closed, source.runsPod())
				assert.Equal(t, !closed, target.runsPod())
				assert.Equal(t, !closed, target.closeVolume(3).InUse)
			})
		})
	}
}
