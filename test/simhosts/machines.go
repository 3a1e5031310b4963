package main

import (
	"context"
	"errors"
	"io"
	"os"
	"runtime"
	"sync"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/host/worker"
	"github.com/vmpool/vmpool/snapshot"
)

var (
	platform = &snapshotv1.Platform{Architecture: runtime.GOARCH, Accelerator: "simulated"}
	build    = &snapshotv1.Build{Bundle: "simulated"}
)

// machines starts VMs that are up at once, and can be neither saved nor moved.
type machines struct{}

func (machines) Start(context.Context, string, *podv1.Machine, *os.File, []*snapshotv1.Source) (worker.VM, error) {
	done := make(chan struct{})
	return &vm{guest: newGuest(), done: done, exit: sync.OnceFunc(func() { close(done) })}, nil
}

func (machines) Restore(context.Context, string, *podv1.Machine, *os.File, worker.Restoration) (worker.VM, error) {
	return nil, errors.ErrUnsupported
}

func (machines) Receive(context.Context, string, *podv1.Machine, *os.File, worker.Restoration, io.ReadWriteCloser) (worker.VM, error) {
	return nil, errors.ErrUnsupported
}

func (machines) Attach(context.Context, string) (worker.VM, error) { return nil, worker.ErrNotRunning }
func (machines) Destroy(context.Context, string) error             { return nil }

type vm struct {
	guest *guest
	done  chan struct{}
	exit  func()
}

func (v *vm) Connect(context.Context, func() *podv1.Status) (worker.Guest, error) {
	return v.guest, nil
}
func (v *vm) Done() <-chan struct{} { return v.done }
func (v *vm) Kill() error           { v.exit(); return nil }

func (*vm) Build() *snapshotv1.Build              { return build }
func (*vm) Platform() *snapshotv1.Platform        { return platform }
func (*vm) WritableDisk() *guestv1.Disk           { return &guestv1.Disk{} }
func (*vm) ModulesDisk() *guestv1.Disk            { return &guestv1.Disk{Slot: 1} }
func (*vm) Pause(context.Context) error           { return errors.ErrUnsupported }
func (*vm) Resume(context.Context) error          { return nil }
func (*vm) Running(context.Context) (bool, error) { return true, nil }
func (*vm) Usage() (worker.VMUsage, error)        { return worker.VMUsage{}, nil }
func (*vm) ConsoleTail() string                   { return "" }
func (*vm) Detach()                               {}

func (*vm) AttachDisk(context.Context, string, string) (*guestv1.Disk, error) {
	return &guestv1.Disk{Slot: 2}, nil
}

func (*vm) Capture(context.Context) (worker.Capture, error) { return nil, errors.ErrUnsupported }

func (*vm) Offer(context.Context, *snapshot.Lease) (worker.Sender, worker.Captured, error) {
	return nil, worker.Captured{}, errors.ErrUnsupported
}
