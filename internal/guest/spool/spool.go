// Package spool holds the log of one run of a container until hostd has read it.
package spool

import (
	"context"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/internal/guestlink"
)

const (
	// replayBytes of what was sent are kept, because a hostd that dies loses what was on its way:
	// at most a stream's window of 256 KiB and the chunk in its hands.
	replayBytes = 512 << 10
	// memoryBytes is how much is held in memory. More goes to disk, up to capacity in all.
	memoryBytes = 768 << 10
	capacity    = 16 << 20
	// Patience is how long a container waits for a reader that makes no progress.
	Patience = 15 * time.Second
)

// Spool is a bounded window on a log, addressed by offsets from the log's start. When it is full
// its writer waits for the reader. If that has gone, the oldest lines are dropped.
type Spool struct {
	dir string

	mu     sync.Mutex
	chunks []chunk
	// spilled counts the chunks, always the oldest, that are in the ring file.
	spilled  int
	inMemory int
	ring     *os.File
	end      uint64
	sent     uint64
	// abandoned is set when patience has run out, until a reader makes progress again.
	abandoned bool
	closed    bool
	changed   chan struct{}
}

// chunk is whole lines.
type chunk struct {
	offset uint64
	size   int
	lines  []byte
}

func (c chunk) end() uint64 { return c.offset + uint64(c.size) }

// New returns an empty spool that overflows into a nameless file in dir.
func New(dir string) *Spool { return &Spool{dir: dir} }

// append adds whole lines, at most guestlink.MaxData bytes of them.
func (s *Spool) append(lines []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for !s.makeRoom(len(lines)) {
		if s.abandoned {
			s.dropOldest()
		} else {
			s.awaitReader()
		}
	}
	if last := len(s.chunks) - 1; last >= s.spilled && s.chunks[last].size+len(lines) <= guestlink.MaxData {
		s.chunks[last].lines = append(s.chunks[last].lines, lines...)
		s.chunks[last].size += len(lines)
	} else {
		s.chunks = append(s.chunks, chunk{offset: s.end, size: len(lines), lines: slices.Clone(lines)})
	}
	s.inMemory += len(lines)
	s.end += uint64(len(lines))
	s.notify()
}

func (s *Spool) makeRoom(size int) bool {
	for len(s.chunks) > 0 && s.chunks[0].end()+replayBytes <= s.sent {
		s.dropOldest()
	}
	if len(s.chunks) > 0 && s.end+uint64(size)-s.chunks[0].offset > capacity {
		return false
	}
	for s.inMemory+size > memoryBytes {
		if s.spill() != nil {
			return false // the disk is full, so memory is all there is
		}
	}
	return true
}

func (s *Spool) spill() (err error) {
	if s.ring == nil {
		if s.ring, err = os.OpenFile(s.dir, os.O_RDWR|unix.O_TMPFILE, 0o600); err != nil {
			return err
		}
	}
	oldest := &s.chunks[s.spilled]
	if err := acrossRing(s.ring.WriteAt, oldest.lines, oldest.offset); err != nil {
		return err
	}
	oldest.lines = nil
	s.inMemory -= oldest.size
	s.spilled++
	return nil
}

func acrossRing(transfer func([]byte, int64) (int, error), data []byte, offset uint64) error {
	position := int(offset % capacity)
	split := min(len(data), capacity-position)
	if _, err := transfer(data[:split], int64(position)); err != nil {
		return err
	}
	_, err := transfer(data[split:], 0)
	return err
}

func (s *Spool) dropOldest() {
	if s.spilled == 0 {
		s.inMemory -= s.chunks[0].size
	} else if s.spilled--; s.spilled == 0 {
		_ = s.ring.Close()
		s.ring = nil
	}
	s.chunks = slices.Delete(s.chunks, 0, 1)
}

func (s *Spool) awaitReader() {
	patience := time.NewTimer(Patience)
	defer patience.Stop()
	for sent := s.sent; s.sent == sent && !s.abandoned; {
		changed := s.nextChange()
		s.mu.Unlock()
		select {
		case <-changed:
			s.mu.Lock()
		case <-patience.C:
			s.mu.Lock()
			s.abandoned = s.sent == sent
		}
	}
}

func (s *Spool) nextChange() <-chan struct{} {
	if s.changed == nil {
		s.changed = make(chan struct{})
	}
	return s.changed
}

func (s *Spool) notify() {
	if s.changed != nil {
		close(s.changed)
		s.changed = nil
	}
}

// Close marks the end of the log, once every Writer is flushed.
func (s *Spool) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	s.notify()
}

// End is the offset at which the next line will start.
func (s *Spool) End() uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.end
}

// Discard frees the spool's memory and disk.
func (s *Spool) Discard() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(s.chunks) > 0 {
		s.dropOldest()
	}
}

// Follow sends the log from offset, or from the oldest line kept if that is later. It returns nil
// at the end of a closed log.
func (s *Spool) Follow(ctx context.Context, offset uint64, send func(offset uint64, lines []byte) error) error {
	for {
		s.mu.Lock()
		if s.sent != offset {
			s.sent, s.abandoned = offset, false
			s.notify()
		}
		start, lines, err := s.read(offset)
		changed, finished := s.nextChange(), s.closed && len(lines) == 0
		s.mu.Unlock()
		switch {
		case err != nil || finished:
			return err
		case len(lines) > 0:
			if err := send(start, lines); err != nil {
				return err
			}
			offset = start + uint64(len(lines))
		default:
			select {
			case <-changed:
			case <-ctx.Done():
				return ctx.Err()
			}
		}
	}
}

// read returns the rest of the first chunk that ends after offset. Written bytes never change, so
// the result may share a chunk's memory.
func (s *Spool) read(offset uint64) (uint64, []byte, error) {
	i := slices.IndexFunc(s.chunks, func(c chunk) bool { return c.end() > offset })
	if i < 0 {
		return offset, nil, nil
	}
	c := s.chunks[i]
	start := max(offset, c.offset)
	if i >= s.spilled {
		return start, c.lines[start-c.offset:], nil
	}
	lines := make([]byte, c.end()-start)
	return start, lines, acrossRing(s.ring.ReadAt, lines, start)
}
