package pods

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/pool/copies"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/internal/pool/snapshots"
	"github.com/vmpool/vmpool/kubelet/podspec"
	"github.com/vmpool/vmpool/scheduler"
)

// Copies keeps snapshots on enough hosts.
type Copies interface {
	// CanKeep says why a new snapshot of about that size could not be made durable now.
	CanKeep(namespace string, bytes int64) error
	Want(copies.Want)
	Release(id string)
	Status(id string) copies.Status
	Source(id, forHost string) (*snapshotv1.Source, error)
	OnChange(func(*hostv1.SnapshotName))
}

// Snapshots is the pool's VMSnapshots.
type Snapshots interface {
	// Lookup says why to wait, unless the snapshot is ready.
	Lookup(namespace, name string) (snapshots.Found, error)
	// SaveOnDelete returns nil once the VMSnapshot of that name holds the pod.
	SaveOnDelete(ctx context.Context, pod *corev1.Pod, name string) error
	OnChange(changed func(namespace, name string)) (stop func(), err error)
}

// keep brings what a pod holds without a VM in line with its record: its snapshot and its address.
// Records are only ever seen in order, so a snapshot that one no longer names is done with.
func (r *Reconciler) keep(pod *corev1.Pod, record placement.Hibernation, m *memo) {
	if m.wanted != record.SnapshotID {
		r.releaseSnapshot(m)
	}
	if m.wanted = record.SnapshotID; m.wanted != "" {
		r.Copies.Want(copies.Want{Name: record.Name(pod), Manifest: record.Manifest, Artifact: record.Artifact, Committed: record.Stage.Saved()})
	}
	if record.Stage.Saved() {
		r.Ledger.KeepAddress(pod.UID, record.Address)
	} else {
		r.Ledger.ForgetAddress(pod.UID)
	}
}

func (r *Reconciler) releaseSnapshot(m *memo) {
	if m.wanted != "" {
		r.Copies.Release(m.wanted)
		m.wanted = ""
	}
}

// countAsleep keeps the sum of what sleeping pods request. A nil pod does not count.
func (r *Reconciler) countAsleep(uid types.UID, pod *corev1.Pod) {
	var requests scheduler.Resources
	if pod != nil {
		requests = scheduler.ResourcesOf(podspec.Requests(pod))
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if requests == r.asleep[uid] {
		return
	}
	r.asleepTotal = r.asleepTotal.Sub(r.asleep[uid]).Add(requests)
	if r.asleep[uid] = requests; pod == nil {
		delete(r.asleep, uid)
	}
	r.publishAsleep()
}

func (r *Reconciler) publishAsleep() {
	total := r.asleepTotal
	r.metrics.asleep.Set(float64(total.Pods))
	r.SetAsleep(&podv1.Resources{MilliCpu: total.MilliCPU, MemoryBytes: total.MemoryBytes, DiskBytes: total.DiskBytes, Pods: total.Pods})
}

// watchSnapshot has the pod looked at again when the named VMSnapshot changes. No name ends that.
func (r *Reconciler) watchSnapshot(uid types.UID, namespace, name string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if name == "" {
		delete(r.watching, uid)
	} else {
		r.watching[uid] = types.NamespacedName{Namespace: namespace, Name: name}
	}
}

func (r *Reconciler) snapshotChanged(namespace, name string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for uid, watched := range r.watching {
		if watched.Namespace == namespace && watched.Name == name {
			r.queue.Add(uid)
		}
	}
}

func (r *Reconciler) copiesChanged(name *hostv1.SnapshotName) {
	if name.GetOwnerKind() == hostv1.SnapshotName_OWNER_KIND_POD {
		r.queue.Add(types.UID(name.GetOwnerUid()))
	}
}
