package podlog

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"
	"maps"
	"slices"
)

// Copy is a run's log at one moment, as one file. Later writes and rotations do not change it.
type Copy struct {
	Run Run
	// End is where the copy ends in the guest's stream.
	End      uint64
	Size     int64
	appended int64
	view     view
}

// Copies is all the logs of a pod.
type Copies []*Copy

// Close releases the copies' files.
func (c Copies) Close() {
	for _, log := range c {
		log.view.close()
	}
}

// Copy returns the pod's logs as they are now. It reads none of them.
func (p *Pod) Copy() (Copies, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	var copies Copies
	for _, run := range slices.SortedFunc(maps.Keys(p.logs), func(a, b Run) int {
		return cmp.Or(cmp.Compare(a.Container, b.Container), cmp.Compare(a.Number, b.Number))
	}) {
		log, err := p.logs[run].copy(run)
		if err != nil {
			copies.Close()
			return nil, err
		}
		copies = append(copies, log)
	}
	return copies, nil
}

func (l *Log) copy(run Run) (*Copy, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	// Opening repairs what a kill has left.
	if err := l.open(); err != nil && !errors.Is(err, ErrEnded) {
		return nil, err
	}
	v, err := l.viewLocked(0)
	if err != nil {
		return nil, err
	}
	c := &Copy{Run: run, End: v.end, appended: l.appended, view: v}
	for _, s := range v.segments {
		c.Size += s.end
	}
	return c, nil
}

// Since returns the lines that an earlier copy of the same log lacks. earlier may be nil or closed.
func (c *Copy) Since(earlier *Copy) *io.SectionReader {
	size := c.Size
	if earlier != nil {
		size = min(size, c.appended-earlier.appended)
	}
	return io.NewSectionReader(c, c.Size-size, size)
}

// ReadAt implements io.ReaderAt.
func (c *Copy) ReadAt(into []byte, offset int64) (total int, err error) {
	for _, s := range c.view.segments {
		if offset >= s.end {
			offset -= s.end
			continue
		}
		n, err := s.file.ReadAt(into[total:total+int(min(int64(len(into)-total), s.end-offset))], offset)
		if total, offset = total+n, 0; err != nil || total == len(into) {
			return total, err
		}
	}
	return total, io.EOF
}

// Load adds lines from a copy to the log of a run, which then carries on at end in the guest's
// stream. It leaves out what is not a line of a log.
func (p *Pod) Load(run Run, saved io.Reader, end uint64) error {
	l := p.Log(run)
	offset, err := l.Offset()
	if err != nil {
		return err
	}
	var lines []byte
	flush := func() error {
		_, err := l.Append(offset, lines)
		offset, lines = offset+uint64(len(lines)), lines[:0]
		return err
	}
	for in := bufio.NewReaderSize(saved, MaxChunkBytes); ; {
		raw, err := in.ReadSlice('\n')
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil && !errors.Is(err, bufio.ErrBufferFull) {
			return err
		}
		if len(lines)+len(raw) > MaxChunkBytes {
			if err := flush(); err != nil {
				return err
			}
		}
		if _, ok := parseLine(raw); ok {
			lines = append(lines, raw...)
		}
	}
	if err := flush(); err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.offset() == end {
		return nil
	}
	return l.setCursor(cursor{Position: l.size, Offset: end})
}

// ReadCopy writes the text of a copy. A copy does not grow, so a follower ends with it.
func ReadCopy(ctx context.Context, saved io.ReaderAt, size int64, options ReadOptions, out io.Writer) error {
	return read(ctx, func(int) (view, error) {
		return view{segments: []segment{{file: borrowed{saved}, end: size}}, end: uint64(size), ended: true}, nil
	}, options, out)
}

type borrowed struct{ io.ReaderAt }

func (borrowed) Close() error { return nil }

// Await returns once the log is stored up to offset, takes no more, or ctx ends.
func (l *Log) Await(ctx context.Context, offset uint64) {
	for {
		l.mu.Lock()
		done, changed := l.open() != nil || l.offset() >= offset, l.changed
		l.mu.Unlock()
		if done {
			return
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return
		}
	}
}
