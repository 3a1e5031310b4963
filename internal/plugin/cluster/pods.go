package cluster

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/internal/pool/podcache"
)

// PoolOf returns the pool that a pod is bound to or asks for, if any. It reads no Node, which a
// namespace's users may not.
func PoolOf(pod *corev1.Pod) string {
	selected := pod.Spec.NodeSelector[api.LabelPool]
	if pod.Spec.NodeName == "" {
		return selected
	}
	if pool, found := strings.CutPrefix(pod.Spec.NodeName, api.NodeName("")); found && (pool == selected || placement.ConditionOf(pod) != nil) {
		return pool
	}
	return ""
}

// Pod returns a pod, which must be of a pool, and of this one if it is named.
func (c *Client) Pod(ctx context.Context, pool, namespace, name string) (*corev1.Pod, error) {
	pod, err := c.Kube.CoreV1().Pods(namespace).Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return nil, fmt.Errorf("in namespace %s: %w", namespace, err)
	}
	switch own := PoolOf(pod); {
	case own == "" && pod.Spec.NodeName != "":
		return nil, fmt.Errorf("pod %s is on node %s, which is no pool", name, pod.Spec.NodeName)
	case own == "":
		return nil, fmt.Errorf("pod %s asks for no pool: create it with runtimeClassName: %s", name, api.NodeName(cmp.Or(pool, api.DefaultPool)))
	case pool != "" && own != pool:
		return nil, fmt.Errorf("pod %s is in pool %s, not %s", name, own, pool)
	}
	return pod, nil
}

// PodsIn returns a namespace's pods that are of a pool, and of this one if it is named.
func (c *Client) PodsIn(ctx context.Context, namespace, pool string) ([]corev1.Pod, error) {
	list, err := c.Kube.CoreV1().Pods(namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, fmt.Errorf("list the pods: %w", err)
	}
	return slices.DeleteFunc(list.Items, func(pod corev1.Pod) bool { return PoolOf(&pod) == "" || pool != "" && PoolOf(&pod) != pool }), nil
}

// PodsOf returns a pool's pods in all namespaces, with those that kube-scheduler has yet to bind.
func (c *Client) PodsOf(ctx context.Context, pool string) ([]corev1.Pod, error) {
	bound, err := c.podsOnNode(ctx, api.NodeName(pool))
	if err != nil {
		return nil, err
	}
	unbound, err := c.podsOnNode(ctx, "")
	return append(bound, slices.DeleteFunc(unbound, func(pod corev1.Pod) bool { return PoolOf(&pod) != pool })...), err
}

// BoundPods returns the pods of a pool's Node.
func (c *Client) BoundPods(ctx context.Context, pool string) ([]corev1.Pod, error) {
	return c.podsOnNode(ctx, api.NodeName(pool))
}

func (c *Client) podsOnNode(ctx context.Context, node string) ([]corev1.Pod, error) {
	list, err := c.Kube.CoreV1().Pods(metav1.NamespaceAll).List(ctx, metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector("spec.nodeName", node).String()})
	if err != nil {
		return nil, fmt.Errorf("list the pods: %w", err)
	}
	return list.Items, nil
}

// HostOf returns the host on which a pod has room now, if any.
func HostOf(pod *corev1.Pod) string {
	if placed, err := placement.Of(pod); err == nil && !podcache.Ended(pod) {
		return placed.Host
	}
	return ""
}

// PodCondition returns a condition, which is empty if the pod lacks it.
func PodCondition(pod *corev1.Pod, kind corev1.PodConditionType) corev1.PodCondition {
	for _, condition := range pod.Status.Conditions {
		if condition.Type == kind {
			return condition
		}
	}
	return corev1.PodCondition{}
}

// Remark returns the part of a condition's message that is for people, without the pool's record.
func Remark(condition corev1.PodCondition) string {
	for _, record := range []string{" [from ", " [generation ", " [snapshot ", " (generation "} {
		if at := strings.LastIndex(condition.Message, record); at >= 0 {
			return condition.Message[:at]
		}
	}
	return condition.Message
}
