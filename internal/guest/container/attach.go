package container

import (
	"context"
	"errors"
	"slices"
	"time"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/guest/spool"
)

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
