package hostclient

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// Watch fences the host at the epoch, then passes on its inventory and every change. It returns
// why the watch ended, which is never nil.
func (c *Client) Watch(ctx context.Context, epoch uint64, receive func(*hostv1.WatchResponse)) error {
	return c.WatchAfter(ctx, &hostv1.Order{Epoch: epoch}, receive)
}

// WatchAfter is Watch for a leader that has given orders already. Should one up to the last still
// be on its way, it admits no pod.
func (c *Client) WatchAfter(ctx context.Context, last *hostv1.Order, receive func(*hostv1.WatchResponse)) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	watchdog := time.AfterFunc(c.silence, func() { cancel(ErrSilent) })
	defer watchdog.Stop()

	stream, err := c.host.Watch(ctx, &hostv1.WatchRequest{Epoch: last.GetEpoch(), Sequence: last.GetSequence(), ProtocolVersion: hostv1.ProtocolVersion})
	for err == nil {
		var message *hostv1.WatchResponse
		if message, err = stream.Recv(); err == nil {
			if spoken := message.GetProtocolVersion(); spoken > hostv1.ProtocolVersion {
				return fmt.Errorf("the host speaks only protocol %d, and this build up to %d: upgrade the controller", spoken, hostv1.ProtocolVersion)
			}
			watchdog.Stop()
			receive(message)
			watchdog.Reset(c.silence)
		}
	}
	switch {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case errors.Is(err, io.EOF):
		return errors.New("the host ended the watch")
	}
	return typed(err)
}

// ReadLog copies a container's log to out.
func (c *Client) ReadLog(ctx context.Context, request *hostv1.ReadLogRequest, out io.Writer) error {
	return c.ReadLogPieces(ctx, request, func(piece *hostv1.ReadLogResponse) error {
		if len(piece.GetText()) == 0 {
			return nil
		}
		_, err := out.Write(piece.GetText())
		return err
	})
}

// ReadLogPieces is ReadLog with each piece's cursor, from which a read can go on at another host.
func (c *Client) ReadLogPieces(ctx context.Context, request *hostv1.ReadLogRequest, receive func(*hostv1.ReadLogResponse) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := c.host.ReadLog(ctx, request)
	if err != nil {
		return typed(err)
	}
	for {
		piece, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return typed(err)
		}
		if err := receive(piece); err != nil {
			return err
		}
	}
}

// Stream is an exec, an attach or a forwarded port. One goroutine may send while another receives.
type Stream struct {
	stream hostv1.Host_StreamClient
}

// OpenStream connects to something inside the pod with that UID. The stream lasts until ctx ends.
// If the host cannot open it, the first Recv says why.
func (c *Client) OpenStream(ctx context.Context, uid string, target *podv1.StreamTarget) (*Stream, error) {
	stream, err := c.host.Stream(ctx)
	if err != nil {
		return nil, typed(err)
	}
	open := &hostv1.StreamRequest_Open{Uid: uid, Target: target}
	err = stream.Send(&hostv1.StreamRequest{Kind: &hostv1.StreamRequest_Open_{Open: open}})
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, typed(err)
	}
	return &Stream{stream: stream}, nil
}

// Send passes input to the pod. It returns io.EOF once the stream has ended.
func (s *Stream) Send(input *podv1.StreamInput) error {
	return typed(s.stream.Send(&hostv1.StreamRequest{Kind: &hostv1.StreamRequest_Input{Input: input}}))
}

// Recv returns the pod's next output, or io.EOF after the last.
func (s *Stream) Recv() (*podv1.StreamOutput, error) {
	output, err := s.stream.Recv()
	return output, typed(err)
}
