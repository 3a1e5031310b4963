package system

import (
	"os"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestResolveModule(t *testing.T) {
	modules := fstest.MapFS{
		"modules.dep":   {Data: []byte("k/bridge.ko: k/stp.ko k/llc.ko\nk/nf-nat.ko.xz:\n")},
		"modules.alias": {Data: []byte("# comment\nalias rtnl-link-bridge bridge\nalias nat-* nf_nat\nalias gone absent\n")},
	}
	for name, want := range map[string][]string{
		"rtnl-link-bridge": {"k/llc.ko", "k/stp.ko", "k/bridge.ko"},
		"nf_nat":           {"k/nf-nat.ko.xz"},
		"nat-7":            {"k/nf-nat.ko.xz"},
	} {
		files, err := resolveModule(modules, name)
		require.NoError(t, err)
		assert.Equal(t, want, files)
	}
	for _, name := range []string{"", "gone", "../k/bridge.ko"} {
		_, err := resolveModule(modules, name)
		assert.ErrorContains(t, err, "no module")
	}
}

func TestTreeUsageCountsSpaceOnce(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(dir+"/file", make([]byte, 1<<20), 0o600))
	require.NoError(t, os.Link(dir+"/file", dir+"/twin"))
	require.NoError(t, os.Symlink("/usr", dir+"/link"))
	require.NoError(t, os.Truncate(dir+"/file", 1<<30))
	bytes, inodes := TreeUsage(dir)
	assert.InDelta(t, 1<<20, bytes, 128<<10)
	assert.EqualValues(t, 3, inodes)
}
