package uninstall

import (
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/retry"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/api/v1alpha1"
)

// removeFinalizers leaves nothing that would wait for a controller, and so wedge its namespace.
func (u *uninstaller) removeFinalizers(ctx context.Context) error {
	return errors.Join(u.releaseSnapshots(ctx), u.releasePods(ctx))
}

func (u *uninstaller) releasePods(ctx context.Context) error {
	pods, err := u.list(ctx, u.boundPods())
	pods = slices.DeleteFunc(pods, func(pod corev1.Pod) bool { return !slices.Contains(pod.Finalizers, api.FinalizerSnapshot) })
	return errors.Join(err, each(pods, func(pod corev1.Pod) error {
		patch := fmt.Appendf(nil, `{"metadata":{"uid":%q,"$deleteFromPrimitiveList/finalizers":[%q]}}`, pod.UID, api.FinalizerSnapshot)
		_, err := u.Kube.CoreV1().Pods(pod.Namespace).Patch(ctx, pod.Name, types.StrategicMergePatchType, patch, metav1.PatchOptions{})
		if err == nil && unfinished(pod) {
			return fmt.Errorf("pod %s/%s is removed, although its %s was not confirmed in time", pod.Namespace, pod.Name, api.AnnotationSnapshotOnDelete)
		}
		return ignoreAbsent(err)
	}))
}

// releaseSnapshots deletes none. A reinstall puts the finalizer back.
func (u *uninstaller) releaseSnapshots(ctx context.Context) error {
	all, err := u.Snapshots.In(metav1.NamespaceAll).List(ctx, metav1.ListOptions{})
	if err != nil {
		return ignoreAbsent(err)
	}
	ours := func(finalizer string) bool { return finalizer == v1alpha1.FinalizerData }
	return each(all.Items, func(listed v1alpha1.VMSnapshot) error {
		if listed.Status.Pool != u.Pool || !slices.ContainsFunc(listed.Finalizers, ours) {
			return nil
		}
		client := u.Snapshots.In(listed.Namespace)
		return ignoreAbsent(retry.RetryOnConflict(retry.DefaultRetry, func() error {
			snapshot, err := client.Get(ctx, listed.Name, metav1.GetOptions{})
			if err == nil && snapshot.UID == listed.UID {
				snapshot.Finalizers = slices.DeleteFunc(snapshot.Finalizers, ours)
				_, err = client.Update(ctx, snapshot, metav1.UpdateOptions{})
			}
			return err
		}))
	})
}
