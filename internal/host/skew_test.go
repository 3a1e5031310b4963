package host

import (
	"bytes"
	"context"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/host/records"
)

const unsupportedReason = hostv1.Refusal_REASON_UNSUPPORTED

// newer gives a message a field of a later release.
func newer[M proto.Message](message M) M {
	message.ProtoReflect().SetUnknown(protowire.AppendVarint(protowire.AppendTag(nil, 999, protowire.VarintType), 1))
	return message
}

func newerPod(number int) *podv1.Pod {
	pod := testPod(number)
	pod.Containers[0].Security = newer(&podv1.Security{})
	return pod
}

func TestAPodWithAnUnknownFieldIsRefusedForGood(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		refusal := f.refused(f.send(f.nextOrder(), 1, newerPod(1)), unsupportedReason)
		assert.Contains(t, refusal.Message, "is too old for this: it does not know vmpool.pod.v1.Security#999")
		f.requireAllFreed()
		// By now the leader may have placed it elsewhere.
		f.refused(f.send(f.nextOrder(), 1, testPod(1)), unsupportedReason)

		pod := testPod(2)
		pod.Containers[0].Kind = 77
		assert.Contains(t, f.refused(f.send(f.nextOrder(), 1, pod), unsupportedReason).Message, "ContainerKind#77")
	})
}

func TestAnUnknownFieldChangesNoRunningPodAndHoldsUpNoStop(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(testPod(1))
		changed := newerPod(1)
		changed.Network.Hostname = "changed"
		f.refused(f.send(f.nextOrder(), 1, changed), unsupportedReason)
		f.requireState("uid-1", running, podv1.Phase_PHASE_RUNNING)
		vm := f.vms["uid-1"]
		assert.Empty(t, vm.sync.Pod.Network.Hostname)

		f.ensure(stopping(changed, time.Second))
		assert.Equal(t, gone, f.report("uid-1").VmState)
		assert.Nil(t, vm.sync.Pod.Containers[0].Security)

		f.ensure(stopping(newerPod(2), time.Second))
		assert.Equal(t, gone, f.report("uid-2").VmState)
		f.requireAllFreed()
	})
}

func TestEveryCallRefusesAnUnknownField(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(testPod(1))
		ctx, h := t.Context(), f.host
		update := newPipe[hostv1.UpdateClusterRequest, hostv1.UpdateClusterResponse](ctx)
		update.requests <- &hostv1.UpdateClusterRequest{Order: f.nextOrder()}
		update.requests <- &hostv1.UpdateClusterRequest{Changed: newer(&hostv1.Cluster{})}
		stream := newPipe[hostv1.StreamRequest, podv1.StreamOutput](ctx)
		stream.requests <- &hostv1.StreamRequest{Kind: &hostv1.StreamRequest_Open_{Open: &hostv1.StreamRequest_Open{Uid: "uid-1", Target: newer(&podv1.StreamTarget{})}}}
		calls := map[string]error{
			"EnsurePod":     errorOf(h.EnsurePod(ctx, newer(&hostv1.EnsurePodRequest{Order: f.nextOrder(), Generation: 1, Pod: testPod(1)}))),
			"RemovePod":     errorOf(h.RemovePod(ctx, newer(&hostv1.RemovePodRequest{Order: f.nextOrder(), Uid: "uid-1", Generation: 1}))),
			"SetRoutes":     errorOf(h.SetRoutes(ctx, &hostv1.SetRoutesRequest{Order: f.nextOrder(), Routes: newer(&hostv1.Routes{})})),
			"CapturePod":    errorOf(h.CapturePod(ctx, newer(&hostv1.CapturePodRequest{}))),
			"HoldSnapshot":  errorOf(h.HoldSnapshot(ctx, newer(&hostv1.HoldSnapshotRequest{}))),
			"DropSnapshot":  errorOf(h.DropSnapshot(ctx, newer(&hostv1.DropSnapshotRequest{}))),
			"PushSnapshot":  errorOf(h.PushSnapshot(ctx, newer(&hostv1.PushSnapshotRequest{}))),
			"CloseVolume":   errorOf(h.CloseVolume(ctx, newer(&hostv1.CloseVolumeRequest{}))),
			"CopyVolume":    errorOf(h.CopyVolume(ctx, newer(&hostv1.CopyVolumeRequest{}))),
			"DropVolume":    errorOf(h.DropVolume(ctx, newer(&hostv1.DropVolumeRequest{}))),
			"ReadLog":       errorOf(f.readLog(newer(&hostv1.ReadLogRequest{Uid: "uid-1", Container: "main"}))),
			"UpdateCluster": h.UpdateCluster(clusterPipe{update}),
			"Stream":        h.Stream(stream),
		}
		methods := hostv1.File_api_host_v1_host_proto.Services().ByName("Host").Methods()
		for i := range methods.Len() {
			// These two only read, and a watch is how the versions are agreed.
			if name := string(methods.Get(i).Name()); name != "Watch" && name != "ReadUsage" {
				require.Contains(t, calls, name)
				f.refused(calls[name], unsupportedReason)
			}
		}
		f.requireState("uid-1", running, podv1.Phase_PHASE_RUNNING)
		assert.Nil(t, f.routes)
	})
}

func TestATargetRefusesAnOfferWithAnUnknownField(t *testing.T) {
	withPair(t, func(t *testing.T, source, target *fixture) {
		require.NoError(t, target.expect(2, 1, source.name))
		call := newPipe[hostv1.TransferRequest, hostv1.TransferResponse](metadata.NewIncomingContext(t.Context(), metadata.Pairs("caller", source.name)))
		offer := newer(&hostv1.TransferRequest_Offer{Name: &hostv1.MoveName{Uid: "uid-1", SourceGeneration: 1, TargetGeneration: 2}})
		call.requests <- &hostv1.TransferRequest{Kind: &hostv1.TransferRequest_Offer_{Offer: offer}}
		target.refused(target.host.Moves().Transfer(call), unsupportedReason)
		assert.Empty(t, call.sent)
	})
}

func errorOf[T any](_ T, err error) error { return err }

type clusterPipe struct {
	*pipe[hostv1.UpdateClusterRequest, hostv1.UpdateClusterResponse]
}

func (p clusterPipe) SendAndClose(response *hostv1.UpdateClusterResponse) error {
	return p.Send(response)
}

func TestAWatchSpeaksTheNewestProtocolThatBothKnow(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		for leaders, want := range map[uint32]uint32{0: 1, 1: 1, hostv1.ProtocolVersion + 1: hostv1.ProtocolVersion} {
			ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
			watch := newPipe[hostv1.WatchRequest, hostv1.WatchResponse](ctx)
			require.ErrorIs(t, f.host.Watch(newer(&hostv1.WatchRequest{Epoch: 1, ProtocolVersion: leaders}), watch), context.DeadlineExceeded)
			cancel()
			assert.Equal(t, want, (<-watch.sent).ProtocolVersion)
		}
	})
}

func TestAPodKeepsItsBuildUntilItsVMEnds(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.change(func() { f.hostBundle, f.slowStart = "old", true })
		f.ensure(testPod(1))
		assert.Nil(t, f.report("uid-1").Build)
		f.change(func() { f.slowStart = false })
		f.change(func() { f.hostBundle = "new" })
		f.restart()
		f.ensure(testPod(2))
		assert.Equal(t, "old", f.report("uid-1").Build.GetBundle())
		assert.Equal(t, "old", f.report("uid-1").Platform.GetCpuModel())
		assert.Equal(t, "new", f.report("uid-2").Build.GetBundle())

		saved, err := f.capture(f.nextOrder(), "uid-1", "s1")
		require.NoError(t, err)
		assert.Equal(t, "old", saved.Origin.Build.GetBundle())

		f.change(f.vms["uid-1"].die)
		assert.Nil(t, f.report("uid-1").Build)
		f.pass(2 * time.Second)
		assert.Equal(t, "new", f.report("uid-1").Build.GetBundle())
	})
}

func TestAVMWithANewerAgentIsLeftRunning(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(testPod(1))
		f.change(func() { f.vms["uid-1"].newerAgent = true })
		f.restart()
		f.pass(time.Hour)
		assert.Equal(t, []string{"HostTooOld"}, f.events())
		assert.False(t, f.vms["uid-1"].dead)
		assert.Equal(t, 1, f.boots["uid-1"])
	})
}

func TestANewerSnapshotRecordIsNeitherDroppedNorReplaced(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(testPod(1))
		_, err := f.capture(f.nextOrder(), "uid-1", "s1")
		require.NoError(t, err)
		chunks := f.process.store.Stats().Chunks
		f.kill()
		path := filepath.Join(f.dir, "state/snapshots/s1")
		content, err := os.ReadFile(path)
		require.NoError(t, err)
		content = bytes.Replace(content, []byte("vmpool-record 1"), []byte("vmpool-record 2"), 1)
		require.NoError(t, os.WriteFile(path, content, 0o600))
		f.start()

		assert.ErrorContains(t, f.drop(f.nextOrder(), "s1"), records.ErrNewer.Error())
		assert.ErrorContains(t, errorOf(f.capture(f.nextOrder(), "uid-1", "s1")), records.ErrNewer.Error())
		f.pass(time.Hour)
		after, err := os.ReadFile(path)
		require.NoError(t, err)
		assert.Equal(t, content, after)
		assert.Equal(t, chunks, f.process.store.Stats().Chunks)
	})
}
