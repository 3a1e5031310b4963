package peer

import (
	"context"
	"crypto/tls"
	"io"
	"log/slog"
	"math/rand/v2"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	dto "github.com/prometheus/client_model/go"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"

	peerv1 "github.com/vmpool/vmpool/api/peer/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/pki"
	"github.com/vmpool/vmpool/snapshot"
)

const (
	poolName       = "blue"
	patience, tick = 20 * time.Second, 5 * time.Millisecond
)

type pool struct {
	t         *testing.T
	authority *pki.Authority
	trust     pki.Trust
}

func newPool(t *testing.T) *pool {
	authority, err := pki.NewAuthority(poolName)
	require.NoError(t, err)
	return &pool{t: t, authority: authority, trust: pki.Trust{CA: authority.Certificate(), Pool: poolName}}
}

func (p *pool) sign(signer pki.Identity, subject *snapshotv1.Subject, grantee string, expires time.Time) *snapshotv1.Grant {
	certificate, err := p.authority.Own(signer)()
	require.NoError(p.t, err)
	grant, err := Sign(certificate, subject, grantee, expires)
	require.NoError(p.t, err)
	return grant
}

// source lets a host read a subject from the others.
func (p *pool) source(subject *snapshotv1.Subject, reader *host, from ...*host) *snapshotv1.Source {
	source := &snapshotv1.Source{Subject: subject, Grant: p.sign(pki.Controller(poolName), subject, reader.name, time.Now().Add(time.Hour))}
	for _, other := range from {
		source.Peers = append(source.Peers, &snapshotv1.PeerAddress{Host: other.name, Address: other.address})
	}
	return source
}

type host struct {
	t                  *testing.T
	name, address, dir string
	store              *snapshot.Store
	server             *server
	client             *Client
	stop               func()
}

func (p *pool) host(name string, changes ...func(*server)) *host {
	h := p.hostServing(name, func(h *host) peerv1.PeerServer {
		h.server = newServer(ServerConfig{Store: h.store, Trust: p.trust, Logger: slog.New(slog.DiscardHandler)})
		for _, change := range changes {
			change(h.server)
		}
		return h.server
	})
	// The store is closed only once its readers have let go.
	p.t.Cleanup(func() {
		h.stop()
		h.awaitStreams(0)
	})
	return h
}

func (p *pool) hostServing(name string, service func(*host) peerv1.PeerServer) *host {
	h := &host{t: p.t, name: name, dir: p.t.TempDir()}
	var err error
	h.store, err = snapshot.Open(h.dir, snapshot.Options{})
	require.NoError(p.t, err)
	p.t.Cleanup(func() { require.NoError(p.t, h.store.Close()) })
	own := p.authority.Own(pki.Host(poolName, name))
	h.client = NewClient(ClientConfig{TLS: func(other string) *tls.Config {
		return pki.ClientConfig(own, pki.Is(p.trust.CA, pki.Host(poolName, other)))
	}})
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(p.t, err)
	server := grpc.NewServer(p.trust.HostServerOptions(own, ServiceName)...)
	peerv1.RegisterPeerServer(server, service(h))
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(listener) })
	h.address, h.stop = listener.Addr().String(), func() {
		server.Stop()
		serving.Wait()
	}
	p.t.Cleanup(h.stop)
	return h
}

func (h *host) awaitStreams(n int) {
	require.Eventually(h.t, func() bool {
		h.server.mutex.Lock()
		defer h.server.mutex.Unlock()
		return h.server.total == n
	}, patience, tick)
}

func noise(seed byte, size int) []byte {
	content := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(content)
	return content
}

// put stores a manifest with one file, and pins it under its digest.
func (h *host) put(kind snapshotv1.Kind, content []byte, image ...snapshot.Digest) snapshot.Digest {
	lease := h.store.Begin()
	defer lease.Close()
	file, err := lease.PutBytes(h.t.Context(), "data", content)
	require.NoError(h.t, err)
	manifest := &snapshotv1.Manifest{Kind: kind, Files: []*snapshotv1.File{file}}
	for _, digest := range image {
		manifest.Requires = append(manifest.Requires, &snapshotv1.Dependency{Kind: snapshotv1.Kind_KIND_IMAGE, Id: digest.String(), Manifest: digest.String()})
	}
	digest, err := lease.Commit(manifest)
	require.NoError(h.t, err)
	require.NoError(h.t, h.store.Pin(digest.String(), digest, nil))
	return digest
}

func (h *host) chunksOf(digest snapshot.Digest) []snapshot.Digest {
	manifest, err := h.store.Manifest(digest)
	require.NoError(h.t, err)
	return snapshot.Chunks(manifest)
}

func (h *host) fetch(source *snapshotv1.Source, options snapshot.FetchOptions) (snapshot.Digest, snapshot.FetchStats, error) {
	lease := h.store.Begin()
	h.t.Cleanup(lease.Close)
	return h.client.Fetch(h.t.Context(), lease, source, options)
}

func (h *host) open(source *snapshotv1.Source) *Transfer {
	transfer, err := h.client.Open(h.t.Context(), source)
	require.NoError(h.t, err)
	h.t.Cleanup(transfer.Close)
	return transfer
}

// requireContent compares digests, since a failure would print megabytes.
func (h *host) requireContent(digest snapshot.Digest, want []byte) {
	file, err := h.store.OpenFile(digest, "data")
	require.NoError(h.t, err)
	got, err := io.ReadAll(file)
	require.NoError(h.t, err)
	require.Equal(h.t, snapshot.Sum(want), snapshot.Sum(got))
}

func served(ctx context.Context, remote snapshot.Remote, chunks []snapshot.Digest) (got []snapshot.Digest, err error) {
	err = remote.Chunks(ctx, snapshot.Digest{}, chunks, func(digest snapshot.Digest, _ []byte) error {
		got = append(got, digest)
		return nil
	})
	return got, err
}

func manifestSubject(digest snapshot.Digest) *snapshotv1.Subject {
	return &snapshotv1.Subject{Kind: &snapshotv1.Subject_Manifest{Manifest: digest.String()}}
}

func imageSubject(reference string) *snapshotv1.Subject {
	return &snapshotv1.Subject{Kind: &snapshotv1.Subject_Image{Image: reference}}
}

func count(t *testing.T, counter prometheus.Counter) float64 {
	var metric dto.Metric
	require.NoError(t, counter.Write(&metric))
	return metric.GetCounter().GetValue()
}
