//go:build e2e

package bench

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/tools/cache"

	"github.com/vmpool/vmpool/internal/pool/work"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

const (
	nullNode = "null-kubelet"
	// nullWorkers is as many as the leader has.
	nullWorkers = 128
)

// startNullKubelet makes a Node that runs nothing, and marks each pod that is bound to it Ready in one write.
func startNullKubelet(e *harness.Env, pods int) side {
	ctx, client := e.T.Context(), protobufClient(e)
	selector := map[string]string{corev1.LabelHostname: nullNode}
	room := corev1.ResourceList{
		corev1.ResourcePods: *resource.NewQuantity(int64(pods), resource.DecimalSI),
		corev1.ResourceCPU:  resource.MustParse("1M"), corev1.ResourceMemory: resource.MustParse("1Pi"),
	}
	_, err := client.CoreV1().Nodes().Create(ctx, &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: nullNode, Labels: selector},
		Status: corev1.NodeStatus{Capacity: room, Allocatable: room, Conditions: []corev1.NodeCondition{
			{Type: corev1.NodeReady, Status: corev1.ConditionTrue, LastHeartbeatTime: metav1.Now()},
		}},
	}, metav1.CreateOptions{})
	require.NoError(e.T, err)
	e.Eventually("the null kubelet's Node to take pods", func() error {
		node, err := client.CoreV1().Nodes().Get(ctx, nullNode, metav1.GetOptions{})
		if err == nil && len(node.Spec.Taints) > 0 {
			return fmt.Errorf("it has the taints %v", node.Spec.Taints)
		}
		return err
	})

	bound := work.NewQueue[*corev1.Pod]()
	informer := coreinformers.NewFilteredPodInformer(client, e.Namespace, 0, nil, func(options *metav1.ListOptions) {
		options.FieldSelector = "spec.nodeName=" + nullNode
	})
	_, err = informer.AddEventHandler(cache.ResourceEventHandlerFuncs{AddFunc: func(object any) { bound.Add(object.(*corev1.Pod)) }})
	require.NoError(e.T, err)
	go informer.RunWithContext(ctx)
	go bound.Run(ctx, nullWorkers, slog.Default(), func(ctx context.Context, pod *corev1.Pod) error {
		patch, err := json.Marshal(map[string]corev1.PodStatus{"status": readyStatus(pod)})
		if err == nil {
			_, err = client.CoreV1().Pods(pod.Namespace).Patch(ctx, pod.Name, types.StrategicMergePatchType, patch, metav1.PatchOptions{}, "status")
		}
		return err
	})
	return func(pod *corev1.Pod) *corev1.Pod {
		pod.Spec.NodeSelector = selector
		return pod
	}
}

// readyStatus has the conditions and containers of a pod that a kubelet has started.
func readyStatus(pod *corev1.Pod) corev1.PodStatus {
	now := metav1.Now()
	status := corev1.PodStatus{Phase: corev1.PodRunning, StartTime: &now}
	for _, kind := range []corev1.PodConditionType{corev1.PodReadyToStartContainers, corev1.PodInitialized, corev1.ContainersReady, corev1.PodReady} {
		status.Conditions = append(status.Conditions, corev1.PodCondition{Type: kind, Status: corev1.ConditionTrue, LastTransitionTime: now})
	}
	for _, container := range pod.Spec.Containers {
		status.ContainerStatuses = append(status.ContainerStatuses, corev1.ContainerStatus{
			Name: container.Name, Image: container.Image, Ready: true, Started: new(true),
			State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{StartedAt: now}},
		})
	}
	return status
}
