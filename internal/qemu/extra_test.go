package qemu

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestExtraDisksOfVersion1OpenWhole(t *testing.T) {
	r, m := v1Record, v1Machine
	r.ExtraDisks, m.ExtraDiskBytes = []extraDisk{{Path: "/volumes/pvc-1/disk.2", Bytes: 1 << 30}}, []int64{1 << 30, 16 << 20}
	assertOpensAs(t, "qemu-with-extra-disks.json", r)
	assertOpensAs(t, "machine-with-extra-disks.json", m)
	assert.Equal(t, []int{0, 19}, r.writableSlots(), "a saved guest has its disks in these")
	assert.ErrorContains(t, m.checkExtraDisks(nil), "it had extra disks of [1073741824 16777216] bytes, and is given []")
}

func TestEachDiskOfAMoveGetsItsOwnWritesAndNoOthers(t *testing.T) {
	var files []*os.File
	for range 3 {
		file, err := os.Create(filepath.Join(t.TempDir(), "disk"))
		require.NoError(t, err)
		defer file.Close()
		files = append(files, file)
	}
	receive := func(send func(*wire)) error {
		var buffer bytes.Buffer
		w := newWire(&buffer, nil)
		send(w)
		r := received(t, w, &buffer, pageBytes)
		r.disk, r.extra, r.extraBytes = rawDisk{files[0]}, files[1:], []int64{2 * pageBytes, pageBytes}
		_, err := r.readMemoryAndDisk()
		return err
	}
	require.NoError(t, receive(func(w *wire) {
		for start, text := range map[int64]string{0: "own", pageBytes: "first", 3 * pageBytes: "second"} {
			require.NoError(t, shiftedDisk{w, start}.Write(0, []byte(text)))
		}
	}))
	for i, want := range []string{"own", "first", "second"} {
		got, err := os.ReadFile(files[i].Name())
		require.NoError(t, err)
		assert.Equal(t, want, string(got))
	}
	for _, offset := range []int64{-1, pageBytes - 1, 3*pageBytes - 1, 4*pageBytes - 1, 4 * pageBytes} {
		assert.ErrorContains(t, receive(func(w *wire) { require.NoError(t, w.Write(offset, []byte("xx"))) }), "out of bounds", "at %d", offset)
	}
}
