package registry

import (
	"context"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"golang.org/x/sync/semaphore"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/snapshot"
)

const (
	digestBytes    = len(snapshot.Digest{})
	maxSealedChunk = snapshot.MaxCompressedChunkSize + sealOverhead
	// maxGapBytes of unwanted chunks are cheaper to download than another request is to make.
	maxGapBytes = 64 << 10
)

// Remote reads one artifact, and downloads only what it is asked for. It is a [snapshot.Remote].
type Remote struct {
	repository *repository
	key        []byte

	// loading guards the rest. It is no mutex, so that a caller can give up waiting.
	loading    *semaphore.Weighted
	downloader *downloader
	contents   *snapshotv1.ArtifactContents
	parts      map[snapshot.Digest]*part
}

// NewRemote checks an artifact's description. The registry is first called when something is read.
func NewRemote(artifact *snapshotv1.Artifact) (*Remote, error) {
	return newRemote(artifact, stallTimeout)
}

func newRemote(artifact *snapshotv1.Artifact, stall time.Duration) (*Remote, error) {
	if err := checkKey(artifact.GetKey()); err != nil {
		return nil, err
	}
	repository, err := openRepository(artifact, stall)
	if err != nil {
		return nil, err
	}
	return &Remote{repository: repository, key: artifact.GetKey(), loading: semaphore.NewWeighted(1), parts: map[snapshot.Digest]*part{}}, nil
}

// Close ends the connections.
func (r *Remote) Close() { r.repository.close() }

func (r *Remote) String() string { return "artifact " + r.repository.reference.String() }

// Root returns the manifest of the snapshot that the artifact holds.
func (r *Remote) Root(ctx context.Context) (snapshot.Digest, error) {
	if err := r.loading.Acquire(ctx, 1); err != nil {
		return snapshot.Digest{}, err
	}
	defer r.loading.Release(1)
	if err := r.loadContents(ctx); err != nil {
		return snapshot.Digest{}, fmt.Errorf("%s: %w", r, err)
	}
	return snapshot.Digest(r.contents.GetManifest()), nil
}

// Manifest returns the snapshot's manifest, or one that it requires.
func (r *Remote) Manifest(ctx context.Context, digest snapshot.Digest) ([]byte, error) {
	part, err := r.part(ctx, digest)
	if err != nil {
		return nil, err
	}
	return part.manifest, nil
}

// Chunks downloads neighbouring chunks in one request, and holds one in memory at a time. It goes
// on past a damaged one, and reports it at the end.
func (r *Remote) Chunks(ctx context.Context, manifest snapshot.Digest, chunks []snapshot.Digest, yield func(snapshot.Digest, []byte) error) error {
	part, err := r.part(ctx, manifest)
	if err != nil {
		return err
	}
	var damage error
	buffer := make([]byte, maxSealedChunk)
	for _, run := range part.runs(chunks) {
		err := r.readRun(ctx, run, buffer, func(at place, sealed []byte) error {
			compressed, err := part.sealer.open(at.chunk[:], sealed)
			if err != nil {
				damage = fmt.Errorf("blob %s at byte %d: %w", at.pack, at.offset, err)
				return nil
			}
			return yield(at.chunk, compressed)
		})
		if err != nil {
			return err
		}
	}
	return damage
}

func (r *Remote) readRun(ctx context.Context, run []place, buffer []byte, use func(place, []byte) error) error {
	pack, position := run[0].pack, run[0].offset
	body, err := r.downloader.blobFrom(ctx, pack, position, run[len(run)-1].end()-position)
	if err != nil {
		return err
	}
	defer body.Close()
	for _, at := range run {
		_, err := io.CopyN(io.Discard, body, at.offset-position)
		if err == nil {
			_, err = io.ReadFull(body, buffer[:at.size])
		}
		if err != nil {
			return fmt.Errorf("read blob %s at byte %d: %w", pack, at.offset, err)
		}
		if err := use(at, buffer[:at.size]); err != nil {
			return err
		}
		position = at.end()
	}
	return nil
}

func (r *Remote) loadContents(ctx context.Context) error {
	if r.contents != nil {
		return nil
	}
	return r.repository.withLogins(func(login authn.Authenticator) error {
		downloader, err := r.repository.login(ctx, login)
		if err != nil {
			return err
		}
		manifest, _, err := downloader.manifest(ctx, r.repository.reference)
		if err != nil {
			return err
		}
		configBlob, err := parseOCIManifest(manifest)
		if err != nil {
			return err
		}
		config, err := downloader.blob(ctx, configBlob, maxConfigBytes)
		if err != nil {
			return err
		}
		r.downloader = downloader
		r.contents, err = parseConfig(r.key, config)
		return err
	})
}

func (r *Remote) part(ctx context.Context, manifest snapshot.Digest) (*part, error) {
	if err := r.loading.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer r.loading.Release(1)
	if loaded := r.parts[manifest]; loaded != nil {
		return loaded, nil
	}
	if err := r.loadContents(ctx); err != nil {
		return nil, err
	}
	parts := r.contents.GetParts()
	i := slices.IndexFunc(parts, func(p *snapshotv1.ArtifactContents_Part) bool { return slices.Equal(p.GetManifest(), manifest[:]) })
	if i < 0 {
		return nil, fmt.Errorf("it holds the snapshot %s, of which %s is no part", snapshot.Digest(r.contents.GetManifest()), manifest)
	}
	sealed, err := r.downloader.blob(ctx, toHash(parts[i].GetIndexBlob()), min(parts[i].GetIndexBytes(), maxIndexBytes))
	if err != nil {
		return nil, err
	}
	loaded, err := parsePart(r.key, manifest, sealed)
	if err != nil {
		return nil, fmt.Errorf("the index of %s: %w", manifest, err)
	}
	r.parts[manifest] = loaded
	return loaded, nil
}

// A part is one manifest of an artifact, and the places of its chunks.
type part struct {
	sealer   *sealer
	manifest []byte
	places   map[snapshot.Digest]place
}

// A place is where a sealed chunk lies.
type place struct {
	chunk        snapshot.Digest
	pack         v1.Hash
	offset, size int64
}

func (p place) end() int64 { return p.offset + p.size }

func parsePart(key []byte, manifest snapshot.Digest, sealed []byte) (*part, error) {
	sealer, err := partSealer(key, manifest)
	if err != nil {
		return nil, err
	}
	index := &snapshotv1.ArtifactIndex{}
	if err := sealer.openMessage(sealed, index); err != nil {
		return nil, err
	}
	p := &part{sealer: sealer, manifest: index.GetManifest(), places: map[snapshot.Digest]place{}}
	for _, pack := range index.GetPacks() {
		if len(pack.GetChunks()) != len(pack.GetSizes())*digestBytes {
			return nil, fmt.Errorf("%w: a pack's chunks and sizes differ in number", ErrDamaged)
		}
		at := place{pack: toHash(pack.GetBlob())}
		for i, size := range pack.GetSizes() {
			if size <= sealOverhead || size > maxSealedChunk {
				return nil, fmt.Errorf("%w: a chunk has %d bytes", ErrDamaged, size)
			}
			at.chunk, at.offset, at.size = snapshot.Digest(pack.GetChunks()[i*digestBytes:]), at.end(), int64(size)
			p.places[at.chunk] = at
		}
	}
	return p, nil
}

// runs groups those of the chunks that the part has into stretches that one request covers.
func (p *part) runs(chunks []snapshot.Digest) [][]place {
	var runs [][]place
	var previous place
	for _, chunk := range chunks {
		at, ok := p.places[chunk]
		if !ok {
			continue
		}
		if gap := at.offset - previous.end(); at.pack != previous.pack || gap < 0 || gap > maxGapBytes {
			runs = append(runs, nil)
		}
		runs[len(runs)-1], previous = append(runs[len(runs)-1], at), at
	}
	return runs
}
