package volumes

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"
	"k8s.io/utils/lru"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/pool/copies"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/work"
)

const (
	workers          = 8
	reconcileTimeout = 30 * time.Second
	// settleTime is how long hosts are given to answer a new leader.
	settleTime = 3 * time.Second
	erasedKept = 100_000
)

// Orders sends orders to hosts.
type Orders interface {
	CloseVolume(ctx context.Context, host string, request *hostv1.CloseVolumeRequest) (*hostv1.CloseVolumeResponse, error)
	CopyVolume(ctx context.Context, host string, request *hostv1.CopyVolumeRequest) error
	DropVolume(ctx context.Context, host string, request *hostv1.DropVolumeRequest) error
}

// Copies keeps snapshots on enough hosts.
type Copies interface {
	Want(copies.Want)
	Release(id string)
	Status(id string) copies.Status
	Source(id, forHost string) (*snapshotv1.Source, error)
	OnChange(func(*hostv1.SnapshotName))
}

// Pods is the pods of the pool's Node.
type Pods interface {
	ByUID(types.UID) *corev1.Pod
	OnChange(changed func(types.UID)) (stop func(), err error)
}

// Config sets up the controller of one term.
type Config struct {
	Pool   string
	Client kubernetes.Interface
	Cache  *Cache
	Pods   Pods
	Ledger *ledger.Ledger
	Orders Orders
	Copies Copies
	// CopyInterval is for volumes whose class names none. Zero means never.
	CopyInterval time.Duration
	// Orphan is called for a disk whose volume Kubernetes does not have. It reports whether to keep it.
	Orphan     func(id, host string) (keep bool)
	Recorder   record.EventRecorder
	Logger     *slog.Logger
	Registerer prometheus.Registerer
}

// Controller lasts for one term. It is safe for concurrent use.
type Controller struct {
	Config
	began   time.Time
	queue   work.Queue[string]
	claims  work.Queue[cache.ObjectName]
	hosts   work.Queue[string]
	metrics metrics
	running sync.WaitGroup
	// erased has the volumes whose data this term has deleted, for the hosts that return with it.
	erased  *lru.Cache
	wakePod func(types.UID)

	mu    sync.Mutex
	memos map[string]*memo
	// written has our last write of each volume, until the cache has caught up with it.
	written map[string]*corev1.PersistentVolume
	// waiters has the pods to wake at the next change of a claim or its volume.
	waiters index[cache.ObjectName, types.UID]
	// byPod and byHost have the volumes whose records name them.
	byPod  index[types.UID, string]
	byHost index[string, string]
	// seen is what each host was last found to be, and reporters has the hosts with a disk of each volume.
	seen      map[string]sighting
	reporters index[string, string]
}

// memo is what this term remembers of a volume. It needs the controller's lock.
type memo struct {
	// record is the one that the indexes and Copies were last told of.
	record Record
	// state is empty until it is known.
	state State
	tries map[order]*try
	// copyFailures counts those in a row, and copyAfter is when the next may begin.
	copyFailures int
	copyAfter    time.Time
	failedCopy   string
	copyFailure  string
	remindAt     time.Time
	orphan       bool
}

// New enters every record, so it must come before any host is followed. The cache must have synced.
func New(config Config) *Controller {
	c := &Controller{
		Config: config, began: time.Now(), erased: lru.New(erasedKept), wakePod: func(types.UID) {},
		queue: work.NewQueue[string](), claims: work.NewQueue[cache.ObjectName](), hosts: work.NewQueue[string](),
		memos: map[string]*memo{}, written: map[string]*corev1.PersistentVolume{}, waiters: index[cache.ObjectName, types.UID]{},
		byPod: index[types.UID, string]{}, byHost: index[string, string]{}, seen: map[string]sighting{}, reporters: index[string, string]{},
	}
	c.metrics = newMetrics(config.Registerer, c)
	c.Ledger.Listen(ledger.Listener{Host: c.hosts.Add})
	c.Copies.OnChange(func(name *hostv1.SnapshotName) {
		if name.GetOwnerKind() == hostv1.SnapshotName_OWNER_KIND_VOLUME {
			c.queue.Add(name.GetOwnerName())
		}
	})
	for _, object := range c.Cache.volumes.GetStore().List() {
		volume := object.(*corev1.PersistentVolume)
		if record, err := RecordOf(volume); err == nil && belongs(volume, c.Pool) {
			c.enter(volume, record)
			c.pin(c.observe(volume, record, nil))
		}
	}
	return c
}

// OnChange has changed called for a pod that was kept from a volume and may get it now. It must not
// block, and comes before Run.
func (c *Controller) OnChange(changed func(types.UID)) { c.wakePod = changed }

// Run converges until ctx ends.
func (c *Controller) Run(ctx context.Context) error {
	defer c.queue.ShutDown()
	defer c.claims.ShutDown()
	defer c.hosts.ShutDown()
	stopVolumes, err := onChange(c.Cache.volumes, func(name cache.ObjectName) { c.queue.Add(name.Name) })
	if err != nil {
		return err
	}
	defer stopVolumes()
	stopClaims, err := onChange(c.Cache.claims, c.claims.Add)
	if err != nil {
		return err
	}
	defer stopClaims()
	stopPods, err := c.Pods.OnChange(c.podChanged)
	if err != nil {
		return err
	}
	defer stopPods()
	defer c.running.Wait()
	c.running.Go(func() { c.claims.Run(ctx, workers, c.Logger.With("loop", "claims"), bounded(c.provision)) })
	c.running.Go(func() { c.hosts.Run(ctx, 1, c.Logger.With("loop", "volume hosts"), c.lookAtHost) })
	c.queue.Run(ctx, workers, c.Logger.With("loop", "volumes"), bounded(func(pass context.Context, id string) error {
		return c.reconcile(pass, ctx, id)
	}))
	return nil
}

func bounded[Key any](reconcile func(context.Context, Key) error) func(context.Context, Key) error {
	return func(ctx context.Context, key Key) error {
		ctx, cancel := context.WithTimeout(ctx, reconcileTimeout)
		defer cancel()
		return reconcile(ctx, key)
	}
}

func (c *Controller) podChanged(uid types.UID) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for id := range c.byPod[uid] {
		c.queue.Add(id)
	}
}

// memoOf needs the lock.
func (c *Controller) memoOf(id string) *memo {
	if c.memos[id] == nil {
		c.memos[id] = &memo{tries: map[order]*try{}}
	}
	return c.memos[id]
}

type set[T comparable] map[T]bool

// index holds sets by a key.
type index[Key, T comparable] map[Key]set[T]

func (x index[Key, T]) add(key Key, member T) {
	if x[key] == nil {
		x[key] = set[T]{}
	}
	x[key][member] = true
}

func (x index[Key, T]) remove(key Key, member T) {
	if delete(x[key], member); len(x[key]) == 0 {
		delete(x, key)
	}
}
