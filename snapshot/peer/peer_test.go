package peer

import (
	"context"
	"io"
	"io/fs"
	"log"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	ociregistry "github.com/google/go-containerregistry/pkg/registry"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/status"

	peerv1 "github.com/vmpool/vmpool/api/peer/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/snapshot"
	"github.com/vmpool/vmpool/snapshot/registry"
)

const (
	podKind, imageKind = snapshotv1.Kind_KIND_POD, snapshotv1.Kind_KIND_IMAGE
	// threeChunks of noise are two full ones and a small one.
	threeChunks = 2 << 20
)

var memory, disk = noise(1, threeChunks), noise(2, 64<<10)

func TestServiceName(t *testing.T) {
	assert.Equal(t, peerv1.Peer_ServiceDesc.ServiceName, ServiceName)
}

func TestFetchesOnlyWhatIsMissing(t *testing.T) {
	p := newPool(t)
	a, b := p.host("a"), p.host("b")
	image := a.put(imageKind, disk)
	pod := a.put(podKind, memory, image)
	b.put(imageKind, disk)

	got, stats, err := b.fetch(p.source(manifestSubject(pod), b, a), snapshot.FetchOptions{})
	require.NoError(t, err)
	assert.Equal(t, pod, got)
	b.requireContent(pod, memory)
	assert.EqualValues(t, len(a.chunksOf(pod)), stats.Chunks)
	assert.EqualValues(t, stats.Bytes, count(t, b.client.received.WithLabelValues("peer")))
	assert.EqualValues(t, stats.Bytes, count(t, a.server.sent))
	a.awaitStreams(0)
}

// flipBit damages a chunk's file, whatever the store's layout.
func (h *host) flipBit(chunk snapshot.Digest) {
	flipped := false
	require.NoError(h.t, filepath.WalkDir(h.dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(entry.Name(), chunk.String()[20:]) {
			return err
		}
		content, err := os.ReadFile(path)
		require.NoError(h.t, err)
		content[len(content)/2] ^= 1
		flipped = true
		require.NoError(h.t, os.Remove(path))
		return os.WriteFile(path, content, 0o600)
	}))
	require.True(h.t, flipped)
}

func TestDamagedAndDeadPeersTogetherGiveAWholeCopy(t *testing.T) {
	p := newPool(t)
	dead, empty, a, b, reader := p.host("dead"), p.host("empty"), p.host("a"), p.host("b"), p.host("reader")
	dead.stop()
	pod := a.put(podKind, memory)
	b.put(podKind, memory)
	a.flipBit(a.chunksOf(pod)[0])
	b.flipBit(b.chunksOf(pod)[1])

	_, _, err := reader.fetch(p.source(manifestSubject(pod), reader, dead, empty, a, b), snapshot.FetchOptions{})
	require.NoError(t, err)
	reader.requireContent(pod, memory)
}

func TestServesNothingOutsideTheGrant(t *testing.T) {
	p := newPool(t)
	a, b := p.host("a"), p.host("b")
	image := a.put(imageKind, disk)
	granted, other := a.put(podKind, noise(3, 8<<10), image), a.put(podKind, noise(4, 8<<10), image)
	remote := b.open(p.source(manifestSubject(granted), b, a)).Remotes[0]

	_, err := remote.Manifest(t.Context(), image)
	assert.NoError(t, err)
	_, err = remote.Manifest(t.Context(), other)
	assert.ErrorIs(t, err, ErrNotFound)
	allowed := slices.Concat(a.chunksOf(granted), a.chunksOf(image))
	got, err := served(t.Context(), remote, slices.Concat(a.chunksOf(other), allowed))
	require.NoError(t, err)
	assert.Equal(t, allowed, got)
}

func TestAGrantIsOfUseOnlyToItsGrantee(t *testing.T) {
	p := newPool(t)
	a, b, c := p.host("a"), p.host("b"), p.host("c")
	_, _, err := c.fetch(p.source(manifestSubject(a.put(podKind, disk)), b, a), snapshot.FetchOptions{})
	assert.ErrorContains(t, err, `host a: the grant is for host "b", not "c"`)
	_, isStatus := status.FromError(err)
	assert.False(t, isStatus, "a peer's status would pass for the caller's own")
	assert.EqualValues(t, 1, count(t, a.server.streams.WithLabelValues("denied")))
	assert.Zero(t, count(t, a.server.sent))
}

func TestAPeerMustBeTheNamedHost(t *testing.T) {
	p := newPool(t)
	a, b := p.host("a"), p.host("b")
	source := p.source(manifestSubject(a.put(podKind, disk)), b, a)
	source.Peers[0].Host = "c"
	_, _, err := b.fetch(source, snapshot.FetchOptions{})
	assert.ErrorContains(t, err, "the peer is host")
}

func TestAGrantEndsOnAnOpenStream(t *testing.T) {
	p := newPool(t)
	var ahead atomic.Int64
	a := p.host("a", func(s *server) { s.now = func() time.Time { return time.Now().Add(time.Duration(ahead.Load())) } })
	b, pod := p.host("b"), a.put(podKind, disk)
	remote := b.open(p.source(manifestSubject(pod), b, a)).Remotes[0]
	_, err := remote.Manifest(t.Context(), pod)
	require.NoError(t, err)
	ahead.Store(int64(2 * time.Hour))
	got, err := served(t.Context(), remote, a.chunksOf(pod))
	assert.ErrorContains(t, err, "the grant expired")
	assert.Empty(t, got)
}

func TestAnImageIsResolvedAndHeldWhileItIsRead(t *testing.T) {
	p := newPool(t)
	asked, pulled := make(chan string, 8), make(chan struct{})
	var image snapshot.Digest
	a := p.host("a", func(s *server) {
		s.config.Resolve = func(_ context.Context, _ *snapshot.Lease, subject *snapshotv1.Subject) (snapshot.Digest, error) {
			asked <- subject.GetImage()
			<-pulled
			return image, nil
		}
	})
	without, b := p.host("without"), p.host("b")
	image = a.put(imageKind, disk)
	go func() {
		assert.Equal(t, "example.test/a:1", <-asked)
		close(pulled)
	}()
	transfer := b.open(p.source(imageSubject("example.test/a:1"), b, without, a))
	assert.Equal(t, image, transfer.Manifest)
	require.Len(t, transfer.Remotes, 1)

	require.NoError(t, a.store.Unpin(image.String()))
	require.NoError(t, a.store.Collect(t.Context()))
	lease := b.store.Begin()
	defer lease.Close()
	_, err := lease.Fetch(t.Context(), image, transfer.Remotes, snapshot.FetchOptions{})
	require.NoError(t, err)
	b.requireContent(image, disk)

	transfer.Close()
	a.awaitStreams(0)
	require.NoError(t, a.store.Collect(t.Context()))
	assert.ErrorIs(t, a.store.Check(image), snapshot.ErrNotFound)
}

func TestBadSources(t *testing.T) {
	p := newPool(t)
	a, b := p.host("a"), p.host("b")
	mixedUp := p.source(imageSubject("example.test/a:1"), b, a)
	mixedUp.Subject = imageSubject("example.test/b:1")
	for want, source := range map[string]*snapshotv1.Source{
		"neither a subject nor an artifact": nil,
		"no grant for its subject":          mixedUp,
		"names no peer":                     {Subject: imageSubject("example.test/a:1")},
		"host a: the host does not have it": p.source(imageSubject("example.test/a:1"), b, a),
		"sha256":                            {Subject: &snapshotv1.Subject{Kind: &snapshotv1.Subject_Manifest{Manifest: "latest"}}},
	} {
		_, err := b.client.Open(t.Context(), source)
		assert.ErrorContains(t, err, want)
	}
	_, err := b.client.Open(t.Context(), p.source(imageSubject("example.test/a:1"), b, a))
	assert.ErrorIs(t, err, ErrNotFound)
}

func TestAnIdleStreamIsEndedAndOpenedAgain(t *testing.T) {
	p := newPool(t)
	a, b := p.host("a", func(s *server) { s.idleTimeout = 500 * time.Millisecond }), p.host("b")
	pod := a.put(podKind, disk)
	remote := b.open(p.source(manifestSubject(pod), b, a)).Remotes[0]
	_, err := remote.Manifest(t.Context(), pod)
	require.NoError(t, err)
	a.awaitStreams(0)
	got, err := served(t.Context(), remote, a.chunksOf(pod))
	require.NoError(t, err)
	assert.Equal(t, a.chunksOf(pod), got)
}

func TestOneCallerCannotTakeEveryStream(t *testing.T) {
	p := newPool(t)
	a, b, c := p.host("a"), p.host("b"), p.host("c")
	subject := manifestSubject(a.put(podKind, disk))
	for range maxStreamsPerCaller {
		require.True(t, a.server.admit("b"))
		defer a.server.leave("b")
	}
	_, _, err := b.fetch(p.source(subject, b, a), snapshot.FetchOptions{})
	assert.ErrorContains(t, err, "too many reads")
	_, _, err = c.fetch(p.source(subject, c, a), snapshot.FetchOptions{})
	assert.NoError(t, err)
}

// scripted answers a grant, and then every request with the same message until the caller leaves.
// With no message it says nothing.
type scripted struct {
	peerv1.UnimplementedPeerServer
	answer *peerv1.ReadResponse
}

func (s scripted) Read(stream peerv1.Peer_ReadServer) error {
	err := stream.Send(&peerv1.ReadResponse{Kind: &peerv1.ReadResponse_Resolved{Resolved: make([]byte, 32)}})
	for err == nil && s.answer != nil {
		err = stream.Send(s.answer)
	}
	<-stream.Context().Done()
	return err
}

func (p *pool) scriptedHost(answer *peerv1.ReadResponse) *host {
	return p.hostServing("odd", func(*host) peerv1.PeerServer { return scripted{answer: answer} })
}

func TestAStalledPeerIsGivenUp(t *testing.T) {
	p := newPool(t)
	stalled, a, b := p.scriptedHost(nil), p.host("a"), p.host("b")
	pod := a.put(podKind, memory)
	_, _, err := b.fetch(p.source(manifestSubject(pod), b, stalled), snapshot.FetchOptions{Patience: 50 * time.Millisecond})
	assert.ErrorIs(t, err, snapshot.ErrUnavailable)
	assert.EqualValues(t, 1, count(t, b.client.failures.WithLabelValues("peer")))

	_, _, err = b.fetch(p.source(manifestSubject(pod), b, stalled, a), snapshot.FetchOptions{Patience: time.Hour})
	require.NoError(t, err)
	b.requireContent(pod, memory)
}

func TestWhatAPeerSendsIsBounded(t *testing.T) {
	p := newPool(t)
	b, wanted := p.host("b"), snapshot.Sum([]byte("wanted"))
	chunk := func(digest []byte, size int) *peerv1.ReadResponse {
		return &peerv1.ReadResponse{Kind: &peerv1.ReadResponse_Chunk{Chunk: &peerv1.Chunk{Digest: digest, Content: make([]byte, size)}}}
	}
	for name, test := range map[string]struct {
		answer *peerv1.ReadResponse
		want   string
	}{
		"the same chunk for ever": {chunk(wanted[:], 1), "not asked for"},
		"another chunk":           {chunk(make([]byte, 32), 1), "not asked for"},
		"a short digest":          {chunk(wanted[:3], 1), "not asked for"},
		"a huge chunk":            {chunk(wanted[:], 2*snapshot.MaxCompressedChunkSize), "larger than max"},
		"empty messages":          {&peerv1.ReadResponse{}, "not asked for"},
	} {
		remote := b.open(p.source(manifestSubject(wanted), b, p.scriptedHost(test.answer))).Remotes[0]
		_, err := served(t.Context(), remote, []snapshot.Digest{wanted})
		assert.ErrorContains(t, err, test.want, name)
		_, err = remote.Manifest(t.Context(), wanted)
		assert.Error(t, err, name)
	}
}

func TestTheRegistryGivesWhatNoPeerHas(t *testing.T) {
	p := newPool(t)
	a, b, c := p.host("a"), p.host("b"), p.host("c")
	pod := a.put(podKind, memory)
	server := httptest.NewServer(ociregistry.New(ociregistry.Logger(log.New(io.Discard, "", 0))))
	defer server.Close()
	artifact := &snapshotv1.Artifact{Reference: server.Listener.Addr().String() + "/snapshots:one", Key: noise(5, 32)}
	_, err := registry.NewPusher(a.store, nil).Push(t.Context(), pod, artifact)
	require.NoError(t, err)
	last := a.chunksOf(pod)[2]
	lost, err := a.store.CompressedChunk(last)
	require.NoError(t, err)
	a.flipBit(last)

	source := p.source(manifestSubject(pod), b, a)
	source.Artifact = artifact
	_, _, err = b.fetch(source, snapshot.FetchOptions{})
	require.NoError(t, err)
	b.requireContent(pod, memory)
	assert.EqualValues(t, len(lost), count(t, b.client.received.WithLabelValues("registry")))

	got, _, err := c.fetch(&snapshotv1.Source{Artifact: artifact}, snapshot.FetchOptions{})
	require.NoError(t, err)
	assert.Equal(t, pod, got)
	c.requireContent(pod, memory)
}
