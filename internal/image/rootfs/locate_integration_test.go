//go:build integration

package rootfs_test

import (
	"archive/tar"
	"bytes"
	"io"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/vmpool/vmpool/internal/image/rootfs"
)

func TestADiskWithMoreExtentsThanAnInodeHoldsIsFound(t *testing.T) {
	const first, last, between = "first", "last", 513<<20 - 9
	zeros, err := os.Open("/dev/zero")
	require.NoError(t, err)
	defer zeros.Close()
	var header bytes.Buffer
	require.NoError(t, tar.NewWriter(&header).WriteHeader(&tar.Header{Name: "disk/large", Size: int64(len(first+last)) + between}))
	tree := newTree(t, rootfs.Limits{Bytes: 1 << 30, Entries: 10})
	require.NoError(t, tree.Apply(t.Context(), io.MultiReader(&header, strings.NewReader(first), io.LimitReader(zeros, between), strings.NewReader(last), io.LimitReader(zeros, 1024))))
	disk, err := os.Open(writeDisk(t, tree))
	require.NoError(t, err)
	defer disk.Close()

	offset, size, err := rootfs.LocateDisk(disk)
	require.NoError(t, err)
	for at, want := range map[int64]string{offset: first, offset + size - int64(len(last)): last} {
		got, err := io.ReadAll(io.NewSectionReader(disk, at, int64(len(want))))
		require.NoError(t, err)
		assert.Equal(t, want, string(got))
	}
}
