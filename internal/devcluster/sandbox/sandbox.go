// Package sandbox makes what looks like a machine of its own out of Linux namespaces: its own
// processes, network, host name, cgroup tree, /etc, /run, /var/lib and /var/log.
//
// It runs the current program again for two steps that need a fresh process. A program that uses
// it must call Main first.
package sandbox

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"

	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// The names under which the current program is run again.
const (
	initName = "devcluster-init"
	joinName = "devcluster-join"
)

// Main takes the process over if this package started it, and otherwise returns at once.
func Main() {
	var step func() error
	switch os.Args[0] {
	case initName:
		step = becomeInit
	case joinName:
		step = join
	default:
		return
	}
	runtime.LockOSThread() // namespaces belong to a thread, and exec keeps the caller's
	fmt.Fprintln(os.Stderr, step())
	os.Exit(127)
}

// Config describes a sandbox.
type Config struct {
	Hostname string
	// Dir is the sandbox's disk. Its var/lib and var/log appear at /var/lib and /var/log.
	Dir string
	// Overlays are directories that start as the real machine's and keep their changes in Dir.
	// /etc is always one.
	Overlays []string
	// Shared are directories that stay visible even if they lie under a private one.
	Shared []string
	// Files are written at each start, by their path in the sandbox.
	Files map[string]string
	// Sysctls are set in the sandbox's network namespace, by their path under /proc/sys/net.
	Sysctls map[string]string
	// HiddenDevices appear as empty files, if the real machine has them.
	HiddenDevices []string
	// OwnBootID gives the sandbox a new boot ID at each start. A /proc that is mounted in it later shows the real one.
	OwnBootID bool
	// Cgroup becomes the root of the sandbox's cgroup tree.
	Cgroup Cgroup
}

// A Sandbox is a running set of namespaces, held by its PID 1.
type Sandbox struct {
	init   *exec.Cmd
	cgroup Cgroup
}

// Start makes a sandbox whose only process is its PID 1.
func Start(config Config) (*Sandbox, error) {
	encoded, err := json.Marshal(config)
	if err != nil {
		return nil, err
	}
	if err := config.Cgroup.each(CgroupDir.make); err != nil {
		return nil, err
	}
	// The process closes its standard error when it is ready, or writes why it is not.
	problems, stderr, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer problems.Close()
	box := &Sandbox{cgroup: config.Cgroup, init: &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{initName},
		Stdin: bytes.NewReader(encoded), Stderr: stderr,
		SysProcAttr: &syscall.SysProcAttr{
			Cloneflags: unix.CLONE_NEWPID | unix.CLONE_NEWNS | unix.CLONE_NEWNET | unix.CLONE_NEWUTS | unix.CLONE_NEWIPC,
		},
	}}
	if err := errors.Join(box.init.Start(), stderr.Close()); err != nil {
		return nil, errors.Join(fmt.Errorf("make the namespaces of %s: %w", config.Hostname, err), config.Cgroup.Remove())
	}
	if problem, err := io.ReadAll(problems); err != nil || len(problem) > 0 {
		return nil, errors.Join(fmt.Errorf("set up %s: %s", config.Hostname, strings.TrimSpace(string(problem))), err, box.Kill())
	}
	return box, nil
}

// PID is that of the sandbox's first process, as its creator sees it.
func (s *Sandbox) PID() int { return s.init.Process.Pid }

// Handle gives access to the sandbox.
func (s *Sandbox) Handle() Handle { return Handle(fmt.Sprintf("/proc/%d", s.PID())) }

// Kill ends every process in the sandbox at once, and returns when they and its cgroups are gone.
func (s *Sandbox) Kill() error {
	if err := s.init.Process.Kill(); err != nil && !errors.Is(err, os.ErrProcessDone) {
		return err
	}
	_ = s.init.Wait() // it only says that the process was killed
	return s.cgroup.Remove()
}

// The request and flag of EXT4_IOC_SHUTDOWN, by which file systems' own crash tests cut the power.
const (
	shutdownRequest = 0x8004587d
	noLogFlush      = 2
)

// Crash kills the sandbox's processes, and at the same moment stops the ext4 file system at a path in it
// from writing: its device keeps what had reached it, and the journal is not committed. Kill must follow.
func (s *Sandbox) Crash(filesystem string) error {
	dir, err := os.Open(s.Handle().Path(filesystem))
	if err != nil {
		return err
	}
	defer dir.Close() // Until then it is not unmounted, which would flush it.
	if err := s.init.Process.Kill(); err != nil {
		return err
	}
	if err := unix.IoctlSetPointerInt(int(dir.Fd()), shutdownRequest, noLogFlush); err != nil {
		return fmt.Errorf("shut down the file system at %s: %w", filesystem, err)
	}
	return nil
}

// A Handle is the /proc directory of a sandbox's PID 1.
type Handle string

// Path returns the name by which a file in the sandbox is reached from outside.
func (h Handle) Path(inside string) string { return filepath.Join(string(h), "root", inside) }

// Network opens the sandbox's network namespace.
func (h Handle) Network() (netns.NsHandle, error) {
	return netns.GetFromPath(filepath.Join(string(h), "ns/net"))
}

// InNetwork calls f on a thread in the sandbox's network namespace. Sockets that f makes stay there.
func (h Handle) InNetwork(f func() error) error {
	return <-onOwnThread(func() error {
		if err := h.enter("net"); err != nil {
			return err
		}
		return f()
	})
}

// Command returns a command for Handle.Start. The program is looked up in the sandbox.
func (h Handle) Command(args ...string) *exec.Cmd {
	return &exec.Cmd{Path: "/proc/self/exe", Args: append([]string{joinName, string(h)}, args...)}
}

// Start runs a Command in the sandbox, and sends the result of its Wait on the channel. The command
// is killed if the caller dies.
func (h Handle) Start(cmd *exec.Cmd) (<-chan error, error) {
	started := make(chan error, 1)
	// The thread lives as long as the command, because its end is what kills the command.
	exited := onOwnThread(func() error {
		err := h.enter("pid")
		if err == nil {
			err = cmd.Start()
		}
		if started <- err; err != nil {
			return err
		}
		return cmd.Wait()
	})
	return exited, <-started
}

func (h Handle) enter(kind string) error {
	namespace, err := os.Open(filepath.Join(string(h), "ns", kind))
	if err != nil {
		return err
	}
	defer namespace.Close()
	if err := unix.Setns(int(namespace.Fd()), 0); err != nil {
		return fmt.Errorf("enter the %s namespace: %w", kind, err)
	}
	return nil
}

// onOwnThread calls f on a thread that ends with it, so that f may change its namespaces.
func onOwnThread(f func() error) <-chan error {
	result := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == os.Getpid() {
			// The main thread never ends, and /proc/self shows its namespaces.
			result <- <-onOwnThread(f)
			runtime.UnlockOSThread()
			return
		}
		result <- f()
	}()
	return result
}

// join moves a process that was born in a sandbox's PID namespace into the rest of the sandbox, and
// runs the command. It returns only on failure.
func join() error {
	handle, args := Handle(os.Args[1]), os.Args[2:]
	if err := unix.Prctl(unix.PR_SET_PDEATHSIG, uintptr(unix.SIGKILL), 0, 0, 0); err != nil {
		return err
	}
	if err := joinSystemCgroup(handle.Path(cgroupRoot)); err != nil {
		return err
	}
	workDir, _ := os.Getwd()
	// A thread that shares its root directory with others can't change its mount namespace.
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return err
	}
	for _, kind := range []string{"net", "uts", "ipc", "cgroup", "mnt"} {
		if err := handle.enter(kind); err != nil {
			return err
		}
	}
	_ = os.Chdir(workDir) // where the sandbox lacks the directory, / will do
	program, err := exec.LookPath(args[0])
	if err != nil {
		return err
	}
	return fmt.Errorf("run %s: %w", program, unix.Exec(program, args, os.Environ()))
}
