package qemu

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/internal/diskimage"
	"github.com/vmpool/vmpool/internal/qemu/nbd"
	"github.com/vmpool/vmpool/internal/qemu/qmp"
)

// incomingDisk takes the disk of a VM that moves here, at the offsets that its guest sees.
type incomingDisk interface {
	nbd.Disk
	Sync() error
}

// overlayExport names all that QEMU needs to serve an overlay.
const overlayExport = "overlay"

// createIncomingDisk replaces the writable disk in dir with an empty one.
func createIncomingDisk(dir string, size int64, pc *PC) (*os.File, error) {
	disk, err := os.OpenFile(filepath.Join(dir, diskFile), os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return nil, err
	}
	if pc != nil {
		err = diskimage.WriteOverlay(disk, pc.DiskBytes)
	} else {
		err = disk.Truncate(size)
	}
	if err := errors.Join(err, disk.Sync()); err != nil {
		disk.Close()
		return nil, err
	}
	return disk, nil
}

// rawDisk is a file that has each byte where the guest sees it.
type rawDisk struct{ *os.File }

func (d rawDisk) Write(offset int64, data []byte) error {
	if _, err := d.WriteAt(data, offset); err != nil {
		return err
	}
	// Only a hint, so that a flush has little left to wait for.
	_ = unix.SyncFileRange(int(d.Fd()), offset, int64(len(data)), unix.SYNC_FILE_RANGE_WRITE)
	return nil
}

func (d rawDisk) Zero(offset, length int64) error {
	if length == 0 {
		return nil
	}
	return os.NewSyscallError("fallocate", unix.Fallocate(int(d.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, offset, length))
}

// withIncomingDisk lets fill write the disk of a VM that waits for its state. An overlay is written
// by the VM's own QEMU, which alone reads the base.
func (vm *VM) withIncomingDisk(ctx context.Context, file *os.File, fill func(incomingDisk) error) error {
	if !vm.IsPC() {
		return fill(rawDisk{file})
	}
	listener, err := listen(vm.dir, diskSocket)
	if err != nil {
		return err
	}
	err = vm.control(ctx, func(ctx context.Context, monitor *qmp.Client) error { return exportOverlay(ctx, monitor, listener) })
	listener.Close()
	if err != nil {
		return err
	}
	conn, err := dial(ctx, vm.dir, diskSocket)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	overlay, err := nbd.Open(conn, overlayExport)
	if err != nil {
		return fmt.Errorf("open its overlay: %w", err)
	}
	if err := fill(overlay); err != nil {
		return err
	}
	return vm.control(ctx, func(ctx context.Context, monitor *qmp.Client) error {
		return monitor.Execute(ctx, "nbd-server-stop", nil, nil)
	})
}

func exportOverlay(ctx context.Context, monitor *qmp.Client, listener *os.File) error {
	if err := monitor.ExecuteWithFile(ctx, "getfd", qmp.Arguments{"fdname": overlayExport}, listener, nil); err != nil {
		return err
	}
	address := qmp.Arguments{"type": "fd", "data": qmp.Arguments{"str": overlayExport}}
	if err := monitor.Execute(ctx, "nbd-server-start", qmp.Arguments{"addr": address}, nil); err != nil {
		return err
	}
	return monitor.Execute(ctx, "block-export-add", qmp.Arguments{
		"type": "nbd", "id": overlayExport, "name": overlayExport, "node-name": slotNode(writableSlot), "writable": true,
	}, nil)
}
