package cluster

import (
	"cmp"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/internal/pool/podcache"
)

// State is one word for what a pod is doing.
type State string

// The states, besides the phases Succeeded and Failed.
const (
	// Unscheduled waits for kube-scheduler, and Waiting for the pool.
	Unscheduled State = "Unscheduled"
	Waiting     State = "Waiting"
	Starting    State = "Starting"
	Running     State = "Running"
	NotReady    State = "NotReady"
	Moving      State = "Moving"
	Saving      State = "Saving"
	Hibernated  State = "Hibernated"
	Waking      State = "Waking"
	Terminating State = "Terminating"
)

// StateOf returns a pod's state, and what the cluster says of it, if anything.
func StateOf(pod *corev1.Pod) (state State, detail string) {
	placed, sleep := PodCondition(pod, api.ConditionPlaced), PodCondition(pod, api.ConditionHibernated)
	moving, ready := PodCondition(pod, api.ConditionMoving), PodCondition(pod, corev1.PodReady)
	switch {
	case podcache.Ended(pod):
		return State(pod.Status.Phase), pod.Status.Message
	case pod.DeletionTimestamp != nil:
		return Terminating, pod.Status.Message
	case pod.Spec.NodeName == "":
		return Unscheduled, PodCondition(pod, corev1.PodScheduled).Message
	case placed.Reason == string(placement.Asleep):
		return Hibernated, Remark(sleep)
	case placed.Status != corev1.ConditionTrue:
		return Waiting, cmp.Or(Remark(placed), "No leader has looked at the pod yet")
	case sleep.Reason == string(placement.Saving):
		return Saving, Remark(sleep)
	case sleep.Reason == string(placement.Waking):
		return Waking, Remark(sleep)
	case moving.Status == corev1.ConditionTrue:
		return Moving, Remark(moving)
	case pod.Status.Phase != corev1.PodRunning:
		return Starting, waitingContainer(pod)
	case ready.Status != corev1.ConditionTrue:
		return NotReady, cmp.Or(waitingContainer(pod), ready.Message)
	case sleep.Reason == placement.ReasonSaveFailed:
		return Running, Remark(sleep)
	case moving.Reason == placement.ReasonMoveWaiting:
		return Running, Remark(moving)
	}
	return Running, ""
}

func waitingContainer(pod *corev1.Pod) string {
	for _, container := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		if waiting := container.State.Waiting; waiting != nil && waiting.Message != "" {
			return "Container " + container.Name + " is in " + waiting.Reason + ": " + waiting.Message
		}
	}
	return ""
}
