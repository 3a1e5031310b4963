// Package copies keeps the right number of copies of each snapshot on the pool's hosts. It learns
// from the ledger who holds what, and from its callers which snapshots Kubernetes objects name.
package copies

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/hex"
	"log/slog"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"
	"k8s.io/utils/lru"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/ctxtime"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/work"
)

const (
	workers = 8
	// releasesKept bounds the memory of released IDs. One that is forgotten is judged afresh.
	releasesKept = 100_000
	// sweepPause lets the hosts that answer a new leader together cost one pass over all snapshots.
	sweepPause = 100 * time.Millisecond
)

// Settings are the operator's.
type Settings struct {
	// Copies is how many hosts should hold each snapshot.
	Copies int
	// ReplaceAfter is how long a silent host's copies are counted on.
	ReplaceAfter time.Duration
	// Transfers is how many copies one host is told to fetch, or to push, at a time.
	Transfers int
	// NamespaceQuota caps the bytes of a namespace's snapshots. Zero means no cap.
	NamespaceQuota int64
}

// Orders sends orders to hosts.
type Orders interface {
	HoldSnapshot(ctx context.Context, host string, request *hostv1.HoldSnapshotRequest) (*hostv1.HoldSnapshotResponse, error)
	PushSnapshot(ctx context.Context, host string, request *hostv1.PushSnapshotRequest) (*hostv1.PushSnapshotResponse, error)
	DropSnapshot(ctx context.Context, host, id string) error
}

// Registry is the OCI registry to which the pool pushes its snapshots.
type Registry interface {
	// Reference returns where the snapshot of that ID is pushed.
	Reference(id string) string
	// Artifact returns all that it takes to read or write a reference on behalf of a namespace.
	Artifact(ctx context.Context, namespace, reference string) (*snapshotv1.Artifact, error)
	// Delete removes an artifact. One that is absent is no error.
	Delete(ctx context.Context, namespace, reference string) error
}

// Verdict is what the API server says of a snapshot that nobody has asked to keep.
type Verdict int

const (
	// Named is a snapshot that its owner names, so a Want is on its way.
	Named Verdict = iota
	// Disowned is one whose owner has been deleted, or names it no more.
	Disowned
	// Orphaned is one whose owner is missing without having been seen to go. It is kept.
	Orphaned
)

// Config sets up the keeper of one term.
type Config struct {
	Settings
	Ledger *ledger.Ledger
	Orders Orders
	Grant  func(subject *snapshotv1.Subject, grantee string) (*snapshotv1.Grant, error)
	// Registry is nil when the pool has none.
	Registry Registry
	// ListedDrops returns the pending drops that a host's VMHost lists.
	ListedDrops func(host string) []string
	// Judge must ask the API server, never a cache alone.
	Judge      func(ctx context.Context, name *hostv1.SnapshotName, host string) (Verdict, error)
	Recorder   record.EventRecorder
	Logger     *slog.Logger
	Registerer prometheus.Registerer
}

// Want is a snapshot that a Kubernetes object names.
type Want struct {
	Name *hostv1.SnapshotName
	// Manifest may be empty until the object records it.
	Manifest string
	// Artifact is the recorded reference in the registry, if any. Without a manifest, it is imported.
	Artifact string
	// Imported is set when that artifact belongs to another object, which may delete it.
	Imported bool
	// Committed is set once the object records the snapshot as durable. It is then pushed, is never
	// over quota, and silent hosts are given time before their copies are replaced.
	Committed bool
}

// Keeper lasts for one term. It is safe for concurrent use.
type Keeper struct {
	Config
	queue   work.Queue[string]
	sweep   work.Signal
	slots   *slots
	metrics metrics
	running sync.WaitGroup

	mu      sync.Mutex
	entries map[string]*entry
	// byOwner, byManifest and byNamespace index the wanted entries.
	byOwner, byManifest, byNamespace index
	released                         *lru.Cache
	// missed is by host, and has what was released while the host did not answer.
	missed       map[string][]string
	foundPending func(host string)
	incoming     map[string]int
	listeners    []func(*hostv1.SnapshotName)
}

// entry is what this term knows of a snapshot that is wanted or held.
type entry struct {
	id       string
	name     *hostv1.SnapshotName
	wanted   bool
	imported bool
	// manifest and artifact are the recorded ones, or else the first that a host has reported.
	committed          bool
	manifest, artifact string
	origin             *snapshotv1.Origin
	bytes              int64
	// admitted is set once its bytes count towards the namespace's quota.
	admitted bool
	orphan   bool
	judgeAt  time.Time

	holding  map[string]*transfer
	dropping map[string]bool
	setbacks map[string]setback
	pushing  *transfer
	// pushSetback also paces the deletion of the artifact, which erased ends.
	pushSetback     setback
	erasing, erased bool
	// told is the last status that listeners heard of.
	told    Status
	damaged map[string]bool
}

// New returns a keeper that does nothing until it is run. Every recorded snapshot should be entered
// with Want before that.
func New(config Config) *Keeper {
	k := &Keeper{
		Config: config, queue: work.NewQueue[string](), sweep: work.NewSignal(), slots: newSlots(config.Transfers),
		entries: map[string]*entry{}, byOwner: index{}, byManifest: index{}, byNamespace: index{},
		released: lru.New(releasesKept), missed: map[string][]string{}, foundPending: func(string) {}, incoming: map[string]int{},
	}
	k.metrics = newMetrics(config.Registerer, k)
	k.Ledger.Listen(ledger.Listener{Snapshot: k.queue.Add, Stores: k.sweep.Raise})
	return k
}

// NewID returns an ID that no snapshot has had.
func NewID() string {
	var random [12]byte
	rand.Read(random[:])
	return "s-" + hex.EncodeToString(random[:])
}

// Run converges until ctx ends.
func (k *Keeper) Run(ctx context.Context) error {
	defer k.running.Wait()
	k.running.Go(func() {
		for k.sweep.Raise(); ; ctxtime.Sleep(ctx, sweepPause) {
			select {
			case <-ctx.Done():
				return
			case <-k.sweep:
				k.queueAll()
			}
		}
	})
	k.queue.Run(ctx, workers, k.Logger.With("loop", "copies"), k.reconcile)
	return nil
}

func (k *Keeper) queueAll() {
	for _, id := range k.Ledger.SnapshotIDs() {
		k.queue.Add(id)
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	for id := range k.entries {
		k.queue.Add(id)
	}
}

// OnChange calls changed whenever the Status of a wanted snapshot has changed. It must not block.
func (k *Keeper) OnChange(changed func(*hostv1.SnapshotName)) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.listeners = append(k.listeners, changed)
}

// Want has a snapshot kept until Release. A repeated call adds what it knows and takes nothing
// away, and one after Release does nothing, so a stale cache does no harm.
func (k *Keeper) Want(want Want) {
	id := want.Name.GetId()
	k.mu.Lock()
	defer k.mu.Unlock()
	if _, released := k.released.Get(id); released || id == "" {
		return
	}
	e := k.entry(id, want.Name)
	// An object cannot claim what is another namespace's. A copy with a damaged record names none.
	if owner := e.name.GetNamespace(); owner != "" && owner != want.Name.GetNamespace() {
		return
	}
	changed := !e.wanted || want.Committed && !e.committed || want.Manifest != "" && want.Manifest != e.manifest || want.Artifact != "" && e.artifact == ""
	if !changed {
		return
	}
	k.byOwner.remove(e.name.GetOwnerUid(), e)
	e.name, e.wanted, e.imported, e.orphan = want.Name, true, want.Imported, false
	e.committed, e.artifact = e.committed || want.Committed, cmp.Or(e.artifact, want.Artifact)
	k.setManifest(e, cmp.Or(want.Manifest, e.manifest))
	k.byOwner.add(e.name.GetOwnerUid(), e)
	k.byNamespace.add(e.name.GetNamespace(), e)
	k.queue.Add(id)
}

func (k *Keeper) entry(id string, name *hostv1.SnapshotName) *entry {
	if k.entries[id] == nil {
		k.entries[id] = &entry{
			id: id, name: name, holding: map[string]*transfer{}, dropping: map[string]bool{},
			setbacks: map[string]setback{}, damaged: map[string]bool{},
		}
	}
	return k.entries[id]
}

func (k *Keeper) setManifest(e *entry, manifest string) {
	if e.manifest != manifest {
		k.byManifest.remove(e.manifest, e)
		e.manifest, e.origin = manifest, nil
	}
	k.byManifest.add(manifest, e)
}

// Release has every copy of a snapshot dropped, now or when its host answers. Call it only once the
// API server has accepted the write after which no object names the snapshot.
func (k *Keeper) Release(id string) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.release(id)
}

// ReleaseOwn is Release for an object that is being deleted. It reports false, and does nothing, if
// another object wants the snapshot, as when a backup was restored beside its original.
func (k *Keeper) ReleaseOwn(name *hostv1.SnapshotName) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	if e := k.entries[name.GetId()]; e != nil && e.wanted && e.name.GetOwnerUid() != name.GetOwnerUid() {
		return false
	}
	k.release(name.GetId())
	return true
}

// ReleaseOwner releases the snapshots of an object that has been deleted.
func (k *Keeper) ReleaseOwner(uid types.UID) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for e := range k.byOwner[string(uid)] {
		k.release(e.id)
	}
}

func (k *Keeper) release(id string) {
	if _, released := k.released.Get(id); released || id == "" {
		return
	}
	k.released.Add(id, nil)
	k.noteMissed(id)
	k.announcePending(id)
	if e := k.entries[id]; e != nil {
		k.byOwner.remove(e.name.GetOwnerUid(), e)
		k.byManifest.remove(e.manifest, e)
		k.byNamespace.remove(e.name.GetNamespace(), e)
		e.wanted, e.orphan, e.pushSetback = false, false, setback{}
		clear(e.setbacks)
		for _, t := range e.holding {
			t.cancel()
		}
		if e.pushing != nil {
			e.pushing.cancel()
		}
	}
	k.queue.Add(id)
}

// index holds sets of entries by a key, and none under the empty key.
type index map[string]map[*entry]bool

func (x index) add(key string, e *entry) {
	if key == "" {
		return
	}
	if x[key] == nil {
		x[key] = map[*entry]bool{}
	}
	x[key][e] = true
}

func (x index) remove(key string, e *entry) {
	if delete(x[key], e); len(x[key]) == 0 {
		delete(x, key)
	}
}
