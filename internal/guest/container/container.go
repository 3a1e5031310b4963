package container

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/guest/cgroup"
	"github.com/vmpool/vmpool/internal/guest/security"
	"github.com/vmpool/vmpool/internal/guest/spawn"
	"github.com/vmpool/vmpool/internal/guest/spool"
	"github.com/vmpool/vmpool/internal/guest/volume"
)

// The kubelet's limits on a termination message.
const (
	maxMessageBytes    = 4096
	maxLogMessageBytes = 2048
	maxLogMessageLines = 80
)

// Container is one run of a container. It is safe for concurrent use.
type Container struct {
	Log       *spool.Spool
	StartedAt time.Time

	runtime    *Runtime
	spec       *podv1.Container
	config     atomic.Pointer[config]
	stopSignal unix.Signal
	dir        string
	cgroup     cgroup.Group
	process    *spawn.Process
	pipes      *pipes
	logs       [2]*spool.Writer           // by Stream
	excerpts   map[string]*volume.Excerpt // by mount path

	mu       sync.Mutex
	attached []*attachment

	done chan struct{}
	exit Exit
}

// Exit is how a run ended.
type Exit struct {
	Code       int32
	OOMKilled  bool
	Message    string
	FinishedAt time.Time
}

// Start creates a container and starts its process. An error that is neither a ConfigError nor a
// StartError is a failure to create it.
func (r *Runtime) Start(spec Spec) (_ *Container, err error) {
	if err := security.CheckNonRoot(spec.Container.Security, spec.Image.Config.GetUser()); err != nil {
		return nil, ConfigError{fmt.Errorf("%w (pod: \"%s_%s(%s)\", container: %s)",
			err, spec.Pod.Name, spec.Pod.Namespace, spec.Pod.Uid, spec.Container.Name)}
	}
	argv, err := commandLine(spec.Container, spec.Image.Config)
	if err != nil {
		return nil, err
	}
	r.attempts++
	name := fmt.Sprintf("%s-%d", spec.Container.Name, r.attempts)
	c := &Container{runtime: r, spec: spec.Container, dir: runsDir + "/" + name, excerpts: map[string]*volume.Excerpt{}, done: make(chan struct{})}
	if c.stopSignal, err = parseSignal(cmp.Or(spec.Container.StopSignal, spec.Image.Config.GetStopSignal(), "SIGTERM")); err != nil {
		return nil, err
	}
	imageRoot, err := r.mountImage(spec.Image.Disk)
	if err != nil {
		return nil, err
	}
	config, err := newConfig(spec, imageRoot)
	if err != nil {
		return nil, err
	}
	c.config.Store(config)
	pidOwner, err := r.pidNamespaceOwner(spec)
	if err != nil {
		return nil, err
	}
	disks, err := r.Claims.Numbers(spec.Container.Devices)
	if err != nil {
		return nil, ConfigError{err}
	}
	if c.cgroup, err = r.Cgroup.NewChild(name, spec.Container.Limits, spec.Container.Security.GetPrivileged(), disks...); err != nil {
		return nil, err
	}
	var mounts binds
	defer func() {
		mounts.close()
		if err != nil {
			c.removeExcerpts()
			c.Remove()
		}
	}()
	overlay, err := c.makeLayer(imageRoot)
	if err != nil {
		return nil, fmt.Errorf("make the writable layer: %w", err)
	}
	if err := r.gatherBinds(&mounts, spec, c, imageRoot); err != nil {
		return nil, err
	}
	if err := spawn.OnThread(func() error { return c.enterAndLaunch(argv, overlay, mounts, pidOwner) }); err != nil {
		return nil, StartError{fmt.Errorf("unable to start container process: %w", err)}
	}
	c.Log = spool.New(DiskDir)
	c.logs = [...]*spool.Writer{Stdout: c.Log.Writer("stdout"), Stderr: c.Log.Writer("stderr")}
	go c.supervise()
	return c, nil
}

func (c *Container) enterAndLaunch(argv []string, overlay string, mounts binds, pidOwner *spawn.Process) error {
	into, err := c.cgroup.Open()
	if err != nil {
		return err
	}
	defer into.Close()
	first := launch{argv: argv, stdin: c.spec.Stdin, tty: c.spec.Tty, cgroup: into}
	if pidOwner == nil {
		first.namespaces |= unix.CLONE_NEWPID
	} else if err := pidOwner.Join(unix.CLONE_NEWPID); err != nil {
		return fmt.Errorf("join the PID namespace: %w", err)
	}
	asked := c.spec.Security
	var devices []device
	var masked masks
	if asked.GetPrivileged() {
		devices = allDevices()
		if err := c.runtime.Cgroup.JoinNamespace(); err != nil {
			return err
		}
	} else {
		first.namespaces |= unix.CLONE_NEWCGROUP
		if !asked.GetUnmaskedProc() {
			masked = c.runtime.masks
		}
	}

	if err := enterRoot("overlay", overlay); err != nil {
		return err
	}
	if err := errors.Join(os.MkdirAll("/proc", 0o555), mountDev(devices), mountSys(asked.GetPrivileged())); err != nil {
		return err
	}
	if err := mounts.attach(); err != nil {
		return err
	}
	if err := os.MkdirAll(c.config.Load().dir, 0o755); err != nil {
		return err
	}
	if asked.GetReadOnlyRoot() {
		if err := unix.MountSetattr(unix.AT_FDCWD, "/", 0, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}); err != nil {
			return fmt.Errorf("make the root read-only: %w", err)
		}
	}
	program := &spawn.Program{}
	mountProc(program, masked)
	if c.spec.Tty {
		if _, err := makeMountPoint("/dev/console", false); err != nil {
			return err
		}
		program.Mount("/dev/pts/0", "/dev/console", "", unix.MS_BIND) // the first of a new devpts
	}
	c.StartedAt = time.Now()
	c.process, c.pipes, err = c.runtime.launch(c.config.Load(), program, first)
	return err
}

// supervise feeds the log until the run is over.
func (c *Container) supervise() {
	exited := make(chan struct{})
	go func() {
		c.exit.Code, c.exit.FinishedAt = c.process.Wait(), time.Now()
		c.exit.OOMKilled = c.exit.Code != 0 && c.cgroup.OOMKilled()
		c.Kill() // in a shared PID namespace the other processes outlive the first
		close(exited)
	}()
	c.pipes.copyOutput(exited, func(stream Stream, data []byte) error {
		c.broadcast(stream, data)
		_, err := c.logs[stream].Write(data)
		return err
	})
	c.pipes.close()
	for _, log := range c.logs {
		log.Flush()
	}
	c.Log.Close()
	c.exit.Message = c.terminationMessage()
	c.removeExcerpts()
	close(c.done)
}

// FlushLog returns once all that a frozen container has written is in its log.
func (c *Container) FlushLog(ctx context.Context) error {
	for wait := time.Millisecond; !c.pipes.drained(); wait = min(2*wait, 50*time.Millisecond) {
		if ctx.Err() != nil {
			return ctx.Err()
		}
		time.Sleep(wait)
	}
	flushed := make(chan struct{})
	go func() {
		for _, log := range c.logs {
			log.Flush() // waits for the reader if the spool is full
		}
		close(flushed)
	}()
	select {
	case <-flushed:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (c *Container) messageFile() string { return c.dir + "/termination-log" }

func (c *Container) terminationMessage() string {
	var message []byte
	if file, err := os.Open(c.messageFile()); err == nil {
		_, _ = file.Seek(-maxMessageBytes, io.SeekEnd) // fails, and stays put, if the file is shorter
		message, _ = io.ReadAll(io.LimitReader(file, maxMessageBytes))
		_ = file.Close()
	}
	if len(message) == 0 && c.exit.Code != 0 && c.spec.TerminationMessageFromLogs {
		message = c.Log.Tail(maxLogMessageLines, maxLogMessageBytes)
	}
	return string(message)
}

// User is whom the container runs as.
func (c *Container) User() *podv1.User { return c.config.Load().user }

// Dir holds all that the container has written outside the pod's volumes.
func (c *Container) Dir() string { return c.dir }

// Usage is the container's use of CPU and memory.
func (c *Container) Usage() *podv1.ComputeUsage { return c.cgroup.Usage() }

// Running reports whether the container's first process is alive.
func (c *Container) Running() bool {
	select {
	case <-c.process.Done():
		return false
	default:
		return true
	}
}

// Wait returns when the run has ended and its log is complete.
func (c *Container) Wait() Exit {
	<-c.done
	return c.exit
}

// Terminate sends the stop signal to the container's first process.
func (c *Container) Terminate() { c.process.Signal(c.stopSignal) }

// Kill kills all of the container's processes.
func (c *Container) Kill() {
	c.process.Signal(unix.SIGKILL) // a privileged one may have left its cgroup
	_ = c.cgroup.Kill()            // fails only if the cgroup is gone
}

// Remove frees the writable layer and the cgroup of a run that has ended. The log stays.
func (c *Container) Remove() {
	err := c.cgroup.Remove()
	// Killed processes take a moment to leave.
	for wait := 10 * time.Millisecond; errors.Is(err, unix.EBUSY) && wait < time.Minute; wait *= 2 {
		time.Sleep(wait)
		err = c.cgroup.Remove()
	}
	if err := errors.Join(err, os.RemoveAll(c.dir)); err != nil {
		slog.Warn("could not clean up after a container", "container", c.spec.Name, "error", err)
	}
}
