//go:build integration

package devcluster

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/vmpool/vmpool/internal/devcluster/supervisor"
)

func TestAHostsOwnDiskFillsAndOutlastsAPowerCut(t *testing.T) {
	t.Parallel()
	r, ctx := newRig(t, 1), t.Context()
	path := func(name string) string {
		path, err := r.Path(ctx, "host-1", filepath.Join(HostStateDir, name))
		require.NoError(t, err)
		return path
	}
	write := func(name string, size int) error { return os.WriteFile(path(name), make([]byte, size), 0o600) }

	require.NoError(t, r.FillDisk(ctx, "host-1", 2<<20))
	assert.NoError(t, write("small", 1<<20))
	assert.ErrorIs(t, write("large", 4<<20), syscall.ENOSPC)
	require.NoError(t, os.Remove(path("large")))
	require.NoError(t, r.FillDisk(ctx, "host-1", 0))
	assert.ErrorIs(t, write("tiny", 64<<10), syscall.ENOSPC)

	r.powerCycle("host-1")
	assert.FileExists(t, path("small"))
	assert.ErrorIs(t, write("large", 4<<20), syscall.ENOSPC)
	require.NoError(t, r.HealAll(ctx))
	r.powerCycle("host-1")
	assert.NoError(t, write("large", 4<<20))
}

func TestPowerLossDropsUnsyncedWritesAndKeepsSyncedOnes(t *testing.T) {
	t.Parallel()
	r := newRig(t, 1)
	const bootID = "cat " + bootIDFile
	firstBoot := r.shell("host-1", bootID)
	r.shell("host-1", `for dir in `+HostStateDir+` /var/log; do
		cd $dir; echo synced >kept; echo synced >appended; sync kept appended .
	done
	for dir in `+HostStateDir+` /var/log; do
		cd $dir; echo unsynced >>appended; echo unsynced >temp; mv temp renamed
	done`)

	r.powerCycle("host-1")

	for _, dir := range []string{HostStateDir, "/var/log"} {
		assert.Equal(t, "synced\nsynced", r.shell("host-1", "cd "+dir+"; cat kept appended; [ ! -s renamed ]"), dir)
	}
	assert.NotEqual(t, firstBoot, r.shell("host-1", bootID))
	assert.Equal(t, r.shell("host-1", bootID), r.shell("host-1", bootID))
}

func TestACrashedClusterLeavesNoLoopDevice(t *testing.T) {
	t.Parallel()
	r := newRig(t, 1)
	image := supervisor.MachineDir(string(r.Dir), "host-1") + diskImage
	devices := func() string {
		output, err := exec.Command("losetup", "--associated", image).Output()
		assert.NoError(t, err)
		return strings.TrimSpace(string(output))
	}
	require.NotEmpty(t, devices())
	r.must(r.Freeze(t.Context(), r.startVM("host-1")))

	require.NoError(t, supervisor.Kill(string(r.Dir)))

	assert.Eventually(t, func() bool { return devices() == "" }, patience, poll)
	require.NoError(t, Down(r.Dir))
	for _, dir := range r.state.Cgroup {
		assert.NoDirExists(t, dir.Path)
	}
}

func TestDamageSpoilsOneRecord(t *testing.T) {
	t.Parallel()
	r, ctx := newRig(t, 1), t.Context()
	r.shell("host-1", "cd "+HostStateDir+`; mkdir -p pods/a vms
		for file in fence pods/a/desired pods/a/progress pods/a/.progress.tmp1 vms/disk; do printf abcd >$file; done`)

	records, err := r.Records(ctx, "host-1")
	require.NoError(t, err)
	require.Equal(t, []string{"fence", "pods/a/desired", "pods/a/progress"}, records)
	for i, how := range []Damage{DamageTorn, DamageFlipped, DamageEmptied} {
		require.NoError(t, r.DamageFile(ctx, "host-1", records[i], how))
	}

	assert.Equal(t, "ab,abbd,,", r.shell("host-1", "cd "+HostStateDir+"; for file in "+strings.Join(records, " ")+"; do cat $file; printf ,; done"))
	assert.ErrorContains(t, r.DamageFile(ctx, "host-1", "pods/a/progress", DamageTorn), "it is empty")
	assert.ErrorContains(t, r.DamageFile(ctx, "host-1", "../vmpool.ext4", DamageTorn), "escapes")
	assert.ErrorContains(t, r.DamageFile(ctx, "host-1", "fence", "burnt"), `no damage "burnt"`)
}
