package conformance

import (
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"
)

// runtimeReasons are those whose messages quote the container runtime's own errors.
var runtimeReasons = []string{"ErrImagePull", "ImagePullBackOff", "StartError", "PostStartHookError"}

// fixedMessageReasons are those whose events have wording that the kubelet chooses.
var fixedMessageReasons = []string{"Created", "Started", "Killing", "Pulling", "BackOff", "DeadlineExceeded", "ErrImageNeverPull", "Evicted"}

// poolReasons are those of the pool's own scheduling. Like kube-scheduler's, they depend on what else runs.
var poolReasons = []string{"Placed", "NoHostFits", "HostRefused"}

// tokenVolume matches the random name that admission gives the volume of the pod's token.
var tokenVolume = regexp.MustCompile(`kube-api-access-\w{5}`)

// anonymise replaces what identifies one run of a pod with names that are the same for all.
func anonymise(pod *corev1.Pod, text string) string {
	for _, own := range []struct{ value, name string }{
		{pod.Namespace, "<namespace>"}, {string(pod.UID), "<uid>"}, {pod.Spec.NodeName, "<node>"},
		{pod.Status.PodIP, "<pod-ip>"}, {pod.Status.HostIP, "<host-ip>"},
	} {
		if own.value != "" {
			text = strings.ReplaceAll(text, own.value, own.name)
		}
	}
	return tokenVolume.ReplaceAllString(text, "kube-api-access")
}

// normalStatus returns the whole of a pod's status as YAML. Times and container IDs show only
// whether they are set.
func normalStatus(pod *corev1.Pod) string {
	status := pod.Status.DeepCopy()
	blur(status.StartTime)
	// The pool's one edit of the tolerations adds a generation, so what counts is how far behind a status is.
	status.ObservedGeneration -= pod.Generation
	if status.Reason == "Evicted" {
		// A stock kubelet removes an evicted pod's containers while it reads their exits, and so
		// reports them as ended in one run and as lost in the next.
		status.ContainerStatuses = nil
	}
	status.Conditions = slices.DeleteFunc(status.Conditions, func(c corev1.PodCondition) bool {
		return strings.HasPrefix(string(c.Type), "vmpool.io/")
	})
	slices.SortFunc(status.Conditions, func(a, b corev1.PodCondition) int { return strings.Compare(string(a.Type), string(b.Type)) })
	for i := range status.Conditions {
		blur(&status.Conditions[i].LastTransitionTime)
		if generation := &status.Conditions[i].ObservedGeneration; *generation != 0 {
			*generation = 1 + pod.Generation - *generation
		}
	}
	for _, containers := range [][]corev1.ContainerStatus{status.InitContainerStatuses, status.ContainerStatuses, status.EphemeralContainerStatuses} {
		for i := range containers {
			container := &containers[i]
			blurText(&container.ContainerID)
			normaliseState(&container.State)
			normaliseState(&container.LastTerminationState)
			// containerd reports the user only from version 2. The cases print it instead.
			container.User = nil
		}
	}
	text, err := yaml.Marshal(anonymiseStatus(pod, status))
	if err != nil {
		return err.Error()
	}
	return string(text)
}

// anonymiseStatus works on JSON, because YAML folds long lines by their length.
func anonymiseStatus(pod *corev1.Pod, status *corev1.PodStatus) json.RawMessage {
	text, _ := json.Marshal(status)
	return json.RawMessage(anonymise(pod, string(text)))
}

func normaliseState(state *corev1.ContainerState) {
	if waiting := state.Waiting; waiting != nil && slices.Contains(runtimeReasons, waiting.Reason) {
		blurText(&waiting.Message)
	}
	if running := state.Running; running != nil {
		blur(&running.StartedAt)
	}
	if ended := state.Terminated; ended != nil {
		blur(&ended.StartedAt)
		blur(&ended.FinishedAt)
		blurText(&ended.ContainerID)
		if slices.Contains(runtimeReasons, ended.Reason) {
			blurText(&ended.Message)
		}
	}
}

// blur gives every time of the last hour one value. A clock that is far off still shows.
func blur(t *metav1.Time) {
	if t != nil && time.Since(t.Time).Abs() < time.Hour {
		*t = metav1.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC)
	}
}

func blurText(text *string) {
	if *text != "" {
		*text = "<set>"
	}
}

// normalEvents returns a sorted line for each kind of event that the pod's node sent.
func normalEvents(pod *corev1.Pod, events []corev1.Event, timingDependent []string) (lines []string) {
	// Whether these containers' images are pulled depends on what the node has run before.
	mayBeCached := map[string]bool{}
	for _, event := range events {
		if event.Reason == "Pulled" {
			mayBeCached[event.InvolvedObject.FieldPath] = true
		}
	}
	for _, container := range pod.Spec.Containers {
		if container.ImagePullPolicy == corev1.PullAlways {
			delete(mayBeCached, "spec.containers{"+container.Name+"}")
		}
	}
	for _, event := range events {
		about := event.InvolvedObject.FieldPath
		switch {
		case event.Source.Component == corev1.DefaultSchedulerName || event.ReportingController == corev1.DefaultSchedulerName:
		case slices.Contains(poolReasons, event.Reason) || slices.Contains(timingDependent, event.Reason):
		case strings.Contains(event.Message, " cache: timed out"):
			// A busy kubelet says this when its own watch is slow to start.
		case event.Reason == "Pulling" && mayBeCached[about]:
		case slices.Contains(fixedMessageReasons, event.Reason):
			lines = append(lines, fmt.Sprintf("%s %s %s: %s", event.Type, event.Reason, about, anonymise(pod, event.Message)))
		default:
			lines = append(lines, fmt.Sprintf("%s %s %s", event.Type, event.Reason, about))
		}
	}
	slices.Sort(lines)
	return slices.Compact(lines)
}
