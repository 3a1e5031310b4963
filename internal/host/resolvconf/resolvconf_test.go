package resolvconf

import (
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

func TestReadLooksBehindAStub(t *testing.T) {
	dir := t.TempDir()
	stub, upstream, missing := filepath.Join(dir, "stub"), filepath.Join(dir, "upstream"), filepath.Join(dir, "missing")
	require.NoError(t, os.WriteFile(stub, []byte("nameserver 127.0.0.53\nsearch stub.test\n"), 0o600))
	require.NoError(t, os.WriteFile(upstream, []byte("# generated\r\nnameserver 192.0.2.1 # first\r\nnameserver 2001:db8::1\ndomain old.test\nsearch a.test. b.test .\noptions ndots:2"), 0o600))

	resolver, err := Read(stub, missing, upstream)
	require.NoError(t, err)
	assert.Equal(t, []string{"192.0.2.1"}, resolver.Nameservers)
	assert.Equal(t, []string{"a.test", "b.test"}, resolver.Searches)
	assert.Equal(t, []string{"ndots:2"}, resolver.Options)

	resolver, err = Read(stub, missing)
	require.NoError(t, err)
	assert.Empty(t, resolver.Nameservers)
	assert.Equal(t, []string{"stub.test"}, resolver.Searches)

	_, err = Read(missing)
	assert.ErrorIs(t, err, fs.ErrNotExist)
}

func TestMerge(t *testing.T) {
	merged := Merge(
		&podv1.Resolver{Nameservers: []string{"a", "b"}, Searches: []string{"x"}, Options: []string{"ndots:1", "edns0"}},
		&podv1.Resolver{Nameservers: []string{"b", "c", "d"}, Searches: []string{"x", "y"}, Options: []string{"ndots:5"}},
	)
	assert.Equal(t, []string{"a", "b", "c"}, merged.Nameservers)
	assert.Equal(t, []string{"x", "y"}, merged.Searches)
	assert.Equal(t, []string{"edns0", "ndots:5"}, merged.Options)
}

func TestClusterFirstTakesOnlyTheHostsSearchDomains(t *testing.T) {
	host := &podv1.Resolver{Nameservers: []string{"192.0.2.1"}, Searches: []string{"corp.example"}, Options: []string{"edns0"}}
	pod := &podv1.Resolver{Nameservers: []string{"10.96.0.10"}, Searches: []string{"cluster.local", "own.example"}, HostSearchesAfter: new(uint32(1))}
	require.True(t, NeedsHost(pod))
	merged := Merge(host, pod)
	require.Equal(t, []string{"cluster.local", "corp.example", "own.example"}, merged.Searches)
	require.Equal(t, pod.Nameservers, merged.Nameservers)
	require.Empty(t, merged.Options)
}
