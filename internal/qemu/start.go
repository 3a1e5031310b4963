package qemu

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/snapshot"
)

const mib = 1 << 20

// The sizes that a VM can have.
const (
	MaxVCPUs       = 128
	MinMemoryBytes = 128 * mib
	MaxMemoryBytes = 768 << 30
	MinDiskBytes   = 16 * mib
)

// Spec describes a VM to start.
type Spec struct {
	// ID shows in the process list and in the cgroup's name.
	ID string
	// Dir holds the VM's files. A writable disk that is there from an earlier VM is kept.
	Dir     string
	Machine *podv1.Machine
	// Tap must be opened with IFF_VNET_HDR. The caller closes it after Start. Without one, the
	// VM's NIC leads nowhere.
	Tap *os.File
	// ExtraDisks are the paths of more raw disks that the guest may write. They stay the caller's: a
	// capture leaves them out, Restore needs them as they were then, and Receive needs them empty.
	ExtraDisks []string
	// ColdBoot boots this VM instead of cloning a template.
	ColdBoot bool
	// FetchTemplate, if set, brings another host's template of this size into the store. It is tried
	// before one is built, and may be called after Start has returned.
	FetchTemplate func(context.Context, *snapshot.Lease) (snapshot.Digest, error)

	// spare marks a VM that no pod waits for, whose failure is no reason to give up a template.
	spare bool
}

func (s Spec) check() error {
	if s.ID == "" || s.Dir == "" {
		return errors.New("a VM needs an ID and a directory")
	}
	if err := checkSize(s.Machine.GetVcpus(), s.Machine.GetMemoryBytes()); err != nil {
		return err
	}
	switch {
	case s.Machine.DiskBytes < MinDiskBytes:
		return fmt.Errorf("a VM's disk must have at least %d MiB, not %d bytes", MinDiskBytes/mib, s.Machine.DiskBytes)
	case len(s.ExtraDisks) > maxExtraDisks:
		return fmt.Errorf("a VM can have %d extra disks, not %d", maxExtraDisks, len(s.ExtraDisks))
	case s.Tap != nil:
		return checkTap(s.Tap)
	}
	return nil
}

func checkSize(vcpus uint32, memoryBytes int64) error {
	switch {
	case vcpus < 1 || vcpus > MaxVCPUs:
		return fmt.Errorf("a VM can have 1 to %d vCPUs, not %d", MaxVCPUs, vcpus)
	case memoryBytes < MinMemoryBytes || memoryBytes > MaxMemoryBytes || memoryBytes%mib != 0:
		return fmt.Errorf("a VM's memory must be a whole number of MiB from %d MiB to %d GiB, not %d bytes", MinMemoryBytes/mib, MaxMemoryBytes>>30, memoryBytes)
	}
	return nil
}

// Start starts a VM, and returns once its processors run. Connect waits for its agent. ctx bounds
// only this call. After a failure nothing runs, and Destroy removes the files.
func (l *Launcher) Start(ctx context.Context, spec Spec) (*VM, error) {
	began := time.Now()
	vm, boot, err := l.start(ctx, spec)
	if err == nil {
		l.metrics.launches.WithLabelValues(boot).Observe(time.Since(began).Seconds())
	}
	return vm, err
}

func (l *Launcher) start(ctx context.Context, spec Spec) (_ *VM, boot string, _ error) {
	if err := spec.check(); err != nil {
		return nil, "", err
	}
	if err := l.vacate(ctx, spec.Dir); err != nil {
		return nil, "", err
	}
	disk, err := l.openWritableDisk(ctx, spec.Dir, spec.Machine.DiskBytes)
	if err != nil {
		return nil, "", fmt.Errorf("make the VM's disk: %w", err)
	}
	defer disk.Close()
	plan := l.planFor(spec, disk)

	var suspect *template
	if !l.config.ColdBoot && !spec.ColdBoot {
		var vm *VM
		if vm, suspect, err = l.clone(ctx, plan, spec.FetchTemplate); err == nil {
			return vm, "template", nil
		}
		if ctx.Err() != nil || spec.spare {
			return nil, "", err
		}
		l.metrics.fallbacks.Inc()
		l.log.Warn("booting a VM without its template", "vm", spec.ID, "error", err)
	}
	vm, err := l.launch(ctx, plan)
	if err != nil {
		return nil, "", err
	}
	// Only now is it clear that the template was at fault, and not the host.
	if suspect != nil {
		l.templates.discard(suspect)
	}
	return vm, "cold", nil
}

func (l *Launcher) clone(ctx context.Context, plan launchPlan, fetch fetcher) (_ *VM, _ *template, err error) {
	if plan.template, err = l.templates.get(ctx, plan.shape, fetch); err != nil {
		return nil, nil, err
	}
	// The guest keeps the clock rate that the template's host measured.
	plan.shape, plan.load = plan.template.Shape, plan.template.load
	vm, err := l.launch(ctx, plan)
	return vm, plan.template, err
}

// vacate frees what an earlier VM in dir still holds, but for its disk.
func (l *Launcher) vacate(ctx context.Context, dir string) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	last, err := readRecord(dir)
	if err != nil {
		return unlessMissing(err)
	}
	if running, err := last.find(); err == nil {
		running.Release()
		return fmt.Errorf("a VM is already running in %s", dir)
	} else if !errors.Is(err, ErrNotRunning) {
		return err
	}
	return last.release(ctx, l.node)
}
