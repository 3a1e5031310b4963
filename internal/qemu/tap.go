package qemu

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/internal/qemu/confine"
)

const tapFlags = unix.IFF_TAP | unix.IFF_NO_PI | unix.IFF_VNET_HDR

// checkTap makes sure that the NIC will have the features that the template's had.
func checkTap(tap *os.File) error {
	request, err := unix.NewIfreq("")
	if err == nil {
		err = unix.IoctlIfreq(int(tap.Fd()), unix.TUNGETIFF, request)
	}
	if err != nil {
		return fmt.Errorf("%s is not a tap: %w", tap.Name(), err)
	}
	if request.Uint16()&tapFlags != tapFlags {
		return fmt.Errorf("the tap %s must be opened with IFF_TAP, IFF_NO_PI and IFF_VNET_HDR", request.Name())
	}
	return nil
}

// deadEndTap returns a tap that is alone in a network namespace.
func deadEndTap() (tap *os.File, err error) {
	err = confine.OnDisposableThread(func() error {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return os.NewSyscallError("unshare", err)
		}
		request, err := unix.NewIfreq("tap")
		if err != nil {
			return err
		}
		request.SetUint16(tapFlags)
		fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC, 0)
		if err != nil {
			return fmt.Errorf("open /dev/net/tun: %w", err)
		}
		if err := unix.IoctlIfreq(fd, unix.TUNSETIFF, request); err != nil {
			unix.Close(fd)
			return os.NewSyscallError("TUNSETIFF", err)
		}
		tap = os.NewFile(uintptr(fd), "tap")
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("make a tap: %w", err)
	}
	return tap, nil
}
