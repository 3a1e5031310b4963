package assemble

import (
	"bytes"
	"compress/gzip"
	"debug/elf"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func compress(t *testing.T, format string, data []byte) []byte {
	var out bytes.Buffer
	var writer io.WriteCloser
	var err error
	switch format {
	case "gzip":
		writer = gzip.NewWriter(&out)
	case "zstd":
		writer, err = zstd.NewWriter(&out)
	case "lz4":
		legacy := lz4.NewWriter(&out)
		writer, err = legacy, legacy.Apply(lz4.LegacyOption(true))
	}
	require.NoError(t, err)
	_, err = writer.Write(data)
	require.NoError(t, errors.Join(err, writer.Close()))
	return out.Bytes()
}

func bzImage(payload []byte) []byte {
	image := make([]byte, 2*512+16)
	image[0x1f1] = 1
	copy(image[0x202:], "HdrS")
	binary.LittleEndian.PutUint32(image[0x248:], 16)
	binary.LittleEndian.PutUint32(image[0x24c:], uint32(len(payload)))
	return append(append(image, payload...), "the decompressor"...)
}

func TestTheKernelIsUnpackedFromEveryCompression(t *testing.T) {
	kernel := []byte(elf.ELFMAG + strings.Repeat("\xe8\x01\x00\x00\x00", 100))
	// Made by xz --x86 --lzma2 --check=crc32, as kernels are.
	xz, err := os.ReadFile("testdata/kernel.xz")
	require.NoError(t, err)
	withSize := func(data []byte) []byte { return binary.LittleEndian.AppendUint32(data, uint32(len(kernel))) }
	for format, payload := range map[string][]byte{
		"gzip": compress(t, "gzip", kernel),
		"lz4":  withSize(compress(t, "lz4", kernel)),
		"zstd": withSize(compress(t, "zstd", kernel)),
		"xz":   withSize(xz),
	} {
		got, err := extractELF(bzImage(payload))
		require.NoError(t, err, format)
		assert.Equal(t, kernel, got, format)
	}
	for want, image := range map[string][]byte{
		"not a bzImage": kernel, "cut short": bzImage(kernel)[:1100], "not an ELF file": bzImage([]byte("BZh91AY&SY")),
	} {
		_, err := extractELF(image)
		assert.ErrorContains(t, err, want)
	}
}

// moduleFile is an ELF object with only a .modinfo section.
func moduleFile(t *testing.T, info ...string) []byte {
	const names, headerBytes = "\x00.modinfo\x00", 64
	content := strings.Join(info, "\x00")
	header := elf.Header64{Version: 1, Shoff: uint64(headerBytes + len(names) + len(content)), Shentsize: 64, Shnum: 3, Shstrndx: 1}
	copy(header.Ident[:], elf.ELFMAG+"\x02\x01\x01")
	var out bytes.Buffer
	require.NoError(t, binary.Write(&out, binary.LittleEndian, header))
	out.WriteString(names + content)
	require.NoError(t, binary.Write(&out, binary.LittleEndian, []elf.Section64{
		{},
		{Type: uint32(elf.SHT_STRTAB), Off: headerBytes, Size: uint64(len(names))},
		{Name: 1, Type: uint32(elf.SHT_PROGBITS), Off: uint64(headerBytes + len(names)), Size: uint64(len(content))},
	}))
	return out.Bytes()
}

func TestModulesMayBeCompressedOrBuiltIn(t *testing.T) {
	bridge := moduleFile(t, "alias=rtnl-link-bridge", "depends=stp,llc")
	tree := fstest.MapFS{
		"modules.builtin":                        {Data: []byte("kernel/a/virtio_mmio.ko\nkernel/a/virtio_console.ko\nkernel/a/virtio_net.ko\nkernel/a/virtio-blk.ko\nkernel/a/inet_diag.ko\nkernel/a/tcp_diag.ko\nkernel/a/udp_diag.ko\n")},
		"kernel/fs/overlayfs/overlay.ko.zst":     {Data: compress(t, "zstd", moduleFile(t, "depends="))},
		"kernel/fs/erofs/erofs.ko.gz":            {Data: compress(t, "gzip", moduleFile(t, "depends=crc-table"))},
		"kernel/other/crc-table.ko":              {Data: moduleFile(t)},
		"kernel/net/bridge/bridge.ko.zst":        {Data: compress(t, "zstd", bridge)},
		"kernel/net/802/stp.ko":                  {Data: moduleFile(t, "depends=llc")},
		"kernel/net/llc/llc.ko":                  {Data: moduleFile(t)},
		"kernel/net/netfilter/needs_an_extra.ko": {Data: moduleFile(t, "depends=extra")},
		"kernel/sound/snd.ko":                    {Data: []byte("never read")},
	}
	modules, err := readModules(tree)
	require.NoError(t, err)

	initrd, err := modules.bootArchive()
	require.NoError(t, err)
	assert.Regexp(t, `(?s)modules/00-overlay\.ko\x00+\x7fELF.*modules/01-crc_table\.ko.*modules/02-erofs\.ko\x00+\x7fELF`, string(initrd))

	files, err := modules.diskFiles()
	require.NoError(t, err)
	assert.Equal(t, bridge, files["kernel/net/bridge/bridge.ko"])
	assert.Equal(t, "alias rtnl-link-bridge bridge\n", string(files["modules.alias"]))
	assert.Equal(t, "kernel/net/bridge/bridge.ko: kernel/net/802/stp.ko kernel/net/llc/llc.ko\n"+
		"kernel/net/llc/llc.ko:\nkernel/net/802/stp.ko: kernel/net/llc/llc.ko\n", string(files["modules.dep"]))

	delete(modules.builtIn, "virtio_net")
	_, err = modules.bootArchive()
	assert.ErrorContains(t, err, "virtio_net is neither a module nor built in")
}

func TestTheKernelPackageFollowsTheDistribution(t *testing.T) {
	assert.Equal(t, "linux-image-cloud-amd64", defaultKernelPackage("ID=debian\n"))
	assert.Equal(t, "linux-image-virtual", defaultKernelPackage("ID=ubuntu\nID_LIKE=debian\n"))
	assert.Equal(t, "linux-image-virtual", defaultKernelPackage("ID=pop\nID_LIKE=\"ubuntu debian\"\n"))
}

func TestADirectoryOfOtherFilesIsNotReplaced(t *testing.T) {
	out := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(out, "manifest.json"), []byte(`{"version": 1}`), 0o644))
	assert.ErrorContains(t, checkReplaceable(out), "is not a bundle")
	assert.NoError(t, checkReplaceable(filepath.Join(out, "new")))
}
