package guestlink

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/hashicorp/yamux"
	"google.golang.org/protobuf/proto"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	"github.com/vmpool/vmpool/internal/clip"
)

var errTooManyCalls = fmt.Errorf("the pod already has %d open streams, which is the limit", MaxCalls)

// call is the host's end of one yamux stream.
type call struct {
	client  *Client
	ctx     context.Context
	close   context.CancelFunc
	stream  *yamux.Stream
	sending sync.Mutex
}

func (c *Client) open(ctx context.Context, request *guestv1.Request) (*call, error) {
	wire, err := encodeMessage(request, MaxRequest)
	if err != nil {
		return nil, err
	}
	// A call that the host has closed keeps its buffer until the guest closes it too.
	if c.mux.NumStreams() >= MaxCalls {
		return nil, errTooManyCalls
	}
	select {
	case c.slots <- struct{}{}:
	default:
		return nil, errTooManyCalls
	}
	opened := &call{client: c}
	opened.ctx, opened.close = context.WithCancel(ctx)
	err = opened.await(func() error {
		stream, err := c.mux.OpenStream()
		context.AfterFunc(opened.ctx, func() {
			if stream != nil {
				_ = stream.SetDeadline(time.Unix(0, 1))
				_ = stream.Close()
			}
			<-c.slots
		})
		opened.stream = stream
		return err
	})
	if err == nil {
		err = opened.send(wire)
	}
	if err != nil {
		opened.close()
		return nil, fmt.Errorf("call the guest: %w", c.guard.explain(err))
	}
	return opened, nil
}

// await runs operation but returns when the call ends. While a guest reads nothing, yamux blocks
// in every operation, whatever its deadline.
func (c *call) await(operation func() error) error {
	result := make(chan error, 1)
	go func() { result <- operation() }()
	select {
	case err := <-result:
		if c.ctx.Err() == nil {
			return err
		}
	case <-c.ctx.Done():
	}
	return context.Cause(c.ctx)
}

func (c *call) send(wire []byte) error {
	c.client.meter.credit(0)
	return c.await(func() error {
		c.sending.Lock()
		defer c.sending.Unlock()
		_, err := c.stream.Write(wire)
		return err
	})
}

func (c *call) receive(limit int) (*guestv1.Response, error) {
	if c.ctx.Err() != nil {
		return nil, context.Cause(c.ctx)
	}
	response := &guestv1.Response{}
	if err := c.await(func() error { return c.read(response, limit) }); err != nil {
		if errors.Is(err, io.EOF) {
			err = io.ErrUnexpectedEOF
		}
		return nil, fmt.Errorf("read the guest's answer: %w", c.client.guard.explain(err))
	}
	if failure := response.GetError(); failure != nil {
		return nil, &Error{Code: failure.Code, Message: clip.Text(failure.Message, maxErrorMessage)}
	}
	return response, nil
}

func (c *call) read(response *guestv1.Response, limit int) error {
	body, err := readBody(c.client.readers.of(c.stream), limit)
	if _, refused := errors.AsType[tooLarge](err); refused {
		return violation("%v", err)
	} else if err != nil {
		return err
	}
	fields := countFields(body, response.ProtoReflect().Descriptor(), maxFields)
	c.client.meter.charge(fields * fieldCost)
	if fields > maxFields {
		return violation("it sent a message of more than %d fields", maxFields)
	}
	if err := (proto.UnmarshalOptions{DiscardUnknown: true}).Unmarshal(body, response); err != nil {
		return violation("%v", err)
	}
	output := response.GetOutput()
	c.client.meter.credit(len(response.GetLog().GetLines()) + len(output.GetStdout()) + len(output.GetStderr()))
	return nil
}
