package snapshot

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"

	"github.com/klauspost/compress/zstd"
	"golang.org/x/sync/errgroup"
)

const (
	// chunkPages is a page short of 1 MiB, so that even a chunk that does not compress fits gRPC's
	// largest pooled buffer, with its message around it.
	chunkPages = 255
	chunkSize  = chunkPages * PageSize
	// MaxCompressedChunkSize bounds a chunk as it is stored and sent.
	MaxCompressedChunkSize = chunkSize + 1024
)

// buffer holds a chunk, plain or compressed.
type buffer [1 << 20]byte

var buffers = sync.Pool{New: func() any { return new(buffer) }}

func newBuffer() *buffer { return buffers.Get().(*buffer) }
func (b *buffer) free()  { buffers.Put(b) }

// workers is how many chunks one call works on at once. The host's other cores are for its VMs.
func workers() int { return min(runtime.GOMAXPROCS(0), 8) }

// each calls do with 0 to n-1, at most limit at once, and stops at the first error.
func each(ctx context.Context, n, limit int, do func(i int) error) error {
	group, running := errgroup.WithContext(ctx)
	group.SetLimit(limit)
	for i := 0; i < n && running.Err() == nil; i++ {
		group.Go(func() error { return do(i) })
	}
	if err := group.Wait(); err != nil {
		return err
	}
	return ctx.Err()
}

type codec struct {
	encoder *zstd.Encoder
	decoder *zstd.Decoder
}

// sharedCodec serves every store of the process, since its tables are large.
var sharedCodec = sync.OnceValues(func() (codec, error) {
	encoder, encoderErr := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderCRC(false),
		zstd.WithWindowSize(len(buffer{})), zstd.WithEncoderConcurrency(workers()))
	decoder, decoderErr := zstd.NewReader(nil, zstd.WithDecodeAllCapLimit(true),
		zstd.WithDecoderMaxMemory(uint64(len(buffer{}))), zstd.WithDecoderConcurrency(workers()))
	return codec{encoder, decoder}, errors.Join(encoderErr, decoderErr)
})

func (c codec) compress(content []byte, into *buffer) []byte {
	return c.encoder.EncodeAll(content, into[:0])
}

// expand returns the content of a compressed chunk, if that is chunk d.
func (c codec) expand(d Digest, compressed []byte, into *buffer) ([]byte, error) {
	if len(compressed) > MaxCompressedChunkSize {
		return nil, fmt.Errorf("it is larger than %d bytes", MaxCompressedChunkSize)
	}
	content, err := c.decoder.DecodeAll(compressed, into[:0])
	switch {
	case err != nil:
		return nil, fmt.Errorf("it does not decompress: %w", err)
	case len(content) == 0 || len(content) > chunkSize || len(content)%PageSize != 0:
		return nil, fmt.Errorf("its %d bytes are not 1 to %d pages", len(content), chunkPages)
	case Sum(content) != d:
		return nil, errors.New("its content does not match its digest")
	}
	return content, nil
}
