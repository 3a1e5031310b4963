package act

import (
	"context"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/plugin/cluster"
	"github.com/vmpool/vmpool/internal/pool/podcache"
)

// alive fails for a pod that will never run again.
func alive(pod *corev1.Pod) error {
	if podcache.Ended(pod) || pod.DeletionTimestamp != nil {
		return fmt.Errorf("its state is %s", describeState(pod))
	}
	return nil
}

func describeState(pod *corev1.Pod) string {
	state, detail := cluster.StateOf(pod)
	return strings.TrimSuffix(string(state)+": "+detail, ": ")
}

// awaitPod returns the pod as it was last seen. It fails if the pod ends.
func (a Actor) awaitPod(ctx context.Context, pod *corev1.Pod, look func(*corev1.Pod) (sighting, error)) (*corev1.Pod, error) {
	err := a.await(ctx, func(ctx context.Context) (sighting, error) {
		now, err := a.Kube.CoreV1().Pods(pod.Namespace).Get(ctx, pod.Name, metav1.GetOptions{})
		if apierrors.IsNotFound(err) || err == nil && now.UID != pod.UID {
			return sighting{}, fmt.Errorf("pod %s was deleted meanwhile", pod.Name)
		} else if err != nil {
			return sighting{}, err
		}
		pod = now
		if err := alive(pod); err != nil {
			return sighting{}, err
		}
		return look(pod)
	})
	return pod, err
}

func podOutcome(pod *corev1.Pod, what string) Outcome {
	return Outcome{Kind: "Pod", Namespace: pod.Namespace, Name: pod.Name, Host: cluster.HostOf(pod), Message: pod.Name + " " + what}
}

// held reports whether kube-scheduler or the pool has looked at a pod, and found it no place.
func held(pod *corev1.Pod) bool {
	return cluster.PodCondition(pod, corev1.PodScheduled).Status == corev1.ConditionFalse || cluster.PodCondition(pod, api.ConditionPlaced).Status == corev1.ConditionFalse
}
