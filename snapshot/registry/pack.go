package registry

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"sync/atomic"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/types"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/snapshot"
)

// packBytes is the size at which a pack is closed. A broken upload repeats at most one.
const packBytes = 64 << 20

// A packer lays the chunks of one manifest out in blobs.
type packer struct {
	store  *snapshot.Store
	sealer *sealer
}

func (p packer) sealedChunk(digest snapshot.Digest) ([]byte, error) {
	compressed, err := p.store.CompressedChunk(digest)
	if err != nil {
		return nil, fmt.Errorf("read this host's copy: %w", err)
	}
	return p.sealer.seal(digest[:], compressed), nil
}

// plan seals every chunk once to learn the packs' digests, which say whether they need uploading.
func (p packer) plan(ctx context.Context, chunks []snapshot.Digest, limit int) ([]*snapshotv1.ArtifactIndex_Pack, error) {
	var packs []*snapshotv1.ArtifactIndex_Pack
	for len(chunks) > 0 {
		pack, hash := &snapshotv1.ArtifactIndex_Pack{}, sha256.New()
		for size := 0; len(chunks) > 0 && size < limit; chunks = chunks[1:] {
			if err := ctx.Err(); err != nil {
				return nil, err
			}
			sealed, err := p.sealedChunk(chunks[0])
			if err != nil {
				return nil, err
			}
			hash.Write(sealed)
			size += len(sealed)
			pack.Chunks, pack.Sizes = append(pack.Chunks, chunks[0][:]...), append(pack.Sizes, uint32(len(sealed)))
		}
		pack.Blob = hash.Sum(nil)
		packs = append(packs, pack)
	}
	return packs, nil
}

func (p packer) blobOf(pack *snapshotv1.ArtifactIndex_Pack) *blob {
	descriptor := v1.Descriptor{MediaType: packType, Digest: toHash(pack.GetBlob())}
	for _, size := range pack.GetSizes() {
		descriptor.Size += int64(size)
	}
	return &blob{descriptor: descriptor, open: func() io.Reader { return &packReader{packer: p, chunks: pack.GetChunks()} }}
}

// A packReader seals chunks as they are read, so a pack is never in memory or on disk.
type packReader struct {
	packer
	chunks, pending []byte
}

func (r *packReader) Read(into []byte) (n int, err error) {
	if len(r.pending) == 0 {
		if len(r.chunks) == 0 {
			return 0, io.EOF
		}
		if r.pending, err = r.sealedChunk(snapshot.Digest(r.chunks)); err != nil {
			return 0, err
		}
		r.chunks = r.chunks[digestBytes:]
	}
	n = copy(into, r.pending)
	r.pending = r.pending[n:]
	return n, nil
}

// A blob is a v1.Layer that is opened only if the registry lacks it.
type blob struct {
	descriptor v1.Descriptor
	open       func() io.Reader
	opened     atomic.Bool
}

func (b *blob) Digest() (v1.Hash, error)             { return b.descriptor.Digest, nil }
func (b *blob) DiffID() (v1.Hash, error)             { return b.descriptor.Digest, nil }
func (b *blob) Size() (int64, error)                 { return b.descriptor.Size, nil }
func (b *blob) MediaType() (types.MediaType, error)  { return b.descriptor.MediaType, nil }
func (b *blob) Uncompressed() (io.ReadCloser, error) { return b.Compressed() }

func (b *blob) Compressed() (io.ReadCloser, error) {
	b.opened.Store(true)
	return io.NopCloser(b.open()), nil
}
