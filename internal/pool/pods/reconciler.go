// Package pods brings the pods of the pool's Node and the VMs on its hosts into agreement. It goes
// by UID, so a pod that is re-created under an old name has nothing to do with the old VM.
package pods

import (
	"context"
	"crypto/sha256"
	"errors"
	"log/slog"
	"net/netip"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/time/rate"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/record"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/pool/fit"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/moves"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/internal/pool/podcache"
	"github.com/vmpool/vmpool/internal/pool/sessions"
	"github.com/vmpool/vmpool/internal/pool/vmhosts"
	"github.com/vmpool/vmpool/internal/pool/work"
	"github.com/vmpool/vmpool/internal/tracing"
	"github.com/vmpool/vmpool/kubelet/podspec"
	"github.com/vmpool/vmpool/kubelet/translate"
	"github.com/vmpool/vmpool/scheduler"
)

const (
	// workers is many, since they spend their time waiting for hosts and the API server.
	workers = 128
	// reconcileTimeout is above the longest order.
	reconcileTimeout = 90 * time.Second
	busyPause        = 20 * time.Millisecond
	// resendsPerSecond paces a new leader's pass over the running pods, so new ones need not wait.
	resendsPerSecond = 200
)

// Orders sends orders to hosts, and puts their replies into the ledger.
type Orders interface {
	// EnsurePod makes the order a step of the trace, which may be nil.
	EnsurePod(host string, request *hostv1.EnsurePodRequest, trace *tracing.Span) error
	RemovePod(host string, uid types.UID, generation uint64) error
	// Routed reports whether every host but the one to ignore sends the address to the given host.
	Routed(address netip.Addr, to, ignore string) bool
}

// Resolver describes pods to their hosts.
type Resolver interface {
	Resolve(ctx context.Context, pod *corev1.Pod, at translate.Placement) translate.Result
	Forget(types.UID)
}

// Policies works out what each pod may reach and be reached by.
type Policies interface {
	PolicyOf(*corev1.Pod) *podv1.NetworkPolicy
	OnPolicyChange(changed func(namespace string)) (stop func(), err error)
}

// Config sets up the reconciler of one term.
type Config struct {
	Pool   string
	Client kubernetes.Interface
	Hosts  vmhosts.Client
	Pods   *podcache.Cache
	Ledger *ledger.Ledger
	Orders Orders
	// NewResolver is given the function to call when a pod's description may have changed.
	NewResolver func(changed func(types.UID)) Resolver
	Policies    Policies
	Sizing      podspec.Sizing
	Copies      Copies
	Snapshots   Snapshots
	Moves       *moves.Board
	// Volumes may be nil if no pod has a claim.
	Volumes Volumes
	// Grant lets a host read a subject from its peers.
	Grant func(subject *snapshotv1.Subject, grantee string) (*snapshotv1.Grant, error)
	// Shared, if set, names the peers that a host may ask for a pod's images and template.
	Shared func(host string, pod *podv1.Pod) []*snapshotv1.Source
	// SetAsleep is told what the sleeping pods request together. It must not block.
	SetAsleep func(*podv1.Resources)
	// SetWaiting is told the same of the pods that wait without room on a host.
	SetWaiting func(*podv1.Resources)
	Requester  fit.Requester
	// KeepRoomAfter is how long a pod waits before a host keeps room for it. Zero means never.
	KeepRoomAfter time.Duration
	OrphanPolicy  OrphanPolicy
	Recorder      record.EventRecorder
	Logger        *slog.Logger
	Registerer    prometheus.Registerer
	// Tracer is nil while tracing is off.
	Tracer *tracing.Tracer
}

// Reconciler lasts for one term.
type Reconciler struct {
	Config
	resolver    Resolver
	queue       work.Queue[types.UID]
	waitlist    *waitlist
	unhosted    *unhosted
	resends     *rate.Limiter
	metrics     metrics
	patchStatus statusPatcher
	burst       *burst
	starting    *starting

	mu    sync.Mutex
	memos map[types.UID]*memo
	// asleep has the requests of each sleeping pod.
	asleep      map[types.UID]scheduler.Resources
	asleepTotal scheduler.Resources
	// watching has the VMSnapshot for which a pod waits.
	watching map[types.UID]types.NamespacedName
}

// memo is what this term remembers of a pod. All of it may be lost: it only saves work. The queue
// gives a pod to one worker at a time, so it needs no lock.
type memo struct {
	// written is the outcome of our last write, kept until the cache has caught up with it.
	written *corev1.Pod
	// sent is the digest of the description that the host last accepted.
	sent [sha256.Size]byte
	// inherited is the resource version that the pod had, placed already, when the term began.
	inherited string
	resendAt  time.Time
	placedAt  time.Time
	// admittedAt is when the host took the pod that this term placed.
	admittedAt time.Time
	// trace is nil unless the pod is starting and tracing is on.
	trace *tracing.Span
	// refused is the last generation that a host has refused for good.
	refused uint64
	// shunned says until when not to try each host that has refused the pod.
	shunned map[string]time.Time
	// rejection is why no host would take the description, until rejectedUntil.
	rejection     string
	rejectedUntil time.Time
	stoppingSince time.Time
	// remindAt is when a lasting complaint is due again, since events expire.
	remindAt time.Time
	orphan   bool
	// complaints has the last warning of each reason that is not to be repeated at every pass.
	complaints map[string]complaint

	// wanted is the snapshot that Copies was last told to keep.
	wanted  string
	save    saveMemo
	restore restoreMemo
	// machine is the size of the snapshot that the pod starts from.
	machine *podv1.Machine
	// savedAs is the VMSnapshot for which the pod's deletion no longer waits.
	savedAs string

	move    moveMemo
	forward forwardMemo
	volumes volumeMemo
}

// New enters every recorded placement and snapshot, so it must come before any host is followed.
// The pod cache must have caught up.
func New(config Config) *Reconciler {
	starts := &starting{}
	queue := work.NewLanedQueue(func(uid types.UID) work.Lane { return starts.laneOf(uid, config.Pods.ByUID(uid), time.Now()) })
	return newReconciler(config, queue, starts, config.sendStatus)
}

func newReconciler(config Config, queue work.Queue[types.UID], starts *starting, patchStatus statusPatcher) *Reconciler {
	r := &Reconciler{
		Config:      config,
		queue:       queue,
		patchStatus: patchStatus,
		starting:    starts,
		burst:       newBurst(),
		resends:     rate.NewLimiter(resendsPerSecond, resendsPerSecond),
		memos:       map[types.UID]*memo{},
		asleep:      map[types.UID]scheduler.Resources{},
		watching:    map[types.UID]types.NamespacedName{},
	}
	r.resolver = config.NewResolver(r.queue.Add)
	r.waitlist = newWaitlist(config.Ledger, r.queue.Add, config.KeepRoomAfter)
	r.unhosted = newUnhosted(r.Pods.Pods(), config.SetWaiting)
	r.metrics = newMetrics(config.Registerer, r)
	r.Ledger.Listen(ledger.Listener{Pod: r.queue.Add, Room: r.waitlist.roomGrew})
	r.Moves.Serve(r.queue.Add)
	r.Copies.OnChange(r.copiesChanged)
	if r.Volumes != nil {
		r.Orders = ordersWithVolumes{r.Orders, r.Volumes, r.Pods}
		r.Volumes.OnChange(r.queue.Add)
	}

	for _, freed := range r.Pods.RecentlyFreed() {
		r.Ledger.AddressFreed(freed.Address, freed.At)
	}
	for _, pod := range r.Pods.Pods() {
		if recorded, err := placement.Of(pod); err == nil && recorded.Placed() && !podcache.Ended(pod) {
			r.claim(pod, recorded, podspec.Size(pod, r.Sizing))
			if move, err := placement.MoveOf(pod); err == nil && move.UnderWay() {
				r.Ledger.RecordMove(pod.UID, move, scheduler.ResourcesOf(podspec.Size(pod, r.Sizing).GetCharge()))
				r.Moves.Report(pod.UID, moves.Status{State: moves.Moving, From: move.From, To: move.To})
			}
			r.memos[pod.UID] = &memo{inherited: pod.ResourceVersion}
			// It may be deleted before Run hears of it.
			r.queue.Add(pod.UID)
		}
		if record, err := placement.HibernationOf(pod); err == nil && record.Stage != placement.Awake {
			r.keep(pod, record, r.memoOf(pod.UID))
			if record.Stage == placement.Asleep {
				r.countAsleep(pod.UID, pod)
			}
			r.queue.Add(pod.UID)
		} else if address, parseErr := netip.ParseAddr(pod.Status.PodIP); err != nil && parseErr == nil {
			r.Ledger.KeepAddress(pod.UID, address)
		}
	}
	r.publishAsleep()
	return r
}

// Run reconciles until ctx ends.
func (r *Reconciler) Run(ctx context.Context) error {
	defer r.queue.ShutDown()
	defer r.interruptTraces()
	stop, err := r.Pods.OnChange(r.queue.Add)
	if err != nil {
		return err
	}
	defer stop()
	stopPolicies, err := r.Policies.OnPolicyChange(func(namespace string) {
		for _, pod := range r.Pods.Pods() {
			if pod.Namespace == namespace {
				r.queue.Add(pod.UID)
			}
		}
	})
	if err != nil {
		return err
	}
	defer stopPolicies()
	stopSnapshots, err := r.Snapshots.OnChange(r.snapshotChanged)
	if err != nil {
		return err
	}
	defer stopSnapshots()
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() { r.waitlist.run(ctx) })
	room := work.NewSignal()
	r.Ledger.Listen(ledger.Listener{Room: room.Raise})
	running.Go(func() { r.retryMoves(ctx, room) })
	r.queue.Run(ctx, workers, r.Logger.With("loop", "pods"), func(ctx context.Context, uid types.UID) error {
		ctx, cancel := context.WithTimeout(ctx, reconcileTimeout)
		defer cancel()
		err := r.reconcile(ctx, uid)
		if errors.Is(err, sessions.ErrBusy) {
			r.queue.AddAfter(uid, busyPause)
			return nil
		}
		return err
	})
	return nil
}

func (r *Reconciler) memoOf(uid types.UID) *memo {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.memos[uid] == nil {
		r.memos[uid] = &memo{}
	}
	return r.memos[uid]
}

func (r *Reconciler) dropMemo(uid types.UID) {
	r.starting.remove(uid)
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.memos, uid)
}

func (r *Reconciler) claim(pod *corev1.Pod, recorded placement.Placement, machine *podv1.Machine) {
	// Rules that cannot be read are the pod's own trouble, the next time that it needs a host.
	identity, _ := r.Requester.Pod(pod)
	r.Ledger.Identify(pod.UID, identity)
	r.Ledger.Record(pod.UID, recorded, scheduler.ResourcesOf(machine.GetCharge()))
}
