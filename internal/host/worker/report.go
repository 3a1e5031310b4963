package worker

import (
	"fmt"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/clip"
	"github.com/vmpool/vmpool/internal/host/records"
)

// publish reports the newest status. A terminal phase is held back until the VM is gone.
func (w *Worker) publish(state hostv1.VMState) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if state == hostv1.VMState_VM_STATE_DOWN && w.confirmed {
		state = hostv1.VMState_VM_STATE_STARTING
	}
	w.state, w.published = state, w.status
	if state != hostv1.VMState_VM_STATE_GONE {
		w.published = withoutEnd(w.status)
	}
	w.settleTrace()
	w.announce()
}

// announce needs the lock.
func (w *Worker) announce() {
	report := Describe(w.desired, w.state, w.published)
	if w.state == hostv1.VMState_VM_STATE_NOT_RESTORED {
		report.RestoreFailure = w.restoreFailure
	}
	report.AwaitsRelease = w.unthawed && w.desired.Restore.Held
	report.Suspension = describeSuspension(w.desired.Save(), w.suspension, w.state)
	if report.Move = w.departure.report; report.Move.GetStep() == hostv1.MoveReport_STEP_HANDED_OVER {
		report.VmState = hostv1.VMState_VM_STATE_HANDED_OVER
	}
	// Any sooner, the news would cost the leader a write of its own.
	if report.VmState == hostv1.VMState_VM_STATE_RUNNING {
		report.Build, report.Platform = w.build, w.platform
	}
	w.observer.Report(report)
}

// Describe returns the report of a pod, without a version.
func Describe(desired records.Desired, state hostv1.VMState, status *podv1.Status) *hostv1.PodReport {
	pod := desired.Pod.Message
	return &hostv1.PodReport{
		Uid:        pod.GetUid(),
		Namespace:  pod.GetNamespace(),
		Name:       pod.GetName(),
		Generation: desired.Generation,
		Address:    pod.GetNetwork().GetAddress(),
		Charge:     pod.GetMachine().GetCharge(),
		VmState:    state,
		Status:     status,
		Stopping:   pod.GetStop() != nil,
	}
}

func (w *Worker) inform(reason, container, format string, args ...any) {
	w.emit(&podv1.Event{Reason: reason, Container: container, Message: clip.Text(fmt.Sprintf(format, args...), maxEventBytes)})
}

func (w *Worker) warn(reason, container, format string, args ...any) {
	w.emit(&podv1.Event{Warning: true, Reason: reason, Container: container, Message: clip.Text(fmt.Sprintf(format, args...), maxEventBytes)})
}

func (w *Worker) emit(event *podv1.Event) {
	w.observer.Event(&hostv1.PodEvent{Uid: w.uid, Event: event})
}
