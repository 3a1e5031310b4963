package bundle

import (
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func smallBundle(t *testing.T) *Bundle {
	dir := t.TempDir()
	require.NoError(t, os.Mkdir(filepath.Join(dir, "bin"), 0o755))
	require.NoError(t, os.WriteFile(filepath.Join(dir, QEMU), []byte("program"), 0o755))
	file, err := Describe(dir, QEMU)
	require.NoError(t, err)
	require.NoError(t, WriteManifest(dir, Manifest{Files: []File{file}}))
	b, err := Open(dir)
	require.NoError(t, err)
	return b
}

func TestAnInstalledCopyOutlivesAnUpgradeInPlace(t *testing.T) {
	source, store := smallBundle(t), t.TempDir()
	_, err := source.Install(store)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(source.Path(QEMU), []byte("upgrade"), 0o755))

	installed, err := source.Install(store)
	require.NoError(t, err)
	assert.Equal(t, filepath.Join(store, source.Digest), installed.Dir)
	content, err := os.ReadFile(installed.Path(QEMU))
	require.NoError(t, err)
	assert.Equal(t, "program", string(content))
	info, err := os.Stat(installed.Path(QEMU))
	require.NoError(t, err)
	assert.EqualValues(t, 0o555, info.Mode())
}

func TestADamagedBundleIsNotInstalled(t *testing.T) {
	source, store := smallBundle(t), t.TempDir()
	require.NoError(t, os.WriteFile(source.Path(QEMU), []byte("damaged"), 0o755))
	_, err := source.Install(store)
	require.ErrorContains(t, err, QEMU+" does not match its digest")
	left, err := os.ReadDir(store)
	require.NoError(t, err)
	assert.Empty(t, left)
}

func TestACopyThatLostAFileIsMadeAgain(t *testing.T) {
	source, store := smallBundle(t), t.TempDir()
	installed, err := source.Install(store)
	require.NoError(t, err)
	require.NoError(t, os.Remove(installed.Path(QEMU)))
	_, err = source.Install(store)
	require.NoError(t, err)
	assert.FileExists(t, installed.Path(QEMU))
}

func TestABadManifestIsNamed(t *testing.T) {
	for manifest, want := range map[string]string{
		`{"version": 2, "files": 7}`: "has version 2",
		`{}`:                         "has no version",
		`{"version": 1`:              "unexpected end",
		`{"version": 1, "files": [{"path": "../x"}]}`: "outside the bundle",
	} {
		dir := t.TempDir()
		require.NoError(t, os.WriteFile(filepath.Join(dir, ManifestFile), []byte(manifest), 0o644))
		_, err := Open(dir)
		assert.ErrorContains(t, err, want)
	}
}

func TestABundleFromElsewhereIsCheckedAgainstItsName(t *testing.T) {
	source, store := smallBundle(t), t.TempDir()
	open := func(name string) (io.ReadCloser, error) { return os.Open(source.Path(name)) }
	_, err := InstallFrom(store, "../escape", open)
	assert.ErrorContains(t, err, "not the digest of a bundle")
	_, err = InstallFrom(store, strings.Repeat("0", 64), open)
	assert.ErrorContains(t, err, "has the digest "+source.Digest)

	installed, err := InstallFrom(store, source.Digest, open)
	require.NoError(t, err)
	assert.Equal(t, filepath.Join(store, source.Digest), installed.Dir)
	assert.NoError(t, installed.Verify(source.Digest))

	require.NoError(t, os.WriteFile(source.Path(QEMU), []byte("program and more"), 0o755))
	assert.ErrorContains(t, source.Verify(source.Digest), QEMU+" does not match its digest")
	_, err = InstallFrom(t.TempDir(), source.Digest, open)
	assert.ErrorContains(t, err, QEMU+" does not match its digest")
	_, err = InstallFrom(store, source.Digest, open)
	assert.NoError(t, err, "a whole copy needs no source")
}
