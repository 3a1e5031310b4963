package volume

import (
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

func file(path, content string) *podv1.File {
	return &podv1.File{Path: path, Content: []byte(content), Mode: 0o600}
}

func read(t *testing.T, path string) string {
	content, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(content)
}

func TestFilesAreReplacedAsAWhole(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, writeFiles(dir, []*podv1.File{file("a", "1"), file("b/c", "2")}, nil))
	require.NoError(t, os.Mkdir(dir+"/mount-point", 0o755))
	require.NoError(t, writeFiles(dir, []*podv1.File{file("a/now-a-directory", "3")}, new(uint32(os.Getgid()))))

	assert.Equal(t, "3", read(t, dir+"/a/now-a-directory"))
	info, err := os.Stat(dir + "/a/now-a-directory")
	require.NoError(t, err)
	assert.Equal(t, fs.FileMode(0o640), info.Mode(), "fsGroup may read")
	version, err := os.Readlink(dir + "/..data")
	require.NoError(t, err)
	names, err := fs.Glob(os.DirFS(dir), "*")
	require.NoError(t, err)
	assert.Equal(t, []string{version, "..data", "a", "mount-point"}, names)
}

func TestBadUpdateChangesNothing(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, writeFiles(dir, []*podv1.File{file("a", "1")}, nil))
	for _, path := range []string{"../out", "/absolute", "..data", "", "a/under-a-file"} {
		assert.Error(t, writeFiles(dir, []*podv1.File{file("a", "2"), file(path, "")}, nil), path)
	}
	assert.Equal(t, "1", read(t, dir+"/a"))
	entries, err := os.ReadDir(dir)
	require.NoError(t, err)
	assert.Len(t, entries, 3)
}

func TestSubPathStaysInItsVolume(t *testing.T) {
	outside := t.TempDir()
	dir := filepath.Join(outside, "volume")
	require.NoError(t, os.Mkdir(dir, 0o750))
	for name, target := range map[string]string{"up": "..", "absolute": outside, "dangling": "../made", "here": "."} {
		require.NoError(t, os.Symlink(target, filepath.Join(dir, name)))
	}
	for _, path := range []string{"..", "a/../..", "/etc", "up", "up/made", "absolute/made", "dangling", "dangling/x"} {
		_, err := OpenSubPath(dir, path)
		assert.Error(t, err, path)
	}
	assert.NoDirExists(t, outside+"/made")

	opened, err := OpenSubPath(dir, "here/new/deep")
	require.NoError(t, err)
	defer opened.Close()
	info, err := os.Stat(dir + "/new/deep")
	require.NoError(t, err)
	assert.Equal(t, fs.ModeDir|0o750, info.Mode())
}
