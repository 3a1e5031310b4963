package peer

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	peerv1 "github.com/vmpool/vmpool/api/peer/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/snapshot"
)

// A stream is one call of Read. It carries one request at a time, and is of no use after an error.
type stream struct {
	call     peerv1.Peer_ReadClient
	ctx      context.Context
	cancel   context.CancelCauseFunc
	resolved snapshot.Digest
	// answers counts the messages received.
	answers int
}

// openStream shows the grant and waits for its subject's manifest. The stream outlives ctx.
func openStream(ctx context.Context, client peerv1.PeerClient, grant *snapshotv1.Grant) (*stream, error) {
	s := &stream{}
	s.ctx, s.cancel = context.WithCancelCause(context.Background())
	defer s.bind(ctx)()
	if err := s.begin(client, grant); err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

func (s *stream) begin(client peerv1.PeerClient, grant *snapshotv1.Grant) (err error) {
	if s.call, err = client.Read(s.ctx); err != nil {
		return s.explain(err)
	}
	if err := s.send(&peerv1.ReadRequest{Kind: &peerv1.ReadRequest_Grant{Grant: grant}}); err != nil {
		return err
	}
	response, err := s.receive()
	if err != nil {
		return err
	}
	s.resolved, err = toDigest(response.GetResolved())
	return err
}

func (s *stream) close() { s.cancel(nil) }

// bind ends the stream if ctx ends before the result is called.
func (s *stream) bind(ctx context.Context) func() bool {
	return context.AfterFunc(ctx, func() { s.cancel(context.Cause(ctx)) })
}

func (s *stream) send(request *peerv1.ReadRequest) error {
	// After io.EOF it is Recv that says why the stream ended.
	if err := s.call.Send(request); err != nil && !errors.Is(err, io.EOF) {
		return s.explain(err)
	}
	return nil
}

func (s *stream) receive() (*peerv1.ReadResponse, error) {
	response, err := s.call.Recv()
	if err != nil {
		return nil, s.explain(err)
	}
	s.answers++
	return response, nil
}

// A callError is a gRPC status, which reads as its message alone.
type callError struct {
	code    codes.Code
	message string
}

func (e callError) Error() string { return e.message }

func (e callError) Is(target error) bool { return target == ErrNotFound && e.code == codes.NotFound }

// explain hides the status, lest it be passed on as that of the caller's own RPC.
func (s *stream) explain(err error) error {
	if cause := context.Cause(s.ctx); cause != nil {
		return cause
	}
	answer := status.Convert(err)
	return callError{answer.Code(), fmt.Sprintf("%.500s", answer.Message())}
}

// ask passes on each answer to a request, up to its end.
func (s *stream) ask(request *peerv1.ReadRequest, use func(*peerv1.ReadResponse) error) error {
	if err := s.send(request); err != nil {
		return err
	}
	for {
		response, err := s.receive()
		if err != nil || response.GetDone() != nil {
			return err
		}
		if err := use(response); err != nil {
			return err
		}
	}
}

// manifest returns nothing if the peer has none of that digest.
func (s *stream) manifest(digest snapshot.Digest) (encoded []byte, err error) {
	err = s.ask(&peerv1.ReadRequest{Kind: &peerv1.ReadRequest_Manifest{Manifest: digest[:]}}, func(response *peerv1.ReadResponse) error {
		piece := response.GetPiece()
		if len(piece) == 0 || len(encoded)+len(piece) > snapshot.MaxManifestSize {
			return errors.New("it sent something that is no manifest")
		}
		encoded = append(encoded, piece...)
		return nil
	})
	return encoded, err
}

// chunks accepts only what was asked for, once and in order, so a peer cannot keep it busy for ever.
func (s *stream) chunks(wanted []snapshot.Digest, yield func(snapshot.Digest, []byte) error) error {
	request := &peerv1.Digests{}
	for _, digest := range wanted {
		request.Digests = append(request.Digests, digest[:])
	}
	return s.ask(&peerv1.ReadRequest{Kind: &peerv1.ReadRequest_Chunks{Chunks: request}}, func(response *peerv1.ReadResponse) error {
		digest, err := toDigest(response.GetChunk().GetDigest())
		at := slices.Index(wanted, digest)
		if err != nil || at < 0 {
			return errors.New("it sent something that was not asked for")
		}
		wanted = wanted[at+1:]
		return yield(digest, response.GetChunk().GetContent())
	})
}
