//go:build integration

package sandbox

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestMain(m *testing.M) {
	Main()
	os.Exit(m.Run())
}

// newConfig keeps the disk under /var/lib, which the sandbox hides, and gives it a name that needs quoting.
func newConfig(t *testing.T) Config {
	dir, err := os.MkdirTemp("/var/lib", "vmpool test,a:b ")
	require.NoError(t, err)
	parent, err := NewCgroup(fmt.Sprint("vmpool-sandbox-test-", os.Getpid()))
	require.NoError(t, err)
	t.Cleanup(func() {
		assert.NoError(t, parent.Remove())
		assert.NoError(t, os.RemoveAll(dir))
	})
	require.NoError(t, parent.Create())
	require.NoError(t, parent.SetWeight(2))
	return Config{Hostname: "box", Dir: filepath.Join(dir, "disk"), Shared: []string{dir}, Cgroup: parent.Child("box")}
}

func run(t *testing.T, box *Sandbox, script string, args ...string) string {
	t.Helper()
	var output strings.Builder
	cmd := box.Handle().Command(append([]string{"sh", "-ec", script, "sh"}, args...)...)
	cmd.Stdout, cmd.Stderr = &output, &output
	exited, err := box.Handle().Start(cmd)
	require.NoError(t, err)
	require.NoError(t, <-exited, &output)
	return strings.TrimSpace(output.String())
}

func TestSandboxIsAMachineOfItsOwn(t *testing.T) {
	config := newConfig(t)
	config.Files = map[string]string{"/etc/hosts": "its own"}
	config.Sysctls = map[string]string{"ipv4/ip_default_ttl": "17"}
	require.NoError(t, os.WriteFile(filepath.Join(config.Shared[0], "shared"), []byte("seen"), 0o600))
	box, err := Start(config)
	require.NoError(t, err)
	defer func() { assert.NoError(t, box.Kill()) }()

	assert.Equal(t, "box", run(t, box, "hostname"))
	assert.Equal(t, "its own", run(t, box, "cat /etc/hosts"))
	assert.Equal(t, "seen", run(t, box, `cat "$1/shared"`, config.Shared[0]))
	assert.Equal(t, "17", run(t, box, "cat /proc/sys/net/ipv4/ip_default_ttl"))
	assert.Equal(t, "sleep", run(t, box, "cat /proc/1/comm"))
	assert.Equal(t, "/system", run(t, box, "cut -d: -f3 /proc/self/cgroup | sort -u | grep -vx /"))
	assert.Contains(t, run(t, box, "grep panic /proc/self/mounts"), "tmpfs /proc/sys/kernel/panic ")
	// Its programs can cap memory in cgroups of their own, whichever version the machine has.
	assert.NotEmpty(t, run(t, box, "cd /sys/fs/cgroup; [ ! -d memory ] || cd memory; mkdir child; ls child | grep -E 'memory.(max|limit_in_bytes)$'"))
	require.NoError(t, box.Handle().InNetwork(func() error {
		links, err := net.Interfaces()
		for _, link := range links {
			assert.Zero(t, link.Flags&net.FlagUp, link.Name)
		}
		return err
	}))
}

func TestKillEndsEverythingButTheDisk(t *testing.T) {
	config := newConfig(t)
	box, err := Start(config)
	require.NoError(t, err)
	run(t, box, "echo lib > /var/lib/kept; echo etc > /etc/kept; echo run > /run/kept; setsid sleep 1000 >/dev/null 2>&1 &")
	exited, err := box.Handle().Start(box.Handle().Command("sleep", "1000"))
	require.NoError(t, err)

	require.NoError(t, box.Kill())

	assert.Error(t, <-exited)
	for _, dir := range config.Cgroup {
		assert.NoDirExists(t, dir.Path, "only an empty cgroup can be removed")
	}
	assert.NoFileExists(t, "/etc/kept")
	box, err = Start(config)
	require.NoError(t, err)
	defer func() { assert.NoError(t, box.Kill()) }()
	assert.Equal(t, "lib\netc", run(t, box, "cat /var/lib/kept /etc/kept; [ ! -e /run/kept ]"))
}

func TestFailedStartSaysWhy(t *testing.T) {
	config := newConfig(t)
	config.Sysctls = map[string]string{"no/such/setting": "1"}

	_, err := Start(config)

	assert.ErrorContains(t, err, "no/such/setting")
	assert.NoDirExists(t, config.Cgroup[0].Path)
}
