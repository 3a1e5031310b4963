package bundle

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestABundleOfVersion1OpensWhole(t *testing.T) {
	b, err := Open("testdata/v1")
	require.NoError(t, err)
	assert.Equal(t, Manifest{
		Version: 1, Architecture: "amd64", QEMUVersion: "7.2.22", KernelRelease: "6.1.0-59-cloud-amd64", AgentVersion: "0.1.0", AgentProtocol: 1,
		Files: []File{{Path: Kernel, Size: 7, SHA256: "a0c936696eb7d5ee3192bf53b9d281cecbb40ca9db520de72cb95817ad92ac72", Executable: true}},
	}, b.Manifest)
	assert.NoError(t, b.Verify("b80a6cbfd7d2778f28d9abb034ab24c6a0981021747610035d512f8246c131eb"), "records and snapshots name a bundle by this digest")
	assert.Equal(t,
		[]string{"bin/qemu-system-x86_64", "lib", "lib/qemu", "firmware", "vmlinux", "initrd", "modules.erofs"},
		[]string{QEMU, LibraryDir, QEMUModulesDir, FirmwareDir, Kernel, Initrd, ModulesDisk})
}
