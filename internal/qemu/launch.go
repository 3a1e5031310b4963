package qemu

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/vmpool/vmpool/internal/bundle"
	"github.com/vmpool/vmpool/internal/qemu/confine"
	"github.com/vmpool/vmpool/internal/qemu/process"
	"github.com/vmpool/vmpool/internal/qemu/qmp"
)

// launchPlan is one attempt to run QEMU.
type launchPlan struct {
	id, dir       string
	shape         shape
	pc            *PC
	milliCPUShare int64
	bundle        *bundle.Bundle
	// Without a tap, the NIC leads nowhere.
	tap, disk *os.File
	images    []imageDisk
	extra     []string
	// The VM's RAM is the first of these that is set, or else empty.
	sharedMemory *os.File
	base         *base
	template     *template
	// load gives QEMU saved state. Without it the VM boots.
	load func(context.Context, *qmp.Client) error
	// snapshot is the manifest that the state comes from, if any.
	snapshot string
	paused   bool
	keeper   Keeper
	// holdPort keeps the agent's port open from QEMU's start until Connect. A guest that is told of
	// any change to it spends its first moments on that, and not on the packets that have waited.
	holdPort bool
}

func (l *Launcher) planFor(spec Spec, disk *os.File) launchPlan {
	return launchPlan{
		id: spec.ID, dir: spec.Dir, bundle: l.bundle, tap: spec.Tap, disk: disk, milliCPUShare: spec.Machine.GetCharge().GetMilliCpu(),
		shape:  shape{platform: l.platform, VCPUs: spec.Machine.Vcpus, MemoryMiB: spec.Machine.MemoryBytes / mib},
		keeper: l.config.Keeper, extra: spec.ExtraDisks,
	}
}

// loadDeadline allows for all of RAM to be loaded from a slow disk.
func (s shape) loadDeadline() time.Duration {
	return qemuDeadline + time.Duration(s.MemoryMiB)*time.Second/16
}

// memoryCap leaves QEMU about twice what it is measured to need, since passing the cap ends the VM.
// The share of RAM is for page tables, and KVM's own.
func (s shape) memoryCap() int64 {
	return (s.MemoryMiB + s.MemoryMiB/128 + 128 + 2*int64(s.VCPUs)) * mib
}

func (p launchPlan) limits() confine.Limits {
	vcpus := int64(p.shape.VCPUs)
	limits := confine.Limits{
		// The extra is for the threads that do the guest's I/O.
		MilliCPU:      vcpus*1000 + 250,
		MilliCPUShare: p.milliCPUShare,
		MemoryBytes:   p.shape.memoryCap(),
		Tasks:         vcpus + 128,
	}
	if p.pc != nil {
		limits.MemoryBytes += pcExtraMiB * mib
	}
	if limits.MilliCPUShare <= 0 {
		limits.MilliCPUShare = vcpus * 1000
	}
	return limits
}

func cgroupName(id string, user uint32) string { return fmt.Sprintf("%s-%d", safeName(id), user) }

func (l *Launcher) launch(ctx context.Context, plan launchPlan) (_ *VM, err error) {
	r := record{versioned: currentVersion, ID: plan.id, Shape: plan.shape, PC: plan.pc, Bundle: plan.bundle.Digest, Images: plan.images, Snapshot: plan.snapshot}
	if plan.template != nil {
		r.Template = plan.template.Digest
	}
	if plan.base != nil {
		r.Base = filepath.Base(plan.base.dir)
	}
	if plan.disk != nil {
		info, err := plan.disk.Stat()
		if err != nil {
			return nil, err
		}
		r.DiskBytes = info.Size()
	}
	if r.ExtraDisks, err = measureDisks(plan.extra); err != nil {
		return nil, err
	}
	if r.BootID, err = process.BootID(); err != nil {
		return nil, err
	}
	if r.UID, err = confine.FreeUID(); err != nil {
		return nil, err
	}
	cgroup := cgroupName(plan.id, r.UID)
	r.Cgroups = l.cgroups.Dirs(cgroup)
	if err := l.state.register(plan.dir); err != nil {
		return nil, err
	}
	if err := r.write(plan.dir); err != nil {
		return nil, err
	}
	jail := l.jail
	if plan.bundle.Digest != l.bundle.Digest {
		if jail, err = l.newJail(plan.bundle); err != nil {
			return nil, err
		}
		// Its mounts may go when it is closed, so it stays open until QEMU has all its files.
		defer jail.Close()
	}
	vm, err := l.spawn(ctx, jail, r, plan)
	if err != nil {
		return nil, err
	}
	// The guest stays paused until QEMU is in its cgroup, and QEMU starts up meanwhile.
	if err = l.cgroups.Create(cgroup, plan.limits(), vm.process.PID); err == nil && plan.keeper != nil {
		err = plan.keeper.Admit(ctx, vm.process.PID)
	}
	if err == nil {
		err = vm.withMonitorFor(ctx, plan.shape.loadDeadline(), func(ctx context.Context, monitor *qmp.Client) error {
			if plan.load != nil {
				if err := plan.load(ctx, monitor); err != nil {
					return err
				}
			}
			if plan.paused {
				return nil
			}
			return monitor.Execute(ctx, "cont", nil, nil)
		})
	}
	if err == nil {
		vm.record.Process = &vm.process.ID
		err = vm.record.write(plan.dir)
	}
	if err != nil {
		cleanup := errors.Join(vm.Kill(), r.release(context.WithoutCancel(ctx), l.node))
		return nil, errors.Join(fmt.Errorf("start QEMU: %w%s", err, vm.lastWords()), cleanup)
	}
	return vm, nil
}

func (l *Launcher) spawn(ctx context.Context, jail *confine.Jail, r record, plan launchPlan) (_ *VM, err error) {
	a := attachments{tap: plan.tap, disk: plan.disk, incoming: plan.load != nil, agentDialled: plan.holdPort}
	if a.tap == nil {
		if a.tap, err = deadEndTap(); err != nil {
			return nil, err
		}
		defer a.tap.Close()
	}
	for _, image := range plan.images {
		file, err := os.Open(image.Path)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		a.images = append(a.images, file)
	}
	if plan.pc != nil {
		if a.seed, err = os.Open(filepath.Join(plan.dir, SeedFile)); err != nil {
			return nil, err
		}
		defer a.seed.Close()
	}
	if a.extra, err = openDisks(plan.extra); err != nil {
		return nil, err
	}
	defer closeAll(a.extra)
	if plan.sharedMemory != nil {
		a.source, a.memory = sharedMemory, plan.sharedMemory
	} else {
		path := os.DevNull
		if plan.base != nil {
			a.source, path = clonedMemory, filepath.Join(plan.base.dir, baseMemory)
		} else if plan.template != nil {
			a.source, path = clonedMemory, filepath.Join(plan.template.dir, templateMemory)
		}
		if a.memory, err = os.Open(path); err != nil {
			return nil, err
		}
		defer a.memory.Close()
	}
	// QEMU inherits sockets that already listen, so nobody has to poll for them.
	for name, listener := range map[string]**os.File{monitorSocket: &a.monitor, agentSocket: &a.agent, consoleSocket: &a.console} {
		if *listener, err = listen(plan.dir, name); err != nil {
			return nil, err
		}
		defer (*listener).Close()
	}
	var port net.Conn
	if plan.holdPort {
		if port, err = dial(ctx, plan.dir, agentSocket); err != nil {
			return nil, err
		}
		defer func() {
			if err != nil {
				port.Close()
			}
		}()
	}
	console, err := openConsole(plan.dir)
	if err != nil {
		return nil, err
	}
	if a.messages, err = newMessageBuffer(); err != nil {
		console.close()
		return nil, err
	}
	program := command(r, a, diskCaps{l.config.DiskBytesPerSecond, l.config.DiskIOPS})
	if plan.keeper != nil {
		program.Groups = []uint32{plan.keeper.Mark()}
	}
	child, err := jail.Start(program)
	if err != nil {
		console.close()
		a.messages.Close()
		return nil, err
	}
	vm := follow(plan.dir, r, child, console, a.messages)
	vm.settled = true
	if plan.holdPort {
		vm.holdPort(port)
	}
	for i := range plan.images {
		vm.attached[firstImageSlot+i] = true
	}
	return vm, nil
}
