package diskimage

import (
	"bytes"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func inspect(disk []byte) (Format, int64, error) {
	return Inspect(io.NewSectionReader(bytes.NewReader(disk), 0, int64(len(disk))))
}

// made returns a disk of 64 MiB from qemu-img.
func made(t testing.TB, options string) []byte {
	create := exec.Command("qemu-img", append(strings.Fields("create "+options), "disk", "64M")...)
	create.Dir = t.TempDir()
	output, err := create.CombinedOutput()
	require.NoError(t, err, string(output))
	disk, err := os.ReadFile(filepath.Join(create.Dir, "disk"))
	require.NoError(t, err)
	return disk
}

func TestInspectTakesWholeDisksOnly(t *testing.T) {
	for _, options := range []string{"-f qcow2", "-f qcow2 -o compat=0.10", "-f qcow2 -o compression_type=zstd"} {
		format, size, err := inspect(made(t, options))
		require.NoError(t, err, options)
		assert.Equal(t, QCOW2, format)
		assert.EqualValues(t, 64<<20, size)
	}
	format, size, err := inspect(append(make([]byte, 510), 0x55, 0xaa, 0))
	require.NoError(t, err)
	assert.Equal(t, Raw, format)
	assert.EqualValues(t, 513, size)

	for options, cause := range map[string]string{
		"-f qcow2 -u -F raw -b base":                "names a backing file",
		"-f qcow2 -o compat=0.10 -u -F raw -b base": "names a backing file",
		"-f qcow2 -o data_file=data":                "names an external data file",
		"-f qcow":                                   "qcow of version 1",
		"-f vmdk":                                   "neither qcow2 nor raw",
	} {
		_, _, err := inspect(made(t, options))
		assert.ErrorContains(t, err, cause, options)
	}
	_, _, err = inspect([]byte("<html>"))
	assert.ErrorContains(t, err, "only 6 bytes")
}

func FuzzInspect(f *testing.F) {
	f.Add(made(f, "-f qcow2")[:sectorBytes])
	f.Fuzz(func(t *testing.T, disk []byte) {
		if format, size, err := inspect(disk); err == nil {
			require.Positive(t, size)
			require.True(t, format == Raw || bytes.Equal(disk[8:16], make([]byte, 8)), "it has a backing file")
		}
	})
}

func TestQEMUFindsAnOverlaySoundBeforeAndAfterWrites(t *testing.T) {
	for _, size := range []int64{16 << 20, 10<<30 + 1<<20, 4<<40 + 1<<30} {
		file, err := os.Create(filepath.Join(t.TempDir(), "overlay"))
		require.NoError(t, err)
		require.NoError(t, WriteOverlay(file, size))
		format, seen, err := Inspect(io.NewSectionReader(file, 0, size))
		require.NoError(t, err)
		assert.Equal(t, QCOW2, format)
		assert.Equal(t, size, seen)
		require.NoError(t, file.Close())
		for _, command := range [][]string{
			{"qemu-io", "-f", "qcow2", "-c", "read -P 0 0 1M", "-c", "write -P 7 15M 1M", "-c", "read -P 7 15M 1M"},
			{"qemu-img", "check", "-f", "qcow2"},
		} {
			output, err := exec.Command(command[0], append(command[1:], file.Name())...).CombinedOutput()
			require.NoError(t, err, string(output))
		}
	}
}
