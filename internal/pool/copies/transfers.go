package copies

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
)

const (
	// watchLag is how long the outcome of an order may take to show in the host's reports.
	watchLag     = 5 * time.Second
	eraseTimeout = 30 * time.Second
	// eraseAttempts takes about six minutes.
	eraseAttempts = 10
)

// ErrUndeletable, from Registry.Delete, means that another try is of no use.
var ErrUndeletable = errors.New("cannot be deleted")

// transfer is an order that is waiting for its slot or its reply.
type transfer struct {
	cancel context.CancelFunc
	// landed is when it succeeded.
	landed time.Time
}

// The functions that start orders are called with the keeper's lock held.

func (k *Keeper) hold(term context.Context, e *entry, host string) {
	ctx, cancel := context.WithCancel(term)
	t, name, lane := &transfer{cancel: cancel}, e.name, laneFirst
	if e.committed {
		lane = laneRepair
	}
	e.holding[host] = t
	// The later order wins at the host.
	delete(e.dropping, host)
	k.incoming[host]++
	k.running.Go(func() {
		defer cancel()
		var reply *hostv1.HoldSnapshotResponse
		err := k.slots.run(ctx, host, lane, func() error {
			source, err := k.Source(e.id, host)
			if err == nil {
				reply, err = k.Orders.HoldSnapshot(ctx, host, &hostv1.HoldSnapshotRequest{Name: name, Source: source})
			}
			return err
		})
		k.metrics.count(ctx, "copy", err)
		k.metrics.fetched.Add(float64(max(0, reply.GetFetchedBytes())))

		k.mu.Lock()
		defer k.mu.Unlock()
		defer k.queue.Add(e.id)
		if k.incoming[host]--; k.incoming[host] == 0 {
			delete(k.incoming, host)
		}
		if err == nil {
			t.landed = time.Now()
			k.queue.AddAfter(e.id, watchLag)
			if lane == laneRepair && e.wanted {
				k.event(name, corev1.EventTypeNormal, "SnapshotCopied", "Host %s now holds a whole copy", host)
			}
			return
		}
		delete(e.holding, host)
		if ctx.Err() == nil {
			e.setbacks[host] = e.setbacks[host].after(err, time.Now())
			k.event(name, corev1.EventTypeWarning, "SnapshotCopyFailed", "Host %s could not make a copy: %.400s", host, err)
		}
	})
}

// drop stops counting the copy at once, and until the watch shows it gone: an order that has failed
// may have taken effect all the same.
func (k *Keeper) drop(ctx context.Context, e *entry, host string) {
	e.dropping[host] = true
	k.running.Go(func() {
		for failed := (setback{}); ; {
			err := k.slots.run(ctx, host, laneDrop, func() error {
				if !k.stillDropping(e, host) {
					return nil
				}
				return k.Orders.DropSnapshot(ctx, host, e.id)
			})
			if k.metrics.count(ctx, "drop", err); err == nil || ctx.Err() != nil {
				return
			}
			failed = failed.after(err, time.Now())
			k.Logger.Warn("Cannot drop a copy of a snapshot", "snapshot", e.id, "host", host, "err", err)
			select {
			case <-ctx.Done():
				return
			case <-time.After(time.Until(failed.until)):
			}
		}
	})
}

func (k *Keeper) stillDropping(e *entry, host string) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	if !e.dropping[host] {
		return false
	}
	// The copies that made this one surplus may have gone while the order waited.
	if c := k.observe(e).count(); e.wanted && !c.durable() {
		if report := k.Ledger.Snapshot(e.id, "").Copies[host]; report.GetManifest() == e.manifest {
			delete(e.dropping, host)
			k.queue.Add(e.id)
		}
	}
	return e.dropping[host]
}

func (k *Keeper) push(term context.Context, e *entry, host string) {
	ctx, cancel := context.WithCancel(term)
	name := e.name
	e.pushing = &transfer{cancel: cancel}
	k.running.Go(func() {
		defer cancel()
		var reply *hostv1.PushSnapshotResponse
		err := k.slots.run(ctx, host, lanePush, func() error {
			artifact, err := k.Registry.Artifact(ctx, name.GetNamespace(), k.Registry.Reference(e.id))
			if err == nil {
				reply, err = k.Orders.PushSnapshot(ctx, host, &hostv1.PushSnapshotRequest{Id: e.id, Artifact: artifact})
			}
			return err
		})
		k.metrics.count(ctx, "push", err)

		k.mu.Lock()
		defer k.mu.Unlock()
		defer k.queue.Add(e.id)
		e.pushing = nil
		if err == nil {
			e.artifact, e.pushSetback = cmp.Or(reply.GetReference(), k.Registry.Reference(e.id)), setback{}
			k.event(name, corev1.EventTypeNormal, "SnapshotPushed", "Pushed to %s", e.artifact)
		} else if ctx.Err() == nil {
			e.pushSetback = e.pushSetback.after(err, time.Now())
			k.event(name, corev1.EventTypeWarning, "SnapshotPushFailed", "Host %s could not push the snapshot: %.400s", host, err)
		}
	})
}

// erase deletes the artifact of a pod that has woken or gone. It goes by the tag, since a push may
// have ended without anyone hearing of it.
func (k *Keeper) erase(ctx context.Context, e *entry) {
	name, reference := e.name, k.Registry.Reference(e.id)
	e.erasing = true
	k.running.Go(func() {
		err := k.slots.run(ctx, "", lanePush, func() error {
			ctx, cancel := context.WithTimeout(ctx, eraseTimeout)
			defer cancel()
			return k.Registry.Delete(ctx, name.GetNamespace(), reference)
		})
		k.metrics.count(ctx, "erase", err)

		k.mu.Lock()
		defer k.mu.Unlock()
		defer k.queue.Add(e.id)
		e.erasing, e.erased = false, err == nil
		if err == nil || ctx.Err() != nil {
			return
		}
		e.pushSetback = e.pushSetback.after(err, time.Now())
		if e.erased = errors.Is(err, ErrUndeletable) || e.pushSetback.failures >= eraseAttempts; e.erased {
			k.event(name, corev1.EventTypeWarning, "ArtifactLeft", "%s is no longer needed, but stays in the registry: %.400s", reference, err)
		}
	})
}

// lane is a kind of order with slots of its own, so that the repairs after the loss of a host
// never hold up a pod that is going to sleep.
type lane int

const (
	laneFirst lane = iota
	laneRepair
	lanePush
	laneDrop
)

// repairHosts is how many hosts' worth of repairs run at a time in the whole pool.
const repairHosts = 8

type slots struct {
	perHost int
	repairs chan struct{}

	mu    sync.Mutex
	lanes map[laneOf]*queueing
}

type laneOf struct {
	host string
	lane lane
}

type queueing struct {
	taken chan struct{}
	users int
}

func newSlots(perHost int) *slots {
	return &slots{perHost: perHost, repairs: make(chan struct{}, perHost*repairHosts), lanes: map[laneOf]*queueing{}}
}

// run waits for a slot, and calls do in it.
func (s *slots) run(ctx context.Context, host string, kind lane, do func() error) error {
	key := laneOf{host, kind}
	limits := []chan struct{}{s.use(key, 1)}
	defer s.use(key, -1)
	if kind == laneRepair {
		limits = append(limits, s.repairs)
	}
	for _, limit := range limits {
		select {
		case limit <- struct{}{}:
			defer func() { <-limit }()
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return do()
}

func (s *slots) use(key laneOf, change int) chan struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	q := s.lanes[key]
	if q == nil {
		q = &queueing{taken: make(chan struct{}, s.perHost)}
		s.lanes[key] = q
	}
	if q.users += change; q.users == 0 {
		delete(s.lanes, key)
	}
	return q.taken
}
