package qemu

import (
	"bufio"
	"bytes"
	"io"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/vmpool/vmpool/internal/qemu/vmstate"
)

// FuzzMoveFrames checks that no source makes a target write outside the VM's memory or disk.
func FuzzMoveFrames(f *testing.F) {
	const size = 16 * pageBytes
	hello, page := frame{frameHello, size, wireVersion}, bytes.Repeat([]byte{1}, pageBytes)
	for _, frames := range [][]frame{
		{hello, {frameDisk, 5, 3}, {frameDiskZeros, 0, size}, {kind: frameSync}, {frameDevices, 0, 2}, {frameDevices, 2, 1}, {kind: frameEnd}},
		{hello, {frameMemory, size - pageBytes, pageBytes}},
		{hello, {frameFirmware, 0, pageBytes}},
		{hello, {frameMemory, size, pageBytes}},
		{hello, {frameDisk, 1<<63 - 1, 2}},
	} {
		var stream bytes.Buffer
		source := newWire(&stream, nil)
		for _, next := range frames {
			data := page[:0]
			if next.kind != frameHello && next.kind != frameDiskZeros {
				data = page[:next.length]
			}
			require.NoError(f, source.send(next, data))
		}
		require.NoError(f, source.out.Flush())
		f.Add(stream.Bytes())
	}
	f.Fuzz(func(t *testing.T, stream []byte) {
		var toQEMU bytes.Buffer
		r := &receiver{in: bufio.NewReader(bytes.NewReader(stream)), answers: io.Discard, memoryBytes: size, state: vmstate.NewWriter(&toQEMU, microVM)}
		var err error
		if r.diskBytes, err = readHello(r.in, size); err != nil {
			return
		}
		require.True(t, 0 < r.diskBytes && r.diskBytes <= size, r.diskBytes)
		disk, err := newMemoryFile("disk", r.diskBytes)
		require.NoError(t, err)
		defer disk.Close()
		r.disk = rawDisk{disk}

		devices, err := r.readMemoryAndDisk()
		require.NoError(t, r.state.Flush())
		for _, page := range pagesFor(t, bytes.Clone(toQEMU.Bytes())) {
			require.True(t, page.Offset >= 0 && page.Offset < map[string]int64{ramBlock: size, firmwareBlock: maxFirmwareBytes}[page.Block], page.Offset)
		}
		if before := toQEMU.Len(); err == nil {
			_ = r.readDevices(devices)
			require.LessOrEqual(t, toQEMU.Len()-before, len(stream))
		}
		info, err := disk.Stat()
		require.NoError(t, err)
		require.Equal(t, r.diskBytes, info.Size())
	})
}

// pagesFor returns where the pages go that a vmstate.Writer has written so far.
func pagesFor(t *testing.T, written []byte) (pages []vmstate.Page) {
	// A Reader takes memory only as the first of several parts.
	const firstPart = 1
	written[bytes.Index(written, []byte(microVM))+len(microVM)] = firstPart
	for reader := vmstate.NewReader(bufio.NewReader(bytes.NewReader(written))); ; {
		page, err := reader.Step()
		if err != nil {
			require.ErrorIs(t, err, io.ErrUnexpectedEOF)
			return pages
		}
		if page.Data != nil {
			pages = append(pages, page)
		}
	}
}
