package keeper

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"
)

const (
	// While the lease is out, VMs are stopped again this often, in case something continued one.
	stopInterval = 100 * time.Millisecond
	// searchInterval is how often it then looks for VMs that it was not told of.
	searchInterval = time.Second
	saveRetry      = time.Second
	// abandonedAfter is several times the probeInterval of any host that has this one for a witness.
	abandonedAfter = time.Minute
)

// machines is a tether.Tether.
type machines interface {
	Search() error
	Add(pid int) error
	Count() int
	Limit(deadline time.Duration) error
	Free() error
	Stop() error
	Continue() error
}

// mode is what has been done to the VMs.
type mode int

const (
	// modeUnknown is a new keeper's. The death of the last one may have stopped them.
	modeUnknown mode = iota
	modeUnfenced
	modeLeased
	modePaused
	// modeRetired leaves them to a successor.
	modeRetired
)

// keeper is the state of a host's lease, and of its duty as a witness.
type keeper struct {
	now     func() time.Duration
	logger  *slog.Logger
	started time.Duration
	// moved wakes the goroutine that waits for the deadline, and unsaved the one that writes.
	moved, unsaved chan struct{}

	// storing is held for a write of the record, and is taken before mu.
	storing sync.Mutex
	store   *store

	// mu is never held for a write or a call, so that neither can delay a pause.
	mu     sync.Mutex
	record record
	// changes counts those that must reach the disk, and saved is how many have.
	changes, saved uint64
	vms            machines
	mode           mode
	searched       time.Duration
	// granted is when the ask that the leader last granted was sent.
	granted time.Duration
	// news is closed when the leader is due an ask at once.
	news        chan struct{}
	vouched     map[string]time.Duration
	unreachable []string
	// wanted is when hostd, the leader or another host last called.
	wanted time.Duration
	// These are the outcomes of the last try.
	vmsErr, storeErr, listenErr error
}

func newKeeper(s *store, r record, vms machines, now func() time.Duration, logger *slog.Logger) *keeper {
	k := &keeper{
		now: now, logger: logger, started: now(), wanted: now(), store: s, record: r, vms: vms, vouched: map[string]time.Duration{},
		moved: make(chan struct{}, 1), unsaved: make(chan struct{}, 1), news: make(chan struct{}),
		// The first write mends a copy, or makes room for both.
		changes: 1,
	}
	k.granted = r.Deadline.SinceBoot - r.Terms.Duration
	k.enforce()
	return k
}

func raise(signal chan struct{}) {
	select {
	case signal <- struct{}{}:
	default:
	}
}

// enforce makes the VMs follow the lease. It needs the lock.
func (k *keeper) enforce() {
	was, now := k.mode, k.now()
	if was == modeRetired {
		return
	}
	var err error
	search := func() { k.searched, err = now, errors.Join(err, k.vms.Search()) }
	switch {
	case k.record.out(now):
		k.mode, err = modePaused, k.vms.Stop()
		if was != modePaused || now-k.searched >= searchInterval {
			search()
			err = errors.Join(err, k.vms.Stop())
		}
	case k.record.fenced():
		k.mode, err = modeLeased, k.vms.Limit(k.record.Deadline.SinceBoot)
	default:
		k.mode, err = modeUnfenced, k.vms.Free()
	}
	if k.mode != modePaused && (k.mode != was || k.vmsErr != nil) {
		search()
		if was == modePaused || was == modeUnknown || k.vmsErr != nil {
			err = errors.Join(err, k.vms.Continue())
		}
	}
	k.vms.Count()
	if k.vmsErr = err; k.mode != was {
		k.announce()
		raise(k.moved)
	}
}

// announce needs the lock.
func (k *keeper) announce() {
	close(k.news)
	k.news = make(chan struct{})
}

// keepTime pauses the VMs when the lease runs out.
func (k *keeper) keepTime(ctx context.Context) {
	for {
		k.mu.Lock()
		k.enforce()
		wait := stopInterval
		if k.mode == modeLeased {
			// Go's timers stand still while the machine is suspended.
			wait = min(k.record.Deadline.SinceBoot-k.now(), time.Second)
		} else if k.mode != modePaused {
			wait = 10 * time.Second
		}
		k.mu.Unlock()
		select {
		case <-ctx.Done():
			return
		case <-k.moved:
		case <-time.After(wait):
		}
	}
}

// extend needs the lock.
func (k *keeper) extend(until time.Duration) {
	if until > k.record.Deadline.SinceBoot && k.record.fenced() {
		k.record.Deadline.SinceBoot = until
		k.enforce()
		raise(k.unsaved)
	}
}

// errStaleEpoch ends the session of a deposed leader.
var errStaleEpoch = errors.New("a later leader has taken over")

// follow takes note of a leader's epoch.
func (k *keeper) follow(epoch uint64) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	if epoch < k.record.Epoch {
		return fmt.Errorf("%w: its epoch is %d", errStaleEpoch, k.record.Epoch)
	}
	if epoch > k.record.Epoch {
		k.record.Epoch = epoch
		k.changed()
	}
	return nil
}

// changed needs the lock.
func (k *keeper) changed() {
	k.changes++
	raise(k.unsaved)
}

// grant renews the lease on the leader's word. offered is nil unless it came with terms.
func (k *keeper) grant(asked time.Duration, serial uint64, offered *terms) {
	k.mu.Lock()
	held := k.record.Terms
	adopt := offered != nil && serial > held.Serial
	switch {
	case adopt:
		// The leader reckons with both terms until an ask names the new ones, which takes the disk.
		lasts := offered.Duration
		if !k.record.Lost {
			lasts = min(lasts, held.Duration)
		}
		k.granted = max(k.granted, asked)
		k.extend(asked + lasts)
	case serial == held.Serial && serial != 0:
		k.granted = max(k.granted, asked)
		k.extend(asked + held.Duration)
	}
	k.mu.Unlock()
	if adopt {
		k.adopt(asked, *offered)
	}
}

// adopt stores new terms, and only then goes by them.
func (k *keeper) adopt(asked time.Duration, offered terms) {
	k.storing.Lock()
	defer k.storing.Unlock()
	apply := func(r *record) {
		r.Terms, r.Lost = offered, false
		r.Deadline.Serial, r.Deadline.SinceBoot = offered.Serial, asked+offered.Duration
	}
	next, changes := k.snapshot()
	if offered.Serial <= next.Terms.Serial {
		return
	}
	apply(&next)
	if k.write(next, changes) != nil {
		return
	}
	k.mu.Lock()
	apply(&k.record)
	k.unreachable = nil
	k.enforce()
	k.announce()
	k.mu.Unlock()
	raise(k.moved)
	k.logger.Info("took new terms", "serial", offered.Serial, "duration", offered.Duration, "witnesses", len(offered.Witnesses))
}

// vouchedFor renews the lease on the word of enough witnesses of these terms.
func (k *keeper) vouchedFor(asked time.Duration, under terms) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if under.Serial == k.record.Terms.Serial {
		k.extend(asked + under.Duration)
	}
}

// snapshot may be kept: what a record points to is replaced, never changed.
func (k *keeper) snapshot() (r record, changes uint64) {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.record, k.changes
}

// write needs storing.
func (k *keeper) write(r record, changes uint64) error {
	err := k.store.put(r)
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.storeErr = err; err == nil {
		k.saved = changes
	} else {
		k.changes++
	}
	return err
}

// save returns once every change so far is on disk.
func (k *keeper) save() error {
	k.storing.Lock()
	defer k.storing.Unlock()
	// saved changes only under storing.
	if r, changes := k.snapshot(); changes > k.saved {
		return k.write(r, changes)
	}
	return nil
}

// saveDeadline lets the next keeper go on without a pause. An older deadline is only earlier, so a
// failure is safe.
func (k *keeper) saveDeadline() {
	if r, _ := k.snapshot(); r.fenced() {
		_ = k.store.putDeadline(r.Deadline)
	}
}

func (k *keeper) keepSaving(ctx context.Context) {
	for {
		k.saveDeadline()
		var retry <-chan time.Time
		if k.save() != nil {
			retry = time.After(saveRetry)
		}
		select {
		case <-ctx.Done():
			return
		case <-k.unsaved:
		case <-retry:
		}
	}
}

func (k *keeper) noteWanted() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.wanted = k.now()
}

// abandoned reports whether the keeper serves nobody, as on a machine that has left its pool.
func (k *keeper) abandoned() bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.now()-k.wanted >= abandonedAfter && k.vms.Search() == nil && k.vms.Count() == 0
}

// retire leaves the VMs to a successor, which has tied them already.
func (k *keeper) retire() {
	k.saveDeadline()
	k.mu.Lock()
	defer k.mu.Unlock()
	k.mode = modeRetired
	_ = k.vms.Free()
}
