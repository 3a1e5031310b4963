package worker

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/clip"
	"github.com/vmpool/vmpool/internal/guestlink"
)

const (
	pingInterval = 15 * time.Second
	callTimeout  = time.Minute
	// A guest is given up after this many calls in a row have timed out. Counting calls, not
	// time, keeps a host that was itself suspended from blaming its guests.
	maxTimeouts = 3
	// A new VM is given up after this many failed sessions.
	maxFirstSessions = 3
	// A guest is given up after it has failed to thaw its pod this many times in a row.
	maxFailedThaws = 40
	// A guest is given up after it has broken the protocol this often, with no lasting session between.
	maxViolations = 10
)

// link keeps a session with a guest. It carries the newest desired state in, and the newest
// status out, so that the worker never waits for the guest.
type link struct {
	worker   *Worker
	vm       VM
	bootedAt time.Time
	// inUse says that the guest may have containers running.
	inUse  bool
	wanted signal
	// directed is closed once there is a desired state.
	directed chan struct{}
	// greeted is a session that is ready for use, and greetedWith what its guest has been told.
	greeted     Guest
	greetedWith *guestv1.Sync

	// turn is held for every call that needs the pod to run, and by a save for as long as it may not.
	turn gate
	// These need the turn. They say what the VM and its pod may have been left as.
	paused, frozen bool
	// neverThawed says that the VM was restored, and that its pod has not been seen to run.
	neverThawed bool
	// toldNewer says that the pod has had an event about its agent's protocol.
	toldNewer bool
	// recheck asks for the next ping now.
	recheck signal
	// resumed says that the keeper has let the VM run again.
	resumed signal

	mu      sync.Mutex
	desired *guestv1.Sync
	status  *podv1.Status
	guest   Guest
	// connected is closed while there is a guest.
	connected chan struct{}
	everUp    bool
}

func newLink(w *Worker, vm VM, bootedAt time.Time) *link {
	return &link{
		worker: w, vm: vm, bootedAt: bootedAt, inUse: w.progress.Started, paused: bootedAt.IsZero(), neverThawed: w.progress.Thawing,
		wanted: newSignal(), recheck: newSignal(), resumed: newSignal(),
		turn: newGate(), directed: make(chan struct{}), connected: make(chan struct{}),
	}
}

// run returns when ctx ends or the guest is beyond hope.
func (l *link) run(ctx context.Context) error {
	delay := backoff{first: 100 * time.Millisecond, limit: 5 * time.Second}
	for sessions, timeouts, failedThaws, violations := 1, 0, 0, 0; ; sessions++ {
		if err := l.worker.env.Lease.await(ctx); err != nil {
			return err
		}
		began := time.Now()
		answered, err := l.session(ctx)
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if !l.worker.env.Lease.heldSince(began) && !errors.Is(err, errNotRestored) {
			// A guest is not blamed for a session in which its VM was paused.
			sessions, timeouts = sessions-1, 0
			continue
		}
		if answered {
			timeouts = 0
		}
		if errors.Is(err, context.DeadlineExceeded) {
			timeouts++
		}
		if errors.Is(err, errNotThawed) {
			failedThaws++
		} else if answered {
			failedThaws = 0
		}
		if answered && time.Since(began) > callTimeout {
			violations = 0
		}
		if errors.Is(err, guestlink.ErrProtocol) {
			violations++
		}
		switch {
		case errors.Is(err, errNotRestored):
			return err
		case failedThaws >= maxFailedThaws:
			return &failure{failureUnresponsive, errors.New("its guest did not thaw the pod, and was killed")}
		case !l.inUse && !l.wasUp() && sessions >= maxFirstSessions:
			return fmt.Errorf("its guest did not come up: %w", err)
		case violations >= maxViolations:
			return &failure{failureUnresponsive, fmt.Errorf("it was killed: %w", err)}
		case timeouts >= maxTimeouts:
			return &failure{failureUnresponsive, errors.New("its guest stopped answering, and was killed")}
		case time.Since(began) > pingInterval:
			delay.reset()
		}
		// A session also breaks when the VMM exits, and then ctx ends during this pause.
		if err := sleep(ctx, delay.next()); err != nil {
			return err
		}
		l.worker.env.Metrics.reconnects.Inc()
		l.worker.logger.Warn("reconnecting to the guest", "error", clip.Text(err.Error(), maxEventBytes))
	}
}

// greet starts a session, and leaves the guest prepared and its pod thawed.
func (l *link) greet(ctx context.Context) (guest Guest, answered bool, err error) {
	if err := l.turn.enter(ctx); err != nil {
		return nil, false, err
	}
	defer l.turn.leave()
	if guest, err = l.connect(ctx); err != nil {
		return nil, false, err
	}
	if l.frozen {
		err = l.thaw(ctx, guest)
	} else {
		err = l.prepare(ctx, guest)
	}
	if err != nil {
		_ = guest.Close()
		return nil, true, err
	}
	return guest, true, nil
}

// prepare needs the turn.
func (l *link) prepare(ctx context.Context, guest Guest) error {
	step := l.worker.trace.Step("prepare guest")
	err := withTimeout(ctx, func(ctx context.Context) error { return guest.Prepare(ctx, l.preparation()) })
	if step.End(err); err != nil {
		return fmt.Errorf("prepare: %w", err)
	}
	return nil
}

// connect needs the turn.
func (l *link) connect(ctx context.Context) (guest Guest, err error) {
	step := l.worker.trace.Step("connect guest")
	defer func() { step.End(err) }()
	l.resume(ctx)
	if err := withTimeout(ctx, func(ctx context.Context) (err error) {
		guest, err = l.vm.Connect(ctx, func() *podv1.Status { return l.worker.knowledge().status })
		return err
	}); err != nil {
		return nil, err
	}
	if err := withTimeout(ctx, func(ctx context.Context) error { return l.hello(ctx, guest) }); err != nil {
		_ = guest.Close()
		return nil, err
	}
	return guest, nil
}

// hello needs the turn.
func (l *link) hello(ctx context.Context, guest Guest) error {
	reply, err := guest.Hello(ctx)
	if errors.Is(err, guestlink.ErrNewerAgent) && !l.toldNewer {
		l.toldNewer = true
		l.worker.warn("HostTooOld", "", "The VM runs on unattended until hostd is upgraded, since %v", err)
	}
	if err == nil {
		l.frozen, l.neverThawed = reply.GetFrozen(), l.neverThawed && reply.GetFrozen()
	}
	return err
}

func (l *link) session(ctx context.Context) (answered bool, err error) {
	guest, sent := l.greeted, l.greetedWith
	if l.greeted, l.greetedWith = nil, nil; guest == nil {
		if guest, answered, err = l.greet(ctx); err != nil {
			return answered, err
		}
	}
	defer guest.Close()
	l.setGuest(guest)
	defer l.setGuest(nil)

	group, ctx := errgroup.WithContext(ctx)
	synced := make(chan struct{})
	group.Go(func() error { return l.keepSynced(ctx, guest, sent, sync.OnceFunc(func() { close(synced) })) })
	group.Go(func() error {
		// Until it has been told of the pod, a guest has nothing true to say about it.
		select {
		case <-synced:
			return l.watch(ctx, guest)
		case <-ctx.Done():
			return ctx.Err()
		}
	})
	group.Go(func() error { return l.keepPinging(ctx, guest) })
	return true, group.Wait()
}

func (l *link) keepPinging(ctx context.Context, guest Guest) error {
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-l.resumed:
			// The time in a call that the pause held up has set the guest's clock back.
			if err := l.call(ctx, guest, func(ctx context.Context) error { return guest.Prepare(ctx, l.preparation()) }); err != nil {
				return fmt.Errorf("prepare: %w", err)
			}
		case <-l.recheck:
		case <-time.After(pingInterval):
		}
		if err := l.call(ctx, guest, func(ctx context.Context) error { return l.hello(ctx, guest) }); err != nil {
			return err
		}
	}
}

// withTimeout makes one call, and fails with context.DeadlineExceeded if it took too long.
func withTimeout(ctx context.Context, call func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	err := call(ctx)
	if err != nil && ctx.Err() != nil {
		return ctx.Err()
	}
	return err
}

func (l *link) preparation() *guestv1.Prepare {
	seed := make([]byte, 64)
	_, _ = rand.Read(seed)
	network, uplink := l.worker.pod().Network, l.worker.env.Network.Uplink()
	return &guestv1.Prepare{
		Now:          timestamppb.Now(),
		RandomSeed:   seed,
		Hostname:     network.Hostname,
		Address:      network.Address,
		Gateway:      uplink.Gateway,
		GatewayMac:   uplink.GatewayMAC,
		Mtu:          uplink.MTU,
		WritableDisk: l.vm.WritableDisk(),
		ModulesDisk:  l.vm.ModulesDisk(),
	}
}

func (l *link) keepSynced(ctx context.Context, guest Guest, sent *guestv1.Sync, synced func()) error {
	if sent != nil {
		synced()
	}
	for {
		desired := l.newest()
		var retryAt time.Time
		if desired != sent {
			err := l.call(ctx, guest, func(ctx context.Context) error {
				// The turn may have been long in coming.
				desired = l.newest()
				step := l.worker.trace.Step("sync guest")
				err := guest.Sync(ctx, desired)
				step.End(err)
				return err
			})
			if _, refused := errors.AsType[*guestlink.Error](err); refused && !errors.Is(err, errNotThawed) {
				if l.worker.eventLimit.Allow() {
					l.worker.warn("FailedSync", "", "The guest did not take the pod's description: %v", err)
				}
				retryAt = time.Now().Add(retryInterval)
			} else if err != nil {
				return fmt.Errorf("sync: %w", err)
			} else {
				sent = desired
			}
			if err == nil || l.inUse {
				synced()
			}
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-l.wanted:
		case <-alarm(retryAt):
		}
	}
}

func (l *link) watch(ctx context.Context, guest Guest) error {
	pace := rate.NewLimiter(updatesPerSecond, updateBurst)
	err := guest.Watch(ctx, func(update *guestv1.Update) error {
		pod := l.worker.pod()
		for _, claimed := range update.Events {
			if event := boundEvent(pod, claimed); event != nil && l.worker.eventLimit.Allow() {
				l.worker.emit(event)
			} else {
				l.worker.env.Metrics.droppedEvents.Inc()
			}
		}
		if update.Status != nil {
			l.putStatus(update.Status)
		}
		return pace.Wait(ctx)
	})
	return fmt.Errorf("watch: %w", err)
}

func (l *link) want(desired *guestv1.Sync) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.desired == nil {
		close(l.directed)
	}
	// The pod is large, and is the same object for as long as the leader has not sent another.
	besidesPod := func(sync *guestv1.Sync) *guestv1.Sync {
		return &guestv1.Sync{Images: sync.GetImages(), Previous: sync.GetPrevious()}
	}
	if l.desired.GetPod() != desired.Pod || !proto.Equal(besidesPod(l.desired), besidesPod(desired)) {
		l.desired = desired
		l.wanted.raise()
	}
}

func (l *link) newest() *guestv1.Sync {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.desired
}

func (l *link) putStatus(status *podv1.Status) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.status = status
	l.worker.wake.raise()
}

func (l *link) hasStatus() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.status != nil
}

// takeStatus returns what the guest has claimed since the last call, or nil.
func (l *link) takeStatus() *podv1.Status {
	l.mu.Lock()
	defer l.mu.Unlock()
	status := l.status
	l.status = nil
	return status
}

func (l *link) wasUp() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.everUp
}

func (l *link) setGuest(guest Guest) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.guest = guest; guest == nil {
		l.connected = make(chan struct{})
		return
	}
	if !l.everUp && !l.bootedAt.IsZero() {
		took := time.Since(l.bootedAt)
		l.worker.env.Metrics.startSeconds.Observe(took.Seconds())
		l.worker.logger.Info("VM started", "took", took.Round(time.Millisecond))
	}
	l.everUp = true
	close(l.connected)
	l.worker.wake.raise()
}

// await returns the current session, once there is one.
func (l *link) await(ctx context.Context) (Guest, error) {
	for {
		l.mu.Lock()
		guest, connected := l.guest, l.connected
		l.mu.Unlock()
		if guest != nil {
			return guest, nil
		}
		select {
		case <-connected:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}
