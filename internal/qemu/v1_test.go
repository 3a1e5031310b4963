package qemu

import (
	"bufio"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/bundle"
	"github.com/vmpool/vmpool/internal/guestlink"
	"github.com/vmpool/vmpool/internal/qemu/process"
	"github.com/vmpool/vmpool/snapshot"
)

// What testdata/v1 holds.
var (
	v1         = versioned{Version: 1}
	v1Platform = platform{Accelerator: Emulation, CPUModel: "Haswell-v4", CPUIdentity: "GenuineIntel 6 60 1", TSCKHz: 2000000}
	v1Shape    = shape{platform: v1Platform, VCPUs: 2, MemoryMiB: 384}
	v1Record   = record{
		versioned: v1, ID: "uid-1", Shape: v1Shape, DiskBytes: 1 << 30, Bundle: "aa", Template: "bb", Base: "cc", Snapshot: "sha256:dd",
		BootID: "boot-1", UID: 1879048200, Cgroups: []string{"/sys/fs/cgroup/vmpool/uid-1"},
		Process: &process.ID{BootID: "boot-1", PID: 42, StartTicks: 1234}, Images: []imageDisk{{Path: "/images/disks/sha256-ee.ext4", Filesystem: "ext4"}},
	}
	v1Probe   = probeResult{versioned: v1, BootID: "boot-1", Bundle: "aa", HasKVM: true, Platform: v1Platform}
	v1Machine = machine{versioned: v1, Shape: v1Shape, ImageFilesystems: []string{"ext4"}}
	v1Origin  = templateOrigin{versioned: v1, Digest: "bb", Bundle: "aa", Shape: v1Shape}
	v1Changes = changes{versioned: v1, Extents: []snapshot.Extent{{Offset: 4096, Length: 8192}}}
)

func assertOpensAs[T any](t *testing.T, name string, want T) {
	t.Helper()
	var got T
	require.NoError(t, readJSON(filepath.Join("testdata/v1", name), &got))
	assert.Equal(t, want, got)
}

func TestFilesOfVersion1OpenWhole(t *testing.T) {
	assertOpensAs(t, recordFile, v1Record)
	assertOpensAs(t, layout(".").probe(), v1Probe)
	assertOpensAs(t, savedMachine, v1Machine)
	assertOpensAs(t, "stored-"+templateManifest, v1Origin)
	assertOpensAs(t, baseChanges, v1Changes)

	found, err := readTemplate("testdata/v1/template")
	require.NoError(t, err)
	require.NoError(t, found.verify(), "snapshots name their template by this digest")
	assert.Equal(t, template{versioned: v1, Key: "key", Provisional: true, Bundle: "aa", Shape: v1Shape, Digest: found.Digest, dir: found.dir}, *found)

	assert.Equal(t, []string{"vm/devices", "vm/firmware", "vm/memory", "vm/disk"}, []string{savedDevices, savedFirmware, savedMemory, savedDisk})
	assert.Equal(t, []string{"disk.ext4", "qmp.sock", "agent.sock", "console.sock"}, []string{diskFile, monitorSocket, agentSocket, consoleSocket})
}

// hardware lists the options of a VM's command line that saved state depends on.
func hardware(r record) string {
	var lines strings.Builder
	args := command(r, attachments{images: []*os.File{nil}}, diskCaps{}).Args
	for i, option := range args {
		if slices.Contains([]string{"-machine", "-global", "-smp", "-m", "-cpu", "-rtc", "-serial", "-device", "-kernel", "-initrd", "-L", "-bios"}, option) {
			fmt.Fprintln(&lines, option, args[i+1])
		}
	}
	return lines.String()
}

func TestAMachineOfVersion1KeepsItsHardware(t *testing.T) {
	want, err := os.ReadFile("testdata/v1/hardware")
	require.NoError(t, err)
	assert.Equal(t, string(want), hardware(v1Record), "VMs and snapshots of earlier releases load only into the old line")
}

func TestAMoveOfVersion1IsReadWhole(t *testing.T) {
	stream, err := os.Open("testdata/v1/move")
	require.NoError(t, err)
	defer stream.Close()
	r := &receiver{in: bufio.NewReader(stream), memoryBytes: mib}
	r.diskBytes, err = readHello(r.in, mib)
	require.NoError(t, err)
	assert.EqualValues(t, mib, r.diskBytes)
	for _, want := range v1Move {
		got, data, err := r.next()
		require.NoError(t, err)
		assert.Equal(t, want, framed{got, string(data)})
	}
}

type framed struct {
	frame
	data string
}

var v1Move = []framed{
	{frame{frameDisk, 512, 4}, "disk"},
	{frame{frameDiskZeros, 1024, 2048}, ""},
	{frame{frameMemory, pageBytes, pageBytes}, strings.Repeat("m", pageBytes)},
	{frame{frameFirmware, 0, pageBytes}, strings.Repeat("f", pageBytes)},
	{frame{kind: frameSync}, ""},
	{frame{frameDevices, 0, 7}, "devices"},
	{frame{kind: frameEnd}, ""},
}

func TestABundleWithANewerAgentIsNotRun(t *testing.T) {
	config := Config{StateDir: t.TempDir(), Bundle: t.TempDir()}
	manifest := bundle.Manifest{Architecture: "amd64", AgentVersion: "9.0.0", AgentProtocol: guestlink.ProtocolVersion + 1}
	require.NoError(t, bundle.WriteManifest(config.Bundle, manifest))
	_, err := NewLauncher(t.Context(), config)
	assert.ErrorContains(t, err, "its agent, version 9.0.0, speaks protocol 2")

	// A move or a restore brings a bundle this way.
	newer, err := bundle.Open(config.Bundle)
	require.NoError(t, err)
	l := &Launcher{state: layout(config.StateDir), bundle: &bundle.Bundle{Manifest: bundle.Manifest{Architecture: "amd64"}}}
	require.NoError(t, os.MkdirAll(l.state.bundles(), 0o700))
	_, err = newer.Install(l.state.bundles())
	require.NoError(t, err)
	_, err = l.importBundle(t.Context(), &snapshotv1.Dependency{Id: newer.Digest, Manifest: snapshot.Sum(nil).String()})
	assert.ErrorContains(t, err, "upgrade hostd")
}
