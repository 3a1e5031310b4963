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

// mirrorName is both the job that copies the writable disk, and the node that it copies to.
const mirrorName = "move"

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

// startMirror has QEMU copy the writable disk to an NBD server at the other end of a socket.
func startMirror(ctx context.Context, monitor *qmp.Client, socket *os.File) error {
	if err := monitor.ExecuteWithFile(ctx, "getfd", qmp.Arguments{"fdname": mirrorName}, socket, nil); err != nil {
		return err
	}
	err := monitor.Execute(ctx, "blockdev-add", qmp.Arguments{
		"driver": "nbd", "node-name": mirrorName, "discard": "unmap", "server": qmp.Arguments{"type": "fd", "str": mirrorName},
	}, nil)
	if err != nil {
		return err
	}
	// Of an overlay, "top" leaves out what only its base has. Of any other disk it is all.
	// The guest's writes wait for their copies, so no guest can outrun the link. If the mirror fails, they go on.
	return monitor.Execute(ctx, "blockdev-mirror", qmp.Arguments{
		"job-id": mirrorName, "device": slotNode(writableSlot), "target": mirrorName, "sync": "top", "copy-mode": "write-blocking",
	}, nil)
}

type mirrorStatus struct {
	Ready       bool
	Offset, Len int64
	Error       string
}

// queryMirror returns nil if there is no mirror.
func queryMirror(ctx context.Context, monitor *qmp.Client) (*mirrorStatus, error) {
	var jobs []*mirrorStatus
	if err := monitor.Execute(ctx, "query-block-jobs", nil, &jobs); err != nil || len(jobs) == 0 {
		return nil, err
	}
	return jobs[0], nil
}

// finishMirror returns once the copy equals the disk of a paused VM.
func finishMirror(ctx context.Context, monitor *qmp.Client) error {
	// Cancelling a mirror that is ready completes the copy, and leaves the VM on its own disk.
	if err := monitor.Execute(ctx, "block-job-cancel", qmp.Arguments{"device": mirrorName}, nil); err != nil {
		return err
	}
	var status mirrorStatus
	if err := monitor.NextEvent(ctx, "BLOCK_JOB_COMPLETED", &status); err != nil {
		return err
	}
	if status.Error != "" {
		return fmt.Errorf("copy the disk: %.200s", status.Error)
	}
	return nil
}

// endMove stops whatever is left of a Send, at whichever point that ended. A VM that the migration
// itself had paused may run again.
func endMove(ctx context.Context, monitor *qmp.Client) error {
	for {
		migration, err := queryMigration(ctx, monitor)
		if err != nil {
			return err
		}
		mirror, err := queryMirror(ctx, monitor)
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
		if migration.over() && run.Status != "finish-migrate" && mirror == nil {
			break
		}
		// Either is refused if it has nothing to end.
		err = unlessRefused(monitor.Execute(ctx, "migrate_cancel", nil, nil))
		if err == nil {
			err = unlessRefused(monitor.Execute(ctx, "block-job-cancel", qmp.Arguments{"device": mirrorName, "force": true}, nil))
		}
		if err := errors.Join(err, sleep(ctx, 2*time.Millisecond)); err != nil {
			return err
		}
	}
	return unlessRefused(monitor.Execute(ctx, "blockdev-del", qmp.Arguments{"node-name": mirrorName}, nil))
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
