package pool

import (
	"context"
	"fmt"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/pool/copies"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/pods"
	"github.com/vmpool/vmpool/internal/pool/sessions"
	"github.com/vmpool/vmpool/internal/pool/share"
	"github.com/vmpool/vmpool/internal/pool/snapshots"
)

// prepareSnapshots makes or reads the snapshot key, and checks that the cluster has the resource.
func (r *replica) prepareSnapshots(ctx context.Context) error {
	// An informer would only retry in silence.
	if _, err := r.clients.snapshots.In(r.Namespace).List(ctx, metav1.ListOptions{Limit: 1}); apierrors.IsNotFound(err) {
		return fmt.Errorf("the cluster has no VMSnapshot resource. Helm installs it only with a new release, so apply the chart's crds directory: %w", err)
	}
	secrets := r.clients.work.CoreV1().Secrets(r.Namespace)
	key, err := snapshots.LoadKey(ctx, secrets, r.Pool, r.SnapshotKeySecret)
	if err == nil && r.SnapshotRegistry.Repository != "" {
		r.snapshotRegistry = snapshots.NewRegistry(r.SnapshotRegistry, key, secrets)
	}
	return err
}

func (r *replica) newCopies(books *ledger.Ledger, orders *sessions.Manager, recorder record.EventRecorder, registry prometheus.Registerer) *copies.Keeper {
	var keeper *copies.Keeper
	owners := snapshots.Owners{
		Held: func(id string) bool { return len(keeper.Status(id).Holders) > 0 },
		Kube: r.clients.work, Client: r.clients.snapshots, ListedDrops: r.listedDrops,
		Orphan:     func(name *hostv1.SnapshotName, host string) bool { return r.keepsOrphan(name, host, recorder) },
		SawDeleted: func(uid types.UID) bool { return r.pods.SawDeleted(uid) || r.snapshots.SawDeleted(uid) },
	}
	keeper = copies.New(copies.Config{
		Settings: r.Snapshots, Ledger: books, Orders: orders, Grant: r.keys.Grant, Registry: r.snapshotRegistry, Judge: owners.Judge,
		ListedDrops: r.listedDrops, Recorder: recorder, Logger: r.Logger, Registerer: registry,
	})
	return keeper
}

func (r *replica) listedDrops(host string) []string {
	if object, member := r.hosts.Get(host); member {
		return object.Status.PendingDrops
	}
	return nil
}

// keepsOrphan treats a snapshot without an owner as the orphan policy treats a VM without a pod.
func (r *replica) keepsOrphan(name *hostv1.SnapshotName, host string, recorder record.EventRecorder) bool {
	warn := func(reason, message string) {
		r.Logger.Warn(message, "host", host)
		if object, member := r.hosts.Get(host); member {
			recorder.Event(object, corev1.EventTypeWarning, reason, message)
		}
	}
	what := fmt.Sprintf("snapshot %s of %s/%s (UID %s), which Kubernetes does not have", name.GetId(), name.GetNamespace(), name.GetOwnerName(), name.GetOwnerUid())
	if name.GetNamespace() == "" {
		warn("OrphanFound", fmt.Sprintf("The host keeps snapshot %s, whose record is corrupt and whose owner is unknown. "+
			"To remove it, delete snapshots/%[1]s in the host's state directory and restart hostd", name.GetId()))
		return true
	}
	switch r.OrphanPolicy {
	case pods.DestroyOrphans:
		warn("OrphanDestroyed", "Dropping "+what)
		return false
	case pods.AlertOnOrphans:
		warn("OrphanFound", "The host keeps "+what+". The orphan policy \"destroy\" removes such snapshots")
	}
	return true
}

// sharedSources is nil when hosts are not to ask each other.
func (r *replica) sharedSources(books *ledger.Ledger) func(host string, pod *podv1.Pod) []*snapshotv1.Source {
	if !r.ShareBetweenHosts {
		return nil
	}
	return share.New(share.Config{
		Hosts: books, Address: func(host ledger.Host) string { return host.Peer().GetAddress() },
		Grant: func(grantee string, subject *snapshotv1.Subject) (*snapshotv1.Grant, error) {
			return r.keys.Grant(subject, grantee)
		},
		Now: time.Now, Logger: r.Logger,
	}).Sources
}
