package worker

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// A VM that has lived this long has earned a fresh back-off.
const stableAfter = 10 * time.Minute

// errEnded says that the pod is to run no further.
var errEnded = errors.New("the pod has ended")

// runVMs gives the pod one VM after another until it has ended. It fails only when ctx ends,
// or with errNotRestored or ErrMoved.
func (w *Worker) runVMs(ctx context.Context) error {
	s, err := w.reattach(ctx)
	delay := backoff{first: time.Second, limit: 5 * time.Minute}
	var bootAt time.Time
	for err == nil {
		if s == nil {
			if err = w.awaitBoot(ctx, bootAt); err != nil {
				break
			}
			s, err = w.nextVM(ctx)
		}
		began := time.Now()
		if s != nil {
			err = s.supervise(ctx)
			s = nil
		}
		if w.handedOver() {
			err = ErrMoved
		}
		if ctx.Err() != nil || errors.Is(err, errEnded) || errors.Is(err, errNotRestored) || errors.Is(err, ErrMoved) {
			break
		}
		if time.Since(began) > stableAfter {
			delay.reset()
		}
		bootAt = time.Now().Add(delay.next())
		err = w.loseVM(ctx, err, hostv1.VMState_VM_STATE_STARTING)
	}
	if ctx.Err() != nil || errors.Is(err, errEnded) {
		return ctx.Err()
	}
	return err
}

func (w *Worker) nextVM(ctx context.Context) (*supervisor, error) {
	if w.toBeRestored() {
		return w.restore(ctx)
	}
	bootedAt := time.Now()
	vm, err := w.boot(ctx)
	if vm == nil {
		return nil, err
	}
	return newSupervisor(w, vm, bootedAt), nil
}

// reattach returns the VM that an earlier hostd left running, if there is one, or the one
// that moves here.
func (w *Worker) reattach(ctx context.Context) (*supervisor, error) {
	defer w.settle()
	switch {
	case w.handedOver():
		return nil, ErrMoved
	case w.toArrive():
		return w.arrive(ctx)
	case !w.inherited:
		return nil, nil
	}
	w.undoDeparture()
	if w.toBeRestored() {
		// A restore that was cut short has thawed nothing, and is begun anew.
		if err := w.retry(ctx, "end a half-restored VM", func() error { return w.env.Machines.Destroy(ctx, w.uid) }); err != nil {
			return nil, err
		}
		w.publish(hostv1.VMState_VM_STATE_DOWN)
		return nil, nil
	}
	delay := backoff{first: 250 * time.Millisecond, limit: 10 * time.Second}
	for {
		vm, err := w.env.Machines.Attach(ctx, w.uid)
		switch {
		case err == nil:
			w.mu.Lock()
			w.confirmed = true
			w.mu.Unlock()
			return newSupervisor(w, vm, time.Time{}), nil
		case ctx.Err() != nil:
			return nil, ctx.Err()
		case errors.Is(err, ErrNotRunning) && w.progress.Started:
			return nil, w.loseVM(ctx, &failure{failureExit, errors.New("it was not running when hostd started")}, hostv1.VMState_VM_STATE_DOWN)
		case errors.Is(err, ErrNotRunning):
			w.logs.End()
			w.publish(hostv1.VMState_VM_STATE_DOWN)
			return nil, nil
		case passed(w.killTime(time.Time{}), time.Now()):
			return nil, errEnded
		}
		// The VM may well be running, so no other may be started.
		w.logger.Error("cannot reattach to the VM", "error", err)
		if err := sleep(ctx, delay.next()); err != nil {
			return nil, err
		}
	}
}

// failure is why a VM was lost.
type failure struct {
	cause string
	error
}

// loseVM records that the pod has no VM, and returns errEnded if it is to get no other.
func (w *Worker) loseVM(ctx context.Context, why error, state hostv1.VMState) error {
	cause := failureStart
	if known, ok := errors.AsType[*failure](why); ok {
		cause = known.cause
	}
	w.env.Metrics.failures.WithLabelValues(cause).Inc()
	w.logger.Warn("the VM failed", "cause", cause, "error", why)
	if err := w.outliveVM(ctx, why); err != nil {
		return err
	}
	if !w.progress.Started {
		w.warn("FailedCreatePodSandBox", "", "Failed to start the VM: %v", why)
		w.publish(state)
		return nil
	}
	w.logs.End()
	if w.status.Phase.IsTerminal() {
		return errEnded
	}
	w.warn("VMFailed", "", "The pod's VM was lost: %v", why)
	w.status = crashedStatus(w.status, time.Now())
	if cause == failureStopIgnored || !needsAnotherVM(w.pod(), w.status) {
		return errEnded
	}
	w.progress.Started, w.progress.Thawing, w.progress.Crashed = false, false, true
	w.saveOrLog()
	w.publish(state)
	return nil
}

// awaitBoot returns once a VM may start, or errEnded if the pod is to end first.
func (w *Worker) awaitBoot(ctx context.Context, notBefore time.Time) error {
	for {
		w.mu.Lock()
		pod, confirmed, save := w.desired.Pod.Message, w.confirmed, w.desired.Save()
		w.mu.Unlock()
		now, lease, suspended := time.Now(), w.env.Lease.now(), save != nil && !w.toBeRestored()
		if suspended {
			w.refuseSuspension(save, errNoVM)
		}
		switch {
		case mustEnd(pod, now):
			return errEnded
		case !confirmed, suspended, lease.paused:
			notBefore = time.Time{}
		case !now.Before(notBefore):
			return nil
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-w.wake:
		case <-lease.changed:
		case <-alarm(notBefore, deadline(pod)):
		}
	}
}

// boot starts a VM while the pod's images are pulled.
func (w *Worker) boot(ctx context.Context) (VM, error) {
	if w.progress.Crashed {
		w.inform("SandboxChanged", "", "Starting a new VM on the pod's disk")
	}
	hasRun := w.progress.Crashed
	return w.launch(ctx, func(pod *podv1.Pod) {
		w.puller.reconcile(ctx, pod)
		if save := w.Desired().Save(); save != nil {
			w.refuseSuspension(save, errNoVM)
		}
	}, func(ctx context.Context) (VM, error) {
		if err := w.volumesForBoot(ctx, hasRun); err != nil {
			return nil, err
		}
		if vm := w.takeWarmVM(ctx); vm != nil {
			return vm, nil
		}
		return w.withTap(func(tap *os.File) (VM, error) {
			step := w.trace.Step("start VM")
			vm, err := w.env.Machines.Start(ctx, w.uid, w.pod().Machine, tap, w.Desired().Shared)
			step.End(err)
			return vm, err
		})
	})
}

// takeWarmVM returns nil if the pod has to start a VM of its own.
func (w *Worker) takeWarmVM(ctx context.Context) VM {
	// A VM has its volumes from its start.
	if w.env.Stock == nil || len(w.Desired().Volumes) > 0 {
		return nil
	}
	pod, step := w.pod(), w.trace.Step("take warm VM")
	vm, err := w.env.Stock.Take(ctx, w.uid, pod.Machine, w.address, pod.Network.Policy)
	if step.End(err); err != nil && ctx.Err() == nil {
		w.warn("WarmVMFailed", "", "Starting a new VM, since the warm one could not be used: %v", err)
	}
	return vm
}

// launch runs start, and gives up as soon as the pod is to end. It calls meanwhile at every change.
func (w *Worker) launch(ctx context.Context, meanwhile func(*podv1.Pod), start func(context.Context) (VM, error)) (VM, error) {
	starting, cancel := context.WithCancel(ctx)
	defer cancel()
	var (
		vm   VM
		err  error
		done = make(chan struct{})
	)
	go func() {
		defer close(done)
		vm, err = start(starting)
	}()
	for pod := w.pod(); !mustEnd(pod, time.Now()); pod = w.pod() {
		meanwhile(pod)
		select {
		case <-done:
			return vm, err
		case <-w.wake:
		case <-alarm(deadline(pod)):
		}
	}
	cancel()
	if <-done; vm != nil {
		vm.Detach()
	}
	return nil, errEnded
}

func (w *Worker) withTap(start func(tap *os.File) (VM, error)) (VM, error) {
	step := w.trace.Step("plug network")
	tap, err := w.env.Network.Plug(w.address, w.pod().Network.Policy)
	step.End(err)
	if err != nil {
		return nil, fmt.Errorf("connect it to the network: %w", err)
	}
	defer tap.Close()
	return start(tap)
}
