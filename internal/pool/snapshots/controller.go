// Package snapshots is the leader's care of VMSnapshots: it has pods saved and artifacts imported,
// writes the status, and ends those that are deleted or expired.
package snapshots

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/record"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/podcache"
	"github.com/vmpool/vmpool/internal/pool/work"
)

const (
	workers          = 16
	reconcileTimeout = 45 * time.Second
	// settlePause is how often a new leader looks whether its hosts have answered.
	settlePause = 200 * time.Millisecond
)

// Orders sends orders to hosts.
type Orders interface {
	CapturePod(ctx context.Context, host string, request *hostv1.CapturePodRequest) (*hostv1.CapturePodResponse, error)
}

// Config sets up the controller of one term.
type Config struct {
	*Catalog
	Kube       kubernetes.Interface
	Pods       *podcache.Cache
	Ledger     *ledger.Ledger
	Orders     Orders
	Recorder   record.EventRecorder
	Logger     *slog.Logger
	Registerer prometheus.Registerer
}

// Controller lasts for one term.
type Controller struct {
	Config
	queue     work.Queue[types.NamespacedName]
	captures  sync.WaitGroup
	turns     *prometheus.CounterVec
	readyTime prometheus.Histogram

	mu    sync.Mutex
	memos map[types.NamespacedName]*memo
}

// memo is what this term remembers of a VMSnapshot. One worker at a time has it.
type memo struct {
	uid types.UID
	// written is the outcome of our last write, kept until the cache has caught up with it.
	written *v1alpha1.VMSnapshot
	// id is the last that the status was seen to name, and capture belongs to it.
	id      string
	capture *capturing
	// endingSince is when this term first saw it deleted. Time without a leader uses up no patience.
	endingSince time.Time
}

// New enters every recorded snapshot with the keeper of copies, so it must come before that runs.
func New(config Config) *Controller {
	with := promauto.With(config.Registerer)
	c := &Controller{
		Config: config, queue: work.NewQueue[types.NamespacedName](), memos: map[types.NamespacedName]*memo{},
		turns: with.NewCounterVec(prometheus.CounterOpts{
			Name: "vmpool_vmsnapshot_transitions_total", Help: "Changes of VMSnapshots' Ready condition, by the new reason.",
		}, []string{"reason"}),
		readyTime: with.NewHistogram(prometheus.HistogramOpts{
			Name: "vmpool_vmsnapshot_ready_duration_seconds", Help: "From the creation of a VMSnapshot until it is first Ready.",
			Buckets: prometheus.ExponentialBuckets(1, 2, 12),
		}),
	}
	for _, snapshot := range c.Informer.List() {
		if snapshot.Status.Pool == c.Pool && snapshot.DeletionTimestamp == nil {
			c.Copies.Want(wantOf(snapshot))
			c.memoOf(snapshot).id = snapshot.Status.ID
			// It may be deleted before Run hears of it.
			c.enqueue(snapshot.Namespace, snapshot.Name)
		}
	}
	return c
}

func (c *Controller) enqueue(namespace, name string) {
	c.queue.Add(types.NamespacedName{Namespace: namespace, Name: name})
}

// Run reconciles until ctx ends.
func (c *Controller) Run(ctx context.Context) error {
	defer c.captures.Wait()
	defer c.queue.ShutDown()
	stop, err := c.OnChange(c.enqueue)
	if err != nil {
		return err
	}
	defer stop()
	stopPods, err := c.Pods.OnChange(c.podChanged)
	if err != nil {
		return err
	}
	defer stopPods()
	c.queue.Run(ctx, workers, c.Logger.With("loop", "vmsnapshots"), c.reconcile)
	return nil
}

func (c *Controller) podChanged(uid types.UID) {
	pod := c.Pods.ByUID(uid)
	if pod == nil {
		c.Copies.ReleaseOwner(uid)
		return
	}
	for _, snapshot := range c.Informer.WaitingFor(pod.Namespace, pod.Name) {
		c.enqueue(snapshot.Namespace, snapshot.Name)
	}
}

func keyOf(snapshot *v1alpha1.VMSnapshot) types.NamespacedName {
	return types.NamespacedName{Namespace: snapshot.Namespace, Name: snapshot.Name}
}

func (c *Controller) memoOf(snapshot *v1alpha1.VMSnapshot) *memo {
	c.mu.Lock()
	defer c.mu.Unlock()
	key := keyOf(snapshot)
	if c.memos[key] == nil {
		c.memos[key] = &memo{uid: snapshot.UID}
	}
	return c.memos[key]
}

// forgetDeleted ends the snapshot of an object that the cache has had, and has no more.
func (c *Controller) forgetDeleted(key types.NamespacedName, current *v1alpha1.VMSnapshot) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if m := c.memos[key]; m != nil && (current == nil || current.UID != m.uid) {
		m.capture.stop()
		c.Copies.ReleaseOwner(m.uid)
		delete(c.memos, key)
	}
}

// pass is one look at one VMSnapshot that exists.
type pass struct {
	*Controller
	// term outlasts the pass, for the capture that it may start.
	term     context.Context
	snapshot *v1alpha1.VMSnapshot
	memo     *memo
}

func (c *Controller) reconcile(term context.Context, key types.NamespacedName) error {
	snapshot := c.Informer.Get(key.Namespace, key.Name)
	c.forgetDeleted(key, snapshot)
	if snapshot == nil {
		return nil
	}
	p := &pass{Controller: c, term: term, snapshot: snapshot, memo: c.memoOf(snapshot)}
	if written := p.memo.written; written != nil {
		if order, err := resourceversion.CompareResourceVersion(written.ResourceVersion, snapshot.ResourceVersion); err == nil && order > 0 {
			p.snapshot = written
		} else {
			p.memo.written = nil
		}
	}
	for _, pool := range []string{p.snapshot.Spec.Pool, p.snapshot.Status.Pool} {
		if pool != "" && pool != c.Pool {
			return nil
		}
	}
	ctx, cancel := context.WithTimeout(term, reconcileTimeout)
	defer cancel()
	if err := p.run(ctx); !apierrors.IsNotFound(err) {
		return err
	}
	return nil
}

func (p *pass) run(ctx context.Context) error {
	p.followID()
	if p.snapshot.DeletionTimestamp != nil {
		return p.finalize(ctx)
	}
	if expired, err := p.expire(ctx); expired {
		return err
	}
	if p.snapshot.Status.ID != "" {
		p.Copies.Want(wantOf(p.snapshot))
		if err := p.addFinalizer(ctx); err != nil {
			return err
		}
	}
	// What hosts that have yet to answer a new leader hold is neither there nor missing.
	if known := p.Copies.Status(p.snapshot.Status.ID); !known.Durable && p.snapshot.Status.Manifest != "" && p.hostsAwaited() {
		p.lookAgain(settlePause)
		return nil
	}
	if p.snapshot.Status.Manifest == "" {
		return p.save(ctx)
	}
	next := p.snapshot.DeepCopy()
	showSaved(next, p.Copies.Status(next.Status.ID), p.Copies.Registry != nil)
	return p.write(ctx, next)
}

// followID lets go of an attempt once the status names it no more. It never names one again.
func (p *pass) followID() {
	if id := p.snapshot.Status.ID; id != p.memo.id {
		p.memo.capture.stop()
		p.Copies.Release(p.memo.id)
		p.memo.id, p.memo.capture = id, nil
	}
}

func (p *pass) hostsAwaited() bool {
	return slices.ContainsFunc(p.Ledger.Hosts(), func(host ledger.Host) bool { return host.Link == ledger.Awaited })
}

func (p *pass) lookAgain(after time.Duration) { p.queue.AddAfter(keyOf(p.snapshot), after) }

// write fails if the object has changed since it was read.
func (p *pass) write(ctx context.Context, next *v1alpha1.VMSnapshot) error {
	next.Status.ExpiresAt = expiry(next)
	if equality.Semantic.DeepEqual(p.snapshot.Status, next.Status) {
		return nil
	}
	written, err := p.Client.In(next.Namespace).UpdateStatus(ctx, next, metav1.UpdateOptions{})
	if err != nil {
		return err
	}
	p.announce(p.snapshot, written)
	p.snapshot, p.memo.written = written, written
	p.followID()
	return nil
}

func (c *Controller) announce(before, after *v1alpha1.VMSnapshot) {
	old, ready := meta.FindStatusCondition(before.Status.Conditions, v1alpha1.SnapshotReady), meta.FindStatusCondition(after.Status.Conditions, v1alpha1.SnapshotReady)
	if ready == nil || old != nil && old.Reason == ready.Reason {
		return
	}
	c.turns.WithLabelValues(ready.Reason).Inc()
	if before.Status.Manifest == "" && after.Status.Manifest != "" {
		c.readyTime.Observe(time.Since(after.CreationTimestamp.Time).Seconds())
	}
	switch met := ready.Status == metav1.ConditionTrue; {
	case met && old != nil && old.Status == ready.Status:
		// Every restart of hostd would cause two events for each snapshot.
	case met || inProgress(ready.Reason):
		c.Recorder.Event(after, corev1.EventTypeNormal, ready.Reason, ready.Message)
	default:
		c.Recorder.Event(after, corev1.EventTypeWarning, ready.Reason, ready.Message)
	}
}
