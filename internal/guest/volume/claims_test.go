package volume

import (
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAClaimsFilesAreGivenToTheGroupWithoutFollowingLinks(t *testing.T) {
	dir, outside := t.TempDir(), filepath.Join(t.TempDir(), "outside")
	file := filepath.Join(dir, "sub", "file")
	require.NoError(t, os.Mkdir(filepath.Dir(file), 0o700))
	require.NoError(t, os.WriteFile(file, nil, 0o400))
	require.NoError(t, os.WriteFile(outside, nil, 0o600))
	require.NoError(t, os.Symlink(outside, filepath.Join(dir, "link")))
	modeOf := func(path string) fs.FileMode {
		info, err := os.Stat(path)
		require.NoError(t, err)
		return info.Mode() &^ fs.ModeDir
	}
	group := uint32(os.Getgid())

	require.NoError(t, giveToGroup(dir, group, true))
	assert.Equal(t, []fs.FileMode{fs.ModeSetgid | 0o770, 0o660, 0o600}, []fs.FileMode{modeOf(filepath.Dir(file)), modeOf(file), modeOf(outside)})

	require.NoError(t, os.Chmod(file, 0o600))
	require.NoError(t, giveToGroup(dir, group, true))
	assert.EqualValues(t, 0o600, modeOf(file), "the top directory matches")
	require.NoError(t, giveToGroup(dir, group, false))
	assert.EqualValues(t, 0o660, modeOf(file))
}
