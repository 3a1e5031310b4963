package election

import (
	"context"
	"sync/atomic"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	coordinationinformers "k8s.io/client-go/informers/coordination/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
	"k8s.io/client-go/util/retry"
	"k8s.io/utils/ptr"

	"github.com/vmpool/vmpool/internal/pool/work"
)

const releaseTimeout = 2 * time.Second

// leaseWatch follows the Lease, so that neither a hand-over nor a lapse has to wait for a poll.
type leaseWatch struct {
	store   cache.Store
	key     string
	changed work.Signal
	last    atomic.Pointer[renewal]
}

// A renewal is a version of the Lease. It lapses by this replica's clock, counted from its arrival.
type renewal struct {
	holder string
	stamp  time.Time
	lapses time.Time
}

func watchLease(ctx context.Context, config Config) (*leaseWatch, error) {
	informer := coordinationinformers.NewFilteredLeaseInformer(config.Client, config.Namespace, 0, nil,
		func(options *metav1.ListOptions) {
			options.FieldSelector = fields.OneTermEqualSelector("metadata.name", config.Name).String()
		})
	w := &leaseWatch{store: informer.GetStore(), key: config.Namespace + "/" + config.Name, changed: work.NewSignal()}
	w.last.Store(&renewal{})
	if _, err := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc:    w.note,
		UpdateFunc: func(_, object any) { w.note(object) },
	}); err != nil {
		return nil, err
	}
	go informer.RunWithContext(ctx)
	return w, nil
}

func (w *leaseWatch) note(object any) {
	record := resourcelock.LeaseSpecToLeaderElectionRecord(&object.(*coordinationv1.Lease).Spec)
	w.last.Store(&renewal{
		holder: record.HolderIdentity, stamp: record.RenewTime.Time,
		lapses: time.Now().Add(time.Duration(record.LeaseDurationSeconds) * time.Second),
	})
	w.changed.Raise()
}

// nextLapse fires when the last renewal runs out, and never if it already has.
func (w *leaseWatch) nextLapse() <-chan time.Time {
	if left := time.Until(w.last.Load().lapses); left > 0 {
		return time.After(left)
	}
	return nil
}

// sawLapse reports whether a record has stood for its whole duration. A watch that lags has another record.
func (w *leaseWatch) sawLapse(record *resourcelock.LeaderElectionRecord) bool {
	last := w.last.Load()
	return last.holder == record.HolderIdentity && last.stamp.Equal(record.RenewTime.Time) && !time.Now().Before(last.lapses)
}

func (w *leaseWatch) holder() (identity string, exists bool) {
	object, _, _ := w.store.GetByKey(w.key) // The in-memory store never fails.
	lease, exists := object.(*coordinationv1.Lease)
	if !exists {
		return "", false
	}
	return holderOf(lease), true
}

func holderOf(lease *coordinationv1.Lease) string { return ptr.Deref(lease.Spec.HolderIdentity, "") }

// timedLock bounds each call on the Lease, and notes when the last good renewal was sent.
type timedLock struct {
	resourcelock.Interface
	timeout time.Duration
	// tenure is how long after a renewal the lease is sure to be held.
	tenure  time.Duration
	renewed atomic.Pointer[time.Time]
}

func newLock(config Config, identity string) *timedLock {
	// Standbys measure the lease in whole seconds, so it can end up to a second early.
	lock := &timedLock{timeout: config.LeaseDuration / 2, tenure: config.LeaseDuration - time.Second, Interface: &resourcelock.LeaseLock{
		LeaseMeta:  metav1.ObjectMeta{Namespace: config.Namespace, Name: config.Name},
		Client:     config.Client.CoordinationV1(),
		LockConfig: resourcelock.ResourceLockConfig{Identity: identity},
	}}
	lock.renewed.Store(&time.Time{})
	return lock
}

// left is the time until the lease may be another's.
func (l *timedLock) left() time.Duration { return l.tenure - time.Since(*l.renewed.Load()) }

func (l *timedLock) Get(ctx context.Context) (*resourcelock.LeaderElectionRecord, []byte, error) {
	ctx, cancel := context.WithTimeout(ctx, l.timeout)
	defer cancel()
	return l.Interface.Get(ctx)
}

func (l *timedLock) Create(ctx context.Context, record resourcelock.LeaderElectionRecord) error {
	return l.write(ctx, l.Interface.Create, record)
}

func (l *timedLock) Update(ctx context.Context, record resourcelock.LeaderElectionRecord) error {
	return l.write(ctx, l.Interface.Update, record)
}

func (l *timedLock) write(
	ctx context.Context, send func(context.Context, resourcelock.LeaderElectionRecord) error, record resourcelock.LeaderElectionRecord,
) error {
	ctx, cancel := context.WithTimeout(ctx, l.timeout)
	defer cancel()
	sent := time.Now()
	if err := send(ctx, record); err != nil {
		return err
	}
	// A term that has lapsed stays so: another may have begun and ended meanwhile.
	if l.renewed.Load().IsZero() || l.left() > 0 {
		l.renewed.Store(&sent)
	}
	return nil
}

// promptLock shows a lease that has lapsed as vacant. An elector counts from the poll at which it first
// saw a renewal, which can be a second after the watch did.
type promptLock struct {
	resourcelock.Interface
	watch *leaseWatch
}

func (l promptLock) Get(ctx context.Context) (*resourcelock.LeaderElectionRecord, []byte, error) {
	record, raw, err := l.Interface.Get(ctx)
	if err == nil && record.HolderIdentity != l.Identity() && l.watch.sawLapse(record) {
		record.HolderIdentity = ""
	}
	return record, raw, err
}

// release empties the Lease if this identity holds it. client-go's own release goes by a cached
// holder, and so can clear a successor's lease.
func (c *candidate) release(ctx context.Context, identity string) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), releaseTimeout)
	defer cancel()
	leases := c.Client.CoordinationV1().Leases(c.Namespace)
	err := retry.RetryOnConflict(retry.DefaultRetry, func() error {
		lease, err := leases.Get(ctx, c.Name, metav1.GetOptions{})
		if err != nil || holderOf(lease) != identity {
			return err
		}
		lease.Spec.HolderIdentity = new("")
		_, err = leases.Update(ctx, lease, metav1.UpdateOptions{})
		return err
	})
	if err != nil && !apierrors.IsNotFound(err) {
		c.Logger.Warn("Could not hand the lease over, so it will run out", "err", err)
	}
}
