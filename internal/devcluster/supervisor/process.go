package supervisor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/rpc"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/internal/devcluster/sandbox"
)

// ErrNotRunning means that a directory has no live supervisor.
var ErrNotRunning = errors.New("the dev cluster is not running")

// readyFD is the pipe on which a new supervisor says readyWord, or why it could not start.
const (
	readyFD   = 3
	readyWord = "ready"
)

// Spawn runs the current program with args in the background, in new PID and mount namespaces, and
// returns when its call of Serve is ready.
func Spawn(dir string, args ...string) error {
	for _, name := range []string{RunDir, MachinesDir} {
		if err := os.MkdirAll(filepath.Join(dir, name), 0o700); err != nil {
			return err
		}
	}
	if err := os.MkdirAll(filepath.Join(dir, LogsDir), 0o755); err != nil {
		return err
	}
	log, err := os.Create(filepath.Join(dir, LogsDir, "supervisor.log"))
	if err != nil {
		return err
	}
	defer log.Close()
	answer, ready, err := os.Pipe()
	if err != nil {
		return err
	}
	defer answer.Close()
	cmd := &exec.Cmd{
		Path: "/proc/self/exe", Args: args, Dir: "/", Stdout: log, Stderr: log, ExtraFiles: []*os.File{ready},
		SysProcAttr: &syscall.SysProcAttr{Setsid: true, Cloneflags: unix.CLONE_NEWPID | unix.CLONE_NEWNS},
	}
	if err := errors.Join(cmd.Start(), ready.Close()); err != nil {
		return fmt.Errorf("make the cluster's namespaces (this takes root with CAP_SYS_ADMIN, so a container must be privileged): %w", err)
	}
	go cmd.Wait() //nolint:errcheck // only reaps it, should it end before we do
	word, err := io.ReadAll(answer)
	if err == nil && string(word) != readyWord {
		err = fmt.Errorf("the supervisor did not start: %s (see %s)", strings.TrimSpace(string(word)), log.Name())
	}
	return err
}

// Serve is the main function of a spawned process: it calls start and answers clients until it is killed.
func Serve(dir string, start func() (*Supervisor, error)) error {
	unix.CloseOnExec(readyFD)
	ready := os.NewFile(readyFD, "ready")
	server := rpc.NewServer()
	listener, err := prepare(dir, server, start)
	if err != nil {
		fmt.Fprint(ready, err)
		return err
	}
	fmt.Fprint(ready, readyWord)
	if err := ready.Close(); err != nil {
		return err
	}
	server.Accept(listener)
	return errors.New("the control socket failed")
}

func prepare(dir string, server *rpc.Server, start func() (*Supervisor, error)) (net.Listener, error) {
	if os.Getpid() != 1 {
		return nil, errors.New("the supervisor must be the first process of its namespace")
	}
	unix.Umask(0o022)
	lock, err := unix.Open(lockPath(dir), unix.O_RDWR|unix.O_CREAT|unix.O_CLOEXEC, 0o600) // never closed
	if err != nil {
		return nil, err
	}
	if err := unix.FcntlFlock(uintptr(lock), unix.F_SETLK, &unix.Flock_t{Type: unix.F_WRLCK}); err != nil {
		return nil, fmt.Errorf("another supervisor holds %s: %w", lockPath(dir), err)
	}
	if err := sandbox.MountProc(); err != nil {
		return nil, err
	}
	supervisor, err := start()
	if err != nil {
		return nil, err
	}
	if err := server.Register(supervisor); err != nil {
		return nil, err
	}
	return withSocketPath(dir, func(path string) (net.Listener, error) { return net.Listen("unix", path) })
}

func lockPath(dir string) string { return filepath.Join(dir, RunDir, "supervisor.lock") }

// withSocketPath names the control socket through its open directory: a socket's path may have only 107 bytes.
func withSocketPath[T any](dir string, f func(path string) (T, error)) (result T, err error) {
	run, err := os.Open(filepath.Join(dir, RunDir))
	if err != nil {
		return result, err
	}
	defer run.Close()
	return f(fmt.Sprintf("/proc/self/fd/%d/control.sock", run.Fd()))
}

// PID returns the supervisor's process ID. It asks who holds the lock, so it is never a stale number.
func PID(dir string) (int, error) {
	file, err := os.Open(lockPath(dir))
	if errors.Is(err, fs.ErrNotExist) {
		return 0, ErrNotRunning
	} else if err != nil {
		return 0, err
	}
	defer file.Close()
	lock := unix.Flock_t{Type: unix.F_WRLCK}
	switch err := unix.FcntlFlock(file.Fd(), unix.F_GETLK, &lock); {
	case err != nil:
		return 0, err
	case lock.Type == unix.F_UNLCK:
		return 0, ErrNotRunning
	case lock.Pid <= 0:
		return 0, errors.New("the dev cluster was started from another PID namespace: run this command there")
	}
	return int(lock.Pid), nil
}

// Kill ends the supervisor, if there is one, and returns when all the cluster's processes are gone.
func Kill(dir string) error {
	pid, err := PID(dir)
	if errors.Is(err, ErrNotRunning) {
		return nil
	} else if err != nil {
		return err
	}
	process, err := unix.PidfdOpen(pid, 0)
	if errors.Is(err, unix.ESRCH) {
		return nil
	} else if err != nil {
		return err
	}
	defer unix.Close(process)
	if err := unix.PidfdSendSignal(process, unix.SIGKILL, nil, 0); err != nil && !errors.Is(err, unix.ESRCH) {
		return err
	}
	for {
		// A namespace's first process ends only after all the others.
		ended, err := unix.Poll([]unix.PollFd{{Fd: int32(process), Events: unix.POLLIN}}, 120_000)
		if err == nil && ended == 0 {
			return fmt.Errorf("process %d and its children are still there two minutes after SIGKILL", pid)
		}
		if !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

// A Client talks to a running supervisor. Its methods are those of Supervisor.
type Client struct {
	rpc *rpc.Client
	pid int
}

// Dial connects to the supervisor of a directory.
func Dial(dir string) (*Client, error) {
	pid, err := PID(dir)
	if err != nil {
		return nil, err
	}
	client, err := withSocketPath(dir, func(path string) (*rpc.Client, error) { return rpc.Dial("unix", path) })
	if err != nil {
		return nil, fmt.Errorf("reach the supervisor: %w", err)
	}
	return &Client{rpc: client, pid: pid}, nil
}

// Proc is the /proc of the supervisor's namespace, where the process IDs that it reports are valid.
func (c *Client) Proc() string { return fmt.Sprintf("/proc/%d/root/proc", c.pid) }

// Handle gives access to a machine that is on.
func (c *Client) Handle(machine MachineStatus) (sandbox.Handle, error) {
	if machine.PID == 0 {
		return "", fmt.Errorf("%s is off", machine.Name)
	}
	return sandbox.Handle(fmt.Sprintf("%s/%d", c.Proc(), machine.PID)), nil
}

func (c *Client) Close() error { return c.rpc.Close() }

func (c *Client) Add(ctx context.Context, machine Machine) error {
	return c.call(ctx, "Add", machine, &None{})
}

func (c *Client) AddService(ctx context.Context, machine string, service Service) error {
	return c.call(ctx, "AddService", AddServiceRequest{machine, service}, &None{})
}

func (c *Client) ReplaceService(ctx context.Context, machine string, service Service) error {
	return c.call(ctx, "ReplaceService", AddServiceRequest{machine, service}, &None{})
}

func (c *Client) PowerOn(ctx context.Context, machine string) error {
	return c.call(ctx, "PowerOn", machine, &None{})
}

func (c *Client) PowerOff(ctx context.Context, machine string) error {
	return c.call(ctx, "PowerOff", machine, &None{})
}

func (c *Client) Remove(ctx context.Context, machine string) error {
	return c.call(ctx, "Remove", machine, &None{})
}

func (c *Client) SetCut(ctx context.Context, machine string, cut bool) error {
	return c.call(ctx, "SetCut", CutRequest{machine, cut}, &None{})
}

func (c *Client) Stop(ctx context.Context, machine, service string, signal syscall.Signal) error {
	return c.call(ctx, "Stop", ServiceRequest{machine, service, signal}, &None{})
}

func (c *Client) Release(ctx context.Context, machine, service string) error {
	return c.call(ctx, "Release", ServiceRequest{Machine: machine, Service: service}, &None{})
}

func (c *Client) Signal(ctx context.Context, pid int, signal syscall.Signal) error {
	return c.call(ctx, "Signal", SignalRequest{pid, signal}, &None{})
}

func (c *Client) Kill(ctx context.Context, pid int, signal syscall.Signal) error {
	return c.call(ctx, "Kill", SignalRequest{pid, signal}, &None{})
}

func (c *Client) Replace(ctx context.Context, machine Machine) error {
	return c.call(ctx, "Replace", machine, &None{})
}

func (c *Client) Inject(ctx context.Context, fault Fault) (FaultID, error) {
	id := new(FaultID)
	// A fault whose ID is not waited for could be healed only with all the others.
	if err := c.call(context.WithoutCancel(ctx), "Inject", fault, id); err != nil {
		return 0, err
	}
	return *id, nil
}

func (c *Client) Heal(ctx context.Context, ids []FaultID) error {
	return c.call(ctx, "Heal", ids, &None{})
}

func (c *Client) Faults(ctx context.Context) ([]FaultStatus, error) {
	faults := new([]FaultStatus)
	if err := c.call(ctx, "Faults", None{}, faults); err != nil {
		return nil, err
	}
	return *faults, nil
}

func (c *Client) List(ctx context.Context) ([]MachineStatus, error) {
	machines := new([]MachineStatus)
	if err := c.call(ctx, "List", None{}, machines); err != nil {
		return nil, err
	}
	return *machines, nil
}

func (c *Client) call(ctx context.Context, method string, request, reply any) error {
	select {
	case call := <-c.rpc.Go("Supervisor."+method, request, reply, nil).Done:
		return call.Error
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
