package podstatus

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"math"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/kubelet/podspec"
)

// ContainerID returns the ID of one run of a container.
func ContainerID(pod *corev1.Pod, container string, run uint32) string {
	return fmt.Sprintf("vmpool://%x", sha256.Sum256(fmt.Appendf(nil, "%s/%s/%d", pod.UID, container, run)))
}

// Container returns the status of the pod's init, regular or ephemeral container of this name.
func Container(status *corev1.PodStatus, name string) (corev1.ContainerStatus, bool) {
	for _, list := range [][]corev1.ContainerStatus{status.InitContainerStatuses, status.ContainerStatuses, status.EphemeralContainerStatuses} {
		for i := range list {
			if list[i].Name == name {
				return list[i], true
			}
		}
	}
	return corev1.ContainerStatus{}, false
}

func setContainers(pod *corev1.Pod, status *corev1.PodStatus, report *podv1.Status) {
	reports := map[string]*podv1.ContainerStatus{}
	for _, container := range report.GetContainers() {
		reports[container.GetName()] = container
	}
	statuses := func(containers []corev1.Container) []corev1.ContainerStatus {
		var out []corev1.ContainerStatus
		for i := range containers {
			out = append(out, containerStatus(pod, status, &containers[i], reports[containers[i].Name]))
		}
		return out
	}
	var ephemeral []corev1.Container
	for _, container := range pod.Spec.EphemeralContainers {
		ephemeral = append(ephemeral, corev1.Container(container.EphemeralContainerCommon))
	}
	status.InitContainerStatuses = statuses(pod.Spec.InitContainers)
	status.ContainerStatuses = statuses(pod.Spec.Containers)
	status.EphemeralContainerStatuses = statuses(ephemeral)

	byName := func(a, b corev1.ContainerStatus) int { return cmp.Compare(a.Name, b.Name) }
	slices.SortFunc(status.ContainerStatuses, byName)
	slices.SortFunc(status.EphemeralContainerStatuses, byName)

	for i := range status.InitContainerStatuses {
		if container := &status.InitContainerStatuses[i]; !podspec.IsSidecar(&pod.Spec.InitContainers[i]) {
			if container.Ready = succeeded(container); container.Ready {
				forgetEarlierRun(container)
			}
		}
	}
	for i := range status.EphemeralContainerStatuses {
		container := &status.EphemeralContainerStatuses[i]
		container.Ready, container.Started = false, nil
	}
	if ended(status.Phase) {
		endContainers(pod, status, report)
	}
}

func setAsleep(status *corev1.PodStatus) {
	for _, containers := range [][]corev1.ContainerStatus{status.InitContainerStatuses, status.ContainerStatuses} {
		for i := range containers {
			if containers[i].State.Running != nil {
				containers[i].Ready = false
			}
		}
	}
}

// forgetEarlierRun is for a container that has ended for good. The kubelet keeps one ended run of each.
func forgetEarlierRun(container *corev1.ContainerStatus) {
	container.LastTerminationState = corev1.ContainerState{}
}

func succeeded(container *corev1.ContainerStatus) bool {
	return container.State.Terminated != nil && container.State.Terminated.ExitCode == 0
}

// endContainers leaves no container of an ended pod running, or waiting for a turn that had come.
func endContainers(pod *corev1.Pod, status *corev1.PodStatus, report *podv1.Status) {
	end := func(containers []corev1.ContainerStatus, alsoWaiting bool) {
		for i := range containers {
			container := &containers[i]
			if container.State.Terminated != nil && container.State.Terminated.Reason != "ContainerStatusUnknown" {
				forgetEarlierRun(container)
			}
			if container.State.Running == nil && (container.State.Waiting == nil || !alsoWaiting) {
				continue
			}
			container.Ready, container.Started = false, new(false)
			container.State = corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{
				ExitCode: 137,
				Reason:   "ContainerStatusUnknown",
				Message:  "The container could not be located when the pod was terminated",
			}}
		}
	}
	end(status.InitContainerStatuses, false)
	end(status.ContainerStatuses, initialized(pod, status, report))
	end(status.EphemeralContainerStatuses, false)
}

func containerStatus(pod *corev1.Pod, status *corev1.PodStatus, container *corev1.Container, report *podv1.ContainerStatus) corev1.ContainerStatus {
	out, known := Container(status, container.Name)
	if report.GetState() != nil {
		out = fromReport(pod, container, report)
	} else if !known {
		reason := "ContainerCreating"
		if len(pod.Spec.InitContainers) > 0 {
			reason = "PodInitializing"
		}
		out = corev1.ContainerStatus{Name: container.Name, Image: container.Image, Started: new(false)}
		out.State.Waiting = &corev1.ContainerStateWaiting{Reason: reason}
	}
	// A pod with an address has been sized, so from here on its resources are fixed.
	if status.PodIP != "" {
		out.Resources = new(podspec.Resources(pod, container)).DeepCopy()
		out.AllocatedResources = out.Resources.Requests.DeepCopy()
		// The kubelet reports none before the first run. Here they stay if there is a size to record.
		if out.ContainerID == "" && len(out.Resources.Requests)+len(out.Resources.Limits) == 0 {
			out.Resources = nil
		}
	}
	out.VolumeMounts = mountStatuses(container)
	return out
}

func fromReport(pod *corev1.Pod, container *corev1.Container, report *podv1.ContainerStatus) corev1.ContainerStatus {
	running := report.GetRunning() != nil
	out := corev1.ContainerStatus{
		Name:         container.Name,
		Ready:        running && report.GetReady(),
		Started:      new(running && report.GetStarted()),
		RestartCount: int32(min(report.GetRestartCount(), math.MaxInt32)),
		Image:        cmp.Or(report.GetImage(), container.Image),
		ImageID:      report.GetImageId(),
	}
	out.LastTerminationState.Terminated = terminated(pod, container.Name, report.GetLastTermination())
	switch state := report.GetState().(type) {
	case *podv1.ContainerStatus_Waiting:
		out.State.Waiting = &corev1.ContainerStateWaiting{Reason: state.Waiting.GetReason(), Message: state.Waiting.GetMessage()}
		if last := out.LastTerminationState.Terminated; last != nil {
			out.ContainerID = last.ContainerID
		}
	case *podv1.ContainerStatus_Running:
		out.State.Running = &corev1.ContainerStateRunning{StartedAt: apiTime(state.Running.GetStartedAt())}
		out.ContainerID = ContainerID(pod, container.Name, report.GetRestartCount())
	case *podv1.ContainerStatus_Terminated:
		out.State.Terminated = terminated(pod, container.Name, cmp.Or(state.Terminated, &podv1.Terminated{}))
		if report.GetImageId() == "" && state.Terminated.GetReason() == "ContainerStatusUnknown" && state.Terminated.GetStartedAt() == nil {
			out.State.Terminated.ContainerID = "" // the pod ended before this container ran
		}
		out.ContainerID = out.State.Terminated.ContainerID
	}
	if user := report.GetUser(); user != nil {
		out.User = &corev1.ContainerUser{Linux: &corev1.LinuxContainerUser{UID: int64(user.GetUid()), GID: int64(user.GetGid())}}
		for _, group := range user.GetGroups() {
			out.User.Linux.SupplementalGroups = append(out.User.Linux.SupplementalGroups, int64(group))
		}
	}
	if container.Lifecycle != nil {
		out.StopSignal = container.Lifecycle.StopSignal
	}
	return out
}

func terminated(pod *corev1.Pod, container string, report *podv1.Terminated) *corev1.ContainerStateTerminated {
	if report == nil {
		return nil
	}
	return &corev1.ContainerStateTerminated{
		ExitCode:    report.GetExitCode(),
		Reason:      report.GetReason(),
		Message:     report.GetMessage(),
		StartedAt:   apiTime(report.GetStartedAt()),
		FinishedAt:  apiTime(report.GetFinishedAt()),
		ContainerID: ContainerID(pod, container, report.GetRun()),
	}
}

func mountStatuses(container *corev1.Container) []corev1.VolumeMountStatus {
	var out []corev1.VolumeMountStatus
	for _, mount := range container.VolumeMounts {
		status := corev1.VolumeMountStatus{Name: mount.Name, MountPath: mount.MountPath, ReadOnly: mount.ReadOnly}
		if mount.ReadOnly {
			mode := ptr.Deref(mount.RecursiveReadOnly, corev1.RecursiveReadOnlyDisabled)
			if mode == corev1.RecursiveReadOnlyIfPossible {
				mode = corev1.RecursiveReadOnlyEnabled
			}
			status.RecursiveReadOnly = &mode
		}
		out = append(out, status)
	}
	return out
}

// apiTime drops a time that the API could not store, which a guest is free to send.
func apiTime(stamp *timestamppb.Timestamp) metav1.Time {
	if !stamp.IsValid() {
		return metav1.Time{}
	}
	return metav1.NewTime(time.Unix(stamp.GetSeconds(), 0))
}
