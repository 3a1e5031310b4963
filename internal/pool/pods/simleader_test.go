package pods

import (
	"context"
	"errors"
	"iter"
	"log/slog"
	"net/netip"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"
	"k8s.io/client-go/util/workqueue"

	"github.com/vmpool/vmpool/api"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/pool/addresses"
	"github.com/vmpool/vmpool/internal/pool/fit"
	"github.com/vmpool/vmpool/internal/pool/leases"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/moves"
	"github.com/vmpool/vmpool/internal/pool/podcache"
	"github.com/vmpool/vmpool/internal/pool/pooltest"
	"github.com/vmpool/vmpool/internal/pool/work"
	"github.com/vmpool/vmpool/kubelet/podspec"
	"github.com/vmpool/vmpool/scheduler"
)

var errNotLeading = errors.New("the term is over")

// term is one leader. It is also the reconciler's queue, whose other methods are not called.
type term struct {
	workqueue.TypedRateLimitingInterface[types.UID]
	*world
	*replica
	epoch      uint64
	holdsUntil time.Duration
	clockError time.Duration
	ended      bool
	// frozen counts the faults that hold up all that the term does, which is then deferred.
	frozen   int
	deferred []func()

	// These are nil until the cache has caught up.
	book       *leases.Book
	ledger     *ledger.Ledger
	reconciler *Reconciler

	views    [simHosts]leaseView
	sessions [simHosts]*simSession
	sequence uint64
	wanted   []wantedSnapshot

	// workers is by the pod's index.
	workers []*simWorker
	current *simWorker
	queued  bool
}

// simWorker is the coroutine that reconciles one pod. It yields at each call, and between passes.
type simWorker struct {
	resume func() (struct{}, bool)
	stop   func()
	yield  func(struct{}) bool
	// dirty asks for a pass, and delay for one after that time.
	dirty, busy bool
	delay       time.Duration
	timer       time.Duration
	failures    int
}

func newReplica(n node) *replica {
	cache, err := podcache.New(simKube{}, api.NodeName("test"))
	if err != nil {
		panic(err)
	}
	return &replica{node: n, cache: cache}
}

// elect gives the Lease, once it has run out, to a replica that can reach it.
func (w *world) elect() {
	r := pick(w, w.replicas[:])
	if w.now < w.leaseEnds || r.term != nil || !w.linked(r.node, apiServer) {
		return
	}
	w.epoch++
	w.seen["term"]++
	t := &term{world: w, replica: r, epoch: w.epoch, clockError: w.upTo(time.Minute)}
	w.logf("term %d begins on node %d", t.epoch, r.node)
	w.leader, w.terms, r.term = t, append(w.terms, t), t
	t.tick()
}

func (t *term) holds() bool { return !t.ended && t.now < t.holdsUntil }

func (t *term) tick() {
	if t.leader == t && t.linked(t.node, apiServer) && (t.holdsUntil == 0 || t.holds()) {
		t.holdsUntil, t.leaseEnds = t.now+simElectionLease*6/10, t.now+simElectionLease
	}
	if !t.holds() {
		t.end("it has lost the Lease")
		return
	}
	if t.reconciler == nil && t.linked(t.node, apiServer) && t.caughtUp(t.replica) {
		t.begin()
	}
	if t.reconciler != nil {
		t.keepSessions()
		t.keepLeases()
		t.keepCopies()
		if t.reconciler.waitlist.len() > 0 {
			t.reconciler.waitlist.admit(t.setClock())
		}
	}
	t.after(time.Second, func() { t.do(t.tick) })
}

// begin follows replica.lead.
func (t *term) begin() {
	t.setClock()
	span, _ := addresses.NewRange(netip.MustParsePrefix("10.0.0.0/26"), 29)
	t.ledger = ledger.New(ledger.Config{Range: span, Policy: pick(t.world, []scheduler.Policy{scheduler.Spread, scheduler.Pack}), AddressSeed: t.rand.Uint32(), Now: t.clock, Leased: true})
	t.book = leases.NewBook(leases.Settings{Duration: simLease, ElectionLease: simElectionLease}, t.clock())
	specs := map[string]ledger.HostSpec{}
	for _, h := range t.hosts {
		if t.enter(h, h.object); h.object != nil {
			block := netip.PrefixFrom(netip.AddrFrom4([4]byte{10, 0, 0, byte(8 * h.node)}), 29)
			specs[h.name] = ledger.HostSpec{Address: netip.MustParseAddr(h.object.Spec.Enrolment.Address), Block: block}
		}
	}
	t.reconciler = newReconciler(Config{
		Pool: "test", Client: simKube{term: t}, Hosts: simVMHosts{term: t}, Pods: t.cache, Ledger: t.ledger, Orders: t,
		NewResolver: func(func(types.UID)) Resolver { return simResolver{} },
		Policies:    pooltest.EmptyNetwork{}, Copies: simCopies{t}, Moves: moves.NewBoard(moves.Limits{PerHost: 2, PerPool: 2}),
		Grant:     func(*snapshotv1.Subject, string) (*snapshotv1.Grant, error) { return nil, nil },
		SetAsleep: func(*podv1.Resources) {}, SetWaiting: func(*podv1.Resources) {},
		Requester: fit.Requester{Sizing: podspec.DefaultSizing()}, Sizing: podspec.DefaultSizing(),
		OrphanPolicy: DestroyOrphans, Recorder: simRecorder{world: t.world}, Logger: slog.New(slog.DiscardHandler),
	}, work.Queue[types.UID]{TypedRateLimitingInterface: t}, &starting{}, t.patchStatus)
	t.ledger.SetHosts(specs)
	for _, pod := range t.cache.Pods() {
		t.Add(pod.UID)
	}
}

func (t *term) end(why string) {
	if t.ended {
		return
	}
	t.logf("term %d ends: %s", t.epoch, why)
	t.ended, t.term = true, nil
	t.terms = slices.DeleteFunc(slices.Clone(t.terms), func(other *term) bool { return other == t })
	for _, worker := range t.workers {
		if worker.stop != nil {
			worker.stop()
		}
	}
}

// do runs something in the leader's process.
func (t *term) do(action func()) {
	switch {
	case t.ended:
	case t.frozen > 0:
		t.deferred = append(t.deferred, action)
	default:
		action()
	}
}

// thaw lets all that was held up go at once, in any order.
func (t *term) thaw() {
	t.queued = true
	for _, action := range t.deferred {
		t.after(t.upTo(5*time.Millisecond), func() { t.do(action) })
	}
	t.deferred = nil
}

// setClock brings the fake clock, which the reconciler reads, up to the world's.
func (t *term) setClock() time.Time {
	now := t.began.Add(t.now)
	time.Sleep(time.Until(now))
	return now
}

func (t *term) worker(uid types.UID) *simWorker {
	index := t.pod(uid).index
	for len(t.workers) <= index {
		t.workers = append(t.workers, &simWorker{})
	}
	t.queued = true
	return t.workers[index]
}

// Add and AddAfter only take note, since they may be called in the order of a map.
func (t *term) Add(uid types.UID) { t.worker(uid).dirty = true }

func (t *term) AddAfter(uid types.UID, delay time.Duration) {
	if worker := t.worker(uid); delay <= 0 {
		worker.dirty = true
	} else if worker.delay == 0 || delay < worker.delay {
		worker.delay = delay
	}
}

// dispatch starts the passes that are due.
func (t *term) dispatch() {
	if !t.queued || t.reconciler == nil {
		return
	}
	t.queued = false
	for index, worker := range t.workers {
		uid := t.pods[index].uid
		if due := t.now + worker.delay; worker.delay > 0 && (worker.timer <= t.now || due < worker.timer) {
			worker.timer = due
			t.after(worker.delay, func() { worker.dirty, t.queued = worker.dirty || worker.timer == due, true })
		}
		if worker.delay = 0; worker.dirty && !worker.busy {
			worker.busy = true
			t.after(t.upTo(10*time.Millisecond), func() { t.do(func() { t.startPass(uid, worker) }) })
		}
	}
}

func (t *term) startPass(uid types.UID, worker *simWorker) {
	if worker.resume == nil {
		worker.resume, worker.stop = iter.Pull(func(yield func(struct{}) bool) {
			for worker.yield = yield; ; {
				t.pass(uid, worker)
				if !yield(struct{}{}) {
					return
				}
			}
		})
	}
	t.step(worker)
}

func (t *term) pass(uid types.UID, worker *simWorker) {
	worker.dirty = false
	if err := t.reconciler.reconcile(context.Background(), uid); err == nil {
		worker.failures = 0
	} else if !t.ended {
		t.logf("term %d will try %s again: %v", t.epoch, uid, err)
		t.AddAfter(uid, backOff(200*time.Millisecond, 10*time.Second, worker.failures))
		worker.failures++
	}
	worker.busy, t.queued = false, true
}

func (t *term) step(worker *simWorker) {
	t.setClock()
	t.current = worker
	worker.resume()
}

func (t *term) request(to node, serve func() error, done func(error)) {
	t.call(t.node, to, serve, func(err error) { t.do(func() { done(err) }) })
}

// await makes a call from within a pass, while the rest of the world goes on.
func (t *term) await(to node, serve func() error) (outcome error) {
	if t.ended {
		return errNotLeading
	}
	worker := t.current
	t.request(to, serve, func(err error) {
		outcome = err
		t.step(worker)
	})
	if !worker.yield(struct{}{}) {
		return errNotLeading
	}
	return outcome
}

// write is await behind election.GuardWrites.
func (t *term) write(to node, serve func() error) error {
	if !t.holds() {
		return errNotLeading
	}
	return t.await(to, serve)
}

// simRecorder counts events by reason.
type simRecorder struct {
	record.EventRecorder
	*world
}

func (r simRecorder) Event(_ runtime.Object, _, reason, _ string) { r.seen[reason]++ }

func (r simRecorder) Eventf(_ runtime.Object, _, reason, _ string, _ ...any) { r.seen[reason]++ }
