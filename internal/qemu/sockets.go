package qemu

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// withShortPath names a socket through a descriptor of its directory, because an address holds
// only 107 bytes.
func withShortPath(dir, name string, use func(address string) error) error {
	handle, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer handle.Close()
	if err := use(fmt.Sprintf("/proc/self/fd/%d/%s", handle.Fd(), name)); err != nil {
		return fmt.Errorf("socket %s: %w", filepath.Join(dir, name), err)
	}
	return nil
}

// listen replaces the socket of this name with one that only this user can connect to.
func listen(dir, name string) (*os.File, error) {
	if err := unlessMissing(os.Remove(filepath.Join(dir, name))); err != nil {
		return nil, err
	}
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	err = withShortPath(dir, name, func(address string) error {
		if err := errors.Join(unix.Fchmod(fd, 0o600), unix.Bind(fd, &unix.SockaddrUnix{Name: address})); err != nil {
			return err
		}
		return unix.Listen(fd, 64)
	})
	if err != nil {
		unix.Close(fd)
		return nil, err
	}
	return os.NewFile(uintptr(fd), name), nil
}

func dial(ctx context.Context, dir, name string) (conn *net.UnixConn, err error) {
	err = withShortPath(dir, name, func(address string) error {
		conn, err = new(net.Dialer).DialUnix(ctx, "unix", nil, &net.UnixAddr{Net: "unix", Name: address})
		return err
	})
	return conn, err
}

// deserted reports whether it is certain that no QEMU listens in dir.
func deserted(dir string) bool {
	conn, err := dial(context.Background(), dir, monitorSocket)
	if err == nil {
		conn.Close()
	}
	return errors.Is(err, unix.ECONNREFUSED) || errors.Is(err, unix.ENOENT)
}
