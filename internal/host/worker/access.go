package worker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/host/podlog"
)

const (
	// guestWait lets a call ride out a reconnection.
	guestWait = 15 * time.Second
	// streamGrace is how long a user who reads slowly can hold up the end of a pod.
	streamGrace = 5 * time.Second
)

var errRemoved = errors.New("the pod has been removed from this host")

// ErrAsleep says that the pod is suspended.
var ErrAsleep = errors.New("the pod is asleep: its VM is paused to be hibernated")

// ErrTooManyStreams says that a pod has as many execs, attachments and forwarded ports as it may.
var ErrTooManyStreams = fmt.Errorf("the pod has its limit of %d open streams", maxStreams)

// ReadLog writes the text of one run's log.
func (w *Worker) ReadLog(ctx context.Context, run podlog.Run, options podlog.ReadOptions, out io.Writer) error {
	if err := w.elsewhere(); err != nil {
		return err
	}
	log, err := w.logs.Find(run)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(w.departed, cancel)()
	if err = log.Read(ctx, options, out); !options.Follow {
		return err
	}
	// A follower must not take the end of the pod's stay for the end of its log.
	if w.removal.Err() != nil && !IsFinal(w.stateNow()) {
		err = errRemoved
	}
	return cmp.Or(w.elsewhere(), err)
}

// elsewhere says why the pod is another host's.
func (w *Worker) elsewhere() error {
	switch {
	case w.handedOver():
		return ErrMoved
	case w.stateNow() == hostv1.VMState_VM_STATE_INCOMING:
		return errNotArrived
	default:
		return nil
	}
}

func (w *Worker) stateNow() hostv1.VMState {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.state
}

func (w *Worker) guest(ctx context.Context) (Guest, error) {
	w.mu.Lock()
	link := w.link
	w.mu.Unlock()
	if err := w.elsewhere(); err != nil {
		return nil, err
	}
	if w.asleep() {
		return nil, ErrAsleep
	}
	if link == nil {
		return nil, ErrNotRunning
	}
	if w.env.Lease.now().paused {
		return nil, ErrPaused
	}
	ctx, cancel := context.WithTimeout(ctx, guestWait)
	defer cancel()
	guest, err := link.await(ctx)
	if err != nil {
		return nil, errors.New("the pod's guest does not answer")
	}
	return guest, nil
}

// Stream connects to something in the pod until ctx ends. The caller closes the stream.
func (w *Worker) Stream(ctx context.Context, target *podv1.StreamTarget) (Stream, error) {
	guest, err := w.guest(ctx)
	if err != nil {
		return nil, err
	}
	// The limit keeps users' streams from using up the calls that supervision needs.
	select {
	case w.streamSlots <- struct{}{}:
	default:
		return nil, ErrTooManyStreams
	}
	release := sync.OnceFunc(func() {
		<-w.streamSlots
		w.streamClosed.raise()
	})
	stream, err := guest.Stream(ctx, target)
	if err != nil {
		release()
		return nil, err
	}
	return &countedStream{Stream: stream, worker: w, release: release}, nil
}

// awaitStreams lets the streams of a pod that has ended pass on their last output and their exit
// codes, which the guest's report of the end can overtake.
func (w *Worker) awaitStreams(ctx context.Context) {
	for giveUp := time.After(streamGrace); len(w.streamSlots) > 0; {
		select {
		case <-w.streamClosed:
		case <-giveUp:
			return
		case <-ctx.Done():
			return
		}
	}
}

type countedStream struct {
	Stream
	worker  *Worker
	release func()
}

func (s *countedStream) Recv() (*podv1.StreamOutput, error) {
	output, err := s.Stream.Recv()
	if err != nil && !errors.Is(err, io.EOF) {
		if s.worker.asleep() {
			return nil, ErrAsleep
		}
		err = cmp.Or(s.worker.elsewhere(), err)
	}
	if err != nil {
		return nil, err
	}
	return &podv1.StreamOutput{Kind: output.Kind}, nil
}

func (s *countedStream) Close() error {
	defer s.release()
	return s.Stream.Close()
}

// ReadUsage asks the guest what the pod consumes.
func (w *Worker) ReadUsage(ctx context.Context) (*podv1.Usage, error) {
	guest, err := w.guest(ctx)
	if err != nil {
		return nil, err
	}
	usage, err := guest.ReadUsage(ctx)
	if err != nil {
		return nil, err
	}
	return boundUsage(w.pod(), usage), nil
}

// Cost is what a pod's VM costs the host, measured from outside the guest.
type Cost struct {
	VMUsage
	ReceivedBytes, SentBytes uint64
}

// Cost measures the pod's VM.
func (w *Worker) Cost() (Cost, error) {
	w.mu.Lock()
	vm := w.vm
	w.mu.Unlock()
	if vm == nil {
		return Cost{}, ErrNotRunning
	}
	usage, err := vm.Usage()
	if err != nil {
		return Cost{}, err
	}
	received, sent, err := w.env.Network.Traffic(w.address)
	return Cost{VMUsage: usage, ReceivedBytes: received, SentBytes: sent}, err
}
