//go:build integration

package assemble

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/vmpool/vmpool/internal/bundle"
	"github.com/vmpool/vmpool/internal/debs"
)

func TestTheSameInputsGiveTheSameBundle(t *testing.T) {
	root, err := debs.Unpack(t.Context(), "busybox-static")
	require.NoError(t, err)
	guest, ok := firstExisting(root, "busybox", "bin", "usr/bin")
	require.True(t, ok)
	first, err := Build(t.Context(), Options{Guest: guest, Out: filepath.Join(t.TempDir(), "first")})
	require.NoError(t, err)
	second, err := Build(t.Context(), Options{Guest: guest, Out: filepath.Join(t.TempDir(), "second")})
	require.NoError(t, err)
	assert.Equal(t, first.Digest, second.Digest)

	// Those two shared a cache entry, so make its generated files afresh.
	kernelRoot, err := unpackKernel(t.Context(), debs.Source{}, "")
	require.NoError(t, err)
	fresh := t.TempDir()
	_, err = addKernel(fresh, kernelRoot)
	require.NoError(t, err)
	base, err := Base(t.Context(), Options{})
	require.NoError(t, err)
	for _, name := range []string{bundle.Kernel, bundle.Initrd, bundle.ModulesDisk} {
		file, err := bundle.Describe(fresh, name)
		require.NoError(t, err)
		assert.Contains(t, base.Files, file)
	}

	_, err = Build(t.Context(), Options{Guest: "/bin/sh", Out: first.Dir})
	assert.ErrorContains(t, err, "not a static amd64 program")
	assert.True(t, first.Whole())
}
