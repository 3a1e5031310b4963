package qemu

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/atomicfile"
)

const (
	// warmID stays the name of a warm VM's process and cgroup, since neither can be renamed.
	warmID = "warm"
	// warmMilliCPUShare leaves a VM that has no pod only the time that pods don't want.
	warmMilliCPUShare = 10
)

// A WarmVM has rehearsed a pod's start, and waits for one. Its files are in the scratch directory,
// so the next Launcher destroys it if this one has not given it away. Only Done may be called
// concurrently, and nothing after Assign or Discard.
type WarmVM struct {
	launcher *Launcher
	vm       *VM
}

// Warm starts a VM for a pod that has yet to come. The caller closes the tap.
func (l *Launcher) Warm(ctx context.Context, size *podv1.Machine, tap *os.File) (*WarmVM, error) {
	dir, err := os.MkdirTemp(l.state.scratch(), warmID)
	if err != nil {
		return nil, err
	}
	vm, _, err := l.start(ctx, Spec{ID: warmID, Dir: dir, Machine: size, Tap: tap, spare: true})
	if err != nil {
		return nil, errors.Join(err, l.Destroy(context.WithoutCancel(ctx), dir))
	}
	warm := &WarmVM{launcher: l, vm: vm}
	// Not before: a launch that is called off must end quickly, and the rehearsal is most of the work.
	if err = warm.reweigh(warmMilliCPUShare); err == nil {
		err = vm.rehearse(ctx)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("rehearse a start: %w%s", err, vm.lastWords()), warm.Discard())
	}
	return warm, nil
}

// Done is closed if QEMU ends.
func (w *WarmVM) Done() <-chan struct{} { return w.vm.Done() }

// Discard ends the VM and removes its files.
func (w *WarmVM) Discard() error {
	// Dying takes processor time too, and a pod may be waiting for the memory.
	_ = w.reweigh(0)
	return errors.Join(w.vm.Kill(), w.launcher.Destroy(context.Background(), w.vm.dir))
}

// Assign makes the VM that of spec, which must have its size and whose directory must not exist.
// The VM keeps its tap. After a failure it has been discarded.
func (w *WarmVM) Assign(ctx context.Context, spec Spec) (*VM, error) {
	l, began := w.launcher, time.Now()
	err := w.reweigh(spec.Machine.GetCharge().GetMilliCpu())
	if keeper := l.config.Keeper; err == nil && keeper != nil {
		err = keeper.Admit(ctx, w.vm.PID())
	}
	if err == nil {
		err = w.moveTo(spec.Dir)
	}
	if err != nil {
		return nil, errors.Join(err, w.Discard())
	}
	w.vm.record.ID = spec.ID
	l.metrics.launches.WithLabelValues("warm").Observe(time.Since(began).Seconds())
	return w.vm, nil
}

func (w *WarmVM) reweigh(milliCPUShare int64) error {
	r := w.vm.record
	return w.launcher.cgroups.Reweigh(cgroupName(warmID, r.UID), launchPlan{shape: r.Shape, milliCPUShare: milliCPUShare}.limits())
}

// moveTo renames the VM's directory. At every step a link leads to it, so after a crash it is found.
func (w *WarmVM) moveTo(dir string) error {
	l := w.launcher
	if err := os.MkdirAll(filepath.Dir(dir), 0o700); err != nil {
		return err
	}
	oldLink, _, err := l.state.linkTo(w.vm.dir)
	if err != nil {
		return err
	}
	// The collector would remove the new link while it leads nowhere.
	l.holds.mu.Lock()
	defer l.holds.mu.Unlock()
	if err := l.state.register(dir); err != nil {
		return err
	}
	if err := unix.Renameat2(unix.AT_FDCWD, w.vm.dir, unix.AT_FDCWD, dir, unix.RENAME_NOREPLACE); err != nil {
		return &os.LinkError{Op: "rename", Old: w.vm.dir, New: dir, Err: err}
	}
	w.vm.dir = dir
	return errors.Join(atomicfile.Sync(filepath.Dir(dir)), os.Remove(oldLink))
}
