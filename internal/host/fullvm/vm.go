package fullvm

import (
	"context"
	"errors"
	"io"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/guest/lifecycle"
	"github.com/vmpool/vmpool/internal/guest/podclock"
	"github.com/vmpool/vmpool/internal/host/worker"
	"github.com/vmpool/vmpool/snapshot"
)

var errNotBooted = errors.New("the pod's full VM has yet to boot")

// vm is a full VM for as long as this hostd has it.
type vm struct {
	host      *Host
	blueprint Blueprint
	console   *console
	feed      *feed
	clock     podclock.Clock
	wake      chan struct{}

	// attended ends when the VM is given up, and with it all that running waits for.
	attended context.Context
	giveUp   context.CancelFunc
	running  sync.WaitGroup
	done     chan struct{}
	setDone  func()

	// While the pod is frozen for a save, or its VM is held for a save or a move, its power is left
	// alone and its status stands still. They change only under acting.
	frozen, held atomic.Bool
	// While the VM is being copied to another host, only its power is left alone.
	sending atomic.Bool

	// acting is held for each step, and guards the next three.
	acting sync.Mutex
	state  *lifecycle.State
	// run is the guest's present boot, or nil while it is off.
	run *run
	// unusedImage is the last image of the pod's that has had a warning.
	unusedImage string

	mu      sync.Mutex
	pc      PC
	notes   *notes
	desired *guestv1.Sync
	// images has the files that the worker has given, by their slots.
	images []imageFile
}

type imageFile struct{ path, filesystem string }

func (h *Host) newVM(dir string) *vm {
	v := &vm{host: h, console: newConsole(dir), feed: newFeed(), wake: make(chan struct{}, 1), done: make(chan struct{})}
	v.attended, v.giveUp = context.WithCancel(context.Background())
	v.setDone = sync.OnceFunc(func() { close(v.done) })
	return v
}

func (v *vm) take(pc PC) {
	pc.ListenToConsole(v.console.write)
	v.mu.Lock()
	v.pc = pc
	v.mu.Unlock()
	v.running.Go(func() {
		select {
		case <-pc.Done():
			v.setDone()
		case <-v.attended.Done():
		}
	})
}

func (v *vm) booted() (PC, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.pc == nil {
		return nil, errNotBooted
	}
	return v.pc, nil
}

// set changes frozen, held or sending, once no step is under way.
func (v *vm) set(flag *atomic.Bool, value bool) {
	v.acting.Lock()
	defer v.acting.Unlock()
	before := v.still()
	flag.Store(value)
	switch after := v.still(); {
	case v.state == nil || before == after:
	case after:
		v.clock.Stop()
	default:
		v.clock.Resume()
	}
	v.lookAgain()
}

func (v *vm) still() bool { return v.frozen.Load() || v.held.Load() }

func (v *vm) lookAgain() {
	select {
	case v.wake <- struct{}{}:
	default:
	}
}

func (v *vm) Connect(_ context.Context, last func() *podv1.Status) (worker.Guest, error) {
	s := &session{vm: v, last: last}
	s.open, s.close = context.WithCancel(v.attended)
	return s, nil
}

func (v *vm) Build() *snapshotv1.Build       { return v.blueprint.Build }
func (v *vm) Platform() *snapshotv1.Platform { return v.blueprint.Platform }
func (v *vm) WritableDisk() *guestv1.Disk    { return nil }
func (v *vm) ModulesDisk() *guestv1.Disk     { return nil }
func (v *vm) Done() <-chan struct{}          { return v.done }

// AttachDisk only notes the file. The first that can be booted becomes the base of the VM's disk.
func (v *vm) AttachDisk(_ context.Context, path, filesystem string) (*guestv1.Disk, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	file := imageFile{path, filesystem}
	if !slices.Contains(v.images, file) {
		v.images = append(v.images, file)
	}
	return &guestv1.Disk{Slot: uint32(slices.Index(v.images, file)), Filesystem: filesystem}, nil
}

func (v *vm) Pause(ctx context.Context) error {
	pc, err := v.booted()
	if err != nil {
		return err
	}
	v.set(&v.held, true)
	return pc.Pause(ctx)
}

// Resume leaves a frozen pod paused until its Thaw, since here the whole guest is the pod.
func (v *vm) Resume(ctx context.Context) error { return v.release(ctx, &v.held, &v.frozen) }

// release clears one of frozen and held, and lets the guest run unless the other is set.
func (v *vm) release(ctx context.Context, flag, other *atomic.Bool) error {
	if pc, err := v.booted(); err == nil && !other.Load() {
		if err := pc.Resume(ctx); err != nil {
			return err
		}
	}
	v.set(flag, false)
	return nil
}

func (v *vm) Running(ctx context.Context) (bool, error) {
	pc, err := v.booted()
	if err != nil {
		return false, err
	}
	return pc.Running(ctx)
}

func (v *vm) Capture(ctx context.Context) (worker.Capture, error) {
	pc, err := v.booted()
	if err != nil {
		return nil, err
	}
	return pc.Capture(ctx)
}

func (v *vm) CopyDisk(ctx context.Context, index int) (*os.File, error) {
	pc, err := v.booted()
	if err != nil {
		return nil, err
	}
	return pc.CopyDisk(ctx, index)
}

func (v *vm) Offer(ctx context.Context, lease *snapshot.Lease) (worker.Sender, worker.Captured, error) {
	pc, err := v.booted()
	if err != nil {
		return nil, worker.Captured{}, err
	}
	sender, captured, err := pc.Offer(ctx, lease)
	return holdingSender{sender, v}, captured, err
}

// holdingSender keeps a restart from powering up a VM that may be another host's by then.
type holdingSender struct {
	worker.Sender
	vm *vm
}

func (s holdingSender) Send(ctx context.Context, stream io.ReadWriteCloser, hooks worker.SendHooks) (int64, error) {
	s.vm.set(&s.vm.sending, true)
	defer s.vm.set(&s.vm.sending, false)
	beforePause := hooks.BeforePause
	hooks.BeforePause = func(ctx context.Context) error {
		s.vm.set(&s.vm.held, true)
		return beforePause(ctx)
	}
	return s.Sender.Send(ctx, stream, hooks)
}

func (v *vm) Usage() (worker.VMUsage, error) {
	pc, err := v.booted()
	if err != nil {
		return worker.VMUsage{}, worker.ErrNotRunning
	}
	return pc.Usage()
}

func (v *vm) ConsoleTail() string {
	if pc, err := v.booted(); err == nil {
		return pc.ConsoleTail()
	}
	return ""
}

// leave returns once nothing more is done to the VM.
func (v *vm) leave() {
	v.mu.Lock()
	v.giveUp()
	v.mu.Unlock()
	v.running.Wait()
	v.blueprint.Release()
}

func (v *vm) Kill() error {
	v.leave()
	if pc, err := v.booted(); err == nil {
		if err := pc.Kill(); err != nil {
			return err
		}
	}
	v.setDone()
	return nil
}

func (v *vm) Detach() {
	v.leave()
	if pc, err := v.booted(); err == nil {
		pc.Detach()
	}
	v.console.discard()
}
