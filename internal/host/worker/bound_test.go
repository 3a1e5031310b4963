package worker

import (
	"fmt"
	"math"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

func podOf(policy podv1.RestartPolicy, names ...string) *podv1.Pod {
	pod := &podv1.Pod{RestartPolicy: policy, Machine: &podv1.Machine{MemoryBytes: 100, DiskBytes: 1000}}
	for _, name := range names {
		pod.Containers = append(pod.Containers, &podv1.Container{Name: name, Kind: podv1.ContainerKind_CONTAINER_KIND_REGULAR})
	}
	return pod
}

func runningAs(name string, run uint32) *podv1.ContainerStatus {
	return &podv1.ContainerStatus{Name: name, RestartCount: run, State: &podv1.ContainerStatus_Running{Running: &podv1.Running{}}}
}

func exited(name string, code int32) *podv1.ContainerStatus {
	return &podv1.ContainerStatus{Name: name, State: &podv1.ContainerStatus_Terminated{Terminated: &podv1.Terminated{ExitCode: code}}}
}

func TestAStatusOfAnySizeIsBounded(t *testing.T) {
	huge := strings.Repeat("€", 50_000)
	ended := &podv1.Terminated{Reason: "not a\nreason", Message: huge, Run: math.MaxUint32, StartedAt: &timestamppb.Timestamp{Seconds: math.MaxInt64}}
	ended.ProtoReflect().SetUnknown([]byte(huge))
	claimed := &podv1.Status{Phase: 99, Reason: huge, Message: huge}
	var names []string
	for i := range 300 {
		names = append(names, fmt.Sprint("c", i%150))
		claimed.Containers = append(claimed.Containers, &podv1.ContainerStatus{
			Name: names[i], Image: huge, ImageId: huge, RestartCount: math.MaxUint32, User: &podv1.User{Groups: make([]uint32, 10_000)},
			State: &podv1.ContainerStatus_Terminated{Terminated: ended}, LastTermination: ended,
		})
	}
	status := boundStatus(podOf(0, names[:128]...), &podv1.Status{Phase: podv1.Phase_PHASE_RUNNING}, claimed)
	encoded, err := proto.Marshal(status)
	require.NoError(t, err, "text is cut between characters")
	assert.Less(t, len(encoded), 256<<10)
	assert.Equal(t, podv1.Phase_PHASE_RUNNING, status.Phase)
	require.Len(t, status.Containers, 128)
	assert.Equal(t, "Unknown", status.Containers[0].LastTermination.Reason)
	assert.Nil(t, status.Containers[0].LastTermination.StartedAt)
	assert.Less(t, nextRun(status.Containers[0]), uint32(math.MaxInt32+1))
}

func TestRunsNeverGoBack(t *testing.T) {
	last := &podv1.Status{Containers: []*podv1.ContainerStatus{runningAs("a", 5), runningAs("b", 0), runningAs("c", 1)}}
	claimed := &podv1.Status{Containers: []*podv1.ContainerStatus{runningAs("a", 4), {Name: "b"}}}
	assert.True(t, proto.Equal(last, boundStatus(podOf(0, "a", "b", "c"), last, claimed)))
}

func TestEventsAndUsageConcernOnlyThePod(t *testing.T) {
	pod := podOf(0, "main")
	assert.Nil(t, boundEvent(pod, &podv1.Event{Reason: "Started", Container: "other"}))
	assert.Nil(t, boundEvent(pod, &podv1.Event{Reason: "has spaces"}))
	assert.Len(t, boundEvent(pod, &podv1.Event{Reason: "Started", Message: strings.Repeat("x", 1<<20)}).Message, maxEventBytes)

	usage := boundUsage(pod, &podv1.Usage{
		Total:      &podv1.ComputeUsage{WorkingSetBytes: math.MaxUint64},
		Containers: []*podv1.ContainerUsage{{Name: "other"}, {Name: "main"}, {Name: "main"}},
		Volumes:    []*podv1.VolumeUsage{{Name: "other"}},
	})
	assert.EqualValues(t, 100, usage.Total.WorkingSetBytes)
	assert.Len(t, usage.Containers, 1)
	assert.Empty(t, usage.Volumes)
}
