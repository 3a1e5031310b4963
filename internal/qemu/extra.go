package qemu

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/qemu/nbd"
	"github.com/vmpool/vmpool/internal/qemu/qmp"
)

const maxExtraDisks = podv1.MaxClaims

// extraDisk is one of Spec.ExtraDisks, with the size that it had when QEMU got it.
type extraDisk struct {
	Path  string `json:"path"`
	Bytes int64  `json:"bytes"`
}

func extraSlot(index int) int { return guestv1.ClaimSlot(index) }

// extraIndex says which of that many extra disks a slot has, if any.
func extraIndex(slot, count int) (index int, found bool) {
	index = extraSlot(0) - slot
	return index, index < count
}

// writableSlots returns the slot of the VM's own disk, and then those of its extra ones.
func (r record) writableSlots() []int {
	slots := []int{writableSlot}
	for i := range r.ExtraDisks {
		slots = append(slots, extraSlot(i))
	}
	return slots
}

func measureDisks(paths []string) (disks []extraDisk, _ error) {
	for _, path := range paths {
		info, err := os.Stat(path)
		if err != nil {
			return nil, err
		}
		disks = append(disks, extraDisk{Path: path, Bytes: info.Size()})
	}
	return disks, nil
}

func sizesOf(disks []extraDisk) (sizes []int64) {
	for _, disk := range disks {
		sizes = append(sizes, disk.Bytes)
	}
	return sizes
}

func openDisks(paths []string) (files []*os.File, _ error) {
	for _, path := range paths {
		file, err := os.OpenFile(path, os.O_RDWR, 0)
		if err != nil {
			closeAll(files)
			return nil, err
		}
		files = append(files, file)
	}
	return files, nil
}

func closeAll(files []*os.File) {
	for _, file := range files {
		file.Close()
	}
}

func (m machine) checkExtraDisks(paths []string) error {
	given, err := measureDisks(paths)
	if err == nil && !slices.Equal(sizesOf(given), m.ExtraDiskBytes) {
		err = fmt.Errorf("it had extra disks of %v bytes, and is given %v", m.ExtraDiskBytes, sizesOf(given))
	}
	return err
}

// shiftedDisk is one disk's place in a move, whose frames count through all the disks, end to end.
type shiftedDisk struct {
	all   nbd.Disk
	start int64
}

func (d shiftedDisk) Write(offset int64, data []byte) error { return d.all.Write(d.start+offset, data) }
func (d shiftedDisk) Zero(offset, length int64) error       { return d.all.Zero(d.start+offset, length) }

// diskAt undoes shiftedDisk. An offset past the end gives the last disk.
func (r *receiver) diskAt(offset int64) (disk incomingDisk, start, length int64) {
	disk, length = r.disk, r.diskBytes
	for i := 0; i < len(r.extra) && offset >= start+length; i++ {
		disk, start, length = rawDisk{r.extra[i]}, start+length, r.extraBytes[i]
	}
	return disk, start, length
}

// copyHeadroomBytes is what a copy leaves free, since a full disk would fail the writes of the host's VMs.
const copyHeadroomBytes = 512 * mib

// sparingDisk gives up when its file system runs short, whoever has used the room.
type sparingDisk struct {
	rawDisk
	unchecked int
}

func (d *sparingDisk) Write(offset int64, data []byte) error {
	if d.unchecked += len(data); d.unchecked >= copyHeadroomBytes/16 {
		d.unchecked = 0
		if err := checkRoom(d.File, copyHeadroomBytes); err != nil {
			return err
		}
	}
	return d.rawDisk.Write(offset, data)
}

// FormatDisk makes an empty ext4 file system in a file that is all holes.
func (l *Launcher) FormatDisk(ctx context.Context, path string) error { return l.format(ctx, path) }

// CopyDisk returns a file without a name that has one of a VM's extra disks, as a power cut at one
// moment would have left it. The VM is not paused, and a failure does not concern it. No Send or
// other CopyDisk of the VM may run meanwhile.
func (l *Launcher) CopyDisk(ctx context.Context, vm *VM, index int) (*os.File, error) {
	disks := vm.currentRecord().ExtraDisks
	if index < 0 || index >= len(disks) {
		return nil, fmt.Errorf("the VM has no extra disk %d", index)
	}
	var disk unix.Stat_t
	if err := unix.Stat(disks[index].Path, &disk); err != nil {
		return nil, fmt.Errorf("measure the disk: %w", err)
	}
	copied, err := l.state.newScratchFile(disks[index].Bytes)
	if err != nil {
		return nil, err
	}
	if err = checkRoom(copied, disk.Blocks*512+copyHeadroomBytes); err == nil {
		err = vm.mirror(ctx, extraSlot(index), disks[index].Bytes, &sparingDisk{rawDisk: rawDisk{copied}})
	}
	if err != nil {
		copied.Close()
		return nil, fmt.Errorf("copy the disk: %w", err)
	}
	return copied, nil
}

func (vm *VM) mirror(ctx context.Context, slot int, size int64, target nbd.Disk) error {
	ours, theirs, err := newSocketPair()
	if err != nil {
		return err
	}
	served := make(chan error, 1)
	go func() {
		defer ours.Close()
		served <- nbd.Serve(ours, size, target)
	}()
	err = vm.control(ctx, func(ctx context.Context, monitor *qmp.Client) error {
		if err := vm.endMove(ctx, monitor); err != nil {
			return err
		}
		// Or a Resume would take the mirror for a leftover.
		vm.settled = true
		return startMirror(ctx, monitor, slot, theirs)
	})
	theirs.Close()
	if err == nil {
		err = vm.awaitMirrors(ctx, 1, func(int64) {})
	}
	if err == nil {
		err = vm.control(ctx, func(ctx context.Context, monitor *qmp.Client) error { return finishMirrors(ctx, monitor, slot) })
	}
	ours.Close()
	if serveErr := <-served; !errors.Is(serveErr, os.ErrClosed) {
		err = errors.Join(serveErr, err)
	}
	vm.monitorMu.Lock()
	defer vm.monitorMu.Unlock()
	// What this leaves, the next Resume, Send or CopyDisk clears away.
	vm.settled = vm.withMonitor(context.WithoutCancel(ctx), vm.endMove) == nil
	return err
}
