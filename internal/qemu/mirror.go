package qemu

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/internal/qemu/qmp"
)

// mirrorName is both the job that copies a slot's disk, and the node that it copies to.
func mirrorName(slot int) string {
	if slot == writableSlot {
		return "move"
	}
	return fmt.Sprintf("move%d", slot)
}

func newSocketPair() (ours, theirs *os.File, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	// Only then does closing it end a read.
	if err := unix.SetNonblock(fds[0], true); err != nil {
		return nil, nil, errors.Join(err, unix.Close(fds[0]), unix.Close(fds[1]))
	}
	return os.NewFile(uintptr(fds[0]), "mirror"), os.NewFile(uintptr(fds[1]), "mirror"), nil
}

// startMirror has QEMU copy a slot's disk to an NBD server at the other end of a socket.
func startMirror(ctx context.Context, monitor *qmp.Client, slot int, socket *os.File) error {
	name := mirrorName(slot)
	if err := monitor.ExecuteWithFile(ctx, "getfd", qmp.Arguments{"fdname": name}, socket, nil); err != nil {
		return err
	}
	err := monitor.Execute(ctx, "blockdev-add", qmp.Arguments{
		"driver": "nbd", "node-name": name, "discard": "unmap", "server": qmp.Arguments{"type": "fd", "str": name},
	}, nil)
	if err != nil {
		return err
	}
	// Of an overlay, "top" leaves out what only its base has. Of any other disk it is all.
	// The guest's writes wait for their copies, so no guest can outrun the link. If the mirror fails, they go on.
	return monitor.Execute(ctx, "blockdev-mirror", qmp.Arguments{
		"job-id": name, "device": slotNode(slot), "target": name, "sync": "top", "copy-mode": "write-blocking",
	}, nil)
}

type mirrorStatus struct {
	Device      string
	Ready       bool
	Offset, Len int64
	Error       string
}

func queryMirrors(ctx context.Context, monitor *qmp.Client) (jobs []mirrorStatus, err error) {
	err = monitor.Execute(ctx, "query-block-jobs", nil, &jobs)
	return jobs, err
}

// awaitMirrors returns once that many mirrors have caught up. A long wait is reported each second.
func (vm *VM) awaitMirrors(ctx context.Context, count int, report func(remaining int64)) error {
	for wait := 5 * time.Millisecond; ; wait = min(wait*3/2, time.Second) {
		var jobs []mirrorStatus
		err := vm.control(ctx, func(ctx context.Context, monitor *qmp.Client) (err error) {
			jobs, err = queryMirrors(ctx, monitor)
			return err
		})
		ready, remaining := true, int64(0)
		for _, job := range jobs {
			ready, remaining = ready && job.Ready, remaining+max(job.Len-job.Offset, 0)
		}
		switch {
		case err != nil:
			return err
		case len(jobs) != count:
			return errors.New("QEMU could not copy its disk")
		case ready:
			return nil
		case wait == time.Second:
			report(remaining)
		}
		if err := sleep(ctx, wait); err != nil {
			return err
		}
	}
}

// finishMirrors returns once each copy equals its disk as that was at one moment since the call.
func finishMirrors(ctx context.Context, monitor *qmp.Client, slots ...int) error {
	for _, slot := range slots {
		// Cancelling a mirror that is ready completes the copy, and leaves the VM on its own disk.
		if err := monitor.Execute(ctx, "block-job-cancel", qmp.Arguments{"device": mirrorName(slot)}, nil); err != nil {
			return err
		}
	}
	for range slots {
		var status mirrorStatus
		if err := monitor.NextEvent(ctx, "BLOCK_JOB_COMPLETED", &status); err != nil {
			return err
		}
		if status.Error != "" {
			return fmt.Errorf("copy the disk: %.200s", status.Error)
		}
	}
	return nil
}

// endMove stops whatever is left of a Send or a CopyDisk, at whichever point that ended. A VM that the migration
// itself had paused may run again.
func (vm *VM) endMove(ctx context.Context, monitor *qmp.Client) error {
	for {
		migration, err := queryMigration(ctx, monitor)
		if err != nil {
			return err
		}
		mirrors, err := queryMirrors(ctx, monitor)
		if err != nil {
			return err
		}
		var run struct{ Status string }
		if err := monitor.Execute(ctx, "query-status", nil, &run); err != nil {
			return err
		}
		if run.Status == "inmigrate" {
			return errors.New("the VM has not finished arriving")
		}
		if migration.over() && run.Status != "finish-migrate" && len(mirrors) == 0 {
			break
		}
		// Either is refused if it has nothing to end.
		err = unlessRefused(monitor.Execute(ctx, "migrate_cancel", nil, nil))
		for _, mirror := range mirrors {
			if err == nil {
				err = unlessRefused(monitor.Execute(ctx, "block-job-cancel", qmp.Arguments{"device": mirror.Device, "force": true}, nil))
			}
		}
		if err := errors.Join(err, sleep(ctx, 2*time.Millisecond)); err != nil {
			return err
		}
	}
	for _, slot := range vm.record.writableSlots() {
		if err := unlessRefused(monitor.Execute(ctx, "blockdev-del", qmp.Arguments{"node-name": mirrorName(slot)}, nil)); err != nil {
			return err
		}
	}
	return nil
}

func unlessRefused(err error) error {
	if refused := new(qmp.Error); errors.As(err, &refused) {
		return nil
	}
	return err
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
