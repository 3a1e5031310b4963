package rootfs_test

import (
	"io"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/vmpool/vmpool/internal/image/rootfs"
)

func locate(t *testing.T, entries layer) (string, error) {
	tree := newTree(t, rootfs.Limits{Bytes: 1 << 30, Entries: 1000})
	require.NoError(t, apply(t, tree, entries))
	disk, err := os.Open(writeDisk(t, tree))
	require.NoError(t, err)
	defer disk.Close()
	offset, size, err := rootfs.LocateDisk(disk)
	if err != nil {
		return "", err
	}
	content, err := io.ReadAll(io.NewSectionReader(disk, offset, size))
	return string(content), err
}

func TestTheDiskOfAnImageIsFoundWhereItLies(t *testing.T) {
	disk := strings.Repeat("sector ", 100_000)
	found, err := locate(t, layer{file("a", "other"), file("disk/b.qcow2", disk), dir("disk/empty"), file("etc/disk", "other")})
	require.NoError(t, err)
	assert.True(t, disk == found)

	for cause, entries := range map[string]layer{
		"no directory /disk":   {file("disk", "not a directory")},
		"and has 0":            {symlink("disk/a", "/a"), file("a", "outside")},
		`and has 2: ["a" "b"]`: {file("disk/a", "1"), file("disk/b", "2")},
	} {
		_, err := locate(t, entries)
		assert.ErrorContains(t, err, cause)
	}
}
