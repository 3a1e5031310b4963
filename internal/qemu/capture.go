package qemu

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/internal/qemu/pagemap"
	"github.com/vmpool/vmpool/internal/qemu/process"
	"github.com/vmpool/vmpool/internal/qemu/qmp"
	"github.com/vmpool/vmpool/snapshot"
)

// captureAttempts bounds how often a VM is copied whose devices will not keep still.
const captureAttempts = 10

// Capture is a VM as it was at one moment. It needs nothing of the VM, which may resume or be
// destroyed. Its files have no names, so they go with this process.
type Capture struct {
	launcher *Launcher
	record   record
	release  func()

	devices, firmware []byte
	carried           carriedFiles
	// memory has the pages in written, each at its own offset.
	memory, disk *os.File
	written      []snapshot.Extent
}

// Capture copies a paused VM's devices, its disk, and the pages that it has written. It changes
// nothing of the VM, so Resume is all that is needed after it, however it ends.
func (l *Launcher) Capture(ctx context.Context, vm *VM) (*Capture, error) {
	began := time.Now()
	vm.monitorMu.Lock()
	defer vm.monitorMu.Unlock()
	if vm.moving.Load() {
		return nil, errMoving
	}
	vm.capturing.Lock()
	defer vm.capturing.Unlock()
	r := vm.record
	c := &Capture{launcher: l, record: r, release: l.holds.take(r.Bundle, r.Template, r.Base)}
	if err := c.take(ctx, vm); err != nil {
		c.Close()
		l.metrics.captures.WithLabelValues("error").Observe(time.Since(began).Seconds())
		return nil, err
	}
	l.metrics.captures.WithLabelValues("ok").Observe(time.Since(began).Seconds())
	return c, nil
}

// Images returns the paths of the VM's image disks, in the order of their slots.
func (c *Capture) Images() []string { return c.record.imagePaths() }

// Close frees the capture's space. It may be repeated.
func (c *Capture) Close() {
	c.closeFiles()
	c.release()
}

func (c *Capture) closeFiles() {
	c.memory.Close()
	c.disk.Close()
}

// take copies memory between two readings of the devices. QEMU serves the agent's port even while
// the VM is paused, and a byte that it moves changes both, so they fit together only if the readings agree.
func (c *Capture) take(ctx context.Context, vm *VM) error {
	var err error
	if c.carried, err = readCarried(vm.dir, c.record); err != nil {
		return err
	}
	var where memoryMap
	err = vm.withMonitor(ctx, func(ctx context.Context, monitor *qmp.Client) (err error) {
		if c.devices, err = saveDevices(ctx, monitor); err != nil {
			return err
		}
		where, err = readMemoryMap(ctx, monitor, c.record)
		return err
	})
	if err != nil {
		return err
	}
	for range captureAttempts {
		// A PC has no such port, and its clock goes on.
		if err := c.copy(ctx, vm, where); err != nil || c.record.PC != nil {
			return err
		}
		before := c.devices
		err := vm.withMonitor(ctx, func(ctx context.Context, monitor *qmp.Client) (err error) {
			c.devices, err = saveDevices(ctx, monitor)
			return err
		})
		if err != nil || bytes.Equal(before, c.devices) {
			return err
		}
		c.closeFiles()
	}
	return errors.New("its devices kept changing while it was paused")
}

// copy trusts the process's number because QEMU answers afterwards, and so had it all along.
func (c *Capture) copy(ctx context.Context, vm *VM, where memoryMap) (err error) {
	l, size := c.launcher, c.record.Shape.MemoryMiB*mib
	if c.written, err = writtenPages(vm.process, where.ram, size); err != nil {
		return fmt.Errorf("find the pages that it has written: %w", err)
	}
	if c.memory, err = l.state.newScratchFile(size); err != nil {
		return err
	}
	if c.disk, err = l.state.newScratchFile(0); err != nil {
		return err
	}
	disk, err := os.Open(filepath.Join(vm.dir, diskFile))
	if err != nil {
		return err
	}
	defer disk.Close()
	onDisk, err := shareOrList(c.disk, disk, c.record.diskFileLimit())
	if err != nil {
		return err
	}
	// Running the disk full would fail the writes of the host's other VMs.
	if err := checkRoom(c.memory, totalLength(c.written)+totalLength(onDisk)); err != nil {
		return err
	}
	memory, err := os.Open(fmt.Sprintf("/proc/%d/mem", vm.process.PID))
	if err != nil {
		return err
	}
	defer memory.Close()
	c.firmware = make([]byte, where.firmwareBytes)
	if _, err := memory.ReadAt(c.firmware, int64(where.firmware)); err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		return copyExtents(ctx, c.memory, io.NewSectionReader(memory, int64(where.ram), size), c.written)
	})
	group.Go(func() error { return copyExtents(ctx, c.disk, disk, onDisk) })
	if err := group.Wait(); err != nil {
		return err
	}
	l.metrics.capturedBytes.WithLabelValues("memory").Add(float64(totalLength(c.written)))
	l.metrics.capturedBytes.WithLabelValues("disk").Add(float64(totalLength(onDisk)))
	return nil
}

func writtenPages(p *process.Process, address uint64, size int64) ([]snapshot.Extent, error) {
	file, err := os.Open(fmt.Sprintf("/proc/%d/pagemap", p.PID))
	if err != nil {
		return nil, err
	}
	defer file.Close()
	runs, err := pagemap.Written(file, address, size)
	extents := make([]snapshot.Extent, len(runs))
	for i, run := range runs {
		extents[i] = snapshot.Extent{Offset: run.Offset, Length: run.Length}
	}
	return extents, err
}

// newScratchFile returns a file without a name.
func (s layout) newScratchFile(size int64) (*os.File, error) {
	file, err := os.CreateTemp(s.scratch(), "capture")
	if err != nil {
		return nil, err
	}
	if err := errors.Join(os.Remove(file.Name()), file.Truncate(size)); err != nil {
		file.Close()
		return nil, err
	}
	return file, nil
}

// checkRoom reports whether the file system of a file has this many bytes free.
func checkRoom(on *os.File, need int64) error {
	var info unix.Statfs_t
	if err := unix.Fstatfs(int(on.Fd()), &info); err != nil {
		return os.NewSyscallError("fstatfs", err)
	}
	if free := int64(info.Bavail) * info.Bsize; free < need {
		return fmt.Errorf("it takes %d MiB in the state directory, which has %d MiB free: %w", (need+mib-1)/mib, free/mib, unix.ENOSPC)
	}
	return nil
}
