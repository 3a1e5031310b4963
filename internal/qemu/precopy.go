package qemu

import (
	"bytes"
	"fmt"
	"hash/maphash"
	"io"
	"time"

	"github.com/vmpool/vmpool/internal/qemu/vmstate"
	"github.com/vmpool/vmpool/snapshot"
)

const (
	// pauseGoal is how long the last pages may take.
	pauseGoal = 25 * time.Millisecond
	// So little is sent in the pause whatever the link, since a further pass would gain nothing.
	smallBacklogBytes = 2 * mib
	// maxThrottlePercent is the most of its processors' time that a guest loses.
	maxThrottlePercent = 90
	maxPasses          = 30
)

// pass is what is known near the end of one pass over a guest's memory.
type pass struct {
	number int
	// backlog is what has changed since it was sent, and lastBacklog the same a pass ago.
	backlog, lastBacklog int64
	bytesPerSecond       float64
	throttlePercent      int
}

// isLast decides when to pause: when that will be short, or when it will not get shorter.
func (p pass) isLast() bool {
	short := p.backlog <= max(smallBacklogBytes, int64(p.bytesPerSecond*pauseGoal.Seconds()))
	stuck := p.throttlePercent >= maxThrottlePercent && p.backlog > p.lastBacklog*3/4
	return short || stuck || p.number >= maxPasses
}

// pageSet has a bit for each page of a guest.
type pageSet []uint64

func newPageSet(size int64) pageSet { return make(pageSet, (size/pageBytes+63)/64) }
func (s pageSet) add(offset int64)  { s[offset/pageBytes/64] |= 1 << (offset / pageBytes % 64) }
func (s pageSet) has(offset int64) bool {
	return s[offset/pageBytes/64]&(1<<(offset/pageBytes%64)) != 0
}

// pageFilter passes on the pages of QEMU's stream that the target does not have.
type pageFilter struct {
	wire *wire
	size int64
	// readOnlyFirmware says that the target's is the same.
	readOnlyFirmware bool
	// template is the memory that the target starts with, and filled its pages that are not holes.
	template io.ReaderAt
	filled   pageSet
	sent     pageSet
	buffer   [pageBytes]byte

	// One page in each stride is a sample, and hashes has what the target holds of them.
	stride int64
	seed   maphash.Seed
	hashes map[int64]uint64
	// audit is set if QEMU may miss a write.
	audit *audit
}

func newPageFilter(w *wire, size int64, template io.ReaderAt, filled []snapshot.Extent) *pageFilter {
	const samples, maxStride = 2048, 256
	f := &pageFilter{
		wire: w, size: size, template: template, filled: newPageSet(size), sent: newPageSet(size),
		stride: min(max(size/pageBytes/samples, 1), maxStride), seed: maphash.MakeSeed(), hashes: map[int64]uint64{},
	}
	for _, e := range filled {
		for offset := e.Offset; offset < e.Offset+e.Length; offset += pageBytes {
			f.filled.add(offset)
		}
	}
	return f
}

func (f *pageFilter) take(page vmstate.Page) error {
	switch {
	case page.Block == firmwareBlock && !f.readOnlyFirmware:
		return f.wire.sendData(frameFirmware, page.Offset, page.Data)
	case page.Block != ramBlock:
		// The target's QEMU fills the others itself.
		return nil
	case page.Offset < 0 || page.Offset >= f.size:
		return fmt.Errorf("QEMU sent a page at %d, outside the guest's memory", page.Offset)
	}
	// The sample's place in its stride varies, so that no pattern of the guest's falls between them.
	if number := page.Offset / pageBytes; uint64(number%f.stride) == maphash.Comparable(f.seed, number/f.stride)%uint64(f.stride) {
		f.hashes[page.Offset] = maphash.Bytes(f.seed, page.Data)
	}
	if f.audit != nil {
		f.audit.note(page.Offset, page.Data)
	}
	if !f.sent.has(page.Offset) {
		original := zeroPage[:]
		if f.filled.has(page.Offset) {
			original = f.buffer[:]
			if _, err := f.template.ReadAt(original, page.Offset); err != nil {
				return err
			}
		}
		if bytes.Equal(page.Data, original) {
			return nil
		}
		f.sent.add(page.Offset)
	}
	return f.wire.sendData(frameMemory, page.Offset, page.Data)
}

// backlog estimates how much of the guest's memory has changed since it was taken. QEMU knows, but
// would say so only after it has decided for itself whether to pause.
func (f *pageFilter) backlog(memory io.ReaderAt) (int64, error) {
	var changed int64
	for offset, hash := range f.hashes {
		if _, err := memory.ReadAt(f.buffer[:], offset); err != nil {
			return 0, fmt.Errorf("read the guest's memory: %w", err)
		}
		if maphash.Bytes(f.seed, f.buffer[:]) != hash {
			changed++
		}
	}
	return changed * f.stride * pageBytes, nil
}
