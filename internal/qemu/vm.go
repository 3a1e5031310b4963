package qemu

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/internal/guestlink"
	"github.com/vmpool/vmpool/internal/qemu/process"
	"github.com/vmpool/vmpool/internal/qemu/qmp"
)

// ErrNotRunning means that a VM's QEMU has ended, or never got as far as running it.
var ErrNotRunning = errors.New("the VM is not running")

// qemuDeadline bounds a wait for QEMU itself, as opposed to its guest.
const qemuDeadline = time.Minute

// VM is a handle on a running VM. It is safe for concurrent use.
type VM struct {
	dir      string
	process  *process.Process
	console  *console
	done     chan struct{}
	detach   context.CancelFunc
	followed chan struct{}

	// monitorMu guards the record, and QEMU's monitor, which serves one client at a time.
	monitorMu sync.Mutex
	record    record
	// attached has the slots that QEMU is known to have filled.
	attached map[int]bool
	// settled says that QEMU is known to have nothing left of a Send.
	settled bool

	moving atomic.Bool

	// capturing holds back what is sent to the agent.
	capturing sync.RWMutex

	sessionMu sync.Mutex
	// session is what this process has on the agent's port.
	session io.Closer
}

// follow takes over the process, the console and QEMU's messages, which may be nil.
func follow(dir string, r record, p *process.Process, console *console, messages *os.File) *VM {
	detached, detach := context.WithCancel(context.Background())
	vm := &VM{
		dir: dir, record: r, process: p, console: console, attached: map[int]bool{},
		done: make(chan struct{}), detach: detach, followed: make(chan struct{}),
	}
	go func() {
		defer close(vm.followed)
		defer messages.Close()
		defer console.close()
		hurry, stopPacing := context.WithCancel(detached)
		defer stopPacing()
		var draining sync.WaitGroup
		draining.Go(func() { console.drain(hurry) })
		select {
		case <-p.Done():
			stopPacing()
			draining.Wait()
			console.append(fmt.Appendf(readMessages(messages), "QEMU %s\n", p.Ending()))
			close(vm.done)
		case <-detached.Done():
			console.conn.Close()
			draining.Wait()
			p.Release()
		}
	}()
	return vm
}

// Attach finds the VM that an earlier process started in dir. If there is none, or its start was
// cut short, the error is ErrNotRunning, and Start or Destroy frees what is left.
func (l *Launcher) Attach(_ context.Context, dir string) (*VM, error) { return Attach(dir, l.log) }

// Attach is Launcher.Attach for a host that can start no VM.
func Attach(dir string, log *slog.Logger) (*VM, error) {
	r, err := readRecord(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, ErrNotRunning
	}
	if err != nil {
		return nil, err
	}
	p, err := r.find()
	if err != nil {
		return nil, err
	}
	console, err := openConsole(dir)
	if err != nil {
		// A VM is not given up for the sake of its console.
		log.Warn("cannot read a VM's console", "vm", r.ID, "error", err)
		console = silentConsole()
	}
	return follow(dir, r, p, console, openMessages(p.PID)), nil
}

// openMessages returns nil unless the process's standard error is still its message buffer.
func openMessages(pid int) *os.File {
	file, err := os.OpenFile(fmt.Sprintf("/proc/%d/fd/2", pid), os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil
	}
	if _, err := unix.FcntlInt(file.Fd(), unix.F_GET_SEALS, 0); err != nil {
		file.Close()
		return nil
	}
	return file
}

func (r record) find() (*process.Process, error) {
	if r.Process == nil {
		return nil, ErrNotRunning
	}
	p, err := process.Find(*r.Process)
	if errors.Is(err, process.ErrGone) {
		return nil, ErrNotRunning
	}
	return p, err
}

// Connect starts a new session with the guest's agent, and ends the last. After a cold boot it
// waits for the agent, for as long as ctx allows.
func (vm *VM) Connect(ctx context.Context) (*guestlink.Client, error) {
	vm.endSession()
	conn, err := dial(ctx, vm.dir, agentSocket)
	if err != nil {
		return nil, err
	}
	session, err := guestlink.Dial(ctx, gatedConn{conn, &vm.capturing})
	if err != nil {
		return nil, err
	}
	vm.sessionMu.Lock()
	defer vm.sessionMu.Unlock()
	vm.session = session
	return session, nil
}

// holdPort has a connection to the agent's port stand in for a session, until Connect.
func (vm *VM) holdPort(conn net.Conn) {
	vm.session = conn
	// What the guest says to its last host's session means nothing here. It ends with QEMU or Connect.
	go func() {
		_, _ = io.Copy(io.Discard, conn)
		conn.Close()
	}()
}

// gatedConn begins no write while its gate is locked.
type gatedConn struct {
	net.Conn
	gate *sync.RWMutex
}

func (c gatedConn) Write(data []byte) (int, error) {
	c.await()
	return c.Conn.Write(data)
}

// await does not keep the lock, since a write to a paused VM may last until it resumes.
func (c gatedConn) await() {
	c.gate.RLock()
	defer c.gate.RUnlock()
}

func (vm *VM) endSession() {
	vm.sessionMu.Lock()
	defer vm.sessionMu.Unlock()
	if vm.session != nil {
		vm.session.Close()
		vm.session = nil
	}
}

// withMonitor connects only for as long as use takes, so that the monitor is free for other programs.
func (vm *VM) withMonitor(ctx context.Context, use func(context.Context, *qmp.Client) error) error {
	return vm.withMonitorFor(ctx, qemuDeadline, use)
}

func (vm *VM) withMonitorFor(ctx context.Context, deadline time.Duration, use func(context.Context, *qmp.Client) error) error {
	ctx, cancel := context.WithTimeout(ctx, deadline)
	defer cancel()
	conn, err := dial(ctx, vm.dir, monitorSocket)
	if err != nil {
		return err
	}
	monitor, err := qmp.Open(ctx, conn)
	if err != nil {
		return err
	}
	defer monitor.Close()
	return use(ctx, monitor)
}

// Pause stops the VM's processors, and waits for its disks' requests to end. It may be repeated.
// The VM stays paused until Resume, whatever becomes of this process.
func (vm *VM) Pause(ctx context.Context) error { return vm.execute(ctx, "stop") }

// Resume lets a paused VM run. It does nothing to one that runs, or to a PC that is off.
func (vm *VM) Resume(ctx context.Context) error { return vm.execute(ctx, "cont") }

// Running reports whether the VM's processors run.
func (vm *VM) Running(ctx context.Context) (bool, error) {
	var status struct{ Running bool }
	err := vm.control(ctx, func(ctx context.Context, monitor *qmp.Client) error {
		return monitor.Execute(ctx, "query-status", nil, &status)
	})
	return status.Running, err
}

// execute first ends what a Send has left, which could refuse the command or undo it.
func (vm *VM) execute(ctx context.Context, command string) error {
	return vm.control(ctx, func(ctx context.Context, monitor *qmp.Client) error {
		if vm.moving.Load() {
			return errMoving
		}
		if !vm.settled {
			if err := vm.endMove(ctx, monitor); err != nil {
				return err
			}
			vm.settled = true
		}
		if vm.record.PC != nil {
			if power, err := queryPower(ctx, monitor); err != nil || power != PowerOn {
				return err
			}
		}
		return monitor.Execute(ctx, command, nil, nil)
	})
}

// control is withMonitor for a caller that does not hold monitorMu.
func (vm *VM) control(ctx context.Context, use func(context.Context, *qmp.Client) error) error {
	vm.monitorMu.Lock()
	defer vm.monitorMu.Unlock()
	return vm.withMonitor(ctx, use)
}

func (vm *VM) currentRecord() record {
	vm.monitorMu.Lock()
	defer vm.monitorMu.Unlock()
	return vm.record
}

// Done is closed as soon as QEMU has ended and ConsoleTail has its last output.
func (vm *VM) Done() <-chan struct{} { return vm.done }

// Kill ends QEMU at once, as a power cut would, and waits until it is gone.
func (vm *VM) Kill() error {
	ctx, cancel := context.WithTimeout(context.Background(), qemuDeadline)
	defer cancel()
	if err := vm.process.Kill(ctx); err != nil {
		return err
	}
	<-vm.followed
	return nil
}

// Detach gives up the handle and its session, and leaves the VM running.
func (vm *VM) Detach() {
	vm.endSession()
	vm.detach()
	<-vm.followed
}

// ConsoleTail returns the last few KiB of the guest's console. After Done it ends with what QEMU
// itself printed, and how it ended.
func (vm *VM) ConsoleTail() string { return vm.console.tail() }

func (vm *VM) lastWords() string { return "; its last output:\n" + vm.ConsoleTail() }

// PID returns the number of QEMU's process.
func (vm *VM) PID() int { return vm.process.PID }

// Cloned reports whether the VM was started from a template.
func (vm *VM) Cloned() bool { return vm.currentRecord().Template != "" }

// Usage is what a VM takes from its host.
type Usage struct {
	CPU time.Duration
	// MemoryBytes is what no other VM shares: QEMU's own memory and the guest's changed pages.
	MemoryBytes int64
	// DiskBytes is the allocated part of the writable disk.
	DiskBytes int64
}

// Usage returns the VM's present figures, or ErrNotRunning.
func (vm *VM) Usage() (Usage, error) {
	used, err := vm.process.Usage()
	if errors.Is(err, process.ErrGone) {
		return Usage{}, ErrNotRunning
	}
	if err != nil {
		return Usage{}, err
	}
	var disk unix.Stat_t
	if err := unix.Stat(filepath.Join(vm.dir, diskFile), &disk); err != nil {
		return Usage{}, fmt.Errorf("measure the VM's disk: %w", err)
	}
	return Usage{CPU: used.CPU, MemoryBytes: used.PrivateBytes, DiskBytes: disk.Blocks * 512}, nil
}
