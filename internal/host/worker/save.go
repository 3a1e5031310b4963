package worker

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/clip"
	"github.com/vmpool/vmpool/internal/guestlink"
	"github.com/vmpool/vmpool/internal/host/podlog"
	"github.com/vmpool/vmpool/internal/host/records"
	"github.com/vmpool/vmpool/internal/host/snapshots"
	"github.com/vmpool/vmpool/snapshot"
)

// How long a frozen pod waits for its logs to be stored. What is left stays in the guest, and so
// travels in the snapshot, but can be read only once that has been restored.
const (
	captureLogWait = time.Second
	suspendLogWait = 10 * time.Second
)

var (
	errNoVM       = errors.New("the pod has no running VM")
	errNotStarted = errors.New("the pod has yet to start a container")
)

// known is what the worker's goroutine has told saves of the pod.
type known struct {
	started bool
	// borrowed says that the status is not yet the word of this VM's guest.
	borrowed bool
	status   *podv1.Status
	images   map[string]records.Image
}

// saver freezes, pauses and captures one VM. Whenever it does not hold the link's turn, the link
// makes sure that the pod runs.
type saver struct {
	worker *Worker
	link   *link
	// ctx ends with the VM's supervision, and session a little later.
	ctx, session context.Context
	cancel       context.CancelFunc
	// busy is held by a save for as long as it needs the VM, and by a move. A move also holds
	// slots, since its target has the disks that the VM had at its start.
	busy, slots gate
	running     sync.WaitGroup
}

// newSaver must come before the link runs, which would resume a suspended VM.
func newSaver(ctx, session context.Context, w *Worker, link *link) *saver {
	s := &saver{worker: w, link: link, session: session, busy: newGate(), slots: newGate()}
	s.ctx, s.cancel = context.WithCancel(ctx)
	var held *stay
	if w.asleep() {
		link.turn <- struct{}{}
		held = &stay{saver: s}
	}
	s.running.Go(func() { s.keepSuspended(held) })
	return s
}

// stop returns once no save uses the VM.
func (s *saver) stop() {
	s.cancel()
	s.running.Wait()
	s.busy <- struct{}{}
}

// occupy takes busy for a save, which does not wait for a move.
func (s *saver) occupy(ctx context.Context) error {
	if s.worker.moving() {
		return errMoving
	}
	if s.busy.enter(ctx) != nil {
		return context.Cause(ctx)
	}
	if s.worker.handedOver() {
		s.busy.leave()
		return ErrMoved
	}
	return nil
}

// stay is a save's hold on the link's turn.
type stay struct {
	*saver
	// guest is nil in a stay that an earlier hostd began.
	guest Guest
}

// enter needs busy.
func (s *saver) enter(ctx context.Context) (*stay, error) {
	if s.worker.asleep() {
		return nil, ErrAsleep
	}
	if !s.worker.knowledge().started {
		return nil, errNotStarted
	}
	st := &stay{saver: s}
	// Every call that has the turn is bounded, and a session takes three.
	waiting, cancel := context.WithTimeout(ctx, 4*callTimeout)
	defer cancel()
	var err error
	if st.guest, err = s.link.await(waiting); err == nil {
		err = s.link.turn.enter(waiting)
	}
	if err != nil {
		return nil, errors.Join(context.Cause(ctx), errors.New("the pod's guest does not answer"))
	}
	s.link.resume(ctx)
	return st, nil
}

// leave lets the pod run on. If that fails, the link keeps trying.
func (st *stay) leave() {
	defer st.link.turn.leave()
	if st.guest == nil || st.worker.removal.Err() != nil || st.link.revive(st.session, st.guest) != nil {
		st.link.recheck.raise()
	}
}

// freeze stops the pod's processes and returns their status.
func (st *stay) freeze(ctx context.Context, logWait time.Duration) (*podv1.Status, error) {
	var frozen *guestv1.Frozen
	wasFrozen := st.link.frozen
	st.link.frozen = true
	err := withTimeout(ctx, func(ctx context.Context) (err error) {
		frozen, err = st.guest.Freeze(ctx)
		return err
	})
	if refusal, refused := errors.AsType[*guestlink.Error](err); refused {
		st.link.frozen = wasFrozen
		if refusal.Code == guestv1.Error_CODE_UNIMPLEMENTED {
			return nil, errors.New("the pod's VM was started by a version that cannot save it: recreate the pod")
		}
	}
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		return nil, fmt.Errorf("the guest did not freeze the pod within %v", callTimeout)
	case err != nil:
		return nil, fmt.Errorf("freeze the pod: %s", clip.Text(err.Error(), maxEventBytes))
	case frozen.GetStatus() == nil:
		return nil, errors.New("the guest froze the pod and gave no status")
	}
	w := st.worker
	status := boundStatus(w.pod(), w.knowledge().status, frozen.Status)
	if status.Phase.IsTerminal() {
		return nil, errEnded
	}
	// The status may show a run whose log nobody follows yet.
	st.link.putStatus(frozen.Status)
	waiting, cancel := context.WithTimeout(ctx, logWait)
	defer cancel()
	for _, run := range keptRuns(status) {
		if i := slices.IndexFunc(frozen.Logs, func(end *guestv1.LogEnd) bool {
			return podlog.Run{Container: end.GetContainer(), Number: end.GetRun()} == run.Run
		}); i >= 0 {
			w.logs.Log(run.Run).Await(waiting, frozen.Logs[i].GetOffset())
		}
	}
	return status, context.Cause(ctx)
}

// capture pauses the VM of a frozen pod and takes all that its snapshot is made of.
func (st *stay) capture(ctx context.Context, status *podv1.Status) (*moment, error) {
	st.link.paused = true
	if err := withTimeout(ctx, st.link.vm.Pause); err != nil {
		return nil, fmt.Errorf("pause the VM: %w", err)
	}
	m := &moment{taken: time.Now(), status: status, images: st.worker.knowledge().images}
	var err error
	if m.logs, err = st.worker.logs.Copy(); err != nil {
		return nil, fmt.Errorf("copy the pod's logs: %w", err)
	}
	if m.vm, err = st.link.vm.Capture(ctx); err != nil {
		m.logs.Close()
		return nil, fmt.Errorf("capture the VM: %w", err)
	}
	return m, nil
}

// glimpse captures the pod and lets it run on.
func (s *saver) glimpse(caller context.Context, slot *snapshots.Slot) (*moment, error) {
	ctx, cancel := context.WithCancelCause(caller)
	defer cancel(nil)
	defer context.AfterFunc(s.ctx, func() { cancel(errNoVM) })()
	h, err := s.halt(ctx, slot, captureLogWait)
	var m *moment
	if err == nil {
		if m, err = h.stay.capture(ctx, h.status); err == nil {
			s.worker.env.Metrics.pauseSeconds.Observe(time.Since(h.began).Seconds())
		}
	}
	// A thaw is the guest's to drag out, too.
	err = slot.Lend(caller, func() error {
		defer h.vacate()
		if h.stay != nil {
			h.stay.leave()
		}
		return err
	})
	if err != nil && m != nil {
		m.release()
	}
	return m, err
}

// halted is as much as a save has got hold of. Its stay may be nil, and vacate leaves busy.
type halted struct {
	vacate func()
	stay   *stay
	began  time.Time
	status *podv1.Status
}

// halt freezes the pod. Meanwhile its guest holds up no other pod's save.
func (s *saver) halt(ctx context.Context, slot *snapshots.Slot, logWait time.Duration) (halted, error) {
	h := halted{vacate: func() {}}
	err := slot.Lend(ctx, func() (err error) {
		if err := s.occupy(ctx); err != nil {
			return err
		}
		h.vacate = s.busy.leave
		if h.stay, err = s.enter(ctx); err != nil {
			return err
		}
		h.began = time.Now()
		h.status, err = h.stay.freeze(ctx, logWait)
		return err
	})
	return h, err
}

// Capture puts the pod in the store and lets it run on. It returns the snapshot's manifest.
func (w *Worker) Capture(ctx context.Context, lease *snapshot.Lease, slot *snapshots.Slot, save *hostv1.Save) (snapshot.Digest, error) {
	w.mu.Lock()
	saves := w.saver
	w.mu.Unlock()
	if saves == nil {
		return snapshot.Digest{}, errNoVM
	}
	m, err := saves.glimpse(ctx, slot)
	if err != nil {
		return snapshot.Digest{}, err
	}
	return w.store(ctx, lease, m, save)
}

func (w *Worker) knowledge() known {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.known
}
