package snapshots

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/pool/copies"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/internal/pool/vmsnapshots"
	"github.com/vmpool/vmpool/internal/pool/volumes"
)

// Owners finds out from the API server whether anything still names a snapshot that a host holds.
type Owners struct {
	Kube   kubernetes.Interface
	Client vmsnapshots.Client
	// SawDeleted reports whether this replica saw the deletion of that pod or VMSnapshot.
	SawDeleted func(types.UID) bool
	// Held reports whether a host that answers has that snapshot.
	Held func(id string) bool
	// ListedDrops is as in copies.Config.
	ListedDrops func(host string) []string
	// Orphan is called for a snapshot whose owner is unaccountably missing, as after a restore of
	// etcd. It reports whether to keep the snapshot.
	Orphan func(name *hostv1.SnapshotName, host string) (keep bool)
}

// Judge is for copies.Config.
func (o Owners) Judge(ctx context.Context, name *hostv1.SnapshotName, host string) (copies.Verdict, error) {
	found, named, err := o.read(ctx, name)
	switch {
	case err != nil && !apierrors.IsNotFound(err):
		return copies.Named, err
	case named:
		return copies.Named, nil
	case slices.Contains(o.ListedDrops(host), name.GetId()):
		return copies.Disowned, nil
	// A damaged record names no owner to ask about, so no policy may drop the other copies on its word.
	case name.GetNamespace() == "":
		o.Orphan(name, host)
	// The owner has moved on, or another object has its name.
	case found, o.SawDeleted(types.UID(name.GetOwnerUid())), !o.Orphan(name, host):
		return copies.Disowned, nil
	}
	return copies.Orphaned, nil
}

// read goes by the ID and not by the owner's UID, which changes when a backup is restored.
func (o Owners) read(ctx context.Context, name *hostv1.SnapshotName) (found, named bool, err error) {
	if name.GetNamespace() == "" || name.GetOwnerName() == "" {
		return false, false, nil
	}
	switch name.GetOwnerKind() {
	case hostv1.SnapshotName_OWNER_KIND_POD:
		pod, err := o.Kube.CoreV1().Pods(name.GetNamespace()).Get(ctx, name.GetOwnerName(), metav1.GetOptions{})
		if err != nil {
			return false, false, err
		}
		return true, maySleepIn(pod, name.GetId()), nil
	case hostv1.SnapshotName_OWNER_KIND_VOLUME:
		volume, err := o.Kube.CoreV1().PersistentVolumes().Get(ctx, name.GetOwnerName(), metav1.GetOptions{})
		if err != nil {
			return false, false, err
		}
		// The volume whose record is older than the copy is, in effect, missing.
		return !volumes.MayBeBehind(volume, o.Held), volumes.NamesCopy(volume, name.GetId()), nil
	case hostv1.SnapshotName_OWNER_KIND_VM_SNAPSHOT:
		snapshot, err := o.Client.In(name.GetNamespace()).Get(ctx, name.GetOwnerName(), metav1.GetOptions{})
		if err != nil {
			return false, false, err
		}
		return true, snapshot.DeletionTimestamp == nil && snapshot.Status.ID == name.GetId(), nil
	}
	// Only a later version knows what kind of owner that is.
	return true, true, nil
}

// maySleepIn is true also for a record that this version cannot read.
func maySleepIn(pod *corev1.Pod, id string) bool {
	sleep, err := placement.HibernationOf(pod)
	return err != nil || sleep.SnapshotID == id
}
