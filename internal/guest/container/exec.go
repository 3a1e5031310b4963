package container

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/guest/cgroup"
	"github.com/vmpool/vmpool/internal/guest/spawn"
	"github.com/vmpool/vmpool/internal/guest/spool"
)

// Command is a further process in a container.
type Command struct {
	process *spawn.Process
	pipes   *pipes
}

// Exec starts a command with the container's namespaces, cgroup, user and environment. The caller
// must call Wait.
func (c *Container) Exec(argv []string, stdin, tty bool) (*Command, error) {
	if len(argv) == 0 {
		return nil, errors.New("no command specified")
	}
	command, err := c.execIn(c.cgroup, launch{argv: argv, stdin: stdin, tty: tty})
	// A container that manages cgroups below its own leaves no room for a process in it.
	if errors.Is(err, unix.EBUSY) || errors.Is(err, unix.EOPNOTSUPP) {
		if group, lookupErr := cgroup.Of(c.process.PID()); lookupErr == nil {
			command, err = c.execIn(group, launch{argv: argv, stdin: stdin, tty: tty})
		}
	}
	if err != nil {
		return nil, fmt.Errorf("unable to start container process: %w", err)
	}
	return command, nil
}

func (c *Container) execIn(group cgroup.Group, l launch) (command *Command, err error) {
	if l.cgroup, err = group.Open(); err != nil {
		return nil, err
	}
	defer l.cgroup.Close()
	command = &Command{}
	return command, spawn.OnThread(func() (err error) {
		if err = c.process.Join(unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWCGROUP); err == nil {
			command.process, command.pipes, err = c.runtime.launch(c.config.Load(), &spawn.Program{}, l)
		}
		return err
	})
}

// Wait connects the command's streams, and returns its exit code. If ctx ends first the streams
// are closed, which hangs up a terminal, and the command is left to end by itself.
func (c *Command) Wait(ctx context.Context, input <-chan *podv1.StreamInput, output Output) (int32, error) {
	defer c.pipes.close()
	finished := make(chan struct{})
	go func() {
		c.pipes.copyOutput(c.process.Done(), output)
		close(finished)
	}()
	go func() {
		for {
			select {
			case next := <-input:
				c.pipes.apply(next)
			case <-finished:
				return
			}
		}
	}()
	select {
	case <-finished:
		return c.process.Wait(), nil
	case <-ctx.Done():
		return 0, ctx.Err()
	}
}

// Kill kills the command and its process group.
func (c *Command) Kill() { c.process.KillGroup() }

// attachment is a user who follows the container's output.
type attachment struct {
	pieces chan piece
	// dropped is closed if the user has fallen too far behind.
	dropped chan struct{}
}

type piece struct {
	stream Stream
	data   []byte
}

// Attach connects to the container's first process until it exits, ctx ends or the user's stdin does.
func (c *Container) Attach(ctx context.Context, stdin bool, input <-chan *podv1.StreamInput, output Output) error {
	user := &attachment{pieces: make(chan piece, 4), dropped: make(chan struct{})}
	c.mu.Lock()
	c.attached = append(c.attached, user)
	c.mu.Unlock()
	defer c.detach(user)

	ctx, detach := context.WithCancel(ctx)
	defer detach()
	go func() {
		c.forwardInput(ctx, stdin && c.spec.Stdin, input)
		detach()
	}()
	for {
		var next piece
		select {
		case next = <-user.pieces:
		case <-ctx.Done():
			return nil
		case <-user.dropped:
			return errors.New("detached, because the container's output was not being read")
		case <-c.done:
			if len(user.pieces) == 0 {
				return nil
			}
			continue
		}
		if err := output(next.stream, next.data); err != nil {
			return err
		}
	}
}

// forwardInput returns when the attachment is over. As with containerd, only stdinOnce without a
// terminal passes the end of stdin on; otherwise that detaches the user.
func (c *Container) forwardInput(ctx context.Context, stdin bool, input <-chan *podv1.StreamInput) {
	once := stdin && c.spec.StdinOnce && !c.spec.Tty
	if once {
		defer c.pipes.stdin.Close()
	}
	for {
		select {
		case <-ctx.Done():
			return
		case next := <-input:
			if stdin && !once && next.GetCloseStdin() {
				return
			}
			if stdin || next.GetResize() != nil {
				c.pipes.apply(next)
			}
		}
	}
}

func (c *Container) broadcast(stream Stream, data []byte) {
	c.mu.Lock()
	users := slices.Clone(c.attached)
	c.mu.Unlock()
	for _, user := range users {
		select {
		case user.pieces <- piece{stream, slices.Clone(data)}:
		case <-user.dropped:
		case <-time.After(spool.Patience):
			c.detach(user)
		}
	}
}

func (c *Container) detach(user *attachment) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if i := slices.Index(c.attached, user); i >= 0 {
		c.attached = slices.Delete(c.attached, i, i+1)
		close(user.dropped)
	}
}
