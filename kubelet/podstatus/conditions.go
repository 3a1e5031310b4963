package podstatus

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/kubelet/podspec"
)

// ReasonUnreachable is why a pod on a silent host is not Ready.
const ReasonUnreachable = "HostUnreachable"

// MarkedNotReady reports whether the node lifecycle controller has turned Ready false. It gives no reason.
func MarkedNotReady(pod *corev1.Pod) bool {
	ready := find(&pod.Status, corev1.PodReady)
	return ready != nil && ready.Status == corev1.ConditionFalse && ready.Reason == "" && isTrue(&pod.Status, corev1.ContainersReady)
}

func setConditions(pod *corev1.Pod, status *corev1.PodStatus, seen Observation, now metav1.Time) {
	set := func(kind corev1.PodConditionType, next corev1.PodCondition) {
		next.Type, next.ObservedGeneration, next.LastTransitionTime = kind, pod.Generation, now
		current := find(status, kind)
		if current == nil {
			status.Conditions = append(status.Conditions, next)
			return
		}
		if current.Status == next.Status && !current.LastTransitionTime.IsZero() {
			next.LastTransitionTime = current.LastTransitionTime
		}
		*current = next
	}
	for _, condition := range seen.Conditions {
		set(condition.Type, condition)
	}

	sandbox := unmet("", "")
	if !ended(status.Phase) && (seen.VMRunning || seen.Unreachable && isTrue(status, corev1.PodReadyToStartContainers)) {
		sandbox = met("")
	}
	set(corev1.PodReadyToStartContainers, sandbox)
	set(corev1.PodInitialized, initializedCondition(pod, status, seen.Status))
	containersReady := containersReadyCondition(pod, status)
	if seen.Asleep && !ended(status.Phase) {
		containersReady = unmet("Hibernated", "the pod is asleep")
	}
	set(corev1.PodReady, readyCondition(pod, status, containersReady, seen.Unreachable))
	set(corev1.ContainersReady, containersReady)
	set(corev1.PodScheduled, met(""))

	if resized(pod) && !ended(status.Phase) {
		infeasible := met(corev1.PodReasonInfeasible)
		infeasible.Message = "A VM keeps the size that it started with"
		set(corev1.PodResizePending, infeasible)
	} else {
		status.Conditions = slices.DeleteFunc(status.Conditions, func(c corev1.PodCondition) bool { return c.Type == corev1.PodResizePending })
	}
}

func met(reason string) corev1.PodCondition {
	return corev1.PodCondition{Status: corev1.ConditionTrue, Reason: reason}
}

func unmet(reason, message string) corev1.PodCondition {
	return corev1.PodCondition{Status: corev1.ConditionFalse, Reason: reason, Message: message}
}

func find(status *corev1.PodStatus, kind corev1.PodConditionType) *corev1.PodCondition {
	for i := range status.Conditions {
		if status.Conditions[i].Type == kind {
			return &status.Conditions[i]
		}
	}
	return nil
}

func isTrue(status *corev1.PodStatus, kind corev1.PodConditionType) bool {
	condition := find(status, kind)
	return condition != nil && condition.Status == corev1.ConditionTrue
}

// initialized stays true when a sidecar restarts later.
func initialized(pod *corev1.Pod, status *corev1.PodStatus, report *podv1.Status) bool {
	return report.GetInitialized() || isTrue(status, corev1.PodInitialized) || len(incompleteInit(pod, status)) == 0
}

func incompleteInit(pod *corev1.Pod, status *corev1.PodStatus) []string {
	var names []string
	for i := range status.InitContainerStatuses {
		container := &status.InitContainerStatuses[i]
		done := succeeded(container)
		if podspec.IsSidecar(&pod.Spec.InitContainers[i]) {
			done = ptr.Deref(container.Started, false)
		}
		if !done {
			names = append(names, container.Name)
		}
	}
	return names
}

func initializedCondition(pod *corev1.Pod, status *corev1.PodStatus, report *podv1.Status) corev1.PodCondition {
	switch {
	case status.Phase == corev1.PodSucceeded:
		return met("PodCompleted")
	case initialized(pod, status, report):
		return met("")
	}
	return unmet("ContainersNotInitialized", fmt.Sprintf("containers with incomplete status: %s", incompleteInit(pod, status)))
}

func containersReadyCondition(pod *corev1.Pod, status *corev1.PodStatus) corev1.PodCondition {
	switch status.Phase {
	case corev1.PodSucceeded:
		return unmet("PodCompleted", "")
	case corev1.PodFailed:
		return unmet("PodFailed", "")
	}
	var unready []string
	for i, container := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		if i < len(pod.Spec.InitContainers) && !podspec.IsSidecar(&container) {
			continue
		}
		if current, _ := Container(status, container.Name); !current.Ready {
			unready = append(unready, container.Name)
		}
	}
	if len(unready) > 0 {
		return unmet("ContainersNotReady", fmt.Sprintf("containers with unready status: %s", unready))
	}
	return met("")
}

func readyCondition(pod *corev1.Pod, status *corev1.PodStatus, containersReady corev1.PodCondition, unreachable bool) corev1.PodCondition {
	if containersReady.Status != corev1.ConditionTrue {
		return containersReady
	}
	if unreachable {
		return unmet(ReasonUnreachable, "the pod's host does not answer")
	}
	var closed []string
	for _, gate := range pod.Spec.ReadinessGates {
		if condition := find(status, gate.ConditionType); condition == nil {
			closed = append(closed, fmt.Sprintf("corresponding condition of pod readiness gate %q does not exist.", gate.ConditionType))
		} else if condition.Status != corev1.ConditionTrue {
			closed = append(closed, fmt.Sprintf(`the status of pod readiness gate %q is not "True", but %s`, gate.ConditionType, condition.Status))
		}
	}
	if len(closed) > 0 {
		return unmet("ReadinessGatesNotReady", strings.Join(closed, ", "))
	}
	return met("")
}

func resized(pod *corev1.Pod) bool {
	return slices.ContainsFunc(slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers), func(container corev1.Container) bool {
		return !equality.Semantic.DeepEqual(container.Resources, podspec.Resources(pod, &container))
	})
}
