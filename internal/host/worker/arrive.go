package worker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/host/records"
	"github.com/vmpool/vmpool/internal/host/transit"
)

// A target records that it is prepared before its source pauses. From its word that the VM is
// loaded it is in doubt: it neither runs nor discards the VM until it hears how the move ended.

var (
	errNotArrived = errors.New("the pod has yet to arrive from another host")
	errOneOffer   = errors.New("this placement has had its move")
	errProven     = errors.New("the source has handed the pod over")
	errNotMoved   = errors.New("the source has given up the move")
)

// arrival is what the source's calls share with the worker's goroutine.
type arrival struct {
	offers chan *reception
	// channels takes the byte stream of the transfer that is under way.
	channels chan io.ReadWriteCloser
	// over ends once the move's outcome is on disk.
	over    context.Context
	setOver context.CancelFunc

	mu sync.Mutex
	// verdict is errProven or errNotMoved, once the source has said which.
	verdict error
}

func newArrival(over bool) *arrival {
	a := &arrival{offers: make(chan *reception), channels: make(chan io.ReadWriteCloser)}
	if a.over, a.setOver = context.WithCancel(context.Background()); over {
		a.setOver()
	}
	return a
}

func (w *Worker) toArrive() bool { return w.Desired().Incoming != nil && !w.progress.Arrived }

// Awaited reports whether a pod's records, damaged or not, leave it possible that the pod is still
// its source's.
func Awaited(record records.Pod) bool {
	if incoming := record.Desired.Incoming; incoming != nil {
		return !incoming.Proven && !record.Progress.Arrived
	}
	return record.Progress.Report.Message.GetVmState() == hostv1.VMState_VM_STATE_INCOMING
}

// verdict returns nil while nobody has said how the move ended.
func (w *Worker) verdict() error {
	if w.Desired().Incoming.Proven {
		return errProven
	}
	w.arrival.mu.Lock()
	defer w.arrival.mu.Unlock()
	return w.arrival.verdict
}

// Receive takes the pod's VM from its source, and returns once the transfer has ended. The
// placement must have begun with a move, as for Channel and Settle.
func (w *Worker) Receive(offer *hostv1.TransferRequest_Offer, stream hostv1.Move_TransferServer) error {
	r := &reception{Worker: w, offer: offer, stream: stream, done: make(chan error, 1)}
	select {
	case w.arrival.offers <- r:
		return <-r.done
	case <-w.arrival.over.Done():
		return errOneOffer
	case <-w.removal.Done():
		return errRemoved
	case <-stream.Context().Done():
		return stream.Context().Err()
	}
}

// Channel serves the byte stream of the transfer that is under way.
func (w *Worker) Channel(stream hostv1.Move_ChannelServer) error {
	ctx, cancel := context.WithCancel(stream.Context())
	defer cancel()
	select {
	case w.arrival.channels <- transit.Accept(stream, cancel):
		<-ctx.Done()
		return nil
	case <-w.arrival.over.Done():
		return errOneOffer
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Settle takes the source's word on how the move ended, and returns once that is on disk.
func (w *Worker) Settle(ctx context.Context, handedOver bool) error {
	w.arrival.mu.Lock()
	if w.arrival.verdict == nil {
		if w.arrival.verdict = errNotMoved; handedOver {
			w.arrival.verdict = errProven
		}
	}
	w.arrival.mu.Unlock()
	w.wake.raise()
	select {
	case <-w.arrival.over.Done():
	case <-w.removal.Done():
	case <-ctx.Done():
		return ctx.Err()
	}
	return nil
}

// arrive returns the VM once the pod is this host's, or nil if it died on the way. Until then it
// heeds neither a stop nor a deadline, since the pod is not its own to end.
func (w *Worker) arrive(ctx context.Context) (*supervisor, error) {
	vm, err := w.findIncoming(ctx)
	if err != nil {
		return nil, err
	}
	if vm != nil && wasResumed(ctx, vm) {
		return w.own(ctx, vm)
	}
	w.settle()
	for inDoubt, offered := w.progress.Prepared, w.progress.Prepared; ; {
		switch verdict := w.verdict(); {
		case errors.Is(verdict, errProven) && inDoubt:
			return w.own(ctx, vm)
		case errors.Is(verdict, errProven):
			w.arrival.setOver()
			return nil, fmt.Errorf("%w: nothing of the pod has arrived from its last host", errNotRestored)
		case verdict != nil || offered && !inDoubt:
			if err := w.discard(ctx, vm); err != nil {
				return nil, err
			}
			// Only the leader's removal is left to come.
			w.arrival.setOver()
			return nil, w.awaitRemoval(ctx)
		}
		select {
		case <-ctx.Done():
			if vm != nil {
				vm.Detach()
			}
			return nil, ctx.Err()
		case <-w.wake:
		case r := <-w.arrival.offers:
			if offered {
				r.done <- errOneOffer
				continue
			}
			err := r.run(ctx)
			if vm, offered, inDoubt = r.vm, true, r.inDoubt; err == nil {
				r.done <- nil
				return w.own(ctx, vm)
			}
			w.logger.Warn("the transfer of the pod has ended", "inDoubt", inDoubt, "error", err)
			r.done <- err
		}
	}
}

// wasResumed reports whether an earlier hostd had the proof, and died before it recorded that.
func wasResumed(ctx context.Context, vm VM) bool {
	// A VM that the keeper has stopped does not answer, and stays in doubt.
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	running, err := vm.Running(ctx)
	return err == nil && running
}

// awaitRemoval returns ctx's error, or errNotRestored if the leader takes the pod for this host's.
func (w *Worker) awaitRemoval(ctx context.Context) error {
	for !w.Desired().Incoming.Proven {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-w.wake:
		}
	}
	return fmt.Errorf("%w: the move to this host has failed", errNotRestored)
}

// findIncoming returns the VM that an earlier hostd may have been handed, if it is still there.
func (w *Worker) findIncoming(ctx context.Context) (vm VM, err error) {
	if !w.inherited {
		return nil, nil
	}
	if !w.progress.Prepared {
		return nil, w.insist(ctx, "clear away a move that was cut short", func() error { return errors.Join(w.free(ctx), w.logs.Remove()) })
	}
	err = w.insist(ctx, "reattach to the VM", func() (err error) {
		if vm, err = w.env.Machines.Attach(ctx, w.uid); errors.Is(err, ErrNotRunning) {
			return nil
		}
		return err
	})
	return vm, err
}

// discard frees a VM that will never be handed over, so that it attracts no traffic.
func (w *Worker) discard(ctx context.Context, vm VM) error {
	if vm != nil {
		vm.Detach()
	}
	w.env.Metrics.moves.WithLabelValues(moveDiscarded).Inc()
	prepared := w.progress.Prepared
	w.progress, w.status = records.Progress{}, &podv1.Status{Phase: podv1.Phase_PHASE_PENDING}
	return w.insist(ctx, "clear away a move that failed", func() error {
		err := errors.Join(w.free(ctx), w.logs.Remove())
		if prepared {
			err = errors.Join(err, w.save(hostv1.VMState_VM_STATE_INCOMING))
		}
		return err
	})
}

// own takes on a VM that has been handed over. It may have run before that is recorded: the next
// hostd would find it running, or be given proof again. If it is still paused, its link resumes it.
func (w *Worker) own(ctx context.Context, vm VM) (*supervisor, error) {
	if err := w.insist(ctx, "take over the pod's volumes", w.beginVolumes); err != nil {
		if vm != nil {
			vm.Detach()
		}
		return nil, err
	}
	if vm != nil {
		if err := w.env.Network.Attract(w.address, nil); err != nil {
			w.logger.Error("cannot route the pod's traffic to its VM", "error", err)
		}
	}
	w.mu.Lock()
	w.confirmed = w.confirmed || vm != nil
	w.mu.Unlock()
	w.progress.Prepared, w.progress.Arrived, w.progress.Started = false, true, true
	if w.saveOrLog(); !w.unsaved {
		w.arrival.setOver()
	}
	w.env.Metrics.moves.WithLabelValues(moveArrived).Inc()
	w.logger.Info("pod arrived", "source", w.Desired().Incoming.Host)
	if vm == nil {
		return nil, w.loseVM(ctx, &failure{failureExit, errors.New("it ended while the pod was moved")}, hostv1.VMState_VM_STATE_DOWN)
	}
	return newSupervisor(w, vm, time.Time{}), nil
}
