package snapshot

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"
)

// FuzzChunk checks that a chunk is taken only as 1 to 255 whole pages, under their own digest.
func FuzzChunk(f *testing.F) {
	c, err := sharedCodec()
	require.NoError(f, err)
	for _, size := range []int{0, 1, PageSize, chunkSize, chunkSize + PageSize, 2 * len(buffer{})} {
		f.Add(c.encoder.EncodeAll(bytes.Repeat([]byte("page"), size)[:size], nil))
	}
	f.Fuzz(func(t *testing.T, compressed []byte) {
		scratch, into := newBuffer(), newBuffer()
		defer scratch.free()
		defer into.free()
		// With the digest that the input really has, it gets past that check.
		claimed, _ := c.decoder.DecodeAll(compressed, scratch[:0])
		content, err := c.expand(Sum(claimed), compressed, into)
		if err != nil {
			return
		}
		require.True(t, bytes.Equal(claimed, content))
		require.True(t, len(content) > 0 && len(content) <= chunkSize && len(content)%PageSize == 0, len(content))
		require.Same(t, &into[0], &content[0], "nothing is allocated for it")
		require.LessOrEqual(t, len(c.compress(content, scratch)), MaxCompressedChunkSize)
		_, err = c.expand(Digest{}, compressed, into)
		require.ErrorContains(t, err, "does not match its digest")
	})
}
