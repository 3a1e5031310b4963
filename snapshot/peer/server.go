package peer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	grpcpeer "google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	peerv1 "github.com/vmpool/vmpool/api/peer/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/snapshot"
)

// ServiceName is that of the gRPC service, which is for hosts to call.
const ServiceName = "vmpool.peer.v1.Peer"

// ErrNotFound means that a host does not have a subject.
var ErrNotFound = errors.New("the host does not have it")

const (
	// A stream holds one chunk in memory at a time, so these bound the server's memory.
	maxStreams          = 256
	maxStreamsPerCaller = 128
	// maxBatch is the most chunks that one request may name.
	maxBatch = 4096
	// pieceBytes keeps a message within gRPC's largest pooled buffer.
	pieceBytes = 512 << 10
	// idleTimeout frees what a caller holds once it neither asks nor reads. It may open a new stream.
	idleTimeout = 2 * time.Minute
)

// ServerConfig is what a host serves to its peers.
type ServerConfig struct {
	Store *snapshot.Store
	Trust Trust
	// Resolve returns the manifest of an image or a template, or an error that is ErrNotFound. It
	// may wait for one that is being made. The lease lasts as long as the caller reads.
	Resolve    func(context.Context, *snapshot.Lease, *snapshotv1.Subject) (snapshot.Digest, error)
	Registerer prometheus.Registerer
	Logger     *slog.Logger
}

type server struct {
	peerv1.UnimplementedPeerServer
	config      ServerConfig
	idleTimeout time.Duration
	now         func() time.Time
	streams     *prometheus.CounterVec
	sent        prometheus.Counter

	mutex  sync.Mutex
	total  int
	byHost map[string]int
}

// Register adds the service to a gRPC server, whose TLS must ask for the client's certificate.
func Register(registrar grpc.ServiceRegistrar, config ServerConfig) {
	peerv1.RegisterPeerServer(registrar, newServer(config))
}

func newServer(config ServerConfig) *server {
	config.Logger = cmp.Or(config.Logger, slog.Default())
	metrics := promauto.With(config.Registerer)
	return &server{
		config: config, idleTimeout: idleTimeout, now: time.Now, byHost: map[string]int{},
		streams: metrics.NewCounterVec(prometheus.CounterOpts{
			Name: "vmpool_peer_reads_total",
			Help: "Reads that other hosts began, by result: served, denied, not_found, busy or failed.",
		}, []string{"result"}),
		sent: metrics.NewCounter(prometheus.CounterOpts{
			Name: "vmpool_peer_sent_bytes_total",
			Help: "Bytes of manifests and compressed chunks sent to other hosts.",
		}),
	}
}

// Read leaves the stream to a goroutine, because a blocked Send or Recv ends only when the handler returns.
func (s *server) Read(stream peerv1.Peer_ReadServer) error {
	caller, err := s.callerOf(stream.Context())
	if err != nil {
		return s.refuse("denied", codes.PermissionDenied, err)
	}
	if !s.admit(caller) {
		return s.refuse("busy", codes.ResourceExhausted, errors.New("the host is serving too many reads"))
	}
	session := &session{server: s, stream: stream, caller: caller, idle: time.NewTimer(s.idleTimeout)}
	done := make(chan error, 1)
	go func() {
		defer s.leave(caller)
		done <- session.run(stream.Context())
	}()
	select {
	case err := <-done:
		return err
	case <-session.idle.C:
		return status.Errorf(codes.Aborted, "the stream was idle for %s", s.idleTimeout)
	}
}

func (s *server) refuse(result string, code codes.Code, err error) error {
	s.streams.WithLabelValues(result).Inc()
	return status.Error(code, err.Error())
}

func (s *server) callerOf(ctx context.Context) (string, error) {
	if caller, ok := grpcpeer.FromContext(ctx); ok {
		if info, ok := caller.AuthInfo.(credentials.TLSInfo); ok && len(info.State.PeerCertificates) > 0 {
			return s.config.Trust.HostName(info.State.PeerCertificates[0])
		}
	}
	return "", errors.New("the caller showed no certificate")
}

// admit refuses rather than queues: callers that each held one host while waiting for another would deadlock.
func (s *server) admit(caller string) bool {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.total >= maxStreams || s.byHost[caller] >= maxStreamsPerCaller {
		return false
	}
	s.total++
	s.byHost[caller]++
	return true
}

func (s *server) leave(caller string) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.total--
	if s.byHost[caller]--; s.byHost[caller] == 0 {
		delete(s.byHost, caller)
	}
}

// A session is one stream, which serves one grant.
type session struct {
	*server
	stream peerv1.Peer_ReadServer
	caller string
	// idle runs only while the session waits for its caller.
	idle *time.Timer
}

func (s *session) run(ctx context.Context) error {
	first, err := s.receive()
	if err != nil {
		return err
	}
	claims, err := checkGrant(s.config.Trust, first.GetGrant(), s.caller, s.now())
	if err != nil {
		s.config.Logger.Warn("refused a peer's read", "peer", s.caller, "error", err)
		return s.refuse("denied", codes.PermissionDenied, err)
	}
	lease := s.config.Store.Begin()
	defer lease.Close()
	root, err := s.resolve(ctx, lease, claims.GetSubject())
	var scope *scope
	if err == nil {
		scope, err = scopeOf(s.config.Store, root)
	}
	switch {
	case errors.Is(err, ErrNotFound), errors.Is(err, snapshot.ErrNotFound):
		return s.refuse("not_found", codes.NotFound, err)
	case err != nil:
		return s.refuse("failed", codes.Unknown, err)
	}
	s.streams.WithLabelValues("served").Inc()
	if err := s.send(&peerv1.ReadResponse{Kind: &peerv1.ReadResponse_Resolved{Resolved: root[:]}}, 0); err != nil {
		return err
	}
	for {
		request, err := s.receive()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := checkExpiry(claims, s.now()); err != nil {
			return status.Error(codes.PermissionDenied, err.Error())
		}
		if err := s.answer(scope, request); err != nil {
			return err
		}
	}
}

func (s *session) resolve(ctx context.Context, lease *snapshot.Lease, subject *snapshotv1.Subject) (root snapshot.Digest, err error) {
	switch _, direct := subject.GetKind().(*snapshotv1.Subject_Manifest); {
	case direct:
		root, err = snapshot.ParseDigest(subject.GetManifest())
	case s.config.Resolve == nil || subject.GetKind() == nil:
		err = ErrNotFound
	default:
		root, err = s.config.Resolve(ctx, lease, subject)
	}
	if err != nil {
		return snapshot.Digest{}, err
	}
	return root, lease.Hold(root)
}

func (s *session) answer(scope *scope, request *peerv1.ReadRequest) error {
	var err error
	switch kind := request.GetKind().(type) {
	case *peerv1.ReadRequest_Manifest:
		err = s.sendManifest(scope, kind.Manifest)
	case *peerv1.ReadRequest_Chunks:
		err = s.sendChunks(scope, kind.Chunks.GetDigests())
	default:
		err = status.Error(codes.InvalidArgument, "the request names neither a manifest nor chunks")
	}
	if err != nil {
		return err
	}
	return s.send(&peerv1.ReadResponse{Kind: &peerv1.ReadResponse_Done_{Done: &peerv1.ReadResponse_Done{}}}, 0)
}

func (s *session) sendManifest(scope *scope, raw []byte) error {
	digest, err := toDigest(raw)
	if err != nil {
		return status.Error(codes.InvalidArgument, err.Error())
	}
	if !slices.Contains(scope.manifests, digest) {
		return nil
	}
	encoded, err := s.config.Store.ManifestBytes(digest)
	if err != nil {
		s.config.Logger.Warn("cannot serve a manifest", "manifest", digest, "error", err)
	}
	for piece := range slices.Chunk(encoded, pieceBytes) {
		if err := s.send(&peerv1.ReadResponse{Kind: &peerv1.ReadResponse_Piece{Piece: piece}}, len(piece)); err != nil {
			return err
		}
	}
	return nil
}

func (s *session) sendChunks(scope *scope, wanted [][]byte) error {
	if len(wanted) > maxBatch {
		return status.Errorf(codes.InvalidArgument, "the request names %d chunks, and the limit is %d", len(wanted), maxBatch)
	}
	for _, raw := range wanted {
		digest, err := toDigest(raw)
		if err != nil {
			return status.Error(codes.InvalidArgument, err.Error())
		}
		if !scope.hasChunk(digest) {
			continue
		}
		// A damaged copy still serves its other chunks, and the caller asks elsewhere for the rest.
		content, err := s.config.Store.CompressedChunk(digest)
		if err != nil {
			s.config.Logger.Debug("cannot serve a chunk", "chunk", digest, "error", err)
			continue
		}
		if err := s.send(&peerv1.ReadResponse{Kind: &peerv1.ReadResponse_Chunk{Chunk: &peerv1.Chunk{Digest: raw, Content: content}}}, len(content)); err != nil {
			return err
		}
	}
	return nil
}

func (s *session) receive() (*peerv1.ReadRequest, error) {
	s.idle.Reset(s.idleTimeout)
	defer s.idle.Stop()
	return s.stream.Recv()
}

func (s *session) send(response *peerv1.ReadResponse, payload int) error {
	s.idle.Reset(s.idleTimeout)
	defer s.idle.Stop()
	s.sent.Add(float64(payload))
	return s.stream.Send(response)
}

func toDigest(raw []byte) (snapshot.Digest, error) {
	if len(raw) != len(snapshot.Digest{}) {
		return snapshot.Digest{}, fmt.Errorf("a digest has %d bytes, not %d", len(snapshot.Digest{}), len(raw))
	}
	return snapshot.Digest(raw), nil
}
