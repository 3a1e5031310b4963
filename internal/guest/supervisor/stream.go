package supervisor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strconv"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/guest/container"
	"github.com/vmpool/vmpool/internal/guestlink"
)

// Stream serves an exec, an attachment or a forwarded port, and returns the exit code. While
// the pod is frozen a new one waits.
func (s *Supervisor) Stream(ctx context.Context, target *podv1.StreamTarget, input <-chan *podv1.StreamInput,
	send func(*podv1.StreamOutput) error,
) (int32, error) {
	if err := s.clock.Await(ctx); err != nil {
		return 0, err
	}
	output := func(stream container.Stream, data []byte) error {
		if stream == container.Stderr {
			return send(&podv1.StreamOutput{Kind: &podv1.StreamOutput_Stderr{Stderr: data}})
		}
		return send(&podv1.StreamOutput{Kind: &podv1.StreamOutput_Stdout{Stdout: data}})
	}
	switch kind := target.GetKind().(type) {
	case *podv1.StreamTarget_Exec_:
		running, err := s.running(kind.Exec.Container)
		if err != nil {
			return 0, err
		}
		command, err := running.Exec(kind.Exec.Command, kind.Exec.Stdin, kind.Exec.Tty)
		if err != nil {
			return 0, guestlink.Errorf(guestv1.Error_CODE_INVALID, "%v", err)
		}
		return command.Wait(ctx, input, output)
	case *podv1.StreamTarget_Attach_:
		running, err := s.running(kind.Attach.Container)
		if err != nil {
			return 0, err
		}
		return 0, running.Attach(ctx, kind.Attach.Stdin, input, output)
	case *podv1.StreamTarget_Port:
		return 0, forwardPort(ctx, kind.Port, input, output)
	}
	return 0, guestlink.Errorf(guestv1.Error_CODE_UNIMPLEMENTED, "the guest agent does not know this kind of stream")
}

func (s *Supervisor) running(name string) (*container.Container, error) {
	if r := s.newest(name); r != nil && r.container.Running() {
		return r.container, nil
	}
	return nil, guestlink.Errorf(guestv1.Error_CODE_NOT_FOUND, "container %q is not running", name)
}

func forwardPort(ctx context.Context, port uint32, input <-chan *podv1.StreamInput, output container.Output) error {
	conn, err := dialLoopback(ctx, port)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	go func() {
		for {
			select {
			case next := <-input:
				// A broken connection shows on the reading side, after what the server did send.
				if next.GetCloseStdin() {
					_ = conn.CloseWrite()
				} else {
					_, _ = conn.Write(next.GetStdin())
				}
			case <-ctx.Done():
				return
			}
		}
	}()
	buffer := make([]byte, guestlink.MaxData/2)
	for {
		n, err := conn.Read(buffer)
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err == nil {
			err = output(container.Stdout, buffer[:n])
		}
		if err != nil {
			return err
		}
	}
}

func dialLoopback(ctx context.Context, port uint32) (*net.TCPConn, error) {
	var first error
	for _, host := range []string{"127.0.0.1", "::1"} {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", net.JoinHostPort(host, strconv.Itoa(int(port))))
		if err == nil {
			return conn.(*net.TCPConn), nil
		}
		if first == nil {
			first = err
		}
	}
	return nil, fmt.Errorf("failed to connect to localhost:%d inside the pod: %w", port, first)
}
