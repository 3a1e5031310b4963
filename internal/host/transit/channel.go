package transit

import (
	"bytes"
	"context"
	"errors"
	"io"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
)

// pieceBytes keeps a message within gRPC's pooled buffers.
const pieceBytes = 256 << 10

var errChannelEnded = errors.New("the other host has ended the VM's stream")

type messages interface {
	Send(*hostv1.ChannelData) error
	Recv() (*hostv1.ChannelData, error)
}

// channel is a call as a byte stream. One goroutine may read while another writes.
type channel struct {
	stream messages
	end    func()
	unread []byte
}

func (c *channel) Read(into []byte) (int, error) {
	for len(c.unread) == 0 {
		message, err := c.stream.Recv()
		if err != nil {
			return 0, err
		}
		c.unread = message.Data
	}
	n := copy(into, c.unread)
	c.unread = c.unread[n:]
	return n, nil
}

func (c *channel) Write(data []byte) (written int, err error) {
	for written < len(data) {
		// A message must not change after it has been sent, and the caller reuses data.
		piece := bytes.Clone(data[written:min(len(data), written+pieceBytes)])
		if err := c.stream.Send(&hostv1.ChannelData{Data: piece}); errors.Is(err, io.EOF) {
			return written, errChannelEnded
		} else if err != nil {
			return written, err
		}
		written += len(piece)
	}
	return written, nil
}

// Close ends blocked calls. What the other end has not read may be lost.
func (c *channel) Close() error {
	c.end()
	return nil
}

// Channel opens the byte stream of a move, which lasts until ctx ends.
func (t *Target) Channel(ctx context.Context, name *hostv1.MoveName) (io.ReadWriteCloser, error) {
	ctx, cancel := context.WithCancel(ctx)
	stream, err := t.client.Channel(ctx)
	if err == nil {
		err = stream.Send(&hostv1.ChannelData{Name: name})
	}
	if err != nil {
		cancel()
		return nil, explain(err)
	}
	return &channel{stream: stream, end: cancel}, nil
}

// Accept returns the target's end of the byte stream. end must make the call's handler return.
func Accept(stream hostv1.Move_ChannelServer, end func()) io.ReadWriteCloser {
	return &channel{stream: stream, end: end}
}
