// Package worker takes one pod from admission to removal. A worker is level-triggered: it acts on
// the pod's newest description and its own durable progress, so it can pick up after a kill at any
// step.
package worker

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/protobuf/proto"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/host/podlog"
	"github.com/vmpool/vmpool/internal/host/records"
	"github.com/vmpool/vmpool/internal/tracing"
	"github.com/vmpool/vmpool/snapshot"
)

// Worker runs one pod. Its exported methods are safe for concurrent use.
type Worker struct {
	env      *Environment
	observer Observer
	logger   *slog.Logger
	uid      string
	address  netip.Addr
	logs     *podlog.Pod
	// inherited says that an earlier hostd admitted the pod.
	inherited bool
	// trace is the span of the pod's start. It is nil if that is not traced.
	trace *tracing.Span

	// The limits belong to the pod, so that a guest gains nothing by crashing or reconnecting.
	logLimit, statusLimit, eventLimit, repullLimit *rate.Limiter
	streamSlots                                    chan struct{}
	streamClosed                                   signal

	// wake is for Run's goroutine, and saveWake for the one that looks after suspensions, and
	// moveWake for the one that sends the pod away.
	wake, saveWake, moveWake signal
	// arrival is nil unless the placement began with a move.
	arrival *arrival
	// departed ends at the handover.
	departed    context.Context
	setDeparted context.CancelFunc
	settled     chan struct{}
	settle      func()
	removal     context.Context
	setRemoval  context.CancelFunc

	// Only Run's goroutine uses these. The status is the newest, which may be unpublished yet.
	progress records.Progress
	status   *podv1.Status
	unsaved  bool
	puller   *puller

	mu      sync.Mutex
	desired records.Desired
	// confirmed says that, since hostd started, the pod has been asked for or found running.
	confirmed bool
	// stopSeen is when the pod was first told to stop, and stopShortened when that last changed.
	stopSeen, stopShortened time.Time
	// deadlineChanged is when the grace period starts for a deadline that was moved into the past.
	deadlineChanged time.Time
	state           hostv1.VMState
	published       *podv1.Status
	vm              VM
	link            *link
	saver           *saver
	known           known
	// build and platform are those of the newest VM.
	build    *snapshotv1.Build
	platform *snapshotv1.Platform
	// suspension is the newest that was asked for, and abortSave ends the work on it.
	suspension records.Suspension
	abortSave  context.CancelFunc
	// previous is the snapshot that the VM was last saved as or restored from.
	previous       snapshot.Digest
	restoreFailure string
	// unthawed says that the VM is restored, and its pod has yet to be let run.
	unthawed  bool
	departure departure
}

// New returns the worker of a pod that has just been admitted, and reports it. The worker ends the
// trace, which may be nil.
func New(env *Environment, observer Observer, desired records.Desired, trace *tracing.Span) *Worker {
	w := newWorker(env, observer, desired, records.Progress{})
	w.confirmed, w.trace = true, trace
	w.publish(w.firstState())
	return w
}

// Inherit returns the worker of a pod that an earlier hostd admitted, and reports it.
func Inherit(env *Environment, observer Observer, record records.Pod) *Worker {
	progress := record.Progress
	w := newWorker(env, observer, record.Desired, progress)
	w.inherited, w.suspension = true, record.Suspension
	w.noticeWithdrawal()
	w.inheritDeparture(record.Departure)
	w.publish(w.firstState())
	return w
}

func (w *Worker) firstState() hostv1.VMState {
	switch {
	case Freed(w.progress):
		return w.progress.Report.Message.VmState
	case w.toArrive():
		return hostv1.VMState_VM_STATE_INCOMING
	case w.progress.Started && !w.progress.Thawing:
		return hostv1.VMState_VM_STATE_RUNNING
	default:
		return hostv1.VMState_VM_STATE_STARTING
	}
}

// Ended returns the final progress of a pod that has no VM and is to get none. last may be nil.
func Ended(desired records.Desired, last *podv1.Status) records.Progress {
	status := finalStatus(desired.Pod.Message, cmp.Or(last, &podv1.Status{}), time.Now())
	return records.Progress{Finished: true, Report: records.WireOf(Describe(desired, hostv1.VMState_VM_STATE_GONE, status))}
}

// Freed reports whether a pod has given back its charge and its address.
func Freed(progress records.Progress) bool { return IsFinal(progress.Report.Message.GetVmState()) }

// IsFinal reports whether a placement in this state has no VM and never gets one.
func IsFinal(state hostv1.VMState) bool {
	return state == hostv1.VMState_VM_STATE_GONE || state == hostv1.VMState_VM_STATE_NOT_RESTORED
}

func newWorker(env *Environment, observer Observer, desired records.Desired, progress records.Progress) *Worker {
	pod := desired.Pod.Message
	address, _ := netip.ParseAddr(pod.GetNetwork().GetAddress())
	w := &Worker{
		env:            env,
		observer:       observer,
		logger:         env.Logger.With("pod", pod.Namespace+"/"+pod.Name, "uid", pod.Uid),
		uid:            pod.Uid,
		address:        address,
		logs:           env.Logs.Pod(podlog.Identity{Namespace: pod.Namespace, Name: pod.Name, UID: pod.Uid}, filepath.Join(env.Records.PodDir(pod.Uid), "logs")),
		logLimit:       rate.NewLimiter(rate.Limit(env.LogBytesPerSecond), int(max(env.LogBytesPerSecond, podlog.MaxChunkBytes))),
		statusLimit:    rate.NewLimiter(statusesPerSecond, statusBurst),
		eventLimit:     rate.NewLimiter(eventsPerSecond, eventBurst),
		repullLimit:    rate.NewLimiter(repullsPerSecond, repullBurst),
		streamSlots:    make(chan struct{}, maxStreams),
		streamClosed:   newSignal(),
		wake:           newSignal(),
		saveWake:       newSignal(),
		restoreFailure: progress.Report.Message.GetRestoreFailure(),
		moveWake:       newSignal(),
		settled:        make(chan struct{}),
		progress:       progress,
		status:         progress.Report.Message.GetStatus(),
		desired:        desired,
	}
	w.settle = sync.OnceFunc(func() { close(w.settled) })
	w.removal, w.setRemoval = context.WithCancel(context.Background())
	w.departed, w.setDeparted = context.WithCancel(context.Background())
	if desired.Incoming != nil {
		w.arrival = newArrival(!w.toArrive() || Freed(progress))
	}
	w.puller = &puller{worker: w, active: map[string]*pull{}, turns: newTurns(w.emit)}
	if w.progress.Images == nil {
		w.progress.Images = map[string]records.Image{}
	}
	if w.status.GetPhase() == podv1.Phase_PHASE_UNSPECIFIED {
		w.status = &podv1.Status{Phase: podv1.Phase_PHASE_PENDING}
	}
	if pod.Stop != nil {
		w.stopSeen = time.Now()
	}
	for _, run := range keptRuns(w.status) {
		w.logs.Log(run.Run)
	}
	return w
}

// Desired returns the newest description.
func (w *Worker) Desired() records.Desired {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.desired
}

func (w *Worker) pod() *podv1.Pod { return w.Desired().Pod.Message }

// Update replaces the description, which the caller has stored, and lets a VM that is down boot.
func (w *Worker) Update(desired records.Desired) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if stop := desired.Pod.Message.Stop; !proto.Equal(stop, w.desired.Pod.Message.Stop) {
		w.stopShortened = time.Now()
		w.stopSeen = earliest(w.stopSeen, w.stopShortened)
	}
	if !proto.Equal(desired.Pod.Message.Deadline, w.desired.Pod.Message.Deadline) {
		w.deadlineChanged = time.Now()
	}
	w.desired, w.confirmed = desired, true
	if w.state == hostv1.VMState_VM_STATE_DOWN {
		w.state = hostv1.VMState_VM_STATE_STARTING
	}
	w.noticeWithdrawal()
	w.announce()
	w.wake.raise()
	w.saveWake.raise()
	w.noticeCancellation()
	w.moveWake.raise()
}

// Remove makes Run end the VM at once and delete all of the pod.
func (w *Worker) Remove() { w.setRemoval() }

// Settled is closed once the worker has found out whether the pod has a VM.
func (w *Worker) Settled() <-chan struct{} { return w.settled }

// Run returns nil once the pod has been removed. When ctx ends first, it leaves the VM running.
func (w *Worker) Run(ctx context.Context) error {
	defer w.logs.Close()
	defer w.abandonTrace()
	if w.removal.Err() == nil {
		living, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(w.removal, cancel)()
		var moving sync.WaitGroup
		moving.Go(func() { w.keepMoving(living) })
		w.live(living)
		w.settle()
		moving.Wait()
	}
	w.settle()
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-w.removal.Done():
	}
	return w.retry(ctx, "remove the pod", func() error {
		// A freed pod's address may be another's by now.
		if !Freed(w.progress) {
			if err := w.free(ctx); err != nil {
				return err
			}
		}
		if err := w.logs.Remove(); err != nil {
			return err
		}
		return w.env.Records.DeletePod(w.uid)
	})
}

// live runs the pod to its end and frees its VM. Each step is on disk before the next begins.
func (w *Worker) live(ctx context.Context) {
	if !w.progress.Finished && !Freed(w.progress) {
		err := w.runVMs(ctx)
		w.puller.stop()
		if errors.Is(err, ErrMoved) {
			w.retire(ctx)
		} else if errors.Is(err, errNotRestored) {
			w.giveUpRestore(ctx, err)
		}
		if err != nil {
			return
		}
		w.status = finalStatus(w.pod(), w.status, time.Now())
		w.progress.Finished, w.progress.Images = true, nil
		w.logger.Info("pod finished", "phase", w.status.Phase, "reason", w.status.Reason)
		if w.retry(ctx, "record the pod's end", func() error { return w.save(hostv1.VMState_VM_STATE_RUNNING) }) != nil {
			return
		}
	}
	w.settle()
	w.logs.End()
	if Freed(w.progress) {
		w.observer.Freed(w.uid)
		return
	}
	if w.retry(ctx, "free the VM", func() error { return w.free(ctx) }) != nil ||
		w.retry(ctx, "record that the VM is gone", func() error { return w.save(hostv1.VMState_VM_STATE_GONE) }) != nil {
		return
	}
	w.publish(hostv1.VMState_VM_STATE_GONE)
	w.observer.Freed(w.uid)
}

func (w *Worker) free(ctx context.Context) error {
	if err := w.env.Machines.Destroy(ctx, w.uid); err != nil {
		return err
	}
	unplug := w.env.Network.Unplug
	if w.toArrive() || w.handedOver() {
		unplug = w.env.Network.Leave
	}
	return errors.Join(unplug(w.address), w.env.Images.Release(w.uid))
}

// retry repeats a step that must not be skipped. It fails only when ctx ends.
func (w *Worker) retry(ctx context.Context, what string, step func() error) error {
	delay := backoff{first: 250 * time.Millisecond, limit: 30 * time.Second}
	for {
		err := step()
		if err == nil {
			return nil
		}
		if ctx.Err() == nil {
			w.logger.Error("cannot "+what, "error", err)
			w.warn("FailedKillPod", "", "Cannot %s: %v", what, err)
		}
		if err := sleep(ctx, delay.next()); err != nil {
			return err
		}
	}
}

func (w *Worker) save(state hostv1.VMState) error {
	progress := w.progress
	progress.Report = records.WireOf(Describe(w.Desired(), state, w.status))
	progress.Report.Message.RestoreFailure = w.restoreFailure
	err := w.env.Records.PutProgress(w.uid, progress)
	if w.unsaved = err != nil; err == nil {
		w.progress = progress
	}
	return err
}

// saveOrLog is for progress that is better reported without being stored than not at all.
func (w *Worker) saveOrLog() {
	if err := w.save(hostv1.VMState_VM_STATE_RUNNING); err != nil {
		w.logger.Error("cannot record the pod's progress", "error", err)
	}
}
