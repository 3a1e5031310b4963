package copies

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/api/v1alpha1"
)

const (
	judgeTimeout = 15 * time.Second
	// A snapshot that nobody wants is judged again this often. The longer is under the hour for
	// which the API server keeps the event about an orphan.
	namedInterval  = 5 * time.Second
	orphanInterval = 30 * time.Minute
	twinInterval   = 500 * time.Millisecond
)

// reconcile waits for no host: orders run beside it, and queue the snapshot again when they end.
func (k *Keeper) reconcile(ctx context.Context, id string) error {
	if err := k.judge(ctx, id); err != nil {
		return err
	}
	k.mu.Lock()
	e := k.entries[id]
	if e == nil {
		k.mu.Unlock()
		return nil
	}
	var listeners []func(*hostv1.SnapshotName)
	name := e.name
	if _, released := k.released.Get(id); e.wanted {
		if k.keep(ctx, e) {
			listeners = k.listeners
		}
	} else if released {
		k.discard(ctx, e)
	}
	k.mu.Unlock()
	for _, changed := range listeners {
		changed(name)
	}
	return nil
}

// judge decides the fate of a snapshot that hosts hold and nobody has asked for. An owner names
// a snapshot before any host hears of it, and never again once it has stopped, so a read that
// begins after the host's report is conclusive.
func (k *Keeper) judge(ctx context.Context, id string) error {
	name, host := k.unjudged(id)
	if name == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, judgeTimeout)
	defer cancel()
	verdict, err := k.Judge(ctx, name, host)
	if err != nil {
		return fmt.Errorf("find out whether %s is needed: %w", describe(name), err)
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	e := k.entries[id]
	if e.wanted {
		return nil
	}
	if verdict == Disowned {
		k.release(id)
		return nil
	}
	interval := namedInterval
	if e.orphan = verdict == Orphaned; e.orphan {
		interval = orphanInterval
	}
	e.judgeAt = time.Now().Add(interval)
	k.queue.AddAfter(id, interval)
	return nil
}

// unjudged returns the name of a snapshot that is due to be judged, and a host that holds it.
func (k *Keeper) unjudged(id string) (*hostv1.SnapshotName, string) {
	k.mu.Lock()
	defer k.mu.Unlock()
	e := k.entries[id]
	if e != nil && e.wanted {
		return nil, ""
	}
	_, released := k.released.Get(id)
	held := k.Ledger.Snapshot(id, "").Copies
	if len(held) == 0 {
		if !released {
			delete(k.entries, id)
		}
		return nil, ""
	}
	hosts := slices.Sorted(maps.Keys(held))
	// A copy whose record is damaged cannot say whose it is.
	host := hosts[max(0, slices.IndexFunc(hosts, func(host string) bool { return held[host].GetName().GetNamespace() != "" }))]
	if name := held[host].GetName(); e == nil || e.name.GetNamespace() == "" && name.GetNamespace() != "" {
		e = k.entry(id, name)
		e.name, e.manifest, e.judgeAt = name, held[host].GetManifest(), time.Time{}
	}
	if released {
		return nil, ""
	}
	if wait := time.Until(e.judgeAt); wait > 0 {
		k.queue.AddAfter(id, wait)
		return nil, ""
	}
	return e.name, host
}

// keep gives the orders that a wanted snapshot needs, and reports whether its status has changed.
func (k *Keeper) keep(ctx context.Context, e *entry) (changed bool) {
	s := k.observe(e)
	if e.origin == nil || e.admitted {
		next := decide(s)
		for _, host := range next.cancel {
			e.holding[host].cancel()
		}
		for _, host := range next.hold {
			k.hold(ctx, e, host)
			s.holding[host] = true
		}
		for _, host := range next.drop {
			k.drop(ctx, e, host)
		}
		k.lookAgain(e.id, next.again)
	}
	k.warnOfDamage(e, s)
	status := k.status(e, s)
	if s.mayBePushed && e.committed && e.artifact == "" && e.pushing == nil && len(status.Holders) > 0 {
		if s.now.Before(e.pushSetback.until) {
			k.lookAgain(e.id, e.pushSetback.until)
		} else {
			k.push(ctx, e, status.Holders[e.pushSetback.failures%len(status.Holders)])
		}
	}
	changed = !status.equal(e.told)
	e.told = status
	return changed
}

func (k *Keeper) warnOfDamage(e *entry, s *situation) {
	maps.DeleteFunc(e.damaged, func(host string, _ bool) bool { return s.Holdings.Copies[host].GetDamage() == "" })
	for host, report := range s.Holdings.Copies {
		if report.GetDamage() != "" && !e.damaged[host] {
			e.damaged[host] = true
			k.metrics.damaged.Inc()
			k.event(e.name, corev1.EventTypeWarning, "SnapshotDamaged", "The copy on host %s is damaged, and will be mended from another: %.400s", host, report.GetDamage())
		}
	}
}

// discard drops the copies of a released snapshot, and forgets it once nothing is left to do.
func (k *Keeper) discard(ctx context.Context, e *entry) {
	if k.twinWaits(e) {
		k.queue.AddAfter(e.id, twinInterval)
		return
	}
	s := k.observe(e)
	var holders []string
	for _, store := range s.Stores {
		if store.Known && s.Holdings.Copies[store.Name] != nil && !e.dropping[store.Name] {
			holders = append(holders, store.Name)
		}
	}
	due, again := s.unshunned(holders)
	for _, host := range due {
		k.drop(ctx, e, host)
	}
	k.lookAgain(e.id, again)

	// A VMSnapshot's finalizer sees to its artifact.
	e.erased = e.erased || k.Registry == nil || e.name.GetOwnerKind() != hostv1.SnapshotName_OWNER_KIND_POD
	if !e.erased && !e.erasing && e.pushing == nil {
		if s.now.Before(e.pushSetback.until) {
			k.lookAgain(e.id, e.pushSetback.until)
		} else {
			k.erase(ctx, e)
		}
	}
	if e.erased && len(s.Holdings.Copies) == 0 && len(e.holding) == 0 && e.pushing == nil {
		delete(k.entries, e.id)
	}
}

// twinWaits reports whether a wanted snapshot still has to be made from this one's copies.
func (k *Keeper) twinWaits(e *entry) bool {
	for twin := range k.byManifest[e.manifest] {
		if c := k.observe(twin).count(); twin != e && !twin.committed && len(c.holders()) == 0 {
			return true
		}
	}
	return false
}

func (k *Keeper) lookAgain(id string, at time.Time) {
	if !at.IsZero() {
		k.queue.AddAfter(id, time.Until(at))
	}
}

func (k *Keeper) event(name *hostv1.SnapshotName, kind, reason, format string, args ...any) {
	owner := &corev1.ObjectReference{
		APIVersion: "v1", Kind: "Pod", Namespace: name.GetNamespace(), Name: name.GetOwnerName(), UID: types.UID(name.GetOwnerUid()),
	}
	if name.GetOwnerKind() == hostv1.SnapshotName_OWNER_KIND_VM_SNAPSHOT {
		owner.APIVersion, owner.Kind = v1alpha1.GroupVersion.String(), "VMSnapshot"
	}
	if name.GetOwnerKind() == hostv1.SnapshotName_OWNER_KIND_VOLUME {
		owner.Kind, owner.Namespace = "PersistentVolume", ""
	}
	k.Recorder.Eventf(owner, kind, reason, format, args...)
}

func describe(name *hostv1.SnapshotName) string {
	if name.GetOwnerKind() == hostv1.SnapshotName_OWNER_KIND_VOLUME {
		return "the copy of volume " + name.GetOwnerName()
	}
	if name.GetOwnerKind() == hostv1.SnapshotName_OWNER_KIND_VM_SNAPSHOT {
		return fmt.Sprintf("VMSnapshot %s/%s", name.GetNamespace(), name.GetOwnerName())
	}
	return fmt.Sprintf("the snapshot of pod %s/%s", name.GetNamespace(), name.GetOwnerName())
}
