package snapshots

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/pool/copies"
	"github.com/vmpool/vmpool/internal/pool/vmsnapshots"
)

// Catalog is what pods need of VMSnapshots. It lasts for one term.
type Catalog struct {
	Pool     string
	Client   vmsnapshots.Client
	Informer *vmsnapshots.Informer
	Copies   *copies.Keeper
}

// Found is a VMSnapshot that can be restored now. Its Origin is set.
type Found struct {
	ID string
	copies.Status
}

// NotReady says why a VMSnapshot cannot be relied on yet. Its text is for users.
type NotReady struct {
	Why string
	// Failed is false while it is only a matter of time.
	Failed bool
}

func (e *NotReady) Error() string { return e.Why }

func notReady(format string, args ...any) error { return &NotReady{Why: fmt.Sprintf(format, args...)} }

// OnChange calls changed, for the rest of the term, whenever Lookup or SaveOnDelete may have a new
// answer for that name. It must not block.
func (c *Catalog) OnChange(changed func(namespace, name string)) (stop func(), err error) {
	c.Copies.OnChange(func(name *hostv1.SnapshotName) {
		if name.GetOwnerKind() == hostv1.SnapshotName_OWNER_KIND_VM_SNAPSHOT {
			changed(name.GetNamespace(), name.GetOwnerName())
		}
	})
	return c.Informer.OnChange(func(snapshot *v1alpha1.VMSnapshot, _ bool) { changed(snapshot.Namespace, snapshot.Name) })
}

// Lookup finds the snapshot that a pod of the namespace may start from. It fails with *NotReady.
func (c *Catalog) Lookup(namespace, name string) (Found, error) {
	snapshot := c.Informer.Get(namespace, name)
	switch {
	case snapshot == nil:
		return Found{}, notReady("namespace %s has no VMSnapshot %q, and a snapshot restores only in its own namespace", namespace, name)
	case snapshot.DeletionTimestamp != nil:
		return Found{}, notReady("VMSnapshot %q is being deleted", name)
	case snapshot.Status.Pool != "" && snapshot.Status.Pool != c.Pool:
		return Found{}, notReady("VMSnapshot %q is kept by pool %q, not %q", name, snapshot.Status.Pool, c.Pool)
	case snapshot.Status.Manifest == "":
		return Found{}, unready(snapshot)
	}
	// The controller may be a moment behind the cache.
	c.Copies.Want(wantOf(snapshot))
	status := c.Copies.Status(snapshot.Status.ID)
	switch {
	case status.Origin == nil || len(status.Holders) == 0:
		return Found{}, notReady("VMSnapshot %q is not available: %s", name, status.Why)
	case status.Origin.GetNamespace() != namespace || status.Manifest != snapshot.Status.Manifest:
		return Found{}, notReady("VMSnapshot %q names a snapshot that is not its own", name)
	}
	return Found{ID: snapshot.Status.ID, Status: status}, nil
}

// SaveOnDelete makes the VMSnapshot of that name for a pod, and returns nil once it is durable.
// Until then it fails with *NotReady, or with the API server's error.
func (c *Catalog) SaveOnDelete(ctx context.Context, pod *corev1.Pod, name string) error {
	snapshot := c.Informer.Get(pod.Namespace, name)
	if snapshot == nil {
		_, err := c.Client.In(pod.Namespace).Create(ctx, &v1alpha1.VMSnapshot{
			ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: name, Annotations: map[string]string{api.AnnotationSnapshotOnDelete: name}},
			Spec:       v1alpha1.VMSnapshotSpec{PodName: pod.Name, PodUID: pod.UID},
		}, metav1.CreateOptions{})
		if err != nil && !apierrors.IsAlreadyExists(err) {
			return fmt.Errorf("create VMSnapshot %q: %w", name, err)
		}
		return notReady("VMSnapshot %q is being made", name)
	}
	switch {
	case snapshot.DeletionTimestamp != nil:
		return notReady("an earlier VMSnapshot %q is being deleted", name)
	// One that was made by hand, or before the deletion, lacks the pod's last state.
	case snapshot.Spec.PodUID != pod.UID || snapshot.Annotations[api.AnnotationSnapshotOnDelete] == "":
		return &NotReady{Failed: true, Why: fmt.Sprintf("the name %q is taken by an earlier VMSnapshot: delete that, or change the annotation", name)}
	case snapshot.Status.Manifest == "":
		return unready(snapshot)
	}
	return nil
}

func unready(snapshot *v1alpha1.VMSnapshot) error {
	if ready := meta.FindStatusCondition(snapshot.Status.Conditions, v1alpha1.SnapshotReady); ready != nil {
		return &NotReady{Why: fmt.Sprintf("VMSnapshot %q is not ready: %s", snapshot.Name, ready.Message), Failed: !inProgress(ready.Reason)}
	}
	return notReady("VMSnapshot %q is not ready", snapshot.Name)
}

func nameOf(snapshot *v1alpha1.VMSnapshot) *hostv1.SnapshotName {
	return &hostv1.SnapshotName{
		Id: snapshot.Status.ID, OwnerKind: hostv1.SnapshotName_OWNER_KIND_VM_SNAPSHOT,
		Namespace: snapshot.Namespace, OwnerName: snapshot.Name, OwnerUid: string(snapshot.UID),
	}
}

func wantOf(snapshot *v1alpha1.VMSnapshot) copies.Want {
	want := copies.Want{Name: nameOf(snapshot), Manifest: snapshot.Status.Manifest, Artifact: snapshot.Status.Artifact}
	if want.Artifact == "" {
		want.Artifact = snapshot.Spec.Artifact
	}
	want.Committed, want.Imported = want.Manifest != "", snapshot.Spec.Artifact != ""
	return want
}
