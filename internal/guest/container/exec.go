package container

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/guest/cgroup"
	"github.com/vmpool/vmpool/internal/guest/spawn"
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
