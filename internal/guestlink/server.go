package guestlink

import (
	"context"
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/yamux"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/clip"
)

// Agent answers the calls. A call's context ends when the host gives it up or starts a new session.
type Agent interface {
	Hello() *guestv1.HelloReply
	Rehearse(ctx context.Context, rehearse *guestv1.Rehearse) (*guestv1.Update, error)
	Prepare(*guestv1.Prepare) error
	Sync(*guestv1.Sync) error
	Freeze(ctx context.Context) (*guestv1.Frozen, error)
	Thaw(*guestv1.Thaw) error
	ReadUsage() (*podv1.Usage, error)
	Watch(ctx context.Context, send func(*guestv1.Update) error) error
	ReadLog(ctx context.Context, request *guestv1.ReadLog, send func(*guestv1.LogChunk) error) error
	// Stream returns the exit code. Several goroutines may call send, which keeps no reference.
	Stream(ctx context.Context, target *podv1.StreamTarget, input <-chan *podv1.StreamInput,
		send func(*podv1.StreamOutput) error) (int32, error)
}

// Serve answers one session after another on port, until reading or writing it fails.
func Serve(port io.ReadWriter, agent Agent) error {
	s := &server{agent: agent, port: port, out: encoder{wire: port}}
	frames := newDecoder(port)
	for {
		name, err := frames.nextSession()
		if err != nil {
			return err
		}
		if err := s.serveSession(name, frames); err != nil {
			return err
		}
	}
}

type server struct {
	agent Agent
	port  io.Writer

	writing sync.Mutex
	out     encoder

	// ordering is held by the calls that change the pod, also those of different sessions.
	ordering sync.Mutex
}

// session is the guest's end of one session, and the connection under its multiplexer.
type session struct {
	*server
	incoming *io.PipeReader
	ended    atomic.Bool
	readers  readers
	// The IDs of the newest stream that described the pod, and that froze or thawed it.
	lastSync, lastFreeze uint32 // guarded by ordering
}

// serveSession returns as soon as the next session starts, even if this one is stuck in a write.
func (s *server) serveSession(name nonce, frames *decoder) error {
	s.writing.Lock()
	_, err := s.port.Write(resetMarker(name))
	s.writing.Unlock()
	if err != nil {
		return err
	}
	incoming, feed := io.Pipe()
	current := &session{server: s, incoming: incoming}
	defer current.Close()
	mux, err := yamux.Server(current, muxConfig())
	if err != nil {
		return err
	}
	go current.accept(mux)
	if _, err := io.Copy(feed, frames); err != nil && !errors.Is(err, io.ErrClosedPipe) {
		return err
	}
	return nil
}

func (s *session) Read(p []byte) (int, error) { return s.incoming.Read(p) }

func (s *session) Write(p []byte) (int, error) {
	s.writing.Lock()
	defer s.writing.Unlock()
	if s.ended.Load() {
		return 0, io.ErrClosedPipe
	}
	return s.out.Write(p)
}

func (s *session) Close() error {
	s.ended.Store(true)
	s.readers.end()
	return s.incoming.Close()
}

func (s *session) accept(mux *yamux.Session) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	for {
		stream, err := mux.AcceptStream()
		if err != nil {
			return
		}
		go s.serveCall(ctx, stream)
	}
}

func (s *session) serveCall(ctx context.Context, stream *yamux.Stream) {
	defer stream.Close()
	var sending sync.Mutex
	send := func(response *guestv1.Response) error {
		wire, err := encodeMessage(response, maxResponse)
		if err != nil {
			return err
		}
		sending.Lock()
		defer sending.Unlock()
		_, err = stream.Write(wire)
		return err
	}

	request := &guestv1.Request{}
	if err := readMessage(s.readers.of(stream), request, MaxRequest); err != nil {
		_ = send(failure(Errorf(guestv1.Error_CODE_INVALID, "read the request: %v", err)))
		return
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	input := make(chan *podv1.StreamInput)
	go func() {
		readInput(ctx, s.readers.of(stream), input)
		cancel()
		_ = stream.SetWriteDeadline(time.Unix(0, 1))
	}()
	last, err := s.dispatch(ctx, stream.StreamID(), request, input, send)
	if err == nil {
		err = send(last)
	}
	if err != nil {
		_ = send(failure(err))
	}
}

// readInput returns when the host has closed the stream. After the call it discards what comes,
// so that a host which is still sending gets to read the result.
func readInput(ctx context.Context, stream io.Reader, input chan<- *podv1.StreamInput) {
	for {
		request := &guestv1.Request{}
		if readMessage(stream, request, maxDataResponse) != nil {
			return
		}
		select {
		case input <- request.GetInput():
		case <-ctx.Done():
		}
	}
}

// dispatch runs a call and returns its last response.
func (s *session) dispatch(ctx context.Context, id uint32, request *guestv1.Request,
	input <-chan *podv1.StreamInput, send func(*guestv1.Response) error,
) (*guestv1.Response, error) {
	done := &guestv1.Response{Result: &guestv1.Response_Done{Done: &guestv1.Done{}}}
	switch call := request.Call.(type) {
	case *guestv1.Request_Hello:
		return &guestv1.Response{Result: &guestv1.Response_Hello{Hello: s.hello()}}, nil
	case *guestv1.Request_Rehearse:
		update, err := s.agent.Rehearse(ctx, call.Rehearse)
		return &guestv1.Response{Result: &guestv1.Response_Update{Update: update}}, err
	case *guestv1.Request_Prepare:
		return done, s.agent.Prepare(call.Prepare)
	case *guestv1.Request_Sync:
		return done, s.sync(id, call.Sync)
	case *guestv1.Request_Freeze:
		frozen, err := s.freeze(ctx, id)
		return &guestv1.Response{Result: &guestv1.Response_Frozen{Frozen: frozen}}, err
	case *guestv1.Request_Thaw:
		return done, s.thaw(id, call.Thaw)
	case *guestv1.Request_ReadUsage:
		usage, err := s.agent.ReadUsage()
		return &guestv1.Response{Result: &guestv1.Response_Usage{Usage: usage}}, err
	case *guestv1.Request_Watch:
		return done, s.agent.Watch(ctx, func(update *guestv1.Update) error {
			return send(&guestv1.Response{Result: &guestv1.Response_Update{Update: update}})
		})
	case *guestv1.Request_ReadLog:
		return done, s.agent.ReadLog(ctx, call.ReadLog, func(chunk *guestv1.LogChunk) error {
			return send(&guestv1.Response{Result: &guestv1.Response_Log{Log: chunk}})
		})
	case *guestv1.Request_Stream:
		code, err := s.agent.Stream(ctx, call.Stream, input, func(output *podv1.StreamOutput) error {
			return send(outputResponse(output))
		})
		return outputResponse(&podv1.StreamOutput{Kind: &podv1.StreamOutput_ExitCode{ExitCode: code}}), err
	default:
		return nil, Errorf(guestv1.Error_CODE_UNIMPLEMENTED, "the guest agent does not know this call")
	}
}

// sync drops a description that a later one has overtaken. Stream IDs rise within a session.
func (s *session) sync(id uint32, desired *guestv1.Sync) error {
	s.ordering.Lock()
	defer s.ordering.Unlock()
	if s.ended.Load() || id < s.lastSync {
		return nil
	}
	s.lastSync = id
	return s.agent.Sync(desired)
}

// hello waits for a Freeze or a Thaw that an earlier session has left running, so that its answer
// stays true.
func (s *session) hello() *guestv1.HelloReply {
	s.ordering.Lock()
	defer s.ordering.Unlock()
	return s.agent.Hello()
}

var errOvertaken = errors.New("a later call has overtaken this one")

// freeze refuses a call that the host has given up and followed with a Thaw, since nobody would
// thaw the pod again.
func (s *session) freeze(ctx context.Context, id uint32) (*guestv1.Frozen, error) {
	s.ordering.Lock()
	defer s.ordering.Unlock()
	if s.ended.Load() || id < s.lastFreeze {
		return nil, errOvertaken
	}
	s.lastFreeze = id
	return s.agent.Freeze(ctx)
}

// thaw refuses a call that would let a pod run in the middle of a later snapshot.
func (s *session) thaw(id uint32, thaw *guestv1.Thaw) error {
	s.ordering.Lock()
	defer s.ordering.Unlock()
	if s.ended.Load() || id < s.lastFreeze {
		return errOvertaken
	}
	s.lastFreeze = id
	if thaw.Sync != nil {
		s.lastSync = max(s.lastSync, id)
	}
	return s.agent.Thaw(thaw)
}

func outputResponse(output *podv1.StreamOutput) *guestv1.Response {
	return &guestv1.Response{Result: &guestv1.Response_Output{Output: output}}
}

func failure(err error) *guestv1.Response {
	wire := &guestv1.Error{Message: clip.Text(err.Error(), maxErrorMessage)}
	if coded, ok := errors.AsType[*Error](err); ok {
		wire.Code = coded.Code
	}
	return &guestv1.Response{Result: &guestv1.Response_Error{Error: wire}}
}
