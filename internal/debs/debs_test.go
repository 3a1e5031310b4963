package debs

import (
	"errors"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
)

func TestCachedFillsOnceAndForgetsFailures(t *testing.T) {
	t.Setenv("VMPOOL_CACHE_DIR", t.TempDir())
	_, err := Cached(t.Context(), "a/b", func(dir string) error {
		return errors.Join(os.WriteFile(filepath.Join(dir, "half"), nil, 0o644), errors.New("no space"))
	})
	require.ErrorContains(t, err, "no space")

	var fills atomic.Int32
	var group errgroup.Group
	for range 4 {
		group.Go(func() error {
			dir, err := Cached(t.Context(), "a/b", func(dir string) error {
				fills.Add(1)
				return os.WriteFile(filepath.Join(dir, "whole"), nil, 0o644)
			})
			assert.FileExists(t, filepath.Join(dir, "whole"))
			assert.NoFileExists(t, filepath.Join(dir, "half"))
			return err
		})
	}
	require.NoError(t, group.Wait())
	assert.EqualValues(t, 1, fills.Load())
}

func TestNamesCannotBecomeOptions(t *testing.T) {
	for _, name := range []string{"--help", "a b", "../x", ""} {
		_, err := Unpack(t.Context(), name)
		assert.ErrorContains(t, err, "not a Debian package name")
	}
}

func TestParseDependencies(t *testing.T) {
	listing := "linux-image-6.8.0-31-generic\n  PreDepends: kmod\n |Depends: initramfs-tools\n |Depends: dracut\n" +
		"  Depends: <linux-initramfs-tool>\n    tiny-initramfs\n  Depends: linux-modules-6.8.0-31-generic\n  Suggests: fdutils\n"
	assert.Equal(t, []string{"kmod", "initramfs-tools", "linux-modules-6.8.0-31-generic"}, parseDependencies(listing))
}

func TestLibrariesIncludeTheLoaderAndPreferRoots(t *testing.T) {
	libraries, err := Libraries("/bin/sh")
	require.NoError(t, err)
	byName := map[string]Library{}
	for _, library := range libraries {
		byName[filepath.Base(library.Path)[:4]] = library
	}
	require.Contains(t, byName, "ld-l")
	libc := byName["libc"]

	root := t.TempDir()
	own := filepath.Join(root, libc.Path)
	require.NoError(t, os.MkdirAll(filepath.Dir(own), 0o755))
	require.NoError(t, os.Symlink(libc.Source, own))
	libraries, err = Libraries("/bin/sh", root)
	require.NoError(t, err)
	assert.Contains(t, libraries, Library{Path: libc.Path, Source: own})
}
