//go:build integration

package qemu_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/vmpool/vmpool/internal/image/imagetest"
	"github.com/vmpool/vmpool/internal/qemu"
	"github.com/vmpool/vmpool/internal/qemu/qemutest"
)

func TestAVMOutlivesItsLauncherAndItsDiskOutlivesIt(t *testing.T) {
	t.Parallel()
	config, image := ownState(t), busyboxDisk(t, t.TempDir())
	const id = "pod,share=on"
	first := openHost(t, config)
	dir := first.spec(id).Dir
	vm := first.start(id)
	shell(t, runShell(t, vm, image), "echo memory >/dev/shm/a; echo disk >/data/a; sync")
	_, err := first.Start(t.Context(), first.spec(id))
	require.ErrorContains(t, err, "already running")
	vm.Detach()
	first.Close()

	second := openHost(t, config)
	vm, err = second.Attach(t.Context(), dir)
	require.NoError(t, err)
	session := qemutest.Prepare(t, vm, "test")
	disk, err := vm.AttachDisk(t.Context(), image, imagetest.Filesystem)
	require.NoError(t, err)
	assert.EqualValues(t, 2, disk.Slot)
	assert.Equal(t, "memory\n", shell(t, session, "echo 3 >/proc/sys/vm/drop_caches; /bin/busybox cat /dev/shm/a"))
	usage, err := vm.Usage()
	require.NoError(t, err)
	assert.True(t, usage.CPU > 0 && usage.MemoryBytes > 0 && usage.DiskBytes > 0 && usage.DiskBytes < 64<<20, "%+v", usage)

	crashed := record(t, dir)
	startScript(t, session, "echo c >/proc/sysrq-trigger")
	awaitEnd(t, vm)
	assert.Contains(t, vm.ConsoleTail(), "Kernel panic")
	_, err = second.Attach(t.Context(), dir)
	require.ErrorIs(t, err, qemu.ErrNotRunning)

	vm = second.start(id)
	assert.NoDirExists(t, crashed.Cgroups[0])
	assert.Equal(t, "disk\n", shell(t, runShell(t, vm, image), "cat /data/a"))
	assert.Zero(t, second.count("vmpool_qemu_template_build_seconds"))

	last := record(t, dir)
	for range 2 {
		require.NoError(t, second.Destroy(t.Context(), dir))
	}
	awaitEnd(t, vm)
	for _, path := range append(last.Cgroups, dir, fmt.Sprintf("/proc/%d", vm.PID())) {
		assert.NoDirExists(t, path)
	}
	links, err := os.ReadDir(config.StateDir + "/qemu/vms")
	require.NoError(t, err)
	assert.Empty(t, links)
}

func TestAStartThatWasCutShortLeavesNothing(t *testing.T) {
	t.Parallel()
	launcher, dir := qemutest.Launcher(t), t.TempDir()
	vm := qemutest.Start(t, qemu.Spec{Dir: dir})
	// This is the record from before the fork.
	r := record(t, dir)
	r.Process = nil
	require.NoError(t, qemu.WriteRecord(dir, r))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "the caller's"), nil, 0o600))

	_, err := launcher.Attach(t.Context(), dir)
	require.ErrorIs(t, err, qemu.ErrNotRunning)
	require.NoError(t, launcher.Destroy(t.Context(), dir))
	awaitEnd(t, vm)
	assert.NoDirExists(t, r.Cgroups[0])
	left, err := os.ReadDir(dir)
	require.NoError(t, err)
	require.Len(t, left, 1)
	assert.Equal(t, "the caller's", left[0].Name())
}

func TestEverySlotTakesADisk(t *testing.T) {
	t.Parallel()
	vm := qemutest.Start(t, qemu.Spec{})
	_, err := vm.AttachDisk(t.Context(), filepath.Join(t.TempDir(), "missing"), "ext4")
	require.ErrorIs(t, err, os.ErrNotExist)
	attach := func(i int) error {
		path := filepath.Join(t.TempDir(), "a,driver=nbd")
		require.NoError(t, os.WriteFile(path, make([]byte, 512*(i+1)), 0o600))
		_, err := vm.AttachDisk(t.Context(), path, "ext4")
		return err
	}
	for i := range qemu.MaxImages {
		require.NoError(t, attach(i))
	}
	assert.ErrorIs(t, attach(0), qemu.ErrNoSlot)

	var devices []struct {
		Inserted struct {
			Image struct {
				Size int `json:"virtual-size"`
			}
		}
	}
	require.NoError(t, vm.Monitor(t.Context(), "query-block", nil, &devices))
	for i, device := range devices[2:] {
		assert.Equal(t, 512*(i+1), device.Inserted.Image.Size)
	}
}

func TestDiskCapsApplyToAClone(t *testing.T) {
	t.Parallel()
	config := ownState(t)
	config.DiskBytesPerSecond, config.DiskIOPS = 20<<20, 3000
	vm := openHost(t, config).start("capped")
	require.True(t, vm.Cloned())
	assert.Equal(t, "ok\n", shell(t, runShell(t, vm, busyboxDisk(t, t.TempDir())), "echo ok >/data/a; sync; cat /data/a"))

	type caps struct {
		Group     string
		BPS, IOPS int64
	}
	var devices []struct{ Inserted caps }
	require.NoError(t, vm.Monitor(t.Context(), "query-block", nil, &devices))
	require.NotEmpty(t, devices)
	for _, device := range devices {
		assert.Equal(t, caps{"caps", 20 << 20, 3000}, device.Inserted)
	}
}
