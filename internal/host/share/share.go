// Package share gets images and templates from other hosts, and offers this host's to them. Peers
// only save work: whatever goes wrong with them, the host pulls or boots as it would have.
package share

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/image"
	"github.com/vmpool/vmpool/snapshot"
	"github.com/vmpool/vmpool/snapshot/peer"
)

// Peers opens transfers from other hosts.
type Peers interface {
	Open(context.Context, *snapshotv1.Source) (*peer.Transfer, error)
}

// Config sets up a Sharer.
type Config struct {
	Store  *snapshot.Store
	Images *image.Store
	Peers  Peers
	// ExportTemplate returns the manifest of this host's template, which it builds if need be.
	ExportTemplate func(context.Context, *snapshot.Lease, *snapshotv1.TemplateShape) (snapshot.Digest, error)
	Logger         *slog.Logger
	Registerer     prometheus.Registerer
}

// Sharer is safe for concurrent use.
type Sharer struct {
	config   Config
	turns    *turns
	requests *prometheus.CounterVec

	mu sync.Mutex
	// shunned gives the time until which a peer is passed over.
	shunned map[string]time.Time
}

// New returns a Sharer.
func New(config Config) *Sharer {
	return &Sharer{
		config:  config,
		turns:   newTurns(),
		shunned: map[string]time.Time{},
		requests: promauto.With(config.Registerer).NewCounterVec(prometheus.CounterOpts{
			Name: "vmpool_share_requests_total", Help: "Requests to a peer for an image or a template, by kind and result.",
		}, []string{"kind", "result"}),
	}
}

// Pull is the image store's, with the peers that the leader has named for the image.
func (s *Sharer) Pull(ctx context.Context, owner string, spec *podv1.Image, shared []*snapshotv1.Source) (*image.Image, error) {
	// The store reports a name that is not valid.
	if name, err := image.Normalise(spec.GetReference()); err == nil {
		for _, source := range shared {
			if source.GetSubject().GetImage() == name {
				return s.config.Images.PullShared(ctx, owner, spec, s.imagePeers(source))
			}
		}
	}
	return s.config.Images.Pull(ctx, owner, spec)
}

// Template returns a function that fetches a pod's template, or nil if the leader named no peer for it.
func (s *Sharer) Template(shared []*snapshotv1.Source) func(context.Context, *snapshot.Lease) (snapshot.Digest, error) {
	for _, source := range shared {
		if source.GetSubject().GetTemplate() != nil {
			return func(ctx context.Context, lease *snapshot.Lease) (snapshot.Digest, error) {
				return s.fetchTemplate(ctx, lease, source)
			}
		}
	}
	return nil
}

// Resolve answers a peer that asks for an image or a template. It waits for one that is being made.
func (s *Sharer) Resolve(ctx context.Context, lease *snapshot.Lease, subject *snapshotv1.Subject) (manifest snapshot.Digest, err error) {
	ctx, done := s.turns.serve(ctx, subject)
	defer done()
	switch {
	case ctx.Err() != nil:
		err = ctx.Err()
	case subject.GetTemplate() != nil:
		manifest, err = s.config.ExportTemplate(ctx, lease, subject.GetTemplate())
	default:
		manifest, err = s.config.Images.Describe(ctx, lease, subject.GetImage())
	}
	switch {
	case err == nil:
		return manifest, nil
	case ctx.Err() != nil:
		return manifest, context.Cause(ctx)
	case !errors.Is(err, image.ErrNotCached):
		s.config.Logger.Warn("cannot give a peer what it asks for", "subject", subject.String(), "error", err)
	}
	// The caller has other ways, and no reason to shun a host that answers at once.
	return manifest, fmt.Errorf("%w: %w", peer.ErrNotFound, err)
}
