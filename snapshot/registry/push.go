package registry

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/snapshot"
)

const (
	parallelPushes  = 2
	parallelUploads = 2
	// maxPlans bounds the remembered layouts, each of which takes 36 bytes a chunk.
	maxPlans = 64
)

// Pusher puts the snapshots of one store into registries.
type Pusher struct {
	store     *snapshot.Store
	packBytes int
	turns     *semaphore.Weighted
	pushes    *prometheus.CounterVec
	bytes     *prometheus.CounterVec

	mutex sync.Mutex
	// plans, oldest first, spare a bundle, template or image from being read again for each snapshot.
	plans []plan
}

type plan struct {
	key      [keyBytes]byte
	manifest snapshot.Digest
	packs    []*snapshotv1.ArtifactIndex_Pack
}

// NewPusher returns a pusher. The registerer may be nil.
func NewPusher(store *snapshot.Store, registerer prometheus.Registerer) *Pusher {
	metrics := promauto.With(registerer)
	return &Pusher{
		store: store, packBytes: packBytes, turns: semaphore.NewWeighted(parallelPushes),
		pushes: metrics.NewCounterVec(prometheus.CounterOpts{
			Name: "vmpool_registry_pushes_total",
			Help: "Pushes of snapshots to a registry, by result: ok or failed.",
		}, []string{"result"}),
		bytes: metrics.NewCounterVec(prometheus.CounterOpts{
			Name: "vmpool_registry_push_bytes_total",
			Help: "Bytes of pushed snapshots, by outcome: uploaded, or present if the registry had them.",
		}, []string{"outcome"}),
	}
}

// Push stores a manifest's closure under the artifact's tag, and returns the repository with the
// artifact's digest. It uploads only the blobs that the registry lacks, so it can be repeated, and
// the tag appears only when all are there.
func (p *Pusher) Push(ctx context.Context, manifest snapshot.Digest, artifact *snapshotv1.Artifact) (string, error) {
	reference, err := p.push(ctx, manifest, artifact)
	if err != nil {
		p.pushes.WithLabelValues("failed").Inc()
		return "", fmt.Errorf("push to %s: %w", artifact.GetReference(), err)
	}
	p.pushes.WithLabelValues("ok").Inc()
	return reference, nil
}

func (p *Pusher) push(ctx context.Context, root snapshot.Digest, artifact *snapshotv1.Artifact) (string, error) {
	if err := checkKey(artifact.GetKey()); err != nil {
		return "", err
	}
	repository, err := openRepository(artifact, stallTimeout)
	if err != nil {
		return "", err
	}
	defer repository.close()
	tag, ok := repository.reference.(name.Tag)
	if !ok {
		return "", errors.New("a push needs a tag, not a digest")
	}
	lease := p.store.Begin()
	defer lease.Close()
	if err := lease.Hold(root); err != nil {
		return "", err
	}
	if err := p.turns.Acquire(ctx, 1); err != nil {
		return "", err
	}
	defer p.turns.Release(1)

	var manifest ociManifest
	err = repository.withLogins(func(login authn.Authenticator) error {
		// A registry that is down or turns us away says so here, before the snapshot is read.
		downloader, err := repository.login(ctx, login)
		if err == nil {
			_, _, err = downloader.manifest(ctx, tag)
		}
		if err != nil && !errors.Is(err, ErrNotFound) {
			return err
		}
		manifest, err = p.upload(ctx, root, artifact.GetKey(), tag, remote.WithTransport(repository.transport), remote.WithAuth(login))
		return err
	})
	if err != nil {
		return "", err
	}
	return tag.Context().Digest(hashOf(manifest).String()).String(), nil
}

func (p *Pusher) upload(ctx context.Context, root snapshot.Digest, key []byte, tag name.Tag, options ...remote.Option) (ociManifest, error) {
	pusher, err := remote.NewPusher(append(options, remote.WithUserAgent(userAgent))...)
	if err != nil {
		return nil, err
	}
	config, layers, err := p.layOut(ctx, root, key)
	if err != nil {
		return nil, err
	}
	uploads, uploading := errgroup.WithContext(ctx)
	uploads.SetLimit(parallelUploads)
	for _, b := range append(layers, config) {
		uploads.Go(func() error { return p.uploadBlob(uploading, pusher, tag.Context(), b) })
	}
	if err := uploads.Wait(); err != nil {
		// A chunk that was mended since may be compressed otherwise, and then a plan is wrong for good.
		p.forget(key)
		return nil, err
	}
	descriptors := make([]v1.Descriptor, len(layers))
	for i, layer := range layers {
		descriptors[i] = layer.descriptor
	}
	manifest, err := encodeOCIManifest(tag.TagStr(), config.descriptor, descriptors)
	if err != nil {
		return nil, err
	}
	return manifest, pusher.Put(ctx, tag, manifest)
}

func (p *Pusher) uploadBlob(ctx context.Context, pusher *remote.Pusher, repository name.Repository, b *blob) error {
	if err := pusher.Upload(ctx, repository, b); err != nil {
		return err
	}
	outcome := "present"
	if b.opened.Load() {
		outcome = "uploaded"
	}
	p.bytes.WithLabelValues(outcome).Add(float64(b.descriptor.Size))
	return nil
}

// layOut returns the blobs of an artifact.
func (p *Pusher) layOut(ctx context.Context, root snapshot.Digest, key []byte) (config *blob, layers []*blob, err error) {
	closure, err := p.store.Closure(root)
	if err != nil {
		return nil, nil, err
	}
	contents := &snapshotv1.ArtifactContents{Manifest: root[:]}
	for _, manifest := range closure {
		index, packs, err := p.layOutPart(ctx, manifest, key, manifest != root)
		if err != nil {
			return nil, nil, err
		}
		sum := snapshot.Sum(index)
		contents.Parts = append(contents.Parts, &snapshotv1.ArtifactContents_Part{Manifest: manifest[:], IndexBlob: sum[:], IndexBytes: int64(len(index))})
		layers = append(append(layers, smallBlob(indexType, index)), packs...)
	}
	encoded, err := encodeConfig(key, contents)
	if err != nil {
		return nil, nil, err
	}
	return smallBlob(configType, encoded), layers, nil
}

func (p *Pusher) layOutPart(ctx context.Context, manifest snapshot.Digest, key []byte, shared bool) (index []byte, blobs []*blob, err error) {
	encoded, err := p.store.ManifestBytes(manifest)
	if err != nil {
		return nil, nil, err
	}
	sealer, err := partSealer(key, manifest)
	if err != nil {
		return nil, nil, err
	}
	packer := packer{store: p.store, sealer: sealer}
	packs := p.recall(key, manifest)
	if packs == nil {
		parsed, err := snapshot.ParseManifest(encoded)
		if err != nil {
			return nil, nil, err
		}
		if packs, err = packer.plan(ctx, snapshot.Chunks(parsed), p.packBytes); err != nil {
			return nil, nil, err
		}
		if shared && packs != nil {
			p.remember(plan{[keyBytes]byte(key), manifest, packs})
		}
	}
	for _, pack := range packs {
		blobs = append(blobs, packer.blobOf(pack))
	}
	index, err = sealer.sealMessage(&snapshotv1.ArtifactIndex{Manifest: encoded, Packs: packs})
	return index, blobs, err
}

func smallBlob(mediaType types.MediaType, content []byte) *blob {
	return &blob{
		descriptor: v1.Descriptor{MediaType: mediaType, Digest: hashOf(content), Size: int64(len(content))},
		open:       func() io.Reader { return bytes.NewReader(content) },
	}
}

func (p *Pusher) recall(key []byte, manifest snapshot.Digest) []*snapshotv1.ArtifactIndex_Pack {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	for _, known := range p.plans {
		if known.key == [keyBytes]byte(key) && known.manifest == manifest {
			return known.packs
		}
	}
	return nil
}

func (p *Pusher) remember(made plan) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	if p.plans = append(p.plans, made); len(p.plans) > maxPlans {
		p.plans = slices.Delete(p.plans, 0, 1)
	}
}

func (p *Pusher) forget(key []byte) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.plans = slices.DeleteFunc(p.plans, func(known plan) bool { return known.key == [keyBytes]byte(key) })
}
