// Package spawn starts processes in namespaces and cgroups, and reaps every child of the agent.
//
// A container needs a few system calls between fork and exec that package syscall has no field
// for, such as mounting /proc from inside its PID namespace. The usual answer, running the agent
// again as a helper, starts a second Go runtime for every container, exec and probe. Here the
// parent writes the calls down as a Program, and the forked child only plays them back.
package spawn

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Program is the system calls that a child makes, ending with Exec.
type Program struct {
	calls []call
	names []string
	// pinned keeps alive the memory that the calls' arguments point to.
	pinned []unsafe.Pointer
	err    error
}

type call struct {
	number uintptr
	args   [6]uintptr
}

// Call adds a system call. The name describes it in an error.
func (p *Program) Call(name string, number uintptr, args ...uintptr) {
	added := call{number: number}
	copy(added.args[:], args)
	p.calls, p.names = append(p.calls, added), append(p.names, name)
}

// Pointer makes an argument of a pointer.
func Pointer[T any](p *Program, value *T) uintptr {
	p.pinned = append(p.pinned, unsafe.Pointer(value))
	return uintptr(unsafe.Pointer(value))
}

// String makes an argument of a string.
func (p *Program) String(text string) uintptr {
	if i := strings.IndexByte(text, 0); i >= 0 && p.err == nil {
		// Only a variable's name, since its value may be a secret.
		name, _, _ := strings.Cut(text[:i], "=")
		p.err = fmt.Errorf("the argument or variable that starts with %q holds a NUL byte", name)
	}
	return Pointer(p, &append([]byte(text), 0)[0])
}

func (p *Program) strings(texts []string) uintptr {
	pointers := make([]uintptr, len(texts)+1)
	for i, text := range texts {
		pointers[i] = p.String(text)
	}
	return Pointer(p, &pointers[0])
}

// Mount adds a mount.
func (p *Program) Mount(source, target, kind string, flags uintptr) {
	p.Call("mount "+target, unix.SYS_MOUNT, p.String(source), p.String(target), p.String(kind), flags)
}

// Exec adds the last call.
func (p *Program) Exec(path string, argv, env []string) {
	p.Call("exec "+path, unix.SYS_EXECVE, p.String(path), p.strings(argv), p.strings(env))
}

func (p *Program) after(first *Program) *Program {
	return &Program{
		calls:  slices.Concat(first.calls, p.calls),
		names:  slices.Concat(first.names, p.names),
		pinned: slices.Concat(first.pinned, p.pinned),
	}
}

// cloneArgs is the kernel's struct clone_args.
type cloneArgs struct {
	flags, pidFD, childTID, parentTID, exitSignal, stack, stackSize, tls, setTID, setTIDSize, cgroup uint64
}

// failure is what a child writes to its parent when a call fails.
type failure struct {
	call  uintptr
	errno syscall.Errno
}

// forkAndPlay returns only in the parent. The child is one thread with a copy of the memory and no
// working runtime, so this function must not allocate, grow its stack or call anything that might.
// args must clear the signal handlers, which are the runtime's.
//
//go:nosplit
//go:norace
//go:nocheckptr
func forkAndPlay(args *cloneArgs, calls []call, report uintptr) (pid uintptr, errno syscall.Errno) {
	pid, _, errno = syscall.RawSyscall6(unix.SYS_CLONE3, uintptr(unsafe.Pointer(args)), unsafe.Sizeof(*args), 0, 0, 0, 0)
	if pid != 0 || errno != 0 {
		return pid, errno
	}
	var failed failure
	for i := range calls {
		c := &calls[i]
		_, _, failed.errno = syscall.RawSyscall6(c.number, c.args[0], c.args[1], c.args[2], c.args[3], c.args[4], c.args[5])
		if failed.errno != 0 {
			failed.call = uintptr(i)
			break
		}
	}
	_, _, _ = syscall.RawSyscall6(unix.SYS_WRITE, report, uintptr(unsafe.Pointer(&failed)), unsafe.Sizeof(failed), 0, 0, 0)
	for {
		_, _, _ = syscall.RawSyscall6(unix.SYS_EXIT_GROUP, 1, 0, 0, 0, 0, 0)
	}
}
