package guestlink

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/hashicorp/yamux"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

const (
	// maxStaleBytes is far more than the queues between a guest and its host can hold.
	maxStaleBytes = 64 << 20
	// abandonedCallTimeout is how long a call that the host has closed may hold its buffer.
	abandonedCallTimeout = 30 * time.Second
)

// Client is the host's end of one session. It is safe for concurrent use.
type Client struct {
	mux     *yamux.Session
	guard   *guard
	meter   *meter
	slots   chan struct{}
	readers *readers
}

// Dial starts a new session on conn, which ends any earlier one, and waits until the guest has
// joined it. The client owns conn, which is closed on failure too. ctx bounds only the wait.
func Dial(ctx context.Context, conn net.Conn) (*Client, error) {
	metered := newMeter(conn)
	stop := context.AfterFunc(ctx, func() { _ = metered.Close() })
	frames, err := handshake(metered, conn)
	if !stop() {
		err = context.Cause(ctx)
	}
	if err != nil {
		_ = conn.Close()
		return nil, fmt.Errorf("start a session with the guest: %w", err)
	}
	guarded := &guard{frames: frames, meter: metered}
	config, reading := muxConfig(), &readers{}
	config.StreamCloseTimeout = abandonedCallTimeout
	mux, err := yamux.Client(struct {
		io.Reader
		io.Writer
		io.Closer
	}{guarded, &encoder{wire: conn}, endingCloser{reading, metered}}, config)
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	return &Client{mux: mux, guard: guarded, meter: metered, readers: reading, slots: make(chan struct{}, MaxCalls)}, nil
}

func handshake(in io.Reader, out io.Writer) (*decoder, error) {
	session := newNonce()
	// The guest may be stuck in writing to the last session, so read while writing.
	written := make(chan error, 1)
	go func() {
		_, err := out.Write(resetMarker(session))
		written <- err
	}()
	wire := &io.LimitedReader{R: in, N: maxStaleBytes}
	frames := newDecoder(wire)
	for {
		joined, err := frames.nextSession()
		if wire.N == 0 {
			return nil, violation("it sent %d bytes and no answer", maxStaleBytes)
		}
		if err != nil {
			return nil, err
		}
		if joined == session {
			wire.N = 1<<63 - 1
			return frames, <-written
		}
	}
}

// Done is closed when the session has ended.
func (c *Client) Done() <-chan struct{} { return c.mux.CloseChan() }

// Close ends the session and its calls. The guest goes on running its pod.
func (c *Client) Close() error { return c.mux.Close() }

// ErrNewerAgent says that a later release started the VM.
var ErrNewerAgent = errors.New("the agent is newer than hostd")

// Hello asks who the agent is. It fails if the agent's protocol is newer than this build's.
func (c *Client) Hello(ctx context.Context) (*guestv1.HelloReply, error) {
	response, err := c.ask(ctx, &guestv1.Request{Call: &guestv1.Request_Hello{Hello: &guestv1.Hello{}}})
	if err != nil {
		return nil, err
	}
	reply := response.GetHello()
	if reply == nil || len(reply.KernelRelease) > 64 {
		return nil, errUnexpected
	}
	if reply.ProtocolVersion > ProtocolVersion {
		return nil, fmt.Errorf("%w: the guest speaks protocol %d, and this build only up to %d",
			ErrNewerAgent, reply.ProtocolVersion, ProtocolVersion)
	}
	return reply, nil
}

// Rehearse runs a stand-in pod to its end, in a VM that has no pod yet.
func (c *Client) Rehearse(ctx context.Context, rehearse *guestv1.Rehearse) error {
	response, err := c.ask(ctx, &guestv1.Request{Call: &guestv1.Request_Rehearse{Rehearse: rehearse}})
	if err == nil && response.GetUpdate().GetStatus().GetPhase() != podv1.Phase_PHASE_SUCCEEDED {
		return errUnexpected
	}
	return err
}

// Prepare gives the guest its clock, seed, name, address and disks.
func (c *Client) Prepare(ctx context.Context, prepare *guestv1.Prepare) error {
	return c.tell(ctx, &guestv1.Request{Call: &guestv1.Request_Prepare{Prepare: prepare}})
}

// Sync replaces the guest's desired state. One that was given up never overtakes a later one.
func (c *Client) Sync(ctx context.Context, sync *guestv1.Sync) error {
	return c.tell(ctx, &guestv1.Request{Call: &guestv1.Request_Sync{Sync: sync}})
}

// Freeze stops the pod until a Thaw. After an *Error the pod is running. After any other error it
// may be frozen, and a Thaw is harmless.
func (c *Client) Freeze(ctx context.Context) (*guestv1.Frozen, error) {
	response, err := c.ask(ctx, &guestv1.Request{Call: &guestv1.Request_Freeze{Freeze: &guestv1.Freeze{}}})
	if err != nil {
		return nil, err
	}
	frozen := response.GetFrozen()
	if frozen.GetStatus() == nil || len(frozen.Status.Containers) > maxContainers || len(frozen.Logs) > maxLogs {
		return nil, errUnexpected
	}
	return frozen, nil
}

// Thaw renews a frozen pod's clock, seed, identity and volumes, and lets it go on. A Freeze or a
// Thaw that was given up never overtakes a later one.
func (c *Client) Thaw(ctx context.Context, thaw *guestv1.Thaw) error {
	return c.tell(ctx, &guestv1.Request{Call: &guestv1.Request_Thaw{Thaw: thaw}})
}

// ReadUsage returns what the pod consumes now.
func (c *Client) ReadUsage(ctx context.Context) (*podv1.Usage, error) {
	response, err := c.ask(ctx, &guestv1.Request{Call: &guestv1.Request_ReadUsage{ReadUsage: &guestv1.ReadUsage{}}})
	if err != nil {
		return nil, err
	}
	usage := response.GetUsage()
	if usage == nil || len(usage.Containers) > maxContainers || len(usage.Volumes) > maxContainers {
		return nil, errUnexpected
	}
	return usage, nil
}

// Watch calls handle with the pod's status at once and after every change. It returns only with
// an error: handle's, ctx's or the session's.
func (c *Client) Watch(ctx context.Context, handle func(*guestv1.Update) error) error {
	call, err := c.open(ctx, &guestv1.Request{Call: &guestv1.Request_Watch{Watch: &guestv1.Watch{}}})
	if err != nil {
		return err
	}
	defer call.close()
	for {
		response, err := call.receive(maxResponse)
		if err != nil {
			return err
		}
		update := response.GetUpdate()
		if update == nil || len(update.Events) > MaxEvents || len(update.GetStatus().GetContainers()) > maxContainers {
			return errUnexpected
		}
		if err := handle(update); err != nil {
			return err
		}
	}
}

// ReadLog calls handle with the log of one run, and returns nil once the run has ended and all of
// its log has been handled. Chunks end with a newline, and their offsets never go back.
func (c *Client) ReadLog(ctx context.Context, request *guestv1.ReadLog, handle func(*guestv1.LogChunk) error) error {
	call, err := c.open(ctx, &guestv1.Request{Call: &guestv1.Request_ReadLog{ReadLog: request}})
	if err != nil {
		return err
	}
	defer call.close()
	for next := request.GetOffset(); ; {
		response, err := call.receive(maxDataResponse)
		if err != nil {
			return err
		}
		if response.GetDone() != nil {
			return nil
		}
		chunk := response.GetLog()
		size := len(chunk.GetLines())
		if size == 0 || size > MaxData || chunk.Lines[size-1] != '\n' || chunk.Offset < next || chunk.Offset >= 1<<62 {
			return errUnexpected
		}
		next = chunk.Offset + uint64(size)
		if err := handle(chunk); err != nil {
			return err
		}
	}
}

func (c *Client) ask(ctx context.Context, request *guestv1.Request) (*guestv1.Response, error) {
	call, err := c.open(ctx, request)
	if err != nil {
		return nil, err
	}
	defer call.close()
	return call.receive(maxResponse)
}

func (c *Client) tell(ctx context.Context, request *guestv1.Request) error {
	response, err := c.ask(ctx, request)
	if err == nil && response.GetDone() == nil {
		return errUnexpected
	}
	return err
}

// Stream is an exec, an attachment or a forwarded port. One goroutine may call Recv while others
// call Send.
type Stream struct {
	call  *call
	ended bool
}

// Stream connects to target until ctx ends or Close is called. A target that does not exist is
// reported by the first Recv.
func (c *Client) Stream(ctx context.Context, target *podv1.StreamTarget) (*Stream, error) {
	call, err := c.open(ctx, &guestv1.Request{Call: &guestv1.Request_Stream{Stream: target}})
	if err != nil {
		return nil, err
	}
	return &Stream{call: call}, nil
}

// Send blocks while the target does not take its input.
func (s *Stream) Send(input *podv1.StreamInput) error {
	wire, err := encodeMessage(&guestv1.Request{Call: &guestv1.Request_Input{Input: input}}, maxDataResponse)
	if err != nil {
		return err
	}
	return s.call.send(wire)
}

// Recv returns the next output, and io.EOF after the one with the exit code.
func (s *Stream) Recv() (*podv1.StreamOutput, error) {
	if s.ended {
		return nil, io.EOF
	}
	response, err := s.call.receive(maxDataResponse)
	if err != nil {
		return nil, err
	}
	output := response.GetOutput()
	if output == nil {
		return nil, errUnexpected
	}
	_, s.ended = output.Kind.(*podv1.StreamOutput_ExitCode)
	return output, nil
}

// Close ends the stream, and makes blocked calls of Send and Recv return.
func (s *Stream) Close() error {
	s.call.close()
	return nil
}

var errUnexpected = violation("its answer does not fit the call")
