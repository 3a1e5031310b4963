package act

import (
	"context"
	"errors"
	"fmt"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/plugin/cluster"
	"github.com/vmpool/vmpool/internal/plugin/output"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/kubelet/podspec"
)

// Hibernate returns once a pod is saved and its VM is freed.
func (a Actor) Hibernate(ctx context.Context, pod *corev1.Pod) (Outcome, error) {
	if err := a.askSleep(ctx, pod, true); err != nil {
		return Outcome{}, fmt.Errorf("pod %s cannot be hibernated: %w", pod.Name, err)
	}
	pod, err := a.awaitPod(ctx, pod, hibernationOf)
	if err != nil {
		return Outcome{}, fmt.Errorf("pod %s is not hibernated: %w%s", pod.Name, err, standing(pod, true, "wake"))
	}
	return podOutcome(pod, "is hibernated. "+cluster.Remark(cluster.PodCondition(pod, api.ConditionHibernated))), nil
}

// Wake returns once a pod runs again.
func (a Actor) Wake(ctx context.Context, pod *corev1.Pod) (Outcome, error) {
	if err := a.askSleep(ctx, pod, false); err != nil {
		return Outcome{}, fmt.Errorf("pod %s cannot be woken: %w", pod.Name, err)
	}
	pod, err := a.awaitPod(ctx, pod, wakeOf)
	switch {
	case err != nil:
		return Outcome{}, fmt.Errorf("pod %s is not awake: %w%s", pod.Name, err, standing(pod, false, "hibernate"))
	case cluster.HostOf(pod) == "":
		return podOutcome(pod, "was not asleep. Its state is "+describeState(pod)), nil
	}
	return podOutcome(pod, "is awake on "+cluster.HostOf(pod)), nil
}

func (a Actor) askSleep(ctx context.Context, pod *corev1.Pod, sleep bool) error {
	if err := alive(pod); err != nil {
		return err
	}
	patch := patchFor(pod.UID, object{"annotations": object{api.AnnotationHibernate: strconv.FormatBool(sleep)}}, nil)
	_, err := a.Kube.CoreV1().Pods(pod.Namespace).Patch(ctx, pod.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	return err
}

// standing says how to undo a request that the pool goes on trying.
func standing(pod *corev1.Pod, sleep bool, opposite string) string {
	if asked, _ := podspec.Hibernate(pod); asked != sleep || alive(pod) != nil {
		return ""
	}
	return "\nThe pool goes on trying. To call that off: " + output.Plugin(opposite, pod.Name, "-n", pod.Namespace)
}

func hibernationOf(pod *corev1.Pod) (sighting, error) {
	if asked, err := podspec.Hibernate(pod); err != nil || !asked {
		return sighting{}, errors.New("someone has changed its annotation " + api.AnnotationHibernate)
	}
	condition := cluster.PodCondition(pod, api.ConditionHibernated)
	switch state, _ := cluster.StateOf(pod); {
	case condition.Status == corev1.ConditionTrue:
		return sighting{done: true}, nil
	case condition.Reason == placement.ReasonSaveFailed:
		return sighting{blocked: true, note: cluster.Remark(condition)}, nil
	case state == cluster.Running || state == cluster.Saving:
		return sighting{quiet: true, note: cluster.Remark(condition)}, nil
	default:
		return sighting{blocked: held(pod), note: "Its state is " + describeState(pod)}, nil
	}
}

func wakeOf(pod *corev1.Pod) (sighting, error) {
	if asked, err := podspec.Hibernate(pod); err != nil || asked {
		return sighting{}, errors.New("someone has changed its annotation " + api.AnnotationHibernate)
	}
	record, err := placement.HibernationOf(pod)
	switch state, detail := cluster.StateOf(pod); {
	case record.Stage == placement.Awake:
		return sighting{done: true}, err
	case state == cluster.Hibernated:
		return sighting{}, nil
	default:
		return sighting{blocked: held(pod), quiet: !held(pod), note: detail}, nil
	}
}
