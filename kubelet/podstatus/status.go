// Package podstatus turns what a host reports of a pod into that pod's status, as the kubelet
// would write it.
package podstatus

import (
	"encoding/json"
	"fmt"
	"maps"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/strategicpatch"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// Observation is what the pool knows of a pod.
type Observation struct {
	// Status is nil while no host has reported the pod. Its containers then stay as they are.
	Status    *podv1.Status
	VMRunning bool
	// Unreachable marks the pod not ready, since its host cannot be asked.
	Unreachable bool
	// Asleep marks every container not ready, and otherwise leaves it as it was saved.
	Asleep bool
	// An empty address leaves the recorded one in place.
	PodIP, HostIP string
	// Reason and Message say why the pod is held.
	Reason, Message string
	// Conditions are the caller's own. Their transition times are filled in.
	Conditions []corev1.PodCondition
}

var phases = map[podv1.Phase]corev1.PodPhase{
	podv1.Phase_PHASE_PENDING:   corev1.PodPending,
	podv1.Phase_PHASE_RUNNING:   corev1.PodRunning,
	podv1.Phase_PHASE_SUCCEEDED: corev1.PodSucceeded,
	podv1.Phase_PHASE_FAILED:    corev1.PodFailed,
}

// Compute returns the pod's status with the pool's fields brought up to date. What others write
// stays, as does the QoS class, which the API server sets when it creates the pod.
func Compute(pod *corev1.Pod, seen Observation, now time.Time) corev1.PodStatus {
	// The API keeps whole seconds, and a finer time would look like a change.
	moment := metav1.NewTime(now.Truncate(time.Second))
	status := pod.Status.DeepCopy()
	status.ObservedGeneration = pod.Generation
	if status.StartTime == nil {
		status.StartTime = &moment
	}
	if seen.PodIP != "" {
		status.PodIP, status.PodIPs = seen.PodIP, []corev1.PodIP{{IP: seen.PodIP}}
	}
	if seen.HostIP != "" {
		status.HostIP, status.HostIPs = seen.HostIP, []corev1.HostIP{{IP: seen.HostIP}}
	}
	if !ended(status.Phase) {
		setPhase(status, seen)
	} else if !ended(phases[seen.Status.GetPhase()]) {
		// A late report must not bring the containers of an ended pod back.
		seen.Status = nil
	}
	setContainers(pod, status, seen.Status)
	if seen.Asleep {
		setAsleep(status)
	}
	setConditions(pod, status, seen, moment)
	return *status
}

func setPhase(status *corev1.PodStatus, seen Observation) {
	if phase, known := phases[seen.Status.GetPhase()]; known {
		status.Phase = phase
	} else if status.Phase == "" {
		status.Phase = corev1.PodPending
	}
	status.Reason, status.Message = seen.Reason, seen.Message
	if seen.Status.GetReason() != "" || ended(status.Phase) {
		status.Reason, status.Message = seen.Status.GetReason(), seen.Status.GetMessage()
	}
}

func ended(phase corev1.PodPhase) bool {
	return phase == corev1.PodSucceeded || phase == corev1.PodFailed
}

// Ended returns the report of a pod that fails without a VM to say so.
func Ended(reason, message string) *podv1.Status {
	return &podv1.Status{Phase: podv1.Phase_PHASE_FAILED, Reason: reason, Message: message}
}

// Deadline returns when the pod's activeDeadlineSeconds runs out, if it has one and has started.
func Deadline(pod *corev1.Pod) (time.Time, bool) {
	if pod.Spec.ActiveDeadlineSeconds == nil || pod.Status.StartTime == nil {
		return time.Time{}, false
	}
	return pod.Status.StartTime.Add(time.Duration(*pod.Spec.ActiveDeadlineSeconds) * time.Second), true
}

// DeadlineExceeded returns the report of a pod whose deadline passed before it had a VM.
func DeadlineExceeded() *podv1.Status {
	return Ended("DeadlineExceeded", "Pod was active on the node longer than the specified deadline")
}

// PatchOptions are the optional parts of a status patch.
type PatchOptions struct {
	// Annotations are set along with the status. Others stay.
	Annotations map[string]string
	// MatchResourceVersion makes the patch fail with a conflict if the pod has changed since.
	MatchResourceVersion bool
}

// Patch returns the strategic merge patch for the status subresource that gives the pod this
// status, or nil if it has it already. The patch fails on another pod of the same name.
func Patch(pod *corev1.Pod, status corev1.PodStatus, options PatchOptions) ([]byte, error) {
	before := corev1.Pod{ObjectMeta: metav1.ObjectMeta{Annotations: pod.Annotations}, Status: pod.Status}
	after := corev1.Pod{ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{}}, Status: status}
	maps.Copy(after.Annotations, pod.Annotations)
	maps.Copy(after.Annotations, options.Annotations)
	if maps.Equal(before.Annotations, after.Annotations) && equality.Semantic.DeepEqual(before.Status, after.Status) {
		return nil, nil
	}
	// Set on one side only, these enter the patch and act as its preconditions.
	after.UID = pod.UID
	if options.MatchResourceVersion {
		after.ResourceVersion = pod.ResourceVersion
	}
	beforeJSON, err := json.Marshal(before)
	if err != nil {
		return nil, fmt.Errorf("encode the current status: %w", err)
	}
	afterJSON, err := json.Marshal(after)
	if err != nil {
		return nil, fmt.Errorf("encode the new status: %w", err)
	}
	return strategicpatch.CreateTwoWayMergePatch(beforeJSON, afterJSON, corev1.Pod{})
}
