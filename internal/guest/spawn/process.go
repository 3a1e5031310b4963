package spawn

import (
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"os/signal"
	"runtime"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// ErrExited is the error for a process that is gone.
var ErrExited = errors.New("the process has exited")

// Reaper starts processes and collects every child that ends, orphans included. A program can
// have only one, and no other code in it may wait for children.
type Reaper struct {
	// mu is held while reaping, so a PID in children is never that of another process.
	mu       sync.Mutex
	children map[int]*Process
}

// NewReaper starts reaping.
func NewReaper() *Reaper {
	// Until its exec a child holds a copy of this process's memory, which its neighbours must not read.
	_ = unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0) // fails only for a bad argument
	r := &Reaper{children: map[int]*Process{}}
	exits := make(chan os.Signal, 1)
	signal.Notify(exits, unix.SIGCHLD)
	go func() {
		for range exits {
			for r.reapOne() {
			}
		}
	}()
	return r
}

func (r *Reaper) reapOne() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	var status unix.WaitStatus
	pid, err := unix.Wait4(-1, &status, unix.WNOHANG|unix.WALL, nil)
	if pid <= 0 {
		return errors.Is(err, unix.EINTR)
	}
	// A process that asked its parent to trace it reports stops too.
	if process := r.children[pid]; process != nil && (status.Exited() || status.Signaled()) {
		delete(r.children, pid)
		process.code = int32(status.ExitStatus())
		if status.Signaled() {
			process.code = 128 + int32(status.Signal())
		}
		close(process.done)
	}
	return true
}

// Process is a child.
type Process struct {
	reaper *Reaper
	pid    int
	done   chan struct{}
	code   int32
	// ExecError is why the last call of its program failed. The process then exits with 1.
	ExecError error
}

// Start forks the calling thread into a cgroup and new namespaces (CLONE_NEW* flags), and returns
// once the child has played its program. stdio become the child's descriptors 0, 1 and 2.
func (r *Reaper) Start(program *Program, stdio []int, namespaces uint64, cgroup *os.File) (*Process, error) {
	if program.err != nil {
		return nil, program.err
	}
	reports, report, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer reports.Close()
	program = program.after(keepOnly(stdio, report.Fd()))
	args := &cloneArgs{
		flags:      namespaces | unix.CLONE_CLEAR_SIGHAND | unix.CLONE_INTO_CGROUP,
		exitSignal: uint64(unix.SIGCHLD),
		cgroup:     uint64(cgroup.Fd()),
	}
	process := &Process{reaper: r, done: make(chan struct{})}
	r.mu.Lock()
	pid, errno := forkAndPlay(args, program.calls, report.Fd())
	if errno == 0 {
		process.pid = int(pid)
		r.children[process.pid] = process
	}
	r.mu.Unlock()
	runtime.KeepAlive(program)
	_ = report.Close()
	if errno != 0 {
		return nil, os.NewSyscallError("fork", errno)
	}

	// The pipe closes on exec.
	var failed failure
	if n, _ := io.ReadFull(reports, unsafe.Slice((*byte)(unsafe.Pointer(&failed)), unsafe.Sizeof(failed))); n == 0 {
		return process, nil
	}
	last := uintptr(len(program.calls) - 1)
	err = fmt.Errorf("%s: %w", program.names[min(failed.call, last)], failed.errno)
	if failed.call == last {
		process.ExecError = err
		return process, nil
	}
	<-process.done
	return nil, err
}

// keepOnly rids a child of the agent's descriptors before anything in a container can reach them.
func keepOnly(stdio []int, report uintptr) *Program {
	program := &Program{}
	for target, fd := range stdio {
		program.Call("dup", unix.SYS_DUP3, uintptr(fd), uintptr(target))
	}
	if first := uintptr(len(stdio)); first < report {
		program.Call("close", unix.SYS_CLOSE_RANGE, first, report-1)
	}
	program.Call("close", unix.SYS_CLOSE_RANGE, report+1, math.MaxUint32)
	return program
}

// PID is the process's ID as the agent sees it.
func (p *Process) PID() int { return p.pid }

// Done is closed when the process has ended.
func (p *Process) Done() <-chan struct{} { return p.done }

// Wait returns the exit code, or 128 plus the signal that ended the process.
func (p *Process) Wait() int32 {
	<-p.done
	return p.code
}

// Signal does nothing if the process has ended.
func (p *Process) Signal(sig unix.Signal) {
	_ = p.whileAlive(func() error { return unix.Kill(p.pid, sig) })
}

// KillGroup kills the process group that the process leads.
func (p *Process) KillGroup() {
	_ = p.whileAlive(func() error { return unix.Kill(-p.pid, unix.SIGKILL) })
}

// Join moves the calling thread, which must be one of OnThread's, into some of the process's
// namespaces (CLONE_NEW* flags).
func (p *Process) Join(namespaces int) error {
	return p.whileAlive(func() error {
		handle, err := unix.PidfdOpen(p.pid, 0)
		if err == nil {
			err = unix.Setns(handle, namespaces)
			_ = unix.Close(handle)
		}
		if errors.Is(err, unix.ESRCH) {
			return ErrExited
		}
		return os.NewSyscallError("setns", err)
	})
}

func (p *Process) whileAlive(use func() error) error {
	p.reaper.mu.Lock()
	defer p.reaper.mu.Unlock()
	if p.reaper.children[p.pid] != p {
		return ErrExited
	}
	return use()
}

// OnThread runs work on a thread that has a root, working directory and umask of its own, and that
// ends afterwards. The work may change the thread's namespaces, and its children inherit them.
// The program's main goroutine must be locked to the main thread, which can't end.
func OnThread(work func() error) error {
	result := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		if err := unix.Unshare(unix.CLONE_FS); err != nil {
			result <- os.NewSyscallError("unshare", err)
			return
		}
		result <- work()
	}()
	return <-result
}
