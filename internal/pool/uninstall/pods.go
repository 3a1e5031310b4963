package uninstall

import (
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vmpool/vmpool/api"
)

// The values of the chart's component label.
const (
	labelComponent      = "app.kubernetes.io/component"
	componentController = "controller"
	componentHostd      = "hostd"
	componentGateway    = "gateway"
	componentTest       = "test"
	componentCleanup    = "cleanup"
)

// podSet is the pods that a list call selects.
type podSet struct {
	namespace string
	options   metav1.ListOptions
}

func (u *uninstaller) boundPods() podSet {
	return podSet{metav1.NamespaceAll, metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector("spec.nodeName", u.name).String()}}
}

func (u *uninstaller) componentLabels(component string) labels.Set {
	return labels.Set{api.LabelPool: u.Pool, "app.kubernetes.io/name": "vmpool", labelComponent: component}
}

func (u *uninstaller) labelled(set labels.Set) podSet {
	return podSet{u.Namespace, metav1.ListOptions{LabelSelector: set.String()}}
}

func (u *uninstaller) list(ctx context.Context, set podSet) ([]corev1.Pod, error) {
	pods, err := u.Kube.CoreV1().Pods(set.namespace).List(ctx, set.options)
	if err != nil {
		return nil, err
	}
	return pods.Items, nil
}

// deletePods deletes a set's present members, and returns them. A nil grace period means each pod's own.
func (u *uninstaller) deletePods(ctx context.Context, set podSet, graceSeconds *int64) ([]corev1.Pod, error) {
	pods, err := u.list(ctx, set)
	if err != nil {
		return nil, err
	}
	return pods, each(pods, func(pod corev1.Pod) error {
		err := u.Kube.CoreV1().Pods(pod.Namespace).Delete(ctx, pod.Name, metav1.DeleteOptions{
			GracePeriodSeconds: graceSeconds,
			Preconditions:      &metav1.Preconditions{UID: &pod.UID},
		})
		if apierrors.IsConflict(err) {
			return nil // Another pod has its name now.
		}
		return ignoreAbsent(err)
	})
}

// await returns once no pod of the set is pending by the given test.
func (u *uninstaller) await(ctx context.Context, set podSet, pending func(corev1.Pod) bool) error {
	var last error
	err := wait.PollUntilContextCancel(ctx, pollPeriod, true, func(ctx context.Context) (bool, error) {
		pods, err := u.list(ctx, set)
		if index := slices.IndexFunc(pods, pending); index >= 0 {
			last = fmt.Errorf("pod %s/%s on node %q has not ended", pods[index].Namespace, pods[index].Name, pods[index].Spec.NodeName)
			return false, nil
		}
		if err != nil && ctx.Err() == nil {
			last = err
		}
		return err == nil, nil
	})
	if err != nil && last != nil {
		return last
	}
	return err
}

func unfinished(pod corev1.Pod) bool {
	return pod.Status.Phase != corev1.PodSucceeded && pod.Status.Phase != corev1.PodFailed
}

// stopPods lets the controllers stop the pods as they would any deleted pod. Those that outlast
// the grace are no failure: later steps end them.
func (u *uninstaller) stopPods(ctx context.Context) error {
	_, cordonErr := u.Kube.CoreV1().Nodes().Patch(ctx, u.name, types.MergePatchType, []byte(`{"spec":{"unschedulable":true}}`), metav1.PatchOptions{})
	deleted, deleteErr := u.deletePods(ctx, u.boundPods(), nil)
	// A DaemonSet replaces its pod even on a cordoned node, so only these are awaited.
	stopping := map[types.UID]bool{}
	for _, pod := range deleted {
		stopping[pod.UID] = true
	}
	if err := u.await(ctx, u.boundPods(), func(pod corev1.Pod) bool { return stopping[pod.UID] && unfinished(pod) }); err != nil {
		u.Logger.Info("waiting no longer for pods to stop", "reason", err)
		return nil
	}
	return errors.Join(ignoreAbsent(cordonErr), deleteErr)
}

func (u *uninstaller) stopControllers(ctx context.Context) error {
	_, err := u.Kube.AppsV1().Deployments(u.Namespace).Patch(ctx, u.name, types.MergePatchType, []byte(`{"spec":{"replicas":0}}`), metav1.PatchOptions{}, "scale")
	if err = ignoreAbsent(err); err != nil {
		return err
	}
	return u.await(ctx, u.labelled(u.componentLabels(componentController)), unfinished)
}

// removeNode deletes the Node first, so that no more pods are bound to it. No kubelet is left to
// confirm their end, so its pods are deleted by force.
func (u *uninstaller) removeNode(ctx context.Context) error {
	failures := []error{
		ignoreAbsent(u.Kube.CoreV1().Nodes().Delete(ctx, u.name, metav1.DeleteOptions{})),
		ignoreAbsent(u.Kube.CoordinationV1().Leases(corev1.NamespaceNodeLease).Delete(ctx, u.name, metav1.DeleteOptions{})),
		ignoreAbsent(u.Kube.CoordinationV1().Leases(u.Namespace).Delete(ctx, u.name, metav1.DeleteOptions{})),
	}
	for _, set := range []podSet{u.boundPods(), u.labelled(u.componentLabels(componentTest))} {
		_, err := u.deletePods(ctx, set, new(int64(0)))
		failures = append(failures, err)
	}
	return errors.Join(failures...)
}
