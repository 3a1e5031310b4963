package peer

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"slices"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"google.golang.org/protobuf/proto"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/snapshot"
	"github.com/vmpool/vmpool/snapshot/registry"
)

// maxPeers bounds a transfer's connections, and with them its memory.
const maxPeers = 8

// ClientConfig says how a host reaches its peers.
type ClientConfig struct {
	// TLS returns a configuration that shows this host's certificate and accepts only the named host's.
	TLS        func(host string) *tls.Config
	Registerer prometheus.Registerer
}

// Client reads from the places that a Source names.
type Client struct {
	tls      func(host string) *tls.Config
	received *prometheus.CounterVec
	failures *prometheus.CounterVec
}

// NewClient returns a client, which keeps no connection between transfers.
func NewClient(config ClientConfig) *Client {
	metrics := promauto.With(config.Registerer)
	return &Client{
		tls: config.TLS,
		received: metrics.NewCounterVec(prometheus.CounterOpts{
			Name: "vmpool_transfer_received_bytes_total",
			Help: "Bytes of manifests and compressed chunks received, by source: peer or registry.",
		}, []string{"source"}),
		failures: metrics.NewCounterVec(prometheus.CounterOpts{
			Name: "vmpool_transfer_failed_requests_total",
			Help: "Requests for manifests and chunks that failed, by source: peer or registry.",
		}, []string{"source"}),
	}
}

// Fetch makes a source's subject whole in the lease's store, and returns its manifest.
func (c *Client) Fetch(ctx context.Context, lease *snapshot.Lease, source *snapshotv1.Source, options snapshot.FetchOptions) (snapshot.Digest, snapshot.FetchStats, error) {
	transfer, err := c.Open(ctx, source)
	if err != nil {
		return snapshot.Digest{}, snapshot.FetchStats{}, err
	}
	defer transfer.Close()
	options.Fallback = slices.Concat(options.Fallback, transfer.Fallback)
	stats, err := lease.Fetch(ctx, transfer.Manifest, transfer.Remotes, options)
	return transfer.Manifest, stats, err
}

// Transfer is an opened Source: the arguments of [snapshot.Lease.Fetch].
type Transfer struct {
	Manifest snapshot.Digest
	// Remotes are the peers, and Fallback is the registry, if there is one.
	Remotes, Fallback []snapshot.Remote

	closers []func()
}

// Close ends the transfer's connections.
func (t *Transfer) Close() {
	for _, end := range t.closers {
		end()
	}
}

// Open finds the manifest of a source's subject. If the subject names it, nobody is called yet. For
// an image or a template the peers are asked in turn, and one that is making it may take as long as
// ctx allows. If none has it, the error is [ErrNotFound]. With no subject, it is the artifact's.
func (c *Client) Open(ctx context.Context, source *snapshotv1.Source) (*Transfer, error) {
	t := &Transfer{}
	if err := c.open(ctx, t, source); err != nil {
		t.Close()
		return nil, err
	}
	return t, nil
}

func (c *Client) open(ctx context.Context, t *Transfer, source *snapshotv1.Source) error {
	peers, err := c.peersOf(t, source)
	if err != nil {
		return err
	}
	var artifact *registry.Remote
	if source.GetArtifact() != nil {
		if artifact, err = registry.NewRemote(source.GetArtifact()); err != nil {
			return err
		}
		t.closers = append(t.closers, artifact.Close)
		t.Fallback = append(t.Fallback, c.measure("registry", artifact))
	}
	switch kind := source.GetSubject().GetKind().(type) {
	case *snapshotv1.Subject_Manifest:
		t.Manifest, err = snapshot.ParseDigest(kind.Manifest)
	case nil:
		if artifact == nil {
			return errors.New("the source has neither a subject nor an artifact")
		}
		t.Manifest, err = artifact.Root(ctx)
	default:
		t.Manifest, peers, err = resolve(ctx, peers)
	}
	for _, peer := range peers {
		t.Remotes = append(t.Remotes, c.measure("peer", peer))
	}
	return err
}

func (c *Client) peersOf(t *Transfer, source *snapshotv1.Source) ([]*remote, error) {
	addresses := source.GetPeers()
	if len(addresses) == 0 {
		return nil, nil
	}
	// A peer resolves the grant's subject, so a mix-up would pass one image off as another.
	claims := &snapshotv1.GrantClaims{}
	if err := proto.Unmarshal(source.GetGrant().GetClaims(), claims); err != nil || !proto.Equal(claims.GetSubject(), source.GetSubject()) {
		return nil, errors.New("the source names peers, but has no grant for its subject")
	}
	var peers []*remote
	for _, address := range addresses[:min(len(addresses), maxPeers)] {
		peer, err := newRemote(address, c.tls(address.GetHost()), source.GetGrant())
		if err != nil {
			return nil, err
		}
		peers, t.closers = append(peers, peer), append(t.closers, peer.close)
	}
	return peers, nil
}

// resolve returns the first answer, and the peers but those that failed to give one.
func resolve(ctx context.Context, peers []*remote) (snapshot.Digest, []*remote, error) {
	if len(peers) == 0 {
		return snapshot.Digest{}, nil, fmt.Errorf("the source names no peer: %w", ErrNotFound)
	}
	var failures []error
	for i, peer := range peers {
		root, err := peer.resolve(ctx)
		if err == nil {
			return root, peers[i:], nil
		}
		if failures = append(failures, fmt.Errorf("%s: %w", peer, err)); ctx.Err() != nil {
			break
		}
	}
	return snapshot.Digest{}, nil, errors.Join(failures...)
}

type namedRemote interface {
	snapshot.Remote
	fmt.Stringer
}

// measured counts what a remote sends, and its failures.
type measured struct {
	namedRemote
	received, failures prometheus.Counter
}

func (c *Client) measure(kind string, remote namedRemote) snapshot.Remote {
	return measured{remote, c.received.WithLabelValues(kind), c.failures.WithLabelValues(kind)}
}

func (m measured) Manifest(ctx context.Context, digest snapshot.Digest) ([]byte, error) {
	encoded, err := m.namedRemote.Manifest(ctx, digest)
	m.received.Add(float64(len(encoded)))
	return encoded, m.note(ctx, err)
}

func (m measured) Chunks(ctx context.Context, manifest snapshot.Digest, chunks []snapshot.Digest, yield func(snapshot.Digest, []byte) error) error {
	return m.note(ctx, m.namedRemote.Chunks(ctx, manifest, chunks, func(digest snapshot.Digest, compressed []byte) error {
		m.received.Add(float64(len(compressed)))
		return yield(digest, compressed)
	}))
}

// note passes over a request that was called off because another remote was quicker.
func (m measured) note(ctx context.Context, err error) error {
	if err != nil && !errors.Is(context.Cause(ctx), context.Canceled) {
		m.failures.Inc()
	}
	return err
}
