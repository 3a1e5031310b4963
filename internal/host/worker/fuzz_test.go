package worker

import (
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protopath"
	"google.golang.org/protobuf/reflect/protorange"
	"google.golang.org/protobuf/types/known/timestamppb"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/host/podlog"
)

// requirePlain checks that a message can be sent on, and has no field that hostd does not know.
func requirePlain(t *testing.T, message proto.Message) {
	_, err := proto.Marshal(message)
	require.NoError(t, err)
	require.NoError(t, protorange.Range(message.ProtoReflect(), func(path protopath.Values) error {
		require.NotEqual(t, protopath.UnknownAccessStep, path.Index(-1).Step.Kind(), path.Path)
		return nil
	}))
}

func marshal(f *testing.F, message proto.Message) []byte {
	encoded, err := proto.Marshal(message)
	require.NoError(f, err)
	return encoded
}

// FuzzStatus takes a pod through two claims of its guest, a crash and its end.
func FuzzStatus(f *testing.F) {
	waiting := &podv1.ContainerStatus{
		Name: "b", RestartCount: 3, User: &podv1.User{Groups: []uint32{1}},
		State:           &podv1.ContainerStatus_Waiting{Waiting: &podv1.Waiting{Reason: "CrashLoopBackOff"}},
		LastTermination: &podv1.Terminated{Run: 3, FinishedAt: timestamppb.Now()},
	}
	f.Add(uint8(0), marshal(f, &podv1.Status{Phase: podv1.Phase_PHASE_RUNNING, Containers: []*podv1.ContainerStatus{runningAs("a", 1), waiting}}),
		marshal(f, &podv1.Status{Phase: podv1.Phase_PHASE_FAILED, Reason: "Evicted", Containers: []*podv1.ContainerStatus{exited("a", 1), runningAs("b", 4)}}))
	f.Add(uint8(2), marshal(f, &podv1.Status{Containers: []*podv1.ContainerStatus{runningAs("a", math.MaxUint32), runningAs("../x", 0)}}), []byte{0x78, 1})
	f.Fuzz(func(t *testing.T, policy uint8, first, second []byte) {
		pod := podOf(podv1.RestartPolicy(policy%3+1), "a", "b")
		status := &podv1.Status{Phase: podv1.Phase_PHASE_PENDING}
		for _, encoded := range [][]byte{first, second} {
			claimed := &podv1.Status{}
			if proto.Unmarshal(encoded, claimed) != nil {
				continue
			}
			last := status
			status = boundStatus(pod, last, claimed)
			requirePlain(t, status)
			require.Less(t, proto.Size(status), 32<<10)
			require.True(t, proto.Equal(status, boundStatus(pod, status, claimed)), "a repeated claim is no change")
			for _, container := range pod.Containers {
				before, after := containerStatus(last, container.Name), containerStatus(status, container.Name)
				require.True(t, nextRun(before) <= nextRun(after) && nextRun(after) <= math.MaxInt32, after)
			}
			runs := keptRuns(status)
			require.LessOrEqual(t, len(runs), podlog.KeptRuns*len(pod.Containers))
			for _, run := range runs {
				require.True(t, hasContainer(pod, run.Container), "%q becomes a path", run.Container)
			}
			require.False(t, withoutEnd(status).Phase.IsTerminal())
		}
		for _, ended := range []*podv1.Status{finalStatus(pod, status, time.Now()), finalStatus(pod, crashedStatus(status, time.Now()), time.Now())} {
			requirePlain(t, ended)
			require.True(t, ended.Phase.IsTerminal())
			for _, container := range ended.Containers {
				require.Nil(t, container.GetRunning())
			}
		}
	})
}

func FuzzUsageAndEvent(f *testing.F) {
	most := &podv1.ComputeUsage{CpuNanoseconds: math.MaxUint64, WorkingSetBytes: math.MaxUint64}
	f.Add(marshal(f, &podv1.Usage{
		Total: most, Containers: []*podv1.ContainerUsage{{Name: "a", Compute: most}, {Name: "a"}},
		Volumes: []*podv1.VolumeUsage{{Name: "v", Filesystem: &podv1.FilesystemUsage{UsedBytes: 1 << 40}}},
	}), marshal(f, &podv1.Event{Reason: "Started", Container: "a", Message: "€"}))
	f.Fuzz(func(t *testing.T, encodedUsage, encodedEvent []byte) {
		pod := podOf(0, "a")
		pod.Volumes = []*podv1.Volume{{Name: "v"}}
		if claimed := (&podv1.Usage{}); proto.Unmarshal(encodedUsage, claimed) == nil {
			usage := boundUsage(pod, claimed)
			requirePlain(t, usage)
			require.Less(t, proto.Size(usage), 512)
			require.LessOrEqual(t, usage.Total.GetWorkingSetBytes(), uint64(pod.Machine.MemoryBytes))
			require.GreaterOrEqual(t, int64(usage.Total.GetCpuNanoseconds()), int64(0))
		}
		if claimed := (&podv1.Event{}); proto.Unmarshal(encodedEvent, claimed) == nil {
			if event := boundEvent(pod, claimed); event != nil {
				requirePlain(t, event)
				require.Less(t, proto.Size(event), maxEventBytes+128)
				require.Contains(t, []string{"", "a"}, event.Container)
			}
		}
	})
}
