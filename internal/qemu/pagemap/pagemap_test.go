package pagemap

import (
	"os"
	"path/filepath"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestOnlyWrittenPagesAreFound(t *testing.T) {
	// More runs than one scan returns, and more pages than one read.
	const size, stride, runs = 160 << 20, 8 * pageBytes, 5000
	file, err := os.Create(filepath.Join(t.TempDir(), "base"))
	require.NoError(t, err)
	defer file.Close()
	require.NoError(t, file.Truncate(size))
	memory, err := unix.Mmap(int(file.Fd()), 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE)
	require.NoError(t, err)
	defer func() { assert.NoError(t, unix.Munmap(memory)) }()
	require.NoError(t, unix.Madvise(memory, unix.MADV_RANDOM))

	var want []Run
	for offset := int64(0); offset < runs*stride; offset += stride {
		memory[offset] = 1
		require.Zero(t, memory[offset+pageBytes])
		want = append(want, Run{offset, pageBytes})
	}
	memory[size-pageBytes-1], memory[size-1] = 0, 0
	want = append(want, Run{size - 2*pageBytes, 2 * pageBytes})

	own, err := os.Open("/proc/self/pagemap")
	require.NoError(t, err)
	defer own.Close()
	for name, find := range map[string]func(*os.File, uint64, int64) ([]Run, error){"this kernel's way": Written, "an old kernel's": readEntries} {
		got, err := find(own, uint64(uintptr(unsafe.Pointer(&memory[0]))), size)
		require.NoError(t, err, name)
		assert.Equal(t, want, got, name)
	}
}
