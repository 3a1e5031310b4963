package qemu

import (
	"cmp"
	"errors"
	"fmt"
	"hash/maphash"
	"io"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/internal/qemu/vmstate"
	"github.com/vmpool/vmpool/snapshot"
)

// audit finds the writes that QEMU's migration has missed. The emulator of QEMU 7.2 can leave a page
// writable in its TLB when it clears the page's dirty bit, so later stores to it go unrecorded.
// KVM keeps its own record, and needs no audit.
type audit struct {
	seed maphash.Seed
	// taken has a hash of each page as QEMU last gave it.
	taken []uint64
}

func newAudit(size int64) *audit { return &audit{maphash.MakeSeed(), make([]uint64, size/pageBytes)} }

func (a *audit) note(offset int64, page []byte) {
	a.taken[offset/pageBytes] = maphash.Bytes(a.seed, page)
}

type pageHash struct {
	offset int64
	hash   uint64
}

// survey hashes the written pages of a paused guest, which a process has at address. It may run beside note.
func (a *audit) survey(pid int, address uint64, written []snapshot.Extent) ([]pageHash, error) {
	hashes := make([]pageHash, 0, totalLength(written)/pageBytes)
	for _, e := range written {
		for offset := e.Offset; offset < e.Offset+e.Length; offset += pageBytes {
			hashes = append(hashes, pageHash{offset: offset})
		}
	}
	// The pages are scattered, so one call gathers many.
	const batchPages = 64
	buffer := make([]byte, batchPages*pageBytes)
	remote := make([]unix.RemoteIovec, 0, batchPages)
	for batch := range slices.Chunk(hashes, batchPages) {
		remote = remote[:0]
		for i, p := range batch {
			if i > 0 && p.offset == batch[i-1].offset+pageBytes {
				remote[len(remote)-1].Len += pageBytes
			} else {
				remote = append(remote, unix.RemoteIovec{Base: uintptr(address) + uintptr(p.offset), Len: pageBytes})
			}
		}
		local := unix.Iovec{Base: &buffer[0]}
		local.SetLen(len(batch) * pageBytes)
		if n, err := unix.ProcessVMReadv(pid, []unix.Iovec{local}, remote, 0); n != len(batch)*pageBytes {
			return nil, fmt.Errorf("read the guest's memory: %w", cmp.Or(err, io.ErrUnexpectedEOF))
		}
		for i := range batch {
			batch[i].hash = maphash.Bytes(a.seed, buffer[i*pageBytes:][:pageBytes])
		}
	}
	return hashes, nil
}

// correct gives take each surveyed page that QEMU last gave otherwise. It is for when QEMU has
// given all, and the survey must have ended before QEMU began to save the devices.
func (a *audit) correct(memory io.ReaderAt, surveyed []pageHash, take func(vmstate.Page) error) error {
	page := make([]byte, pageBytes)
	for _, p := range surveyed {
		taken := a.taken[p.offset/pageBytes]
		if taken == p.hash {
			continue
		}
		if _, err := memory.ReadAt(page, p.offset); err != nil {
			return fmt.Errorf("read the guest's memory: %w", err)
		}
		switch maphash.Bytes(a.seed, page) {
		case taken:
			// A device wrote it after the survey, which QEMU never misses.
		case p.hash:
			if err := take(vmstate.Page{Block: ramBlock, Offset: p.offset, Data: page}); err != nil {
				return err
			}
		default:
			return errors.New("the guest's memory kept changing while it was paused")
		}
	}
	return nil
}

// beginAudit surveys a VM that has just been paused, beside QEMU's last pass. surveyed waits for that.
func (s *sender) beginAudit() (surveyed, sendMissed func() error) {
	a := s.filter.audit
	if a == nil {
		nothing := func() error { return nil }
		return nothing, nothing
	}
	var hashes []pageHash
	surveyed = sync.OnceValue(func() error {
		written, err := writtenPages(s.vm.process, s.address, s.filter.size)
		if err == nil {
			hashes, err = a.survey(s.vm.PID(), s.address, written)
		}
		return err
	})
	s.workers.Go(func() { _ = surveyed() })
	return surveyed, func() error {
		if err := surveyed(); err != nil {
			return err
		}
		return a.correct(s.memory, hashes, func(page vmstate.Page) error {
			s.stats.MissedPages++
			return s.filter.take(page)
		})
	}
}
