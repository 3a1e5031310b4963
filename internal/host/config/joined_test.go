package config

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheJoinFileLiesUnderTheEnvironment(t *testing.T) {
	path := filepath.Join(t.TempDir(), "join.env")
	t.Setenv("VMPOOL_POOL", "typed")
	_, err := WithJoinFile(path, os.LookupEnv)
	require.NoError(t, err, "a host need not have the file")

	require.NoError(t, os.WriteFile(path, []byte("VMPOOL_POOL=joined\nVMPOOL_CONTROLLERS=192.0.2.1:7444\r\n"), 0o600))
	lookup, err := WithJoinFile(path, os.LookupEnv)
	require.NoError(t, err)
	for name, want := range map[string]string{"VMPOOL_POOL": "typed", "VMPOOL_CONTROLLERS": "192.0.2.1:7444", "VMPOOL_CPU": ""} {
		got, _ := lookup(name)
		assert.Equal(t, want, got, name)
	}
}
