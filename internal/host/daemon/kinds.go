package daemon

import (
	"context"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/host/fullvm"
	"github.com/vmpool/vmpool/internal/host/worker"
	"github.com/vmpool/vmpool/internal/qemu"
)

// guestKind is all in which the two kinds of guest differ, as far as hostd is concerned.
type guestKind interface {
	// stocked reports whether a warm VM can serve.
	stocked() bool
	start(context.Context, *qemu.Launcher, qemu.Spec, []*snapshotv1.Source) (worker.VM, error)
	// adopt takes on a VM that has run before. One that was restored has its pod frozen.
	adopt(vm *qemu.VM, restored bool) worker.VM
}

func (m *machines) kindOf(bootsFromDisk bool) guestKind {
	if bootsFromDisk {
		return diskGuests{m}
	}
	return agentGuests{m}
}

// agentGuests are microVMs, whose agent runs the pod's containers.
type agentGuests struct{ *machines }

func (agentGuests) stocked() bool { return true }

func (k agentGuests) start(ctx context.Context, launcher *qemu.Launcher, spec qemu.Spec, shared []*snapshotv1.Source) (worker.VM, error) {
	spec.FetchTemplate = k.sharer.Template(shared)
	vm, err := launcher.Start(ctx, spec)
	if err != nil {
		return nil, err
	}
	if len(spec.ExtraDisks) == 0 {
		k.warm.Grow(spec.Machine)
	}
	return k.adopt(vm, false), nil
}

func (k agentGuests) adopt(vm *qemu.VM, _ bool) worker.VM { return qemuVM{vm, k.machines} }

// diskGuests are full VMs, which boot their own system.
type diskGuests struct{ *machines }

func (diskGuests) stocked() bool { return false }

func (k diskGuests) start(_ context.Context, launcher *qemu.Launcher, spec qemu.Spec, _ []*snapshotv1.Source) (worker.VM, error) {
	// The tap has to last until the image is there.
	tap, err := unix.FcntlInt(spec.Tap.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("fcntl", err)
	}
	spec.Tap = os.NewFile(uintptr(tap), spec.Tap.Name())
	return k.fullVMs.Plan(fullvm.Blueprint{
		Dir: spec.Dir, Build: launcher.Build(), Platform: launcher.Platform(),
		Launch: func(ctx context.Context, hardware qemu.PC, imagePath, filesystem string) (fullvm.PC, error) {
			vm, err := launcher.StartPC(ctx, spec, hardware, imagePath, filesystem)
			return qemuVM{vm, k.machines}, err
		},
		Release: sync.OnceFunc(func() { spec.Tap.Close() }),
	}), nil
}

func (k diskGuests) adopt(vm *qemu.VM, restored bool) worker.VM {
	return k.fullVMs.Adopt(qemuVM{vm, k.machines}, restored)
}
