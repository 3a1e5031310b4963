package qemu

import (
	"bytes"
	"context"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/vmpool/vmpool/snapshot"
)

const ramBlocks = "              Block Name    PSize              Offset               Used              Total\r\n" +
	"                     ram    4 KiB  0x0000000000000000 0x0000000010000000 0x0000000010000000\r\n" +
	"    /rom@etc/acpi/tables    4 KiB  0x0000000010040000 0x0000000000001000 0x0000000000200000\r\n" +
	"                 pc.bios    4 KiB  0x0000000010000000 0x0000000000010000 0x0000000000010000\r\n"

func TestQEMUsAnswersAreChecked(t *testing.T) {
	size, err := parseFirmwareSize(ramBlocks)
	require.NoError(t, err)
	assert.EqualValues(t, 64<<10, size)
	for answer, want := range map[string]string{
		"": "no usable firmware",
		strings.ReplaceAll(ramBlocks, "0x0000000000010000", "0x0000010000000000"): "no usable firmware",
		strings.ReplaceAll(ramBlocks, "/rom@etc/acpi/tables", "vga.vram"):         `"vga.vram", that this build cannot save`,
	} {
		_, err := parseFirmwareSize(answer)
		assert.ErrorContains(t, err, want)
	}

	address, err := parseHostAddress("Host virtual address for 0x0 (ram) is 0x7fa343e00000\r\n", ramBlock)
	require.NoError(t, err)
	assert.EqualValues(t, 0x7fa343e00000, address)
	for _, answer := range []string{"No memory is mapped", "(pc.bios) is 0x1000", "(ram) is 0x1001", "(ram) is 0xfffffffffffff000"} {
		_, err := parseHostAddress(answer, ramBlock)
		assert.ErrorContains(t, err, "does not say where", answer)
	}
}

func TestAnOverlayReadsEachByteFromItsLayer(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		const size = 64
		o := overlay{top: strings.NewReader(strings.Repeat("t", size)), bottom: strings.NewReader(strings.Repeat("b", size))}
		want := bytes.Repeat([]byte("b"), size)
		for at := rapid.Int64Range(0, 8).Draw(t, "start"); at < size; at += rapid.Int64Range(0, 8).Draw(t, "gap") {
			length := rapid.Int64Range(1, min(8, size-at)).Draw(t, "length")
			o.extents = append(o.extents, snapshot.Extent{Offset: at, Length: length})
			at += int64(copy(want[at:], bytes.Repeat([]byte("t"), int(length))))
		}
		from := rapid.Int64Range(0, size).Draw(t, "from")
		to := rapid.Int64Range(from, size).Draw(t, "to")
		got, err := io.ReadAll(io.NewSectionReader(o, from, to-from))
		require.NoError(t, err)
		require.Equal(t, string(want[from:to]), string(got))
	})
}

func TestADiskIsCopiedWithItsHolesAndNoFurtherThanItsSize(t *testing.T) {
	const size = 1 << 30
	disk, err := os.Create(filepath.Join(t.TempDir(), "disk"))
	require.NoError(t, err)
	defer disk.Close()
	for _, offset := range []int64{5000, size - 2, 2 * size} {
		_, err := disk.WriteAt([]byte("data"), offset)
		require.NoError(t, err)
	}
	target, err := os.Create(disk.Name() + ".copy")
	require.NoError(t, err)
	defer target.Close()
	extents, err := shareOrList(target, disk, size)
	require.NoError(t, err)
	require.NoError(t, copyExtents(t.Context(), target, disk, extents))

	var info unix.Stat_t
	require.NoError(t, unix.Stat(target.Name(), &info))
	assert.EqualValues(t, size, info.Size)
	assert.Less(t, info.Blocks*512, int64(8*mib))
	for offset, want := range map[int64]string{4999: "\x00data", size - 3: "\x00da"} {
		got, err := io.ReadAll(io.NewSectionReader(target, offset, 5))
		require.NoError(t, err)
		assert.Equal(t, want, string(got))
	}
	assert.ErrorIs(t, checkRoom(target, 1<<60), unix.ENOSPC)
}

func TestATurnIsOneCallersAtATime(t *testing.T) {
	var turns turns
	done, err := turns.take(t.Context(), "a")
	require.NoError(t, err)
	impatient, cancel := context.WithCancel(t.Context())
	cancel()
	_, err = turns.take(impatient, "a")
	assert.ErrorIs(t, err, context.Canceled)
	_, err = turns.take(impatient, "b")
	assert.NoError(t, err)
	go done()
	_, err = turns.take(t.Context(), "a")
	assert.NoError(t, err)
}
