package worker

import (
	"slices"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/tracing"
)

// settleTrace ends the trace of the pod's start if what is published shows its outcome. It needs the lock.
func (w *Worker) settleTrace() {
	switch pod := w.desired.Pod.Message; {
	case !w.trace.Open():
	case pod.Stop != nil || w.state == hostv1.VMState_VM_STATE_NOT_RESTORED:
		w.trace.Finish(tracing.Withdrawn)
	case w.state == hostv1.VMState_VM_STATE_GONE:
		w.trace.Finish(tracing.Ended)
	case w.state == hostv1.VMState_VM_STATE_RUNNING && containersReady(pod, w.published):
		w.trace.Finish(tracing.Ready)
	}
}

// abandonTrace is for a worker that stops looking after its pod.
func (w *Worker) abandonTrace() {
	if w.removal.Err() != nil {
		w.trace.Finish(tracing.Withdrawn)
	} else {
		w.trace.Finish(tracing.Interrupted)
	}
}

func containersReady(pod *podv1.Pod, status *podv1.Status) bool {
	return !slices.ContainsFunc(pod.Containers, func(container *podv1.Container) bool {
		serves := container.Kind == podv1.ContainerKind_CONTAINER_KIND_REGULAR || container.Kind == podv1.ContainerKind_CONTAINER_KIND_SIDECAR
		return serves && !containerStatus(status, container.Name).GetReady()
	})
}
