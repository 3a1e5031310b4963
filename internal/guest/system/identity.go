package system

import (
	"encoding/binary"
	"fmt"
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// SetClock sets the wall clock, which in a clone is behind by the template's age.
func SetClock(now time.Time) error {
	spec := unix.NsecToTimespec(now.UnixNano())
	return os.NewSyscallError("clock_settime", unix.ClockSettime(unix.CLOCK_REALTIME, &spec))
}

// Reseed makes the kernel's random numbers differ from those of every other clone.
func Reseed(seed []byte) error {
	random, err := unix.Open("/dev/urandom", unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("open /dev/urandom: %w", err)
	}
	defer unix.Close(random)
	// struct rand_pool_info: bits of entropy, length, bytes.
	info := binary.NativeEndian.AppendUint32(nil, uint32(8*len(seed)))
	info = append(binary.NativeEndian.AppendUint32(info, uint32(len(seed))), seed...)
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(random), unix.RNDADDENTROPY, uintptr(unsafe.Pointer(&info[0]))); errno != 0 {
		return fmt.Errorf("add the random seed: %w", errno)
	}
	if err := unix.IoctlSetInt(random, unix.RNDRESEEDCRNG, 0); err != nil {
		return fmt.Errorf("reseed the kernel's generator: %w", err)
	}
	return nil
}
