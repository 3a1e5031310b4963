package peer

import (
	"context"
	"crypto/tls"
	"fmt"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"

	peerv1 "github.com/vmpool/vmpool/api/peer/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/snapshot"
)

const (
	connectTimeout = 3 * time.Second
	// windowBytes is the most that one stream can have in flight or waiting in our memory.
	windowBytes = 4 << 20
	// maxResponseBytes has room for a chunk and its digest.
	maxResponseBytes = snapshot.MaxCompressedChunkSize + 1024
)

// A remote is one peer under one grant. It has a connection of its own, so that bulk data holds up
// no other call, and makes it on first use.
type remote struct {
	host  string
	grant *snapshotv1.Grant
	conn  *grpc.ClientConn

	mutex sync.Mutex
	idle  []*stream
}

func newRemote(address *snapshotv1.PeerAddress, config *tls.Config, grant *snapshotv1.Grant) (*remote, error) {
	conn, err := grpc.NewClient("passthrough:///"+address.GetAddress(),
		grpc.WithTransportCredentials(credentials.NewTLS(config)),
		grpc.WithNoProxy(),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: 2 * time.Second},
			MinConnectTimeout: connectTimeout,
		}),
		// Pings tell a peer that is still pulling an image from one that has died.
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 10 * time.Second, Timeout: 10 * time.Second}),
		grpc.WithInitialWindowSize(windowBytes),
		grpc.WithInitialConnWindowSize(2*windowBytes),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxResponseBytes)),
	)
	if err != nil {
		return nil, fmt.Errorf("host %s: %w", address.GetHost(), err)
	}
	return &remote{host: address.GetHost(), grant: grant, conn: conn}, nil
}

func (r *remote) String() string { return "host " + r.host }

// close ends the streams too.
func (r *remote) close() { _ = r.conn.Close() }

// resolve returns the manifest that the peer takes the grant's subject for.
func (r *remote) resolve(ctx context.Context) (root snapshot.Digest, err error) {
	err = r.withStream(ctx, func(s *stream) error {
		root = s.resolved
		return nil
	})
	return root, err
}

func (r *remote) Manifest(ctx context.Context, digest snapshot.Digest) (encoded []byte, err error) {
	err = r.withStream(ctx, func(s *stream) (err error) {
		encoded, err = s.manifest(digest)
		return err
	})
	if err == nil && len(encoded) == 0 {
		err = ErrNotFound
	}
	return encoded, err
}

func (r *remote) Chunks(ctx context.Context, _ snapshot.Digest, chunks []snapshot.Digest, yield func(snapshot.Digest, []byte) error) error {
	for batch := range slices.Chunk(chunks, maxBatch) {
		if err := r.withStream(ctx, func(s *stream) error { return s.chunks(batch, yield) }); err != nil {
			return err
		}
	}
	return nil
}

// withStream lends use a stream of its own. One that has lain idle may have been ended by the peer
// meanwhile, so if it fails without a word, the next is tried.
func (r *remote) withStream(ctx context.Context, use func(*stream) error) error {
	for s := r.takeIdle(); s != nil; s = r.takeIdle() {
		before := s.answers
		if err := r.lend(ctx, s, use); err == nil || s.answers > before || ctx.Err() != nil {
			return err
		}
	}
	s, err := openStream(ctx, peerv1.NewPeerClient(r.conn), r.grant)
	if err != nil {
		return err
	}
	return r.lend(ctx, s, use)
}

func (r *remote) lend(ctx context.Context, s *stream, use func(*stream) error) error {
	unbind := s.bind(ctx)
	err := use(s)
	if !unbind() || err != nil {
		s.close()
		return err
	}
	r.mutex.Lock()
	defer r.mutex.Unlock()
	r.idle = append(r.idle, s)
	return nil
}

func (r *remote) takeIdle() *stream {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if len(r.idle) == 0 {
		return nil
	}
	s := r.idle[0]
	r.idle = r.idle[1:]
	return s
}
