//go:build integration

package image

import (
	"fmt"
	"net/http/httptest"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/vmpool/vmpool/internal/image/imagetest"
)

func TestFullDiskGivesUpUnusedImages(t *testing.T) {
	// The test runs again in a mount namespace of its own, so that its mount can't outlive it.
	const inside = "VMPOOL_TEST_IN_MOUNT_NAMESPACE"
	if os.Getenv(inside) == "" {
		command := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
		command.Env = append(os.Environ(), inside+"=1")
		command.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
		output, err := command.CombinedOutput()
		require.NoError(t, err, "%s", output)
		return
	}
	dir := t.TempDir()
	require.NoError(t, syscall.Mount("tmpfs", dir, "tmpfs", 0, "size=12m"))
	t.Cleanup(func() { assert.NoError(t, syscall.Unmount(dir, 0)) })
	registry, store := startRegistry(t, httptest.NewServer), openStore(t, Config{Dir: dir})
	var names []string
	for i := range 2 {
		layer := imagetest.Tar(t, imagetest.File("data", strings.Repeat(fmt.Sprint(i), 4<<20)))
		names = append(names, registry.push(t, fmt.Sprint("app:", i), imagetest.Image(t, v1.Config{}, layer)))
	}

	first := mustPull(t, store, "first", spec(names[0], always))
	require.ErrorIs(t, pullError(t, store, spec(names[1], always)), syscall.ENOSPC)
	assert.FileExists(t, first.DiskPath)
	require.NoError(t, store.Release("first"))
	mustPull(t, store, "second", spec(names[1], always))
	assert.NoFileExists(t, first.DiskPath)
}
