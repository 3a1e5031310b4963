package worker

import (
	"slices"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/host/podlog"
)

// How the kubelet ends a container whose fate it does not know.
const (
	unknownExitCode = 137
	unknownReason   = "ContainerStatusUnknown"
)

func deadline(pod *podv1.Pod) time.Time {
	if pod.Deadline == nil {
		return time.Time{}
	}
	return pod.Deadline.AsTime()
}

func mustEnd(pod *podv1.Pod, now time.Time) bool {
	return pod.Stop != nil || passed(deadline(pod), now)
}

func containerStatus(status *podv1.Status, name string) *podv1.ContainerStatus {
	for _, container := range status.GetContainers() {
		if container.Name == name {
			return container
		}
	}
	return nil
}

// newestRun returns the number of the last run that has begun.
func newestRun(status *podv1.ContainerStatus) (run uint32, begun bool) {
	switch {
	case status.GetRunning() != nil, status.GetTerminated() != nil:
		return status.RestartCount, true
	case status.GetLastTermination() != nil:
		return status.LastTermination.Run, true
	default:
		return 0, false
	}
}

func nextRun(status *podv1.ContainerStatus) uint32 {
	if run, begun := newestRun(status); begun {
		return run + 1
	}
	return 0
}

// isDone reports whether a container has ended and will not be restarted in this VM.
func isDone(pod *podv1.Pod, container *podv1.Container, status *podv1.ContainerStatus) bool {
	ended := status.GetTerminated()
	switch {
	case ended == nil, container.Kind == podv1.ContainerKind_CONTAINER_KIND_SIDECAR:
		return false
	case container.Kind == podv1.ContainerKind_CONTAINER_KIND_EPHEMERAL, pod.RestartPolicy == podv1.RestartPolicy_RESTART_POLICY_NEVER:
		return true
	case container.Kind == podv1.ContainerKind_CONTAINER_KIND_INIT, pod.RestartPolicy == podv1.RestartPolicy_RESTART_POLICY_ON_FAILURE:
		return ended.ExitCode == 0
	default:
		return false
	}
}

// keptRun is a run whose log the host keeps.
type keptRun struct {
	podlog.Run
	ended bool
}

func keptRuns(status *podv1.Status) []keptRun {
	var runs []keptRun
	for _, container := range status.GetContainers() {
		newest, begun := newestRun(container)
		for age := uint32(0); begun && age < podlog.KeptRuns && age <= newest; age++ {
			runs = append(runs, keptRun{
				Run:   podlog.Run{Container: container.Name, Number: newest - age},
				ended: age > 0 || container.GetRunning() == nil || status.Phase.IsTerminal(),
			})
		}
	}
	return runs
}

func withoutEnd(status *podv1.Status) *podv1.Status {
	if !status.Phase.IsTerminal() {
		return status
	}
	status = proto.CloneOf(status)
	status.Phase, status.Reason, status.Message = podv1.Phase_PHASE_PENDING, "", ""
	if status.Initialized {
		status.Phase = podv1.Phase_PHASE_RUNNING
	}
	return status
}

// crashedStatus ends the containers that were running when their VM went.
func crashedStatus(status *podv1.Status, now time.Time) *podv1.Status {
	status = proto.CloneOf(status)
	for _, container := range status.Containers {
		container.Ready, container.Started = false, false
		if running := container.GetRunning(); running != nil {
			container.State = &podv1.ContainerStatus_Terminated{Terminated: &podv1.Terminated{
				ExitCode:   unknownExitCode,
				Reason:     unknownReason,
				Message:    "The container was running when its VM ended",
				StartedAt:  running.StartedAt,
				FinishedAt: timestamppb.New(now),
				Run:        container.RestartCount,
			}}
		}
	}
	return status
}

func allSucceeded(pod *podv1.Pod, status *podv1.Status) bool {
	return !slices.ContainsFunc(pod.Containers, func(container *podv1.Container) bool {
		ended := containerStatus(status, container.Name).GetTerminated()
		return container.Kind == podv1.ContainerKind_CONTAINER_KIND_REGULAR && (ended == nil || ended.ExitCode != 0)
	})
}

// needsAnotherVM applies the restart policy to a pod whose VM has crashed.
func needsAnotherVM(pod *podv1.Pod, status *podv1.Status) bool {
	switch {
	case status.Reason != "", pod.RestartPolicy == podv1.RestartPolicy_RESTART_POLICY_NEVER:
		return false
	case pod.RestartPolicy == podv1.RestartPolicy_RESTART_POLICY_ON_FAILURE:
		return !allSucceeded(pod, status)
	default:
		return true
	}
}

// finalStatus is the status of a pod that has ended. The guest's verdict stands if it gave one.
func finalStatus(pod *podv1.Pod, last *podv1.Status, now time.Time) *podv1.Status {
	if last.Phase.IsTerminal() && !slices.ContainsFunc(last.Containers, func(c *podv1.ContainerStatus) bool { return c.GetRunning() != nil }) {
		return last
	}
	status := crashedStatus(last, now)
	if status.Phase.IsTerminal() {
		return status
	}
	// As with the kubelet, containers that init containers still held back stay waiting.
	initialized := status.Initialized || pod.Containers[0].Kind == podv1.ContainerKind_CONTAINER_KIND_REGULAR
	for _, container := range pod.Containers {
		current := containerStatus(status, container.Name)
		switch {
		case current.GetTerminated() != nil:
		case current.GetLastTermination() != nil:
			current.State, current.LastTermination = &podv1.ContainerStatus_Terminated{Terminated: current.LastTermination}, nil
		case initialized && container.Kind == podv1.ContainerKind_CONTAINER_KIND_REGULAR:
			if current == nil {
				current = &podv1.ContainerStatus{Name: container.Name}
				status.Containers = append(status.Containers, current)
			}
			current.State = &podv1.ContainerStatus_Terminated{Terminated: &podv1.Terminated{
				ExitCode: unknownExitCode,
				Reason:   unknownReason,
				Message:  "The container could not be located when the pod was terminated",
			}}
		}
	}
	switch {
	case status.Reason != "":
	case pod.Stop.GetReason() != "":
		status.Reason, status.Message = pod.Stop.Reason, pod.Stop.Message
	case passed(deadline(pod), now):
		status.Reason, status.Message = "DeadlineExceeded", "Pod was active on the node longer than the specified deadline"
	}
	status.Phase = podv1.Phase_PHASE_FAILED
	if status.Reason == "" && allSucceeded(pod, status) {
		status.Phase = podv1.Phase_PHASE_SUCCEEDED
	}
	return status
}
