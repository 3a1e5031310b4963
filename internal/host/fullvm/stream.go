package fullvm

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"slices"
	"syscall"
	"time"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/guestlink"
	"github.com/vmpool/vmpool/internal/host/worker"
)

const dialTimeout = 10 * time.Second

// stream is an exec, an attachment or a forwarded port.
type stream struct {
	ctx    context.Context
	cancel context.CancelFunc

	stdin   *io.PipeReader
	typed   *io.PipeWriter
	resizes chan *podv1.StreamInput_Resize
	output  chan *podv1.StreamOutput
	// over is closed once err is set, which is io.EOF after an exit code.
	over chan struct{}
	err  error
}

func (s *session) Stream(ctx context.Context, target *podv1.StreamTarget) (worker.Stream, error) {
	st := &stream{resizes: make(chan *podv1.StreamInput_Resize, 1), output: make(chan *podv1.StreamOutput), over: make(chan struct{})}
	st.ctx, st.cancel = s.within(ctx)
	st.stdin, st.typed = io.Pipe()
	context.AfterFunc(st.ctx, func() { st.stdin.Close() })
	go func() {
		defer close(st.over)
		defer st.stdin.Close()
		code, err := s.serve(st, target)
		if err == nil {
			err = st.emit(&podv1.StreamOutput{Kind: &podv1.StreamOutput_ExitCode{ExitCode: code}})
		}
		if st.err = err; err == nil {
			st.err = io.EOF
		}
	}()
	return st, nil
}

func (v *vm) serve(st *stream, target *podv1.StreamTarget) (int32, error) {
	pc, err := v.booted()
	if err != nil || v.pod() == nil {
		return 0, guestlink.Errorf(guestv1.Error_CODE_NOT_FOUND, "%v", errNotBooted)
	}
	if name := target.GetExec().GetContainer() + target.GetAttach().GetContainer(); name != "" && name != v.pod().Containers[0].Name {
		return 0, guestlink.Errorf(guestv1.Error_CODE_NOT_FOUND, "container %q is not running: %v", name, errNoContainers)
	}
	switch kind := target.Kind.(type) {
	case *podv1.StreamTarget_Exec_:
		return v.exec(st, kind.Exec)
	case *podv1.StreamTarget_Attach_:
		return 0, v.attach(st, pc, kind.Attach.Stdin)
	default:
		return 0, v.forward(st, target.GetPort())
	}
}

func (v *vm) attach(st *stream, pc PC, typing bool) error {
	output, stop := v.console.watch()
	if output == nil {
		return guestlink.Errorf(guestv1.Error_CODE_NOT_FOUND, "the pod's full VM is off")
	}
	defer stop()
	keyboard := io.Discard
	if typing {
		keyboard = writerFunc(pc.TypeOnConsole)
	}
	go func() { _, _ = io.Copy(keyboard, st.stdin) }()
	for {
		select {
		case piece, on := <-output:
			if !on {
				return nil
			}
			if _, err := st.stdout().Write(piece); err != nil {
				return err
			}
		case <-st.ctx.Done():
			return st.ctx.Err()
		}
	}
}

// forward reaches a port on the guest's address, or failing that, over SSH, on its loopback.
func (v *vm) forward(st *stream, port uint32) error {
	if port == 0 || port > math.MaxUint16 {
		return guestlink.Errorf(guestv1.Error_CODE_INVALID, "%d is no port", port)
	}
	conn, err := v.dial(st.ctx, uint16(port))
	if errors.Is(err, syscall.ECONNREFUSED) {
		if client, noLogin := v.login(st.ctx); noLogin == nil {
			if inside, refused := client.DialTCP("tcp", nil, &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: int(port)}); refused == nil {
				conn, err = inside, nil
			}
		}
	}
	if err != nil {
		return fmt.Errorf("connect to port %d of the guest: %w", port, err)
	}
	defer conn.Close()
	go func() {
		_, _ = io.Copy(conn, st.stdin)
		if half, ok := conn.(interface{ CloseWrite() error }); ok {
			_ = half.CloseWrite()
		}
	}()
	_, err = io.Copy(st.stdout(), conn)
	return err
}

// dial returns a connection that ends with ctx.
func (v *vm) dial(ctx context.Context, port uint16) (net.Conn, error) {
	dialling, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	conn, err := v.host.network.DialGuest(dialling, v.address(), port)
	if err == nil {
		context.AfterFunc(ctx, func() { conn.Close() })
	}
	return conn, err
}

// Send drops input that nothing reads any more, so that the user still gets the output.
func (s *stream) Send(input *podv1.StreamInput) error {
	switch kind := input.Kind.(type) {
	case *podv1.StreamInput_Stdin:
		_, _ = s.typed.Write(kind.Stdin)
	case *podv1.StreamInput_CloseStdin:
		_ = s.typed.Close()
	case *podv1.StreamInput_Resize_:
		// Only the newest size matters.
		for sent := false; !sent; {
			select {
			case s.resizes <- kind.Resize:
				sent = true
			case <-s.resizes:
			}
		}
	}
	return s.ctx.Err()
}

func (s *stream) Recv() (*podv1.StreamOutput, error) {
	select {
	case output := <-s.output:
		return output, nil
	case <-s.over:
		return nil, s.err
	}
}

func (s *stream) Close() error {
	s.cancel()
	return nil
}

func (s *stream) emit(output *podv1.StreamOutput) error {
	select {
	case s.output <- output:
		return nil
	case <-s.ctx.Done():
		return s.ctx.Err()
	}
}

func (s *stream) stdout() io.Writer {
	return writerFunc(func(piece []byte) error {
		return s.emit(&podv1.StreamOutput{Kind: &podv1.StreamOutput_Stdout{Stdout: bytes.Clone(piece)}})
	})
}

func (s *stream) stderr() io.Writer {
	return writerFunc(func(piece []byte) error {
		return s.emit(&podv1.StreamOutput{Kind: &podv1.StreamOutput_Stderr{Stderr: bytes.Clone(piece)}})
	})
}

// writerFunc takes pieces that fit a stream's message.
type writerFunc func([]byte) error

func (f writerFunc) Write(data []byte) (written int, err error) {
	for piece := range slices.Chunk(data, guestlink.MaxData) {
		if err := f(piece); err != nil {
			return written, err
		}
		written += len(piece)
	}
	return written, nil
}
