//go:build integration

package confine

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The tests of this file run on the machine's cgroups, and again on v2 in a VM: see package qemu.

// capped starts a shell in a new cgroup, and returns its input and the cgroup's directories.
func capped(t *testing.T, limits Limits) (*exec.Cmd, io.Writer, []string) {
	node, err := OpenNode(false)
	require.NoError(t, err)
	parent := fmt.Sprintf("vmpool-test-%d", os.Getpid())
	cgroups, err := OpenCgroups(node, parent)
	require.NoError(t, err)
	for _, h := range cgroups.hierarchies {
		if h.has("memory") {
			t.Logf("unified hierarchy: %t", h.unified)
		}
	}

	shell := exec.Command("/bin/sh")
	input, err := shell.StdinPipe()
	require.NoError(t, err)
	output, err := shell.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, shell.Start())
	dirs := cgroups.Dirs("vm")
	t.Cleanup(func() {
		_ = shell.Process.Kill()
		_ = shell.Wait()
		for range 2 {
			assert.NoError(t, node.RemoveCgroups(context.Background(), dirs))
		}
		for _, dir := range dirs {
			assert.NoDirExists(t, path.Dir(dir))
		}
	})
	require.NoError(t, cgroups.Create("vm", limits, shell.Process.Pid))
	fmt.Fprintln(input, "echo ready")
	_, err = bufio.NewReader(output).ReadString('\n')
	require.NoError(t, err)
	return shell, input, dirs
}

// read returns the first of these files that any of the directories has.
func read(dirs []string, names ...string) string {
	for _, name := range names {
		for _, dir := range dirs {
			if content, err := os.ReadFile(path.Join(dir, name)); err == nil {
				return strings.TrimSpace(string(content))
			}
		}
	}
	return ""
}

func TestCgroupCapsCPU(t *testing.T) {
	_, input, dirs := capped(t, Limits{MilliCPU: 20, MilliCPUShare: 2000, MemoryBytes: 64 << 20, Tasks: 10})
	assert.Contains(t, []string{"200", "2048"}, read(dirs, "cpu.weight", "cpu.shares"))
	assert.Contains(t, []string{"200", "2048"}, read(dirs, "../cpu.weight", "../cpu.shares"))
	assert.Equal(t, "10", read(dirs, "pids.max"))
	fmt.Fprintln(input, "while :; do :; done")
	assert.Eventually(t, func() bool {
		return slices.ContainsFunc(dirs, func(dir string) bool {
			stat := read([]string{dir}, "cpu.stat")
			return strings.Contains(stat, "nr_throttled") && !strings.Contains(stat, "nr_throttled 0")
		})
	}, time.Minute, 50*time.Millisecond)
}

func TestCgroupCapsMemory(t *testing.T) {
	shell, input, dirs := capped(t, Limits{MilliCPU: 1000, MemoryBytes: 8 << 20, Tasks: 10})
	// Swap would let the shell grow past the cap.
	for _, dir := range dirs {
		_ = set(dir, "memory.swap.max", "0")
		_ = set(dir, "memory.swappiness", "0")
	}
	fmt.Fprintln(input, `s=x; i=0; while [ $i -lt 26 ]; do s=$s$s; i=$((i+1)); done; exit 0`)
	assert.ErrorContains(t, shell.Wait(), "killed")
	assert.Contains(t, read(dirs, "memory.events", "memory.oom_control"), "oom_kill 1")
}
