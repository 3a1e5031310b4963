package act

import (
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/plugin/output"
)

// Snapshot saves a pod as a VMSnapshot, and returns once that is ready. With no name, one is made up.
// ttl is as in its spec.
func (a Actor) Snapshot(ctx context.Context, pod *corev1.Pod, name, ttl string) (Outcome, error) {
	snapshot, err := a.snapshot(ctx, pod, name, ttl)
	if err != nil {
		return Outcome{}, err
	}
	return Outcome{
		Kind: "VMSnapshot", Namespace: snapshot.Namespace, Name: snapshot.Name,
		Message: fmt.Sprintf("VMSnapshot %s is ready: %s on %s", snapshot.Name, output.Bytes(snapshot.Status.SizeBytes), output.Count(int(snapshot.Status.Copies), "host")),
	}, nil
}

// snapshot deletes a VMSnapshot that does not get ready, which would otherwise be taken at some later time.
func (a Actor) snapshot(ctx context.Context, pod *corev1.Pod, name, ttl string) (*v1alpha1.VMSnapshot, error) {
	if err := alive(pod); err != nil {
		return nil, fmt.Errorf("pod %s cannot be saved: %w", pod.Name, err)
	}
	snapshots := a.VMSnapshots.In(pod.Namespace)
	wanted := &v1alpha1.VMSnapshot{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: v1alpha1.VMSnapshotSpec{PodName: pod.Name, PodUID: pod.UID, TTL: ttl}}
	if name == "" {
		wanted.GenerateName = pod.Name + "-"
	}
	snapshot, err := snapshots.Create(ctx, wanted, metav1.CreateOptions{})
	if err != nil {
		return nil, fmt.Errorf("pod %s cannot be saved: %w", pod.Name, err)
	}
	err = a.await(ctx, func(ctx context.Context) (sighting, error) {
		now, err := snapshots.Get(ctx, snapshot.Name, metav1.GetOptions{})
		if apierrors.IsNotFound(err) || err == nil && (now.UID != snapshot.UID || now.DeletionTimestamp != nil) {
			return sighting{}, fmt.Errorf("VMSnapshot %s was deleted meanwhile", snapshot.Name)
		} else if err != nil {
			return sighting{}, err
		}
		snapshot = now
		return snapshotOf(now), nil
	})
	if err != nil {
		return nil, errors.Join(fmt.Errorf("pod %s is not saved: %w", pod.Name, err), a.deleteSnapshot(ctx, snapshot))
	}
	return snapshot, nil
}

func snapshotOf(snapshot *v1alpha1.VMSnapshot) sighting {
	ready := meta.FindStatusCondition(snapshot.Status.Conditions, v1alpha1.SnapshotReady)
	if ready == nil {
		return sighting{}
	}
	underWay := slices.Contains([]string{"Capturing", "Copying"}, ready.Reason)
	return sighting{done: ready.Status == metav1.ConditionTrue, blocked: !underWay, quiet: underWay, note: ready.Message}
}

func (a Actor) deleteSnapshot(ctx context.Context, snapshot *v1alpha1.VMSnapshot) error {
	ctx, cancel := tidying(ctx)
	defer cancel()
	err := a.VMSnapshots.In(snapshot.Namespace).Delete(ctx, snapshot.Name, metav1.DeleteOptions{Preconditions: metav1.NewUIDPreconditions(string(snapshot.UID))})
	if err != nil && !apierrors.IsNotFound(err) && !apierrors.IsConflict(err) {
		return fmt.Errorf("VMSnapshot %s is left: %w", snapshot.Name, err)
	}
	return nil
}
