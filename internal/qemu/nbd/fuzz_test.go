package nbd

import (
	"bytes"
	"encoding/binary"
	"io"
	"testing"

	"github.com/stretchr/testify/require"
)

type checkedDisk struct{ t *testing.T }

func (d checkedDisk) Write(offset int64, data []byte) error {
	require.LessOrEqual(d.t, len(data), MaxWriteBytes)
	return d.Zero(offset, int64(len(data)))
}

func (d checkedDisk) Zero(offset, length int64) error {
	require.True(d.t, offset >= 0 && length >= 0 && length <= size && offset <= size-length, "%d bytes at %d", length, offset)
	return nil
}

// FuzzRequests checks that no client reaches outside the disk.
func FuzzRequests(f *testing.F) {
	for _, r := range []request{{Command: write, Offset: size - 4, Length: 4}, {Command: trim, Length: size}, {Command: writeZeros, Offset: 1<<64 - 1, Length: 2}} {
		r.Magic = requestMagic
		sent, err := binary.Append(nil, binary.BigEndian, r)
		require.NoError(f, err)
		f.Add(append(sent, "data"...))
	}
	f.Fuzz(func(t *testing.T, sent []byte) {
		_ = Serve(struct {
			io.Reader
			io.Writer
		}{bytes.NewReader(sent), io.Discard}, size, checkedDisk{t})
	})
}
