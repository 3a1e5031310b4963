package qemu

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/diskimage"
)

var (
	v1PC      = PC{Type: "pc-q35-7.2", UEFI: true, Windows: true, DiskBytes: 1 << 30, Base: BaseDisk{diskimage.QCOW2, 8192, 1000}}
	v1PCShape = shape{platform: platform{Accelerator: KVM}, VCPUs: 2, MemoryMiB: 384}
)

func TestAPCOfVersion1OpensAndKeepsItsHardware(t *testing.T) {
	assertOpensAs(t, "pc/machine.json", machine{versioned: v1, Shape: v1PCShape, PC: &v1PC, ImageFilesystems: []string{"ext4"}})
	for name, pc := range map[string]*PC{"windows-uefi": &v1PC, "linux-bios": {Type: v1PC.Type}} {
		want, err := os.ReadFile("testdata/v1/pc/" + name)
		require.NoError(t, err)
		assert.Equal(t, string(want), hardware(record{Shape: v1PCShape, PC: pc}), "VMs and snapshots of earlier releases load only into the old line")
	}
}

func TestASavedPCPutsNoTextOnTheCommandLine(t *testing.T) {
	spec := Spec{Machine: &podv1.Machine{DiskBytes: v1PC.DiskBytes}}
	require.NoError(t, v1PC.check(spec))
	for cause, edit := range map[string]func(*PC){
		"no type of PC":     func(pc *PC) { pc.Type += ",dumpdtb=x" },
		"no format of disk": func(pc *PC) { pc.Base.Format = "vmdk" },
		"is to have":        func(pc *PC) { pc.DiskBytes++ },
	} {
		pc := v1PC
		edit(&pc)
		assert.ErrorContains(t, pc.check(spec), cause)
	}
}
