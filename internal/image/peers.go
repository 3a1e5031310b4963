package image

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"runtime"
	"time"

	"github.com/distribution/reference"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/snapshot"
)

// startGrace is how long a peer may be ahead of this host's own order to pull an image.
const startGrace = 2 * time.Second

// ErrNotCached means that the store neither has an image nor is about to.
var ErrNotCached = errors.New("the image is not cached")

// Peers asks other hosts for one image reference, until one has an offer that want accepts and take
// succeeds with. While take runs, the offer's disk is held in the snapshot store.
type Peers func(ctx context.Context, want func(PeerOffer) bool, take func(context.Context, PeerOffer) error) (taken bool)

// PeerOffer is what a peer has under an image's name.
type PeerOffer struct {
	Description *snapshotv1.ImageDescription
	Disk        *snapshotv1.Dependency
	DiskBytes   int64
}

// askPeers caches an image from a peer, as yet with access for nobody, and returns its ID. If there
// is none, declined says whether any peer had an offer that was not wanted.
func (s *Store) askPeers(ctx context.Context, peers Peers, name reference.Named, wanted func(*snapshotv1.ImageDescription) bool) (id string, declined bool) {
	want := func(offer PeerOffer) bool {
		// A disk is somewhat larger than its files.
		fits := offer.DiskBytes/2 <= s.config.MaxImageBytes && offer.Description.GetArchitecture() == runtime.GOARCH
		accepted := fits && mayBeIDOf(offer.Description.GetId(), name) && wanted(offer.Description)
		declined = declined || !accepted
		return accepted
	}
	peers(ctx, want, func(ctx context.Context, offer PeerOffer) error {
		if err := s.adopt(ctx, offer); err != nil {
			return err
		}
		id = offer.Description.GetId()
		return nil
	})
	return id, declined
}

func mayBeIDOf(id string, name reference.Named) bool {
	if _, exact := name.(reference.Digested); exact {
		return id == name.String()
	}
	parsed, err := parse(id)
	_, digested := parsed.(reference.Digested)
	return err == nil && digested && parsed.String() == id && parsed.Name() == name.Name()
}

func (s *Store) adopt(ctx context.Context, offer PeerOffer) error {
	record := imageRecord{Disk: offer.Disk.GetId()}
	if err := json.Unmarshal(offer.Description.GetConfig(), &record.Config); err != nil {
		return fmt.Errorf("parse the image's configuration: %w", err)
	}
	if err := record.Config.check(); err != nil {
		return err
	}
	defer s.await(record.Disk)()
	if err := s.importDisk(ctx, offer.Disk); err != nil {
		return err
	}
	s.changing.Lock()
	defer s.changing.Unlock()
	id, edited := offer.Description.GetId(), s.index.Load().clone()
	if s.holds(id) {
		return nil
	}
	if !s.hasDisk(record.Disk) {
		return errGone
	}
	edited.Images[id] = record
	edited.touch(record.Disk, s.now())
	s.config.Logger.Info("image taken from a peer", "image", id)
	return s.commit(edited)
}

// Describe returns a manifest that offers a cached image to a peer, and holds it in the lease. It
// waits for a pull that is in progress or starts within moments.
func (s *Store) Describe(ctx context.Context, lease *snapshot.Lease, name string) (snapshot.Digest, error) {
	defer s.await(name)()
	if err := s.awaitPull(ctx, name); err != nil {
		return snapshot.Digest{}, err
	}
	current := s.index.Load()
	id := current.idOf(name)
	record, found := current.Images[id]
	if !found {
		return snapshot.Digest{}, ErrNotCached
	}
	config, err := json.Marshal(record.Config)
	if err != nil {
		return snapshot.Digest{}, err
	}
	disk, err := s.export(ctx, lease, record.Disk)
	if err != nil {
		return snapshot.Digest{}, err
	}
	return lease.Commit(&snapshotv1.Manifest{
		Kind:     snapshotv1.Kind_KIND_IMAGE,
		Requires: []*snapshotv1.Dependency{disk},
		Image:    &snapshotv1.ImageDescription{Id: id, Architecture: runtime.GOARCH, Public: record.Public, Config: config},
	})
}

// awaitPull returns once no better answer for a name is to be expected. A cached image is not held
// back for long by a registry that is only being asked whether the tag has moved.
func (s *Store) awaitPull(ctx context.Context, name string) error {
	grace, begun := time.After(s.startGrace), false
	for {
		pulling, pullsChanged := s.pulling.watch(name)
		downloading, downloadsChanged := s.downloading.watch(name)
		cached := s.holds(s.index.Load().idOf(name))
		begun = begun || pulling
		if cached && !downloading && (!pulling || grace == nil) || !pulling && (begun || grace == nil) {
			return nil
		}
		select {
		case <-pullsChanged:
		case <-downloadsChanged:
		case <-grace:
			grace = nil
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}
