// Package transit carries a move between two hosts: the calls that a source makes, and the byte
// stream between the two VMMs.
package transit

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
)

// Target is a source's connection to the host that a pod moves to.
type Target struct {
	conn   *grpc.ClientConn
	client hostv1.MoveClient
}

// Dial connects when the first call is made. The options say who may answer.
func Dial(address string, options ...grpc.DialOption) (*Target, error) {
	conn, err := grpc.NewClient("passthrough:///"+address, append([]grpc.DialOption{
		grpc.WithNoProxy(),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: time.Second},
			MinConnectTimeout: 5 * time.Second,
		}),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 10 * time.Second, Timeout: 10 * time.Second}),
	}, options...)...)
	if err != nil {
		return nil, err
	}
	return &Target{conn: conn, client: hostv1.NewMoveClient(conn)}, nil
}

// Close ends every call.
func (t *Target) Close() { _ = t.conn.Close() }

// Settle says how a move ended. A target that no longer waits for it needs no telling.
func (t *Target) Settle(ctx context.Context, name *hostv1.MoveName, handedOver bool) error {
	_, err := t.client.Settle(ctx, &hostv1.SettleRequest{Name: name, HandedOver: handedOver}, grpc.WaitForReady(true))
	if status.Code(err) == codes.NotFound {
		return nil
	}
	return explain(err)
}

// Transfer steers one move. One goroutine at a time may use it.
type Transfer struct {
	stream hostv1.Move_TransferClient
	steps  chan hostv1.TransferResponse_Step
	// err is set before ended is closed.
	err   error
	ended chan struct{}
}

// Transfer begins a move, which lasts until ctx ends. It calls broken as soon as the target has ended it.
func (t *Target) Transfer(ctx context.Context, broken func(error)) (*Transfer, error) {
	stream, err := t.client.Transfer(ctx)
	if err != nil {
		return nil, explain(err)
	}
	transfer := &Transfer{stream: stream, steps: make(chan hostv1.TransferResponse_Step, hostv1.TransferResponse_STEP_RUNNING), ended: make(chan struct{})}
	go func() {
		transfer.err = transfer.read()
		close(transfer.ended)
		broken(transfer.err)
	}()
	return transfer, nil
}

func (t *Transfer) read() error {
	for {
		response, err := t.stream.Recv()
		if errors.Is(err, io.EOF) {
			return errors.New("the target ended the move")
		}
		if err != nil {
			return explain(err)
		}
		select {
		case t.steps <- response.Step:
		default:
			return errors.New("the target answers what it was not asked")
		}
	}
}

// Send passes on a request.
func (t *Transfer) Send(request *hostv1.TransferRequest) error {
	err := t.stream.Send(request)
	if errors.Is(err, io.EOF) {
		<-t.ended
		return t.err
	}
	return explain(err)
}

// Await returns once the target has reached a step, which must be its next.
func (t *Transfer) Await(ctx context.Context, want hostv1.TransferResponse_Step, patience time.Duration) error {
	var got hostv1.TransferResponse_Step
	select {
	case got = <-t.steps:
	case <-t.ended:
		select {
		case got = <-t.steps:
		default:
			return t.err
		}
	case <-time.After(patience):
		return fmt.Errorf("the target did not reach %v within %v", want, patience)
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if got != want {
		return fmt.Errorf("the target is at %v instead of %v", got, want)
	}
	return nil
}

// Ask sends a request and awaits its answer.
func (t *Transfer) Ask(ctx context.Context, request *hostv1.TransferRequest, want hostv1.TransferResponse_Step, patience time.Duration) error {
	if err := t.Send(request); err != nil {
		return err
	}
	return t.Await(ctx, want, patience)
}

// explain leaves only a status's words, so that its code is not taken for this host's.
func explain(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("the target: %.1024s", status.Convert(err).Message())
}
