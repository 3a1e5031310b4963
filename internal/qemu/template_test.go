//go:build integration

package qemu_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/internal/qemu"
	"github.com/vmpool/vmpool/internal/qemu/qemutest"
	"github.com/vmpool/vmpool/internal/qemu/qmp"
)

func TestACloneCannotAlterItsTemplate(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	vm := qemutest.Start(t, qemu.Spec{Dir: dir})
	digest := record(t, dir).Template
	template := filepath.Join(sharedState(t), "qemu/templates", digest)
	var before, after unix.Stat_t
	require.NoError(t, unix.Stat(template+"/memory", &before))

	// The disk's cache takes all the guest's memory, and the host's copy of it passes the cgroup's
	// cap, which must cost the VM only that copy.
	session := runShell(t, vm, busyboxDisk(t, t.TempDir()))
	shell(t, session, "dd if=/dev/zero of=/data/a bs=1M count=300; sync")
	assert.Greater(t, changedGuestBytes(t, vm.PID()), int64(150<<20))

	// QEMU holds the file only for reading, maps it only privately, and cannot open it anew.
	assert.Equal(t, template+"/memory", procLink(t, vm.PID(), "fd/0"))
	assert.Regexp(t, `flags:\s+0\d*0\n`, procFile(t, vm.PID(), "fdinfo/0"))
	mappings := regexp.MustCompile(`(?m) (\S{4}) .*/memory$`).FindAllStringSubmatch(procFile(t, vm.PID(), "maps"), -1)
	require.NotEmpty(t, mappings)
	for _, mapping := range mappings {
		assert.Equal(t, "rw-p", mapping[1])
	}
	for _, path := range []string{template + "/memory", "/proc/self/fd/0", "/dev/stdin"} {
		assert.ErrorContains(t, vm.Monitor(t.Context(), "pmemsave", qmp.Arguments{"val": 0, "size": 4096, "filename": path}, nil), "Could not open")
	}
	shared := qmp.Arguments{"qom-type": "memory-backend-file", "id": "shared", "size": 256 << 20, "mem-path": "/dev/stdin", "share": true}
	assert.ErrorContains(t, vm.Monitor(t.Context(), "object-add", shared, nil), "Permission denied")

	now, err := qemu.DigestTemplate(template)
	require.NoError(t, errors.Join(err, unix.Stat(template+"/memory", &after)))
	assert.Equal(t, digest, now)
	assert.Equal(t, before.Blocks, after.Blocks)
}

// replace changes a file of a template without touching the shared one that it is linked to.
func replace(t *testing.T, config qemu.Config, name string) {
	paths, err := filepath.Glob(filepath.Join(config.StateDir, "qemu/templates/*", name))
	require.NoError(t, err)
	require.Len(t, paths, 1)
	require.NoError(t, errors.Join(os.Remove(paths[0]), os.WriteFile(paths[0], []byte("damaged"), 0o400)))
}

func TestADamagedTemplateIsBuiltAgainOnceForAllWhoWait(t *testing.T) {
	t.Parallel()
	config := ownState(t)
	replace(t, config, "memory")
	h := openHost(t, config)

	impatient, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := h.Start(impatient, h.spec("impatient"))
	require.ErrorIs(t, err, context.Canceled)

	vms := make([]*qemu.VM, 3)
	var group errgroup.Group
	for i := range vms {
		group.Go(func() (err error) {
			vms[i], err = h.Start(t.Context(), h.spec(fmt.Sprint(i)))
			return err
		})
	}
	require.NoError(t, group.Wait())
	for _, vm := range vms {
		assert.True(t, vm.Cloned())
	}
	qemutest.Prepare(t, vms[0], "test")
	assert.Equal(t, 1, h.count("vmpool_qemu_template_build_seconds"))
	left, err := os.ReadDir(config.StateDir + "/qemu/scratch")
	require.NoError(t, err)
	assert.Empty(t, left)
}

func TestAVMBootsColdWhenItsTemplateFails(t *testing.T) {
	t.Parallel()
	config := ownState(t)
	h := openHost(t, config)
	require.NoError(t, h.start("first").Kill())
	replace(t, config, "state")

	vm := h.start("second")
	assert.False(t, vm.Cloned())
	assert.Equal(t, 1, h.count("vmpool_qemu_cold_boot_fallbacks_total"))
	assert.Equal(t, h.GuestKernel()+"\n", shell(t, runShell(t, vm, busyboxDisk(t, t.TempDir())), "uname -r"))
}

func TestColdBootIsASetting(t *testing.T) {
	t.Parallel()
	config := ownState(t)
	config.ColdBoot = true
	h := openHost(t, config)
	assert.False(t, h.start("cold").Cloned())
	assert.Zero(t, h.count("vmpool_qemu_cold_boot_fallbacks_total"))
}
