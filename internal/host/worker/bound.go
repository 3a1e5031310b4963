package worker

import (
	"math"
	"regexp"
	"slices"

	"google.golang.org/protobuf/types/known/timestamppb"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/api/strict"
	"github.com/vmpool/vmpool/internal/clip"
)

// A guest is hostile. Whatever it sends is copied field by field, within these bounds, so that
// nothing unknown or unbounded reaches the disk, the leader or Kubernetes.
const (
	maxMessageBytes = 4096
	maxEventBytes   = 1024
	maxImageBytes   = 512
	maxGroups       = 256
	// All the messages of a pod's containers together.
	messageBudget = 64 << 10
	maxRun        = math.MaxInt32 - 1
	maxStreams    = 200

	// Updates are read at one rate, and coalesced into statuses at a lower one.
	updatesPerSecond, updateBurst  = 50, 200
	statusesPerSecond, statusBurst = 2, 40
	eventsPerSecond, eventBurst    = 1, 100
	// Under pull policy Always, each restart that a guest claims costs a call to a registry.
	repullsPerSecond, repullBurst = 0.2, 30
)

var reasonPattern = regexp.MustCompile(`^[A-Za-z][A-Za-z0-9]{0,63}$`)

func boundReason(reason string) string {
	if reason == "" || reasonPattern.MatchString(reason) {
		return reason
	}
	return "Unknown"
}

func boundTime(at *timestamppb.Timestamp) *timestamppb.Timestamp {
	if !at.IsValid() || at.Seconds < 0 {
		return nil
	}
	return &timestamppb.Timestamp{Seconds: at.Seconds, Nanos: at.Nanos}
}

func hasContainer(pod *podv1.Pod, name string) bool {
	return slices.ContainsFunc(pod.Containers, func(container *podv1.Container) bool { return container.Name == name })
}

// boundStatus returns what can be believed of a claimed status. A container that the claim leaves
// out, or takes back to an earlier run, keeps its last status.
func boundStatus(pod *podv1.Pod, last, claimed *podv1.Status) *podv1.Status {
	status := &podv1.Status{
		Phase:       last.Phase,
		Reason:      boundReason(claimed.Reason),
		Message:     clip.Text(claimed.Message, maxMessageBytes),
		Initialized: claimed.Initialized,
	}
	if claimed.Phase >= podv1.Phase_PHASE_PENDING && claimed.Phase <= podv1.Phase_PHASE_FAILED {
		status.Phase = claimed.Phase
	}
	messageBytes := min(maxMessageBytes, messageBudget/(2*len(pod.Containers)))
	for _, container := range pod.Containers {
		current := containerStatus(last, container.Name)
		if claim := containerStatus(claimed, container.Name); claim != nil {
			if bounded := boundContainer(claim, messageBytes); bounded.RestartCount >= current.GetRestartCount() && nextRun(bounded) >= nextRun(current) {
				current = bounded
			}
		}
		if current != nil {
			status.Containers = append(status.Containers, current)
		}
	}
	return status
}

func boundContainer(claimed *podv1.ContainerStatus, messageBytes int) *podv1.ContainerStatus {
	status := &podv1.ContainerStatus{
		Name:         claimed.Name,
		Ready:        claimed.Ready,
		Started:      claimed.Started,
		RestartCount: min(claimed.RestartCount, maxRun),
		Image:        clip.Text(claimed.Image, maxImageBytes),
		ImageId:      clip.Text(claimed.ImageId, maxImageBytes),
	}
	terminated := func(claimed *podv1.Terminated) *podv1.Terminated {
		if claimed == nil {
			return nil
		}
		return &podv1.Terminated{
			ExitCode:   claimed.ExitCode,
			Reason:     boundReason(claimed.Reason),
			Message:    clip.Text(claimed.Message, messageBytes),
			StartedAt:  boundTime(claimed.StartedAt),
			FinishedAt: boundTime(claimed.FinishedAt),
			Run:        min(claimed.Run, status.RestartCount),
		}
	}
	status.LastTermination = terminated(claimed.LastTermination)
	switch {
	case claimed.GetRunning() != nil:
		status.State = &podv1.ContainerStatus_Running{Running: &podv1.Running{StartedAt: boundTime(claimed.GetRunning().StartedAt)}}
	case claimed.GetTerminated() != nil:
		status.State = &podv1.ContainerStatus_Terminated{Terminated: terminated(claimed.GetTerminated())}
	case claimed.GetWaiting() != nil:
		status.State = &podv1.ContainerStatus_Waiting{Waiting: &podv1.Waiting{
			Reason:  boundReason(claimed.GetWaiting().Reason),
			Message: clip.Text(claimed.GetWaiting().Message, messageBytes),
		}}
	}
	if user := claimed.User; user != nil {
		status.User = &podv1.User{Uid: user.Uid, Gid: user.Gid, Groups: slices.Clone(user.Groups[:min(len(user.Groups), maxGroups)])}
	}
	return status
}

// boundEvent returns nil for an event that cannot be used.
func boundEvent(pod *podv1.Pod, claimed *podv1.Event) *podv1.Event {
	if !reasonPattern.MatchString(claimed.GetReason()) || claimed.Container != "" && !hasContainer(pod, claimed.Container) {
		return nil
	}
	message := clip.Text(strict.Name(clip.Text(claimed.Message, maxEventBytes)), maxEventBytes)
	return &podv1.Event{Warning: claimed.Warning, Reason: claimed.Reason, Container: claimed.Container, Message: message}
}

// boundUsage keeps the figures of the pod's own containers and volumes, with no more memory or
// disk than the VM has, so that one pod cannot skew the sums over a pool.
func boundUsage(pod *podv1.Pod, claimed *podv1.Usage) *podv1.Usage {
	memory := uint64(pod.Machine.MemoryBytes)
	storage := memory + uint64(pod.Machine.DiskBytes)
	compute := func(claimed *podv1.ComputeUsage) *podv1.ComputeUsage {
		if claimed == nil {
			return nil
		}
		return &podv1.ComputeUsage{
			CpuNanoseconds:  min(claimed.CpuNanoseconds, math.MaxInt64),
			MemoryBytes:     min(claimed.MemoryBytes, memory),
			WorkingSetBytes: min(claimed.WorkingSetBytes, memory),
			RssBytes:        min(claimed.RssBytes, memory),
			PageFaults:      claimed.PageFaults,
			MajorPageFaults: claimed.MajorPageFaults,
		}
	}
	filesystem := func(claimed *podv1.FilesystemUsage) *podv1.FilesystemUsage {
		if claimed == nil {
			return nil
		}
		return &podv1.FilesystemUsage{
			UsedBytes:      min(claimed.UsedBytes, storage),
			AvailableBytes: min(claimed.AvailableBytes, storage),
			CapacityBytes:  min(claimed.CapacityBytes, storage),
			InodesUsed:     min(claimed.InodesUsed, storage),
		}
	}
	usage := &podv1.Usage{
		Time:          timestamppb.Now(),
		Total:         compute(claimed.GetTotal()),
		WritableDisk:  filesystem(claimed.GetWritableDisk()),
		ReceivedBytes: claimed.GetReceivedBytes(),
		SentBytes:     claimed.GetSentBytes(),
		Processes:     min(claimed.GetProcesses(), math.MaxInt32),
	}
	for _, container := range pod.Containers {
		if i := slices.IndexFunc(claimed.GetContainers(), func(c *podv1.ContainerUsage) bool { return c.GetName() == container.Name }); i >= 0 {
			claim := claimed.Containers[i]
			usage.Containers = append(usage.Containers, &podv1.ContainerUsage{
				Name:          container.Name,
				StartedAt:     boundTime(claim.StartedAt),
				Compute:       compute(claim.Compute),
				WritableLayer: filesystem(claim.WritableLayer),
			})
		}
	}
	for _, volume := range pod.Volumes {
		if i := slices.IndexFunc(claimed.GetVolumes(), func(v *podv1.VolumeUsage) bool { return v.GetName() == volume.Name }); i >= 0 {
			usage.Volumes = append(usage.Volumes, &podv1.VolumeUsage{Name: volume.Name, Filesystem: filesystem(claimed.Volumes[i].GetFilesystem())})
		}
	}
	return usage
}
