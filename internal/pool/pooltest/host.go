package pooltest

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// Host speaks a host's protocol and runs no VM: a pod is running and ready as soon as it arrives.
type Host struct {
	hostv1.UnimplementedHostServer

	mu    sync.Mutex
	state HostState
	// changed is closed and replaced at each change.
	changed chan struct{}
	version uint64
}

// HostState is what a test can see of a Host, and change.
type HostState struct {
	// Room is how many pods fit.
	Room  int64
	Epoch uint64
	// Down makes Watch fail.
	Down bool
	// OnEnsure, if set, comes first in EnsurePod, and fails the call by returning an error.
	OnEnsure func(*hostv1.EnsurePodRequest) error
	// Lingers keeps a pod that is told to stop running.
	Lingers bool

	Pods    map[string]*hostv1.PodReport
	Ensured []*hostv1.EnsurePodRequest
	Removed []string
	Routes  *hostv1.Routes
}

// NewHost returns an empty host with room for that many pods.
func NewHost(room int64) *Host {
	return &Host{state: HostState{Room: room, Pods: map[string]*hostv1.PodReport{}}, changed: make(chan struct{})}
}

// Change edits the host's state, and reports the outcome to whoever watches.
func (h *Host) Change(edit func(*HostState)) {
	h.mu.Lock()
	defer h.mu.Unlock()
	edit(&h.state)
	h.version++
	close(h.changed)
	h.changed = make(chan struct{})
}

// State returns a copy of the host's state.
func (h *Host) State() HostState {
	h.mu.Lock()
	defer h.mu.Unlock()
	state := h.state
	state.Pods = maps.Clone(state.Pods)
	for uid, report := range state.Pods {
		state.Pods[uid] = proto.CloneOf(report)
	}
	return state
}

func (h *Host) capacity() *hostv1.Capacity {
	const plenty = 1 << 50
	used := &podv1.Resources{}
	for _, report := range h.state.Pods {
		if report.GetVmState() != hostv1.VMState_VM_STATE_GONE {
			used.Pods++
		}
	}
	offered := &podv1.Resources{MilliCpu: plenty, MemoryBytes: plenty, DiskBytes: plenty, Pods: h.state.Room}
	return &hostv1.Capacity{Version: h.version, Offered: offered, Used: used}
}

func (h *Host) report(uid string) *hostv1.PodReport {
	report := proto.CloneOf(h.state.Pods[uid])
	report.Version = h.version
	return report
}

// Watch sends all pods at each change.
func (h *Host) Watch(request *hostv1.WatchRequest, stream hostv1.Host_WatchServer) error {
	var sent []string
	for first := true; ; first = false {
		h.mu.Lock()
		h.state.Epoch = max(h.state.Epoch, request.GetEpoch())
		epoch, down, changed := h.state.Epoch, h.state.Down, h.changed
		message := &hostv1.WatchResponse{Capacity: h.capacity(), InventoryComplete: first}
		message.RemovedPodUids = slices.DeleteFunc(sent, func(uid string) bool { return h.state.Pods[uid] != nil })
		sent = slices.Collect(maps.Keys(h.state.Pods))
		for _, uid := range sent {
			message.Pods = append(message.Pods, h.report(uid))
		}
		h.mu.Unlock()

		if down {
			return status.Error(codes.Unavailable, "the host is down")
		}
		if epoch > request.GetEpoch() {
			return Refuse(&hostv1.Refusal{Reason: hostv1.Refusal_REASON_STALE_EPOCH, HighestEpoch: epoch})
		}
		if err := stream.Send(message); err != nil {
			return err
		}
		select {
		case <-stream.Context().Done():
			return nil
		case <-changed:
		case <-time.After(time.Second):
		}
	}
}

// EnsurePod admits any pod that OnEnsure lets through.
func (h *Host) EnsurePod(_ context.Context, request *hostv1.EnsurePodRequest) (reply *hostv1.EnsurePodResponse, err error) {
	h.Change(func(s *HostState) {
		s.Ensured = append(s.Ensured, request)
		if s.OnEnsure != nil {
			if err = s.OnEnsure(request); err != nil {
				return
			}
		}
		pod := request.GetPod()
		if s.Pods[pod.GetUid()] == nil {
			s.Pods[pod.GetUid()] = RunningReport(pod, request.GetGeneration())
		}
		report := s.Pods[pod.GetUid()]
		if report.GetVmState() == hostv1.VMState_VM_STATE_DOWN {
			report.VmState = hostv1.VMState_VM_STATE_RUNNING
		}
		if report.Stopping = pod.GetStop() != nil; report.Stopping && !s.Lingers {
			Succeed(report)
		}
		h.version++
		reply = &hostv1.EnsurePodResponse{Capacity: h.capacity(), Report: h.report(pod.GetUid())}
	})
	return reply, err
}

// RemovePod forgets a pod.
func (h *Host) RemovePod(_ context.Context, request *hostv1.RemovePodRequest) (reply *hostv1.RemovePodResponse, _ error) {
	h.Change(func(s *HostState) {
		s.Removed = append(s.Removed, request.GetUid())
		if s.Pods[request.GetUid()].GetGeneration() <= request.GetGeneration() {
			delete(s.Pods, request.GetUid())
		}
		h.version++
		reply = &hostv1.RemovePodResponse{Capacity: h.capacity()}
	})
	return reply, nil
}

// SetRoutes keeps the table.
func (h *Host) SetRoutes(_ context.Context, request *hostv1.SetRoutesRequest) (*hostv1.SetRoutesResponse, error) {
	h.Change(func(s *HostState) { s.Routes = request.GetRoutes() })
	return &hostv1.SetRoutesResponse{}, nil
}

// UpdateCluster accepts any update.
func (h *Host) UpdateCluster(stream hostv1.Host_UpdateClusterServer) error {
	return stream.SendAndClose(&hostv1.UpdateClusterResponse{})
}

// RunningReport is the report of a pod whose containers are all ready.
func RunningReport(pod *podv1.Pod, generation uint64) *hostv1.PodReport {
	report := &hostv1.PodReport{
		Uid: pod.GetUid(), Namespace: pod.GetNamespace(), Name: pod.GetName(), Generation: generation,
		Address: pod.GetNetwork().GetAddress(), VmState: hostv1.VMState_VM_STATE_RUNNING,
		Status: &podv1.Status{Phase: podv1.Phase_PHASE_RUNNING, Initialized: true},
	}
	for _, container := range pod.GetContainers() {
		report.Status.Containers = append(report.Status.Containers, &podv1.ContainerStatus{
			Name: container.GetName(), Ready: true, Started: true, State: &podv1.ContainerStatus_Running{Running: &podv1.Running{}},
		})
	}
	return report
}

// Succeed turns a report into that of a pod that has ended well, and whose VM is gone.
func Succeed(report *hostv1.PodReport) {
	report.VmState, report.Status.Phase = hostv1.VMState_VM_STATE_GONE, podv1.Phase_PHASE_SUCCEEDED
	for _, container := range report.GetStatus().GetContainers() {
		container.Ready, container.State = false, &podv1.ContainerStatus_Terminated{Terminated: &podv1.Terminated{Reason: "Completed"}}
	}
}
