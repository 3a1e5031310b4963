package tether

import (
	"errors"
	"fmt"
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/internal/qemu/process"
)

// Now is the time since the machine booted. It counts a suspension, and nobody can set it.
func Now() time.Duration {
	var now unix.Timespec
	if err := unix.ClockGettime(unix.CLOCK_BOOTTIME, &now); err != nil {
		panic(os.NewSyscallError("clock_gettime", err))
	}
	return time.Duration(now.Nano())
}

// killTimer is a POSIX timer that sends this process SIGKILL, which also ends one that is frozen.
type killTimer int32

func newKillTimer() (timer killTimer, err error) {
	// A struct sigevent. Its zero way of notifying is by signal.
	event := struct {
		_      uintptr
		signal int32
		_      [15]int32
	}{signal: int32(unix.SIGKILL)}
	if _, _, errno := unix.Syscall(unix.SYS_TIMER_CREATE, unix.CLOCK_BOOTTIME, uintptr(unsafe.Pointer(&event)), uintptr(unsafe.Pointer(&timer))); errno != 0 {
		return 0, os.NewSyscallError("timer_create", errno)
	}
	return timer, nil
}

// set takes a reading of Now, or zero for never.
func (t killTimer) set(at time.Duration) error {
	setting := unix.ItimerSpec{Value: unix.NsecToTimespec(at.Nanoseconds())}
	if _, _, errno := unix.Syscall6(unix.SYS_TIMER_SETTIME, uintptr(t), unix.TIMER_ABSTIME, uintptr(unsafe.Pointer(&setting)), 0, 0, 0); errno != 0 {
		return os.NewSyscallError("timer_settime", errno)
	}
	return nil
}

// tripwire is a pipe whose signal for I/O is SIGSTOP, and goes to a VM. Nothing is ever written to
// it, so the only event is that one end closes. Both ends are set, since the kernel may close either
// first when this process dies.
type tripwire [2]int

func newTripwire(vm *process.Process) (*tripwire, error) {
	var wire tripwire
	if err := unix.Pipe2(wire[:], unix.O_CLOEXEC); err != nil {
		return nil, fmt.Errorf("tie process %d: %w", vm.PID, err)
	}
	err := errors.Join(wire.control(unix.F_SETOWN, vm.PID), wire.control(unix.F_SETSIG, int(unix.SIGSTOP)))
	if err == nil {
		err = wire.control(unix.F_SETFL, unix.O_ASYNC)
	}
	// If the VM is still there, its number was not another's above.
	if err = errors.Join(err, vm.Signal(0)); err != nil {
		wire.remove()
		return nil, fmt.Errorf("tie process %d: %w", vm.PID, err)
	}
	return &wire, nil
}

func (w *tripwire) control(command, argument int) error {
	_, first := unix.FcntlInt(uintptr(w[0]), command, argument)
	_, second := unix.FcntlInt(uintptr(w[1]), command, argument)
	return errors.Join(first, second)
}

func (w *tripwire) remove() {
	_ = w.control(unix.F_SETFL, 0)
	unix.Close(w[0])
	unix.Close(w[1])
}
