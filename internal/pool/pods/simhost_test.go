package pods

import (
	"fmt"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/hostclient"
	"github.com/vmpool/vmpool/internal/pool/leases"
)

// simHost is a machine and its hostd's handling of orders, as in internal/host.
type simHost struct {
	*world
	node node
	name string
	room int
	// object is nil once the VMHost is deleted.
	object *v1alpha1.VMHost
	keeper simKeeper
	// off and crashed count the faults that keep the machine, and hostd, from running.
	off, crashed int
	bootedAt     time.Duration
	// incarnation rises when hostd stops, which ends its connections.
	incarnation int

	fence      uint64
	watched    simOrder
	revision   uint64
	vms        []*simVM
	tombstones map[types.UID]tombstone
	watches    []*simSession
}

type simOrder struct{ epoch, sequence uint64 }

func (o simOrder) before(other simOrder) bool {
	return o.epoch < other.epoch || o.epoch == other.epoch && o.sequence < other.sequence
}

type tombstone struct {
	generation uint64
	finished   bool
}

var errDamaged = status.Error(codes.DataLoss, "the record is damaged")

func refusal(reason hostv1.Refusal_Reason) error {
	return &hostclient.Error{Refusal: &hostv1.Refusal{Reason: reason, Message: reason.String()}}
}

func newSimHost(w *world, n node) *simHost {
	h := &simHost{world: w, node: n, name: fmt.Sprint("h", int(n)), room: 2, tombstones: map[types.UID]tombstone{}}
	h.keeper = simKeeper{host: h, slowness: 0.92 + 0.16*w.rand.Float64(), lateness: w.upTo(1500 * time.Millisecond)}
	h.object = &v1alpha1.VMHost{
		ObjectMeta: metav1.ObjectMeta{Name: h.name},
		Spec:       v1alpha1.VMHostSpec{Pool: "test", Enrolment: v1alpha1.Enrolment{Address: "192.0.2.1", KeeperPort: 1}},
	}
	return h
}

func (h *simHost) peer() leases.Peer { return leases.Peer{Name: h.name} }

func (h *simHost) hostdRuns() bool { return h.off == 0 && h.crashed == 0 }

func (h *simHost) find(uid types.UID) *simVM {
	for _, vm := range h.vms {
		if vm.pod.uid == uid {
			return vm
		}
	}
	return nil
}

func (h *simHost) tick() {
	h.keeper.tick()
	for _, vm := range h.vms {
		h.work(vm)
	}
}

func (h *simHost) stopHostd() {
	h.logf("hostd of %s stops", h.name)
	h.crashed, h.incarnation, h.watches, h.watched = h.crashed+1, h.incarnation+1, nil, simOrder{}
}

func (h *simHost) startHostd() {
	if h.crashed--; !h.hostdRuns() {
		return
	}
	h.logf("hostd of %s starts", h.name)
	for _, vm := range h.vms {
		vm.inherit()
		h.changed(vm)
	}
}

func (h *simHost) powerOff() {
	h.logf("%s loses power", h.name)
	h.off++
	h.stopHostd()
	for _, vm := range h.vms {
		vm.alive = false
	}
}

func (h *simHost) powerOn() {
	if h.off--; h.off == 0 {
		h.bootedAt, h.keeper.deadline = h.now, 0
	}
	h.startHostd()
}

func (h *simHost) used() (count int) {
	for _, vm := range h.vms {
		if vm.charged() {
			count++
		}
	}
	return count
}

func (h *simHost) capacity() *hostv1.Capacity {
	const plenty = 1 << 50
	offered := &podv1.Resources{MilliCpu: plenty, MemoryBytes: plenty, DiskBytes: plenty, Pods: int64(h.room)}
	if h.planted == noReservations {
		offered.Pods++
	}
	return &hostv1.Capacity{Version: h.revision, Offered: offered, Used: &podv1.Resources{Pods: int64(h.used())}}
}

func (h *simHost) changed(vm *simVM) {
	h.revision++
	vm.report = vm.describe(h.revision)
	if h.tracing {
		h.logf("%s has %s/%d: %v, %v, runs %t", h.name, vm.pod.uid, vm.generation, vm.report.GetVmState(), vm.move.step, h.runs(vm))
	}
	h.tell(&hostv1.WatchResponse{Pods: []*hostv1.PodReport{vm.report}})
	h.after(h.brief(), func() { h.work(vm) })
}

func (h *simHost) tell(message *hostv1.WatchResponse) {
	h.stirred, message.Capacity = true, h.capacity()
	for _, s := range h.watches {
		s.push(message)
	}
}

// admits checks an order's connection and its epoch.
func (h *simHost) admits(incarnation int, epoch uint64) error {
	switch {
	case !h.hostdRuns() || incarnation != h.incarnation:
		return errNoAnswer
	case epoch < h.fence:
		return refusal(hostv1.Refusal_REASON_STALE_EPOCH)
	case epoch > h.fence:
		for _, s := range h.watches {
			s.broken = true
		}
		h.fence, h.watches = epoch, nil
	}
	return nil
}

func (h *simHost) watch(s *simSession, last simOrder) {
	if h.watched.before(last) && h.planted != lateOrders {
		h.watched = last
	}
	h.watches = append(slices.DeleteFunc(h.watches, func(old *simSession) bool { return old.broken }), s)
	inventory := &hostv1.WatchResponse{Info: &hostv1.HostInfo{}, Capacity: h.capacity(), InventoryComplete: true}
	for _, vm := range h.vms {
		inventory.Pods = append(inventory.Pods, vm.report)
	}
	s.push(inventory)
}

func (h *simHost) ensure(order simOrder, request *hostv1.EnsurePodRequest) (*simVM, error) {
	uid, generation := types.UID(request.GetPod().GetUid()), request.GetGeneration()
	vm, buried := h.find(uid), h.tombstones[uid]
	switch {
	case buried.finished || generation <= buried.generation:
		return nil, refusal(hostv1.Refusal_REASON_STALE_PLACEMENT)
	case vm == nil:
		return h.admit(order, request)
	case vm.damaged:
		return nil, errDamaged
	case generation < vm.generation:
		return nil, refusal(hostv1.Refusal_REASON_STALE_PLACEMENT)
	case generation == vm.generation && order.before(vm.order):
		return vm, nil
	case request.GetIncoming().GetGeneration() == vm.generation:
		return nil, refusal(hostv1.Refusal_REASON_INVALID)
	case generation > vm.generation && !vm.carriesOn(request):
		h.remove(uid, vm.generation)
		return h.admit(order, request)
	}
	vm.update(order, request)
	h.changed(vm)
	return vm, nil
}

func (h *simHost) admit(order simOrder, request *hostv1.EnsurePodRequest) (*simVM, error) {
	if h.watched.sequence > 0 && !h.watched.before(order) {
		return nil, errNoAnswer
	}
	vm := newSimVM(h.world, request)
	refuse := func(reason hostv1.Refusal_Reason) (*simVM, error) {
		h.logf("%s refuses %s/%d: %v", h.name, vm.pod.uid, request.GetGeneration(), reason)
		h.tombstones[vm.pod.uid] = tombstone{generation: request.GetGeneration()}
		return nil, refusal(reason)
	}
	switch {
	case request.GetMoveTo() != nil:
		return refuse(hostv1.Refusal_REASON_STALE_PLACEMENT)
	case request.GetRestore() != nil && request.GetRestore().GetSource() == nil:
		return refuse(hostv1.Refusal_REASON_INVALID)
	case request.GetPod().GetStop() != nil && request.GetIncoming() == nil:
		vm.state = hostv1.VMState_VM_STATE_GONE
	case h.used() >= h.room:
		return refuse(hostv1.Refusal_REASON_TOO_MANY_PODS)
	case slices.ContainsFunc(h.vms, func(other *simVM) bool { return other.charged() && other.address == vm.address }):
		return refuse(hostv1.Refusal_REASON_ADDRESS_IN_USE)
	}
	vm.update(order, request)
	h.vms = append(h.vms, vm)
	h.changed(vm)
	return vm, nil
}

func (h *simHost) remove(uid types.UID, generation uint64) {
	vm, buried := h.find(uid), h.tombstones[uid]
	if vm != nil && vm.generation > generation {
		return
	}
	finished := vm != nil && vm.state == hostv1.VMState_VM_STATE_GONE
	h.tombstones[uid] = tombstone{max(buried.generation, generation), buried.finished || finished}
	if vm == nil || finished && h.planted == forgetfulRemoval {
		return
	}
	h.logf("%s removes %s/%d", h.name, uid, vm.generation)
	h.vms = slices.DeleteFunc(slices.Clone(h.vms), func(other *simVM) bool { return other == vm })
	h.revision++
	h.tell(&hostv1.WatchResponse{RemovedPodUids: []string{string(uid)}})
}
