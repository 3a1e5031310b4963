package container

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestADiskOfANewerFormatIsRefused(t *testing.T) {
	dir := t.TempDir()
	assert.NoError(t, checkDiskFormat(dir))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "format"), []byte("2\n"), 0o600))
	assert.ErrorContains(t, checkDiskFormat(dir), `its format is version "2", and this agent reads version 1`)
}
