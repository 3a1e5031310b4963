package pods

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/vmpool/vmpool/internal/ctxtime"
	"github.com/vmpool/vmpool/internal/pool/fit"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/internal/pool/work"
	"github.com/vmpool/vmpool/scheduler"
)

const (
	// reviewInterval catches what raises no signal: rested addresses, new neighbours, and changed reasons.
	reviewInterval = 2 * time.Second
	// retellPerPod spaces the rewrites of a line's message, at about 50 pods a second.
	retellPerPod = 20 * time.Millisecond
	// settleTime is how long hosts are given to answer a new leader.
	settleTime = 3 * time.Second
)

// waitlist holds the pods that fit nowhere. Those that need the same stand in one line, so new room
// costs one attempt for each line and each pod that starts, however many wait.
type waitlist struct {
	ledger *ledger.Ledger
	// wake has a pod reconciled.
	wake func(types.UID)
	room work.Signal
	// unoffered is set while there may be room that the waiters have not been offered.
	unoffered atomic.Bool
	began     time.Time
	// keepAfter is how long a pod waits before room is kept for it. Zero means never.
	keepAfter time.Duration

	mu      sync.Mutex
	lines   map[string]*line
	waiters map[types.UID]*waiter
	// starved is the waiter for which the list itself keeps room, on starvedOn.
	starved   types.UID
	starvedOn string
}

type line struct {
	key string
	// waiters are in the order in which they will start.
	waiters []*waiter
	// reason is what they were last woken to write down.
	reason error
	toldAt time.Time
}

type waiter struct {
	fit.Waiter
	priority int32
	created  time.Time
	// need is what pods must share to stand in one line, until their labels turn out to matter. Then
	// they must share identity too.
	need, identity string
	line           *line
}

func newWaiter(pod *corev1.Pod, request scheduler.Request, now time.Time) *waiter {
	added := &waiter{
		Waiter:   fit.Waiter{UID: pod.UID, Request: request, Since: now},
		priority: ptr.Deref(pod.Spec.Priority, 0), created: pod.CreationTimestamp.Time,
	}
	added.need = fmt.Sprint(request.Resources, request.Architecture, request.Selector, request.Exclude, request.Platform, added.priority)
	if p := request.Pod; p != nil {
		added.need += fmt.Sprint(p.Rules)
		added.identity = fmt.Sprintln(p.Namespace, p.Labels, p.NamespaceLabels)
	}
	return added
}

func startOrder(a, b *waiter) int {
	return cmp.Or(cmp.Compare(b.priority, a.priority), a.created.Compare(b.created), cmp.Compare(a.UID, b.UID))
}

func newWaitlist(books *ledger.Ledger, wake func(types.UID), keepAfter time.Duration) *waitlist {
	return &waitlist{
		ledger: books, wake: wake, room: work.NewSignal(), began: time.Now(), keepAfter: keepAfter,
		lines: map[string]*line{}, waiters: map[types.UID]*waiter{},
	}
}

func (w *waitlist) roomGrew() {
	w.unoffered.Store(true)
	w.room.Raise()
}

func (w *waitlist) settling(now time.Time) bool { return now.Sub(w.began) < settleTime }

func (w *waitlist) len() int {
	w.mu.Lock()
	defer w.mu.Unlock()
	return len(w.waiters)
}

// Waiting lists the pods that no host can take now, in the order in which they will start.
func (r *Reconciler) Waiting() []fit.Waiter {
	w := r.waitlist
	w.mu.Lock()
	defer w.mu.Unlock()
	waiting := make([]fit.Waiter, 0, len(w.waiters))
	for _, listed := range slices.SortedFunc(maps.Values(w.waiters), startOrder) {
		waiting = append(waiting, listed.Waiter)
	}
	return waiting
}

// reserve returns the pod's reservation, or lists the pod and says why it has none. Both happen
// under one lock, so that room that appears in between is not missed. Pods that are ahead of it
// have their pick of any new room first.
func (w *waitlist) reserve(pod *corev1.Pod, request scheduler.Request) (placement.Placement, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	now := time.Now()
	added := newWaiter(pod, request, now)
	if listed := w.waiters[pod.UID]; listed != nil {
		if listed.need == added.need && listed.identity == added.identity {
			return placement.Placement{}, listed.line.reason
		}
		added.Since = listed.Since
		w.leave(listed)
	}
	if admitted := w.ledger.Pod(pod.UID, "").Claim.Placed(); !admitted && (w.unoffered.Load() || w.lines[added.need] != nil) {
		w.admitAhead(added, now)
	}
	reserved, err := w.ledger.Reserve(pod.UID, request)
	if err != nil {
		return placement.Placement{}, w.join(added, added.need+added.identityIf(err), err, now).reason
	}
	return reserved, nil
}

// identityIf returns the waiter's identity if it may be why no host would take the pod.
func (l *waiter) identityIf(failure error) string {
	if unschedulable, ok := errors.AsType[*scheduler.Unschedulable](failure); ok {
		for _, reason := range unschedulable.Reasons {
			if reason == scheduler.AntiAffinity || reason == scheduler.AffinityUnmet || reason == scheduler.Skewed {
				return l.identity
			}
		}
	}
	return ""
}

func (w *waitlist) join(added *waiter, key string, reason error, now time.Time) *line {
	if w.lines[key] == nil {
		w.lines[key] = &line{key: key, reason: reason, toldAt: now}
	}
	l := w.lines[key]
	at, _ := slices.BinarySearchFunc(l.waiters, added, startOrder)
	l.waiters, added.line, w.waiters[added.UID] = slices.Insert(l.waiters, at, added), l, added
	return l
}

func (w *waitlist) leave(listed *waiter) {
	l := listed.line
	at, _ := slices.BinarySearchFunc(l.waiters, listed, startOrder)
	if l.waiters = slices.Delete(l.waiters, at, at+1); len(l.waiters) == 0 {
		delete(w.lines, l.key)
	}
	delete(w.waiters, listed.UID)
}

// remove takes a pod off the list. No reservation is made for it after this.
func (w *waitlist) remove(uid types.UID) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if listed := w.waiters[uid]; listed != nil {
		w.leave(listed)
	}
	w.ledger.Unkeep(uid)
}

func (w *waitlist) run(ctx context.Context) {
	review := time.NewTicker(reviewInterval)
	defer review.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-w.room:
		case <-review.C:
		}
		began := time.Now()
		w.admit(began)
		// However many lines there are, leave the lock to the workers for most of the time.
		ctxtime.Sleep(ctx, 2*time.Since(began))
	}
}

// admit reserves room for all that fit, by priority and then age, and wakes them.
func (w *waitlist) admit(now time.Time) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.unoffered.Store(false)
	w.admitAhead(nil, now)
}

// admitAhead admits the pods that start before last, or all if that is nil.
func (w *waitlist) admitAhead(last *waiter, now time.Time) {
	// Room that is kept for a pod is no use to it behind others that may not have it.
	for _, uid := range w.ledger.KeptFor() {
		if listed := w.waiters[uid]; listed != nil && listed.line.waiters[0] != listed {
			w.leave(listed)
			w.join(listed, string(uid), listed.line.reason, now)
		}
	}
	var open []*waiter
	next := func(l *line) {
		if len(l.waiters) > 0 {
			at, _ := slices.BinarySearchFunc(open, l.waiters[0], startOrder)
			open = slices.Insert(open, at, l.waiters[0])
		}
	}
	for _, l := range w.lines {
		open = append(open, l.waiters[0])
	}
	slices.SortFunc(open, startOrder)
	keeping := false
	for len(open) > 0 && (last == nil || startOrder(open[0], last) < 0) {
		head, l := open[0], open[0].line
		open = open[1:]
		_, err := w.ledger.Reserve(head.UID, head.Request)
		if err == nil {
			w.leave(head)
			w.wake(head.UID)
			next(l)
			continue
		}
		keeping = keeping || w.keepRoom(head, now)
		if identity := head.identityIf(err); identity != "" && l.key == head.need {
			// Those behind it have other labels, and may fit where it does not.
			w.leave(head)
			w.join(head, head.need+identity, err, now)
			w.wake(head.UID)
			next(l)
			continue
		}
		w.retell(l, err, now)
	}
	if !keeping && last == nil {
		w.stopKeeping()
	}
}

// keepRoom keeps a host's room for a pod that has waited too long, so that a stream of smaller pods
// cannot starve it. Only the first such pod has it, which bounds the idle room to one host's.
func (w *waitlist) keepRoom(head *waiter, now time.Time) bool {
	if w.keepAfter == 0 || now.Sub(head.Since) < w.keepAfter {
		return false
	}
	if on := w.ledger.KeptOn(head.UID); on != "" && (head.UID != w.starved || on != w.starvedOn) {
		// A gap is being made for it there.
		w.stopKeeping()
		return true
	}
	host, found := scheduler.Nearest(w.ledger.Candidates(), head.Request)
	if !found {
		return false
	}
	if head.UID != w.starved {
		w.stopKeeping()
	}
	w.starved, w.starvedOn = head.UID, host
	w.ledger.Keep(head.UID, host, head.Request)
	return true
}

func (w *waitlist) stopKeeping() {
	if w.starved != "" && w.ledger.KeptOn(w.starved) == w.starvedOn {
		w.ledger.Unkeep(w.starved)
	}
	w.starved, w.starvedOn = "", ""
}

func (w *waitlist) retell(l *line, reason error, now time.Time) {
	if sameReason(reason, l.reason) || now.Sub(l.toldAt) < max(reviewInterval, time.Duration(len(w.waiters))*retellPerPod) {
		return
	}
	l.reason, l.toldAt = reason, now
	for _, listed := range l.waiters {
		w.wake(listed.UID)
	}
}
