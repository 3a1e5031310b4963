// Package moves is where one leader's loops ask for running pods to be moved to another host, and
// follow what becomes of that. It keeps the limits on moves, and does no I/O: the pod reconciler
// carries the moves out.
package moves

import (
	"reflect"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/vmpool/vmpool/scheduler"
)

// Cause is why a pod is to move. Events and metrics show it.
type Cause string

// The causes. Of two requests for one pod, the one whose cause comes first here is served.
const (
	Drain    Cause = "drain"
	Operator Cause = "operator"
	Selector Cause = "selector"
	Gap      Cause = "gap"
)

var causes = []Cause{Drain, Operator, Selector, Gap}

// Request asks for a pod to leave a host. It lapses once the pod is not on that host.
type Request struct {
	Cause Cause
	From  string
	// To is the only host that will do. Empty means any that fits.
	To string
}

// State is how far a request has got.
type State string

const (
	// Idle is a pod that is not asked to move and is not moving, as after its move.
	Idle State = ""
	// Queued waits for the reconciler, or for other moves to end.
	Queued State = "Queued"
	// Unsteady waits for the pod, which has no running VM, or is stopping or falling asleep.
	Unsteady State = "Unsteady"
	// NoTarget waits for a host that can take the pod.
	NoTarget State = "NoTarget"
	// Moving is under way.
	Moving State = "Moving"
	// Failed waits to be tried again.
	Failed State = "Failed"
)

// Status describes a pod's move.
type Status struct {
	State State
	// Why is for people. It is set while Unsteady, NoTarget and Failed.
	Why string
	// Misfit has the reason of each host other than the pod's own. It is set while NoTarget.
	Misfit *scheduler.Unschedulable
	// From and To are set while Moving.
	From, To string
	// Stalled is set while Moving if the source does not answer. Such a move copies nothing and may
	// last, so it does not count against the limits.
	Stalled bool
	// Failures counts the tries that have failed on this host, in this term.
	Failures int
}

// Limits bound the moves that are under way at one time.
type Limits struct {
	// PerHost counts those from and to a host together.
	PerHost, PerPool int
}

// Board lasts for one term. It is safe for concurrent use.
type Board struct {
	limits Limits

	mu        sync.Mutex
	entries   map[types.UID]*entry
	moving    int
	busy      map[string]int
	wake      func(types.UID)
	listeners []func(uid types.UID, from string)
}

type entry struct {
	requests map[Cause]Request
	status   Status
	// calledOff is set when the last request was withdrawn during the move.
	calledOff bool
	turnAt    time.Time
}

// NewBoard returns an empty board.
func NewBoard(limits Limits) *Board {
	return &Board{limits: limits, entries: map[types.UID]*entry{}, busy: map[string]int{}, wake: func(types.UID) {}}
}

// Ask has a pod moved, and tried again until it has left the host or the request is withdrawn. It
// replaces a request of the same cause, and may be repeated freely. A new term knows no requests,
// but finishes the moves that are under way.
func (b *Board) Ask(uid types.UID, request Request) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if e := b.entry(uid); e.requests[request.Cause] != request {
		e.requests[request.Cause], e.calledOff = request, false
		if e.status.State == Idle {
			e.status.State = Queued
		}
		b.wake(uid)
	}
}

// Withdraw takes a request back. If it was the last, a move that is not yet committed is called off.
func (b *Board) Withdraw(uid types.UID, cause Cause) {
	b.mu.Lock()
	defer b.mu.Unlock()
	e := b.entries[uid]
	if e == nil || e.requests[cause] == (Request{}) {
		return
	}
	if delete(e.requests, cause); len(e.requests) == 0 {
		if e.calledOff = e.status.State == Moving; !e.calledOff {
			delete(b.entries, uid)
		}
	}
	b.wake(uid)
}

// Status describes a pod's move.
func (b *Board) Status(uid types.UID) Status {
	b.mu.Lock()
	defer b.mu.Unlock()
	if e := b.entries[uid]; e != nil {
		return e.status
	}
	return Status{}
}

// Count returns how many pods are in each state but Idle.
func (b *Board) Count() map[State]int {
	b.mu.Lock()
	defer b.mu.Unlock()
	counts := map[State]int{}
	for _, e := range b.entries {
		counts[e.status.State]++
	}
	return counts
}

// OnChange calls changed, with the host that the pod is to leave, when the reconciler changes a
// pod's Status. It runs under the board's lock, so it must neither block nor call the board or the ledger.
func (b *Board) OnChange(changed func(uid types.UID, from string)) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.listeners = append(b.listeners, changed)
}

// The rest is for the reconciler.

// Serve sets the function that has a pod reconciled. It must not block.
func (b *Board) Serve(wake func(types.UID)) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.wake = wake
}

// Wanted returns the request to serve for a pod on that host, if any, and drops those that have
// lapsed. A pod that has ended, or has no host, is on none.
func (b *Board) Wanted(uid types.UID, host string) (request Request, calledOff bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	e := b.entries[uid]
	if e == nil {
		return Request{}, false
	}
	for _, cause := range slices.Backward(causes) {
		if asked, ok := e.requests[cause]; ok && asked.From == host {
			request = asked
		} else if ok {
			delete(e.requests, cause)
			b.tell(uid, asked.From)
		}
	}
	if len(e.requests) == 0 && e.status.State != Moving {
		delete(b.entries, uid)
	}
	return request, e.calledOff
}

// Admit counts a new move, if the limits allow one. choose is given the hosts that are at their
// limit, and returns the target or nothing; it runs under the board's lock.
func (b *Board) Admit(uid types.UID, from string, choose func(busy []string) string) (admitted bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.moving >= b.limits.PerPool || b.busy[from] >= b.limits.PerHost {
		return false
	}
	var busy []string
	for host, count := range b.busy {
		if count >= b.limits.PerHost {
			busy = append(busy, host)
		}
	}
	to := choose(busy)
	if to != "" {
		e := b.entry(uid)
		b.set(uid, e, Status{State: Moving, From: from, To: to, Failures: e.status.Failures})
	}
	return to != ""
}

// Report sets a pod's Status. One that is Moving counts against the limits, even past them.
func (b *Board) Report(uid types.UID, status Status) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.entries[uid] == nil && status.State != Moving {
		return
	}
	e := b.entry(uid)
	if len(e.requests) > 0 && status.State == Idle {
		status.State = Queued
	}
	if b.set(uid, e, status); len(e.requests) == 0 && status.State != Moving {
		delete(b.entries, uid)
	}
}

// Retry has the pods in a state looked at again.
func (b *Board) Retry(state State) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.retry(state)
}

func (b *Board) retry(state State) {
	for uid, e := range b.entries {
		if e.status.State == state {
			b.wake(uid)
		}
	}
}

func (b *Board) set(uid types.UID, e *entry, status Status) {
	before := e.status
	if reflect.DeepEqual(before, status) {
		return
	}
	e.noteTurn(status)
	b.count(before, -1)
	b.count(status, 1)
	e.status, e.calledOff = status, e.calledOff && status.State == Moving
	if before.counts() && !status.counts() {
		b.retry(Queued)
	}
	from := before.From
	for _, request := range e.requests {
		from = request.From
	}
	b.tell(uid, from)
}

func (s Status) counts() bool { return s.State == Moving && !s.Stalled }

func (b *Board) count(status Status, by int) {
	if !status.counts() {
		return
	}
	b.moving += by
	for _, host := range []string{status.From, status.To} {
		if b.busy[host] += by; b.busy[host] == 0 {
			delete(b.busy, host)
		}
	}
}

func (b *Board) tell(uid types.UID, from string) {
	for _, changed := range b.listeners {
		changed(uid, from)
	}
}

func (b *Board) entry(uid types.UID) *entry {
	if b.entries[uid] == nil {
		b.entries[uid] = &entry{requests: map[Cause]Request{}}
	}
	return b.entries[uid]
}
