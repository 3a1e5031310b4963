package pods

import (
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/types"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/pool/pooltest"
)

// simVM is one placement on a host, as in internal/host/worker.
type simVM struct {
	pod        *simPod
	address    string
	generation uint64
	order      simOrder
	request    *hostv1.EnsurePodRequest
	report     *hostv1.PodReport
	state      hostv1.VMState
	damaged    bool
	// alive is true while QEMU is, and started once the pod's processes have been let run here.
	alive, started bool
	writes         int

	// base is the snapshot to restore.
	base *simSnapshot
	held bool
	// save is the last suspension that was asked for. The VM is paused for it until it has failed.
	save struct {
		id, manifest   string
		paused, failed bool
	}
	move struct {
		generation      uint64
		target          *simHost
		step            hostv1.MoveReport_Step
		paused, settled bool
	}
	arrival struct{ loaded, proven, discarded bool }
}

type simSnapshot struct {
	id, manifest string
	pod          *simPod
	writes       int
	holders      []*simHost
}

func (w *world) snapshot(matches func(*simSnapshot) bool) *simSnapshot {
	if i := slices.IndexFunc(w.snapshots, matches); i >= 0 {
		return w.snapshots[i]
	}
	return nil
}

func newSimVM(w *world, request *hostv1.EnsurePodRequest) *simVM {
	vm := &simVM{
		pod: w.pod(types.UID(request.GetPod().GetUid())), address: request.GetPod().GetNetwork().GetAddress(),
		state: hostv1.VMState_VM_STATE_STARTING, held: request.GetRestore().GetHold() && w.planted != noHold,
	}
	vm.base = w.snapshot(func(s *simSnapshot) bool {
		return s.manifest == request.GetRestore().GetSource().GetSubject().GetManifest()
	})
	if request.GetIncoming() != nil {
		vm.state = hostv1.VMState_VM_STATE_INCOMING
	}
	return vm
}

func (h *simHost) runs(vm *simVM) bool {
	return vm.alive && vm.started && !vm.save.paused && !vm.move.paused && !h.keeper.paused()
}

func (vm *simVM) charged() bool {
	return vm.state != hostv1.VMState_VM_STATE_GONE && vm.state != hostv1.VMState_VM_STATE_NOT_RESTORED && vm.state != hostv1.VMState_VM_STATE_HANDED_OVER
}

func (vm *simVM) sending() bool { return vm.move.step == hostv1.MoveReport_STEP_COPYING }

func (vm *simVM) carriesOn(request *hostv1.EnsurePodRequest) bool {
	manifest := request.GetRestore().GetSource().GetSubject().GetManifest()
	return vm.state == hostv1.VMState_VM_STATE_GONE || vm.charged() && vm.state != hostv1.VMState_VM_STATE_INCOMING && request.GetIncoming() == nil &&
		(request.GetRestore() == nil || vm.base != nil && vm.base.manifest == manifest) && vm.address == request.GetPod().GetNetwork().GetAddress()
}

func (vm *simVM) update(order simOrder, request *hostv1.EnsurePodRequest) {
	vm.generation, vm.order, vm.request = request.GetGeneration(), order, request
	vm.held = vm.held && (request.GetRestore() == nil || request.GetRestore().GetHold())
	vm.arrival.proven = vm.arrival.proven || request.GetIncoming() == nil
	if vm.state == hostv1.VMState_VM_STATE_DOWN {
		vm.state = hostv1.VMState_VM_STATE_STARTING
	}
	if vm.save.id != request.GetSuspend().GetName().GetId() {
		vm.failSave()
	}
}

func (vm *simVM) failSave() { vm.save.manifest, vm.save.paused, vm.save.failed = "", false, true }

func (vm *simVM) failMove() { vm.move.step, vm.move.paused = hostv1.MoveReport_STEP_FAILED, false }

// inherit is what a new hostd makes of the placement.
func (vm *simVM) inherit() {
	if vm.damaged {
		return
	}
	if vm.move.settled = false; vm.sending() {
		vm.failMove()
	}
	if !vm.charged() || vm.state == hostv1.VMState_VM_STATE_INCOMING {
		return
	}
	if vm.alive = vm.alive && vm.started; !vm.alive {
		if vm.state = hostv1.VMState_VM_STATE_DOWN; vm.save.manifest == "" {
			vm.failSave()
		}
	}
}

func (vm *simVM) describe(version uint64) *hostv1.PodReport {
	report := pooltest.RunningReport(vm.request.GetPod(), vm.generation)
	report.Version, report.VmState, report.Stopping = version, vm.state, vm.request.GetPod().GetStop() != nil
	switch {
	case vm.state == hostv1.VMState_VM_STATE_GONE:
		pooltest.Succeed(report)
		return report
	case !vm.started:
		report.Status = &podv1.Status{Phase: podv1.Phase_PHASE_PENDING}
	}
	if vm.damaged {
		if awaited := vm.state == hostv1.VMState_VM_STATE_INCOMING && !vm.arrival.proven; !awaited && vm.state != hostv1.VMState_VM_STATE_NOT_RESTORED {
			report.VmState = hostv1.VMState_VM_STATE_DOWN
		}
		return report
	}
	report.AwaitsRelease = vm.held && vm.alive
	if vm.move.target != nil {
		report.Move = &hostv1.MoveReport{Generation: vm.move.generation, Step: vm.move.step}
	}
	switch id := vm.request.GetSuspend().GetName().GetId(); {
	case id == "" || id != vm.save.id:
	case vm.save.failed:
		report.Suspension = &hostv1.Suspension{SnapshotId: id, Outcome: &hostv1.Suspension_Failure{Failure: "it has failed"}}
	case vm.save.manifest != "":
		report.Suspension = &hostv1.Suspension{SnapshotId: id, Outcome: &hostv1.Suspension_Manifest{Manifest: vm.save.manifest}}
	}
	return report
}

// work takes a placement's next step, if one is due.
func (h *simHost) work(vm *simVM) {
	if !h.hostdRuns() || vm.damaged || h.find(vm.pod.uid) != vm {
		return
	}
	h.tellTarget(vm)
	save := vm.request.GetSuspend().GetName().GetId()
	switch {
	case !vm.charged():
		return
	case vm.state == hostv1.VMState_VM_STATE_INCOMING:
		if !vm.arrival.proven {
			return
		}
		vm.arrive()
	case vm.sending():
		h.moveOn(vm)
	case vm.request.GetPod().GetStop() != nil:
		h.end(vm)
		return
	case save != "" && save != vm.save.id:
		vm.save.id, vm.save.manifest, vm.save.paused, vm.save.failed = save, "", true, false
		if !vm.alive || !vm.started {
			vm.failSave()
		}
	case vm.save.paused && vm.save.manifest == "" && !h.keeper.paused():
		vm.save.manifest = fmt.Sprintf("sha256:%064x", len(h.snapshots))
		h.snapshots = append(h.snapshots, &simSnapshot{vm.save.id, vm.save.manifest, vm.pod, vm.writes, []*simHost{h}})
	case save != "" || vm.state == hostv1.VMState_VM_STATE_DOWN:
		return
	case vm.state == hostv1.VMState_VM_STATE_STARTING:
		if !h.start(vm) {
			return
		}
	case vm.request.GetMoveTo().GetGeneration() > vm.move.generation:
		to := vm.request.GetMoveTo()
		vm.move.generation, vm.move.target = to.GetGeneration(), h.host(to.GetTarget().GetHost())
		vm.move.step, vm.move.settled = hostv1.MoveReport_STEP_COPYING, false
	default:
		return
	}
	h.changed(vm)
}

func (h *simHost) start(vm *simVM) (changed bool) {
	serves := func(holder *simHost) bool { return holder == h || holder.hostdRuns() && h.linked(h.node, holder.node) }
	switch restoring := vm.base != nil && !vm.started; {
	case h.keeper.paused() || vm.held && vm.alive:
		return false
	case !restoring || vm.alive:
		vm.alive, vm.started, vm.state = true, true, hostv1.VMState_VM_STATE_RUNNING
	case slices.ContainsFunc(vm.base.holders, serves):
		vm.alive, vm.writes = true, vm.base.writes
	default:
		vm.state = hostv1.VMState_VM_STATE_NOT_RESTORED
	}
	return true
}

func (h *simHost) end(vm *simVM) {
	if vm.sending() {
		vm.failMove()
	}
	vm.pod.exited = vm.pod.exited || vm.started
	vm.alive, vm.state = false, hostv1.VMState_VM_STATE_GONE
	h.changed(vm)
}

// moveOn pauses the VM and loads the target, and at the next call commits.
func (h *simHost) moveOn(vm *simVM) {
	target := vm.move.target
	twin := target.find(vm.pod.uid)
	switch {
	case vm.request.GetMoveTo().GetGeneration() != vm.move.generation:
		vm.failMove()
	case vm.move.paused:
		vm.move.step, vm.state, vm.alive = hostv1.MoveReport_STEP_HANDED_OVER, hostv1.VMState_VM_STATE_HANDED_OVER, false
	case !h.runs(vm) || !target.hostdRuns() || target.keeper.paused() || !h.linked(h.node, target.node):
		vm.failMove()
	case twin == nil || twin.generation != vm.move.generation || twin.state != hostv1.VMState_VM_STATE_INCOMING || twin.damaged || twin.arrival.discarded:
		vm.failMove()
	default:
		vm.move.paused = true
		twin.arrival.loaded, twin.alive, twin.writes = true, true, vm.writes
	}
}

// tellTarget is repeated until the target has heard how the move ended.
func (h *simHost) tellTarget(vm *simVM) {
	move := vm.move
	if move.target == nil || move.settled || vm.sending() {
		return
	}
	h.send(h.node, move.target.node, func() {
		if !move.target.hostdRuns() {
			return
		}
		vm.move.settled = vm.move.generation == move.generation
		twin := move.target.find(vm.pod.uid)
		switch {
		case twin == nil || twin.generation != move.generation || twin.damaged:
		case move.step == hostv1.MoveReport_STEP_HANDED_OVER:
			twin.arrival.proven = true
			move.target.work(twin)
		case twin.state == hostv1.VMState_VM_STATE_INCOMING:
			twin.arrival.loaded, twin.arrival.discarded, twin.alive = false, true, false
		}
	})
}

func (vm *simVM) arrive() {
	switch {
	case !vm.arrival.loaded:
		vm.state = hostv1.VMState_VM_STATE_NOT_RESTORED
	case vm.alive:
		vm.started, vm.state = true, hostv1.VMState_VM_STATE_RUNNING
	default:
		vm.started, vm.state = true, hostv1.VMState_VM_STATE_DOWN
	}
}
