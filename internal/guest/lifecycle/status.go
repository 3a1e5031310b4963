package lifecycle

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// The kubelet's reasons for a container's state.
const (
	ReasonConfigError = "CreateContainerConfigError"
	ReasonCreateError = "CreateContainerError"
	ReasonStartError  = "StartError"
	ReasonOOMKilled   = "OOMKilled"
	reasonBackOff     = "CrashLoopBackOff"
)

const (
	// podMessageBytes is shared by the termination messages of all containers.
	podMessageBytes = 12 << 10
	maxMessageBytes = 4 << 10
)

// Report returns the pod's status.
func Report(desired *guestv1.Sync, state *State, now time.Time) *podv1.Status {
	v := &view{State: state, pod: desired.Pod, images: desired.Images, now: now}
	status := &podv1.Status{Phase: v.phase(), Initialized: true}
	creating := "ContainerCreating"
	for _, spec := range v.pod.Containers {
		if spec.Kind == initKind || spec.Kind == sidecarKind {
			creating = "PodInitializing"
			status.Initialized = status.Initialized && !v.holdsUpPod(spec)
		}
	}
	if v.finished() {
		status.Reason, status.Message = v.Ending.Reason, v.Ending.Message
	}
	due := v.due()
	for _, spec := range v.pod.Containers {
		var waiting *podv1.Waiting
		if slices.Contains(due, spec) {
			_, waiting = v.admit(spec)
		}
		container := v.containerStatus(spec, waiting, creating)
		if v.finished() && status.Initialized && spec.Kind == regularKind && v.peek(spec).Run == nil {
			container.State = &podv1.ContainerStatus_Terminated{Terminated: &podv1.Terminated{
				ExitCode: 137, Reason: "ContainerStatusUnknown",
				Message: "The container could not be located when the pod was terminated",
			}}
		}
		status.Containers = append(status.Containers, container)
	}
	return status
}

func (v *view) phase() podv1.Phase {
	allRan, allSucceeded := true, true
	for _, spec := range v.pod.Containers {
		if container := v.peek(spec); spec.Kind == regularKind {
			run := container.Run
			allRan = allRan && run != nil && (run.Number > 0 || run.end != nil || !run.InPostStart)
			allSucceeded = allSucceeded && container.succeeded()
		}
	}
	switch {
	case v.finished() && allSucceeded && v.Ending.Reason == "":
		return podv1.Phase_PHASE_SUCCEEDED
	case v.finished():
		return podv1.Phase_PHASE_FAILED
	case allRan:
		return podv1.Phase_PHASE_RUNNING
	}
	return podv1.Phase_PHASE_PENDING
}

func (v *view) containerStatus(spec *podv1.Container, waiting *podv1.Waiting, creating string) *podv1.ContainerStatus {
	container := v.peek(spec)
	run := container.Run
	status := &podv1.ContainerStatus{Name: spec.Name, LastTermination: v.trim(container.earlier)}
	if run != nil {
		status.RestartCount, status.Image, status.ImageId, status.User = run.Number, run.Image, run.ImageID, run.User
	}
	switch {
	case waiting != nil:
		status.State = &podv1.ContainerStatus_Waiting{Waiting: &podv1.Waiting{
			Reason: waiting.Reason, Message: Clip(waiting.Message, maxMessageBytes),
		}}
		if run != nil {
			status.LastTermination = v.trim(run.end)
		}
	case run == nil || run.end == nil && run.InPostStart:
		status.State = &podv1.ContainerStatus_Waiting{Waiting: &podv1.Waiting{Reason: creating}}
	case run.end == nil:
		status.State = &podv1.ContainerStatus_Running{Running: &podv1.Running{StartedAt: timestamppb.New(run.StartedAt)}}
		status.Started = run.started
		status.Ready = run.started && run.Ready && (spec.Kind == regularKind || spec.Kind == sidecarKind)
	default:
		status.State = &podv1.ContainerStatus_Terminated{Terminated: v.trim(run.end)}
		status.Ready = spec.Kind == initKind && !v.holdsUpPod(spec)
	}
	return status
}

func (v *view) trim(end *podv1.Terminated) *podv1.Terminated {
	if end == nil || end.Message == "" {
		return end
	}
	trimmed := proto.CloneOf(end)
	trimmed.Message = Clip(end.Message, min(podMessageBytes/len(v.pod.Containers), maxMessageBytes))
	return trimmed
}

// Clip cuts text from a container to a size, and makes it the valid UTF-8 that protobuf requires.
func Clip(text string, size int) string {
	return strings.ToValidUTF8(text[:min(len(text), size)], "\uFFFD")
}

// Events returns the warnings for containers that have begun to wait between two statuses.
func Events(pod *podv1.Pod, before, after *podv1.Status) (events []*podv1.Event) {
	for _, status := range after.Containers {
		waiting := status.GetWaiting()
		if waiting == nil || slices.ContainsFunc(before.GetContainers(), func(old *podv1.ContainerStatus) bool {
			return old.Name == status.Name && old.RestartCount == status.RestartCount && proto.Equal(old.GetWaiting(), waiting)
		}) {
			continue
		}
		event := &podv1.Event{Warning: true, Container: status.Name}
		switch waiting.Reason {
		case reasonBackOff:
			event.Reason = "BackOff"
			event.Message = fmt.Sprintf("Back-off restarting failed container %s in pod %s", status.Name, describe(pod))
		case ReasonConfigError, ReasonCreateError:
			event.Reason, event.Message = "Failed", "Error: "+waiting.Message
		default:
			continue
		}
		events = append(events, event)
	}
	return events
}
