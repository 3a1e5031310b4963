package image

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/distribution/reference"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/image/registry"
	"github.com/vmpool/vmpool/internal/image/rootfs"
)

// errGone says that an image left the cache between two steps of a pull.
var errGone = errors.New("the image was removed from the cache during the pull")

// Present says whether Pull would answer from the cache without asking a registry.
func (s *Store) Present(spec *podv1.Image) bool {
	if spec.GetDownload() {
		return s.holds(downloadID(spec.Reference))
	}
	name, err := Normalise(spec.GetReference())
	if err != nil || spec.GetPullPolicy() == podv1.PullPolicy_PULL_POLICY_ALWAYS {
		return false
	}
	_, found := s.index.Load().find(name, spec.GetCredentials())
	return found
}

// Pull returns an image as its pull policy says, and pins it for owner until Release.
//
// A cached image that took credentials is given only to a caller whose own credentials the
// registry has accepted for it.
func (s *Store) Pull(ctx context.Context, owner string, spec *podv1.Image) (*Image, error) {
	return s.PullShared(ctx, owner, spec, nil)
}

// PullShared is Pull with peers, which may be nil, to ask before the registry.
//
// A peer's word is taken only for a public image, and only where a cached one would do. In every
// other case the registry must first name the image to the caller, and a peer saves the download.
func (s *Store) PullShared(ctx context.Context, owner string, spec *podv1.Image, peers Peers) (image *Image, err error) {
	defer func() { s.metrics.countPull(ctx, image, err) }()
	if spec.GetDownload() {
		return s.pullURL(ctx, owner, spec)
	}
	name, err := parse(spec.GetReference())
	if err != nil {
		return nil, err
	}
	defer s.await(name.String())()

	if spec.GetPullPolicy() != podv1.PullPolicy_PULL_POLICY_ALWAYS {
		if id, found := s.index.Load().find(name.String(), spec.GetCredentials()); found {
			if image, err := s.pin(owner, name.String(), id); !errors.Is(err, errGone) {
				return image, err
			}
		}
	}
	if spec.GetPullPolicy() == podv1.PullPolicy_PULL_POLICY_NEVER {
		return nil, fmt.Errorf("image %q %w", spec.GetReference(), ErrNeverPull)
	}

	leave, err := s.shares.enter(ctx, owner)
	if err != nil {
		return nil, fmt.Errorf("pull %s: %w", name, err)
	}
	defer leave()

	// Only callers with the same credentials share a registry's answer.
	key := name.String()
	for _, credential := range spec.GetCredentials() {
		key += " " + s.index.Load().fingerprint(credential)
	}
	// A name that is cached, but closed to the caller, is for the registry to open.
	trustPeers := peers != nil && spec.GetPullPolicy() != podv1.PullPolicy_PULL_POLICY_ALWAYS && !s.holds(s.index.Load().idOf(name.String()))
	if trustPeers {
		key += " peers"
	}
	for attempt := 1; ; attempt++ {
		result, _, err := s.fetches.do(ctx, key, func(ctx context.Context) (fetched, error) {
			defer s.pulling.begin(name.String())()
			if trustPeers {
				return s.fetchPublicFirst(ctx, name, spec.GetCredentials(), peers)
			}
			return s.fetch(ctx, name, spec.GetCredentials(), peers)
		})
		if err == nil {
			if image, err = s.pin(owner, name.String(), result.id); err == nil {
				image.Downloaded = result.downloaded
				return image, nil
			}
		}
		if !errors.Is(err, errGone) || attempt == 2 {
			return nil, fmt.Errorf("pull %s: %w", name, err)
		}
	}
}

// await keeps the image of a name or ID from being collected until the result is called.
func (s *Store) await(name string) (done func()) {
	s.changing.Lock()
	defer s.changing.Unlock()
	s.awaited[name]++
	return func() {
		s.changing.Lock()
		defer s.changing.Unlock()
		if s.awaited[name]--; s.awaited[name] == 0 {
			delete(s.awaited, name)
		}
	}
}

type fetched struct {
	id         string
	downloaded bool
}

// fetchPublicFirst does without the registry if a peer has the image as a public one.
func (s *Store) fetchPublicFirst(ctx context.Context, name reference.Named, credentials []*podv1.RegistryCredential, peers Peers) (fetched, error) {
	id, declined := s.askPeers(ctx, peers, name, (*snapshotv1.ImageDescription).GetPublic)
	if id != "" {
		return fetched{id: id, downloaded: true}, s.grant(name, id, nil)
	}
	if !declined {
		// They had nothing to offer, and are not waited for twice.
		peers = nil
	}
	return s.fetch(ctx, name, credentials, peers)
}

// fetch caches an image from the first source that can deliver it.
func (s *Store) fetch(ctx context.Context, name reference.Named, credentials []*podv1.RegistryCredential, peers Peers) (fetched, error) {
	var failures error
	for source, err := range s.registry.Sources(ctx, name, credentials) {
		if err == nil {
			var result fetched
			if result, err = s.fetchFrom(ctx, name, source, peers); err == nil {
				if failures != nil {
					s.config.Logger.Warn("image pulled after failed attempts", "image", name.String(), "failures", failures)
				}
				return result, nil
			}
		}
		if failures != nil {
			err = fmt.Errorf("%w; %w", failures, err)
		}
		failures = err
		if errors.Is(err, rootfs.ErrEscapes) || errors.Is(err, rootfs.ErrTooLarge) {
			break
		}
	}
	return fetched{}, failures
}

// fetchFrom downloads an image unless it is cached, and records the access that source proves.
func (s *Store) fetchFrom(ctx context.Context, name reference.Named, source *registry.Source, peers Peers) (fetched, error) {
	result := fetched{id: name.Name() + "@" + source.Digest}
	defer s.await(result.id)()
	if !s.holds(result.id) {
		result.downloaded = true
		defer s.downloading.begin(name.String())()
		// This takes no build slot and is no part of a build, since a peer may be waiting for either.
		if peers != nil {
			s.askPeers(ctx, peers, name, func(offered *snapshotv1.ImageDescription) bool { return offered.GetId() == result.id })
		}
	}
	for !s.holds(result.id) {
		_, joined, err := s.builds.do(ctx, result.id, func(ctx context.Context) (struct{}, error) {
			return struct{}{}, s.build(ctx, result.id, func() (int64, error) { return s.downloadLayers(ctx, result.id, source) })
		})
		// Another caller's download may have failed for its credentials or its mirror.
		if err != nil && (!joined || ctx.Err() != nil) {
			return result, err
		}
	}
	return result, s.grant(name, result.id, source.Credential)
}

func (s *Store) grant(name reference.Named, id string, credential *podv1.RegistryCredential) error {
	s.changing.Lock()
	defer s.changing.Unlock()
	edited := s.index.Load().clone()
	if _, found := edited.Images[id]; !found {
		return errGone
	}
	edited.grant(name.String(), id, credential)
	return s.commit(edited)
}

func (s *Store) holds(id string) bool {
	_, found := s.index.Load().Images[id]
	return found
}

func (s *Store) pin(owner, name, id string) (*Image, error) {
	s.changing.Lock()
	defer s.changing.Unlock()
	current := s.index.Load()
	record, found := current.Images[id]
	if !found {
		return nil, errGone
	}
	if err := s.pinDisk(owner, record.Disk); err != nil {
		return nil, err
	}
	return &Image{
		Name:       name,
		ID:         id,
		DiskPath:   s.diskPath(record.Disk),
		Filesystem: rootfs.Filesystem,
		DiskDigest: record.Disk,
		Size:       current.Disks[record.Disk].Size,
		Config: &guestv1.ImageConfig{
			Entrypoint: slices.Clone(record.Config.Entrypoint),
			Command:    slices.Clone(record.Config.Command),
			Env:        slices.Clone(record.Config.Env),
			User:       record.Config.User,
			WorkingDir: record.Config.WorkingDir,
			StopSignal: record.Config.StopSignal,
			Volumes:    slices.Clone(record.Config.Volumes),
		},
	}, nil
}
