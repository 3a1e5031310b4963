package qemu

import (
	"bufio"
	"bytes"
	"io"
	"os"
	"path/filepath"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/vmpool/vmpool/internal/qemu/vmstate"
	"github.com/vmpool/vmpool/snapshot"
)

func TestThePauseComesWhenItIsShortOrWillGetNoShorter(t *testing.T) {
	for name, c := range map[string]struct {
		pass
		last bool
	}{
		"little is left":          {pass{number: 1, backlog: mib}, true},
		"the link is fast":        {pass{number: 1, backlog: 20 * mib, bytesPerSecond: 1e9}, true},
		"the link is slow":        {pass{number: 1, backlog: 20 * mib, bytesPerSecond: 1e8}, false},
		"throttling may yet help": {pass{number: 9, backlog: 20 * mib, lastBacklog: 20 * mib, throttlePercent: 70}, false},
		"throttling helps":        {pass{number: 9, backlog: 10 * mib, lastBacklog: 20 * mib, throttlePercent: 90}, false},
		"nothing helps":           {pass{number: 9, backlog: 19 * mib, lastBacklog: 20 * mib, throttlePercent: 90}, true},
		"enough passes":           {pass{number: maxPasses, backlog: 20 * mib}, true},
	} {
		assert.Equal(t, c.last, c.isLast(), name)
	}
}

// received returns a receiver of all that has been sent on a wire to buffer.
func received(t require.TestingT, w *wire, buffer *bytes.Buffer, size int64) *receiver {
	require.NoError(t, w.send(frame{kind: frameDevices}, nil))
	return &receiver{in: bufio.NewReader(buffer), memoryBytes: size, diskBytes: size, state: vmstate.NewWriter(io.Discard, microVM)}
}

func TestTheTargetEndsUpWithTheLastOfEachPage(t *testing.T) {
	const pages = 4
	fill := func(b byte) []byte { return bytes.Repeat([]byte{b}, pageBytes) }
	template := bytes.Join([][]byte{fill(1), fill(2), fill(0), fill(0)}, nil)
	rapid.Check(t, func(t *rapid.T) {
		var buffer bytes.Buffer
		w := newWire(&buffer, nil)
		f := newPageFilter(w, pages*pageBytes, bytes.NewReader(template), []snapshot.Extent{{Length: 2 * pageBytes}})
		guest, target := bytes.Clone(template), bytes.Clone(template)
		take := func(offset int64) {
			require.NoError(t, f.take(vmstate.Page{Block: ramBlock, Offset: offset, Data: guest[offset:][:pageBytes]}))
		}
		for page := range int64(pages) {
			take(page * pageBytes)
		}
		sent, _ := w.totals()
		require.Zero(t, sent)
		for range rapid.IntRange(0, 6).Draw(t, "writes") {
			offset, content := rapid.Int64Range(0, pages-1).Draw(t, "page")*pageBytes, fill(rapid.ByteRange(0, 2).Draw(t, "content"))
			changed := !bytes.Equal(content, guest[offset:][:pageBytes])
			copy(guest[offset:], content)
			backlog, err := f.backlog(bytes.NewReader(guest))
			require.NoError(t, err)
			require.Equal(t, changed, backlog == pageBytes)
			take(offset)
		}
		r := received(t, w, &buffer, pages*pageBytes)
		for next := (frame{}); next.kind != frameDevices; {
			var data []byte
			var err error
			next, data, err = r.next()
			require.NoError(t, err)
			copy(target[next.offset:], data)
		}
		require.True(t, bytes.Equal(guest, target))
		require.ErrorContains(t, f.take(vmstate.Page{Block: ramBlock, Offset: pages * pageBytes, Data: fill(1)}), "outside")
	})
}

func TestZerosThatAreWrittenToTheDiskReplaceWhatWasThere(t *testing.T) {
	var buffer bytes.Buffer
	w := newWire(&buffer, nil)
	want := bytes.Repeat([]byte{1}, 4*pageBytes)
	require.NoError(t, w.Write(0, want))
	clear(want[512:][:2*pageBytes])
	require.NoError(t, w.Write(512, want[512:]))
	r := received(t, w, &buffer, int64(len(want)))
	disk, err := os.Create(filepath.Join(t.TempDir(), "disk"))
	require.NoError(t, err)
	defer disk.Close()
	r.disk = rawDisk{disk}
	_, err = r.readMemoryAndDisk()
	require.NoError(t, err)
	got, err := os.ReadFile(disk.Name())
	require.NoError(t, err)
	assert.True(t, bytes.Equal(want, got))
}

func TestASourceCannotReachPastTheVM(t *testing.T) {
	const size = 8 * mib
	for f, want := range map[frame]string{
		{frameMemory, size, pageBytes}:       "out of bounds",
		{frameMemory, -pageBytes, pageBytes}: "out of bounds",
		{frameMemory, 1, 0}:                  "not whole pages",
		{frameDisk, 0, size}:                 "out of bounds",
		{frameDiskZeros, 1, 1<<63 - 1}:       "out of bounds",
		{frameFirmware, size, 0}:             "out of bounds",
		{frameSync, 0, 1}:                    "out of bounds",
		{frameEnd, 0, 0}:                     "frame of the kind",
	} {
		var buffer bytes.Buffer
		w := newWire(&buffer, nil)
		require.NoError(t, w.send(f, nil))
		_, err := received(t, w, &buffer, size).readMemoryAndDisk()
		assert.ErrorContains(t, err, want, "%+v", f)
	}
	for f, want := range map[frame]string{{frameHello, size + 1, wireVersion}: "may have 8388608", {frameHello, size, wireVersion + 1}: "version 1"} {
		var buffer bytes.Buffer
		require.NoError(t, newWire(&buffer, nil).send(f, nil))
		_, err := readHello(&buffer, size)
		assert.ErrorContains(t, err, want)
	}
}

func TestAnAuditFindsAWriteThatQEMUMissed(t *testing.T) {
	const size = 70 * pageBytes
	guest, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	defer func() { assert.NoError(t, unix.Munmap(guest)) }()
	a := newAudit(size)
	for offset := int64(0); offset < size; offset += pageBytes {
		a.note(offset, guest[offset:][:pageBytes])
	}
	guest[pageBytes], guest[size-1] = 1, 1
	surveyed, err := a.survey(os.Getpid(), uint64(uintptr(unsafe.Pointer(&guest[0]))), []snapshot.Extent{{Length: 3 * pageBytes}, {Offset: 4 * pageBytes, Length: size - 4*pageBytes}})
	require.NoError(t, err)
	guest[0] = 2
	a.note(0, guest[:pageBytes])
	a.note(pageBytes, guest[pageBytes:][:pageBytes])

	var corrected []vmstate.Page
	require.NoError(t, a.correct(bytes.NewReader(guest), surveyed, func(page vmstate.Page) error {
		corrected = append(corrected, page)
		return nil
	}))
	assert.Equal(t, []vmstate.Page{{Block: ramBlock, Offset: size - pageBytes, Data: guest[size-pageBytes:]}}, corrected)

	guest[size-1] = 2
	assert.ErrorContains(t, a.correct(bytes.NewReader(guest), surveyed, nil), "kept changing")
}
