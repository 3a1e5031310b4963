package share

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"time"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/image"
	"github.com/vmpool/vmpool/snapshot"
	"github.com/vmpool/vmpool/snapshot/peer"
)

const (
	// imageWait is how long a peer may take to finish its own pull.
	imageWait = 10 * time.Minute
	// templateWait covers a peer's boot and the transfer.
	templateWait = 30 * time.Second
	// patience is how long a peer may send nothing of what it has.
	patience = 10 * time.Second
	// minBytesPerSecond is the slowest that a disk may arrive. A registry is likely to do better.
	minBytesPerSecond = 2 << 20
	// shunTime keeps a dead or slow peer from costing every pod that wait again.
	shunTime = 30 * time.Second
)

var (
	errDeclined = errors.New("its offer does not suit")
	errShunned  = errors.New("it failed a moment ago")
)

// ownFailure is an error that a peer is not to blame for.
type ownFailure struct{ error }

// ask gives use a transfer from each peer in turn, until it succeeds. A peer has wait to answer.
func (s *Sharer) ask(ctx context.Context, kind string, source *snapshotv1.Source, wait time.Duration, use func(*peer.Transfer) error) error {
	defer s.turns.ask(source.GetSubject())()
	failures := errors.New("no peer gave the " + kind)
	for _, address := range source.GetPeers() {
		err := errShunned
		if !s.isShunned(address.GetHost()) {
			err = s.askOne(ctx, &snapshotv1.Source{Subject: source.GetSubject(), Grant: source.GetGrant(), Peers: []*snapshotv1.PeerAddress{address}}, wait, use)
		}
		if errors.Is(ctx.Err(), context.Canceled) {
			return ctx.Err()
		}
		result := resultOf(err)
		s.requests.WithLabelValues(kind, result).Inc()
		if err == nil {
			return nil
		}
		if result == "failed" {
			s.config.Logger.Warn("a peer did not deliver", "peer", address.GetHost(), "subject", source.GetSubject().String(), "error", err)
			if _, own := errors.AsType[ownFailure](err); !own {
				s.shun(address.GetHost())
			}
		}
		if failures = fmt.Errorf("%w; host %s: %w", failures, address.GetHost(), err); ctx.Err() != nil {
			break
		}
	}
	return failures
}

func (s *Sharer) askOne(ctx context.Context, source *snapshotv1.Source, wait time.Duration, use func(*peer.Transfer) error) error {
	ctx, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	transfer, err := s.config.Peers.Open(ctx, source)
	if err != nil {
		return err
	}
	defer transfer.Close()
	return use(transfer)
}

func resultOf(err error) string {
	switch {
	case err == nil:
		return "fetched"
	case errors.Is(err, errDeclined):
		return "declined"
	case errors.Is(err, errShunned):
		return "skipped"
	case errors.Is(err, peer.ErrNotFound):
		return "absent"
	}
	return "failed"
}

func (s *Sharer) isShunned(host string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return time.Now().Before(s.shunned[host])
}

func (s *Sharer) shun(host string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := time.Now()
	maps.DeleteFunc(s.shunned, func(_ string, until time.Time) bool { return now.After(until) })
	s.shunned[host] = now.Add(shunTime)
}

func (s *Sharer) fetchTemplate(ctx context.Context, lease *snapshot.Lease, source *snapshotv1.Source) (manifest snapshot.Digest, err error) {
	ctx, cancel := context.WithTimeout(ctx, templateWait)
	defer cancel()
	err = s.ask(ctx, "template", source, templateWait, func(transfer *peer.Transfer) error {
		manifest = transfer.Manifest
		_, err := lease.Fetch(ctx, manifest, transfer.Remotes, snapshot.FetchOptions{Patience: patience})
		return err
	})
	return manifest, err
}

func (s *Sharer) imagePeers(source *snapshotv1.Source) image.Peers {
	return func(ctx context.Context, want func(image.PeerOffer) bool, take func(context.Context, image.PeerOffer) error) bool {
		err := s.ask(ctx, "image", source, imageWait, func(transfer *peer.Transfer) error {
			offer, disk, err := readOffer(ctx, transfer)
			if err != nil {
				return err
			}
			if !want(offer) {
				return errDeclined
			}
			lease := s.config.Store.Begin()
			defer lease.Close()
			limited, cancel := context.WithTimeout(ctx, patience+time.Duration(offer.DiskBytes/minBytesPerSecond)*time.Second)
			defer cancel()
			if _, err := lease.Fetch(limited, disk, transfer.Remotes, snapshot.FetchOptions{Patience: patience}); err != nil {
				return err
			}
			if err := take(ctx, offer); err != nil {
				return ownFailure{err}
			}
			return nil
		})
		return err == nil
	}
}

// readOffer learns what a peer has, and its disk's manifest, without fetching any of the image.
func readOffer(ctx context.Context, transfer *peer.Transfer) (offer image.PeerOffer, disk snapshot.Digest, err error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	described, err := readManifest(ctx, transfer.Remotes[0], transfer.Manifest)
	if err != nil {
		return offer, disk, err
	}
	if described.GetImage() == nil || len(described.GetRequires()) != 1 {
		return offer, disk, errors.New("its manifest does not describe an image")
	}
	offer = image.PeerOffer{Description: described.GetImage(), Disk: described.GetRequires()[0]}
	if disk, err = snapshot.ParseDigest(offer.Disk.GetManifest()); err != nil {
		return offer, disk, err
	}
	content, err := readManifest(ctx, transfer.Remotes[0], disk)
	if err != nil {
		return offer, disk, err
	}
	if len(content.GetFiles()) != 1 || len(content.GetRequires()) != 0 {
		return offer, disk, errors.New("its image is not one disk")
	}
	offer.DiskBytes = content.GetFiles()[0].GetSize()
	return offer, disk, nil
}

func readManifest(ctx context.Context, from snapshot.Remote, digest snapshot.Digest) (*snapshotv1.Manifest, error) {
	encoded, err := from.Manifest(ctx, digest)
	if err != nil {
		return nil, err
	}
	if snapshot.Sum(encoded) != digest {
		return nil, fmt.Errorf("its manifest %s does not match that digest", digest)
	}
	return snapshot.ParseManifest(encoded)
}
