//go:build integration

package confine

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/internal/debs"
)

func TestAJailedProgramReachesOnlyWhatItIsGiven(t *testing.T) {
	root, err := debs.Unpack(t.Context(), "busybox-static")
	require.NoError(t, err)
	busybox, err := os.ReadFile(filepath.Join(root, "bin/busybox"))
	if err != nil {
		busybox, err = os.ReadFile(filepath.Join(root, "usr/bin/busybox"))
	}
	require.NoError(t, err)
	dir := t.TempDir()
	require.NoError(t, errors.Join(os.Chmod(dir, 0o777), os.WriteFile(filepath.Join(dir, "busybox"), busybox, 0o755)))
	inherited, err := unix.Open(dir, unix.O_RDONLY, 0)
	require.NoError(t, err)
	defer unix.Close(inherited)

	node, err := OpenNode(false)
	require.NoError(t, err)
	jail, err := NewJail(node, dir, "lib", "null")
	require.NoError(t, err)
	defer jail.Close()
	uid, err := FreeUID()
	require.NoError(t, err)

	for script, want := range map[string]string{
		"echo /* /dev/* /../../*":                   "/bundle /dev /lib64 /dev/null /../../bundle /../../dev /../../lib64\n",
		"$0 id -u; $0 id -G":                        fmt.Sprintf("%d\n%[1]d\n", uid),
		"echo x >/dev/null && echo written":         "written\n",
		"echo x >/bundle/new":                       "Read-only file system",
		"echo x >/new":                              "Read-only file system",
		"$0 ip -o link | $0 grep -c -e UP -e ether": "0\n",
		fmt.Sprintf("true <&%d", inherited):         "Bad file descriptor",
	} {
		output, err := os.CreateTemp(t.TempDir(), "output")
		require.NoError(t, err)
		program := ProgramDir + "/busybox"
		child, err := jail.Start(Command{Args: []string{program, "sh", "-c", script, program}, Files: []*os.File{output, output, output}, UID: uid})
		require.NoError(t, errors.Join(err, output.Close()))
		<-child.Done()
		got, err := os.ReadFile(output.Name())
		require.NoError(t, err)
		assert.Contains(t, string(got), want, script)
	}
	mounts, err := os.ReadFile("/proc/self/mountinfo")
	require.NoError(t, err)
	assert.NotContains(t, string(mounts), dir)
}
