package podlog

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"
	"io/fs"
	"math"
	"os"
	"time"
)

// The kubelet's format for `kubectl logs --timestamps`.
const printedStamp = "2006-01-02T15:04:05.000000000Z07:00"

// pieceBytes is how much text is gathered for one write, which ends with a line.
const pieceBytes = 32 << 10

var errLimitReached = errors.New("the limit is reached")

// ReadOptions are those of `kubectl logs`.
type ReadOptions struct {
	Follow     bool
	Timestamps bool
	Since      time.Time
	// TailLines and LimitBytes are nil for no limit.
	TailLines  *int64
	LimitBytes *int64
	// After is a cursor to start from, in place of TailLines. It is valid on any host of the pod.
	After *uint64
	// Mark, if set, is given the cursor that follows each write, before it. The first write may be empty.
	Mark func(cursor uint64)
}

// segment is an open file of a log, of which the part from start to end is still to be read.
type segment struct {
	number     int
	file       content
	start, end int64
}

type content interface {
	io.ReaderAt
	io.Closer
}

// view is a log at one moment. Its files stay readable when they are rotated or deleted.
type view struct {
	segments []segment
	// end is where the last segment ends in the guest's stream. A cursor counts back from it.
	end     uint64
	ended   bool
	changed <-chan struct{}
}

// view opens the files from the one with the given number on.
func (l *Log) view(from int) (view, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.viewLocked(from)
}

func (l *Log) viewLocked(from int) (view, error) {
	v := view{ended: l.ended, changed: l.changed}
	for index := max(from-l.first, 0); index <= len(l.rotated); index++ {
		path := l.paths.current
		if index < len(l.rotated) {
			path = l.rotated[index]
		}
		file, err := os.Open(path)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		var end int64
		if err == nil {
			end, err = file.Seek(0, io.SeekEnd)
			v.segments = append(v.segments, segment{number: l.first + index, file: file, end: end})
		}
		if err != nil {
			v.close()
			return view{}, err
		}
	}
	v.end = l.end()
	return v, nil
}

// end is offset for a log that may be closed. It changes no file.
func (l *Log) end() uint64 {
	if l.file != nil {
		return l.offset()
	}
	_ = l.readCursor()
	info, err := os.Stat(l.paths.current)
	if err != nil || l.cursor.Rotating != "" {
		return l.cursor.Offset
	}
	return l.cursor.Offset + uint64(max(info.Size()-l.cursor.Position, 0))
}

// keepLast skips all but the last bytes.
func (v view) keepLast(bytes uint64) {
	for i := len(v.segments) - 1; i >= 0; i-- {
		s := &v.segments[i]
		kept := min(bytes, uint64(s.end))
		s.start, bytes = s.end-int64(kept), bytes-kept
	}
}

func (v view) close() {
	for _, s := range v.segments {
		_ = s.file.Close()
	}
}

// keepTail skips all but the last lines.
func (v view) keepTail(lines int64) error {
	block := make([]byte, MaxChunkBytes)
	for i := len(v.segments) - 1; i >= 0; i-- {
		s := &v.segments[i]
		s.start = s.end
		for lines > 0 && s.start > 0 {
			part := block[:min(s.start, int64(len(block)))]
			s.start -= int64(len(part))
			if _, err := s.file.ReadAt(part, s.start); err != nil {
				return err
			}
			// Each newline but the file's last has a line after it.
			if s.start+int64(len(part)) == s.end {
				part = part[:len(part)-1]
			}
			for lines > 0 {
				newline := bytes.LastIndexByte(part, '\n')
				if newline < 0 {
					break
				}
				if part, lines = part[:newline], lines-1; lines == 0 {
					s.start += int64(newline) + 1
				}
			}
			if s.start == 0 {
				lines--
			}
		}
	}
	return nil
}

// Read writes the text of the log. A follower that is so slow that rotation overtakes it misses
// the files that were deleted meanwhile.
func (l *Log) Read(ctx context.Context, options ReadOptions, out io.Writer) error {
	return read(ctx, l.view, options, out)
}

func read(ctx context.Context, look func(from int) (view, error), options ReadOptions, out io.Writer) error {
	p := &printer{options: options, out: out, in: bufio.NewReaderSize(nil, MaxChunkBytes)}
	var printed view
	defer func() { printed.close() }()
	for placed := false; ; {
		v, err := look(p.number)
		if err != nil {
			return err
		}
		switch {
		case placed:
			err = p.finishDeleted(printed, v)
		case options.After != nil:
			// A pod's new host may be behind its last for a moment.
			placed = v.end >= *options.After
			v.keepLast(v.end - min(v.end, *options.After))
		case options.TailLines != nil:
			placed, err = true, v.keepTail(*options.TailLines)
		default:
			placed = true
		}
		if placed && err == nil {
			err = p.print(v)
		}
		printed.close()
		if printed = v; errors.Is(err, errLimitReached) {
			return p.flush()
		}
		if err != nil || !options.Follow || v.ended {
			return err
		}
		select {
		case <-v.changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// printer turns stored lines into text, and remembers how far it has come.
type printer struct {
	options ReadOptions
	in      *bufio.Reader
	out     io.Writer
	pending []byte
	// cursor is where the pending text ends.
	cursor   uint64
	marked   bool
	number   int
	position int64
	written  int64
	midLine  bool
}

func (p *printer) print(v view) error {
	var rest uint64
	for _, s := range v.segments {
		rest += uint64(s.end)
	}
	for _, s := range v.segments {
		if err := p.printSegment(s, v.end-rest); err != nil {
			return err
		}
		rest -= uint64(s.end)
	}
	p.cursor = v.end
	return p.flush()
}

// finishDeleted prints what the last file of one view had gained when it was deleted before the next.
func (p *printer) finishDeleted(before, now view) error {
	if len(before.segments) == 0 || len(now.segments) > 0 && now.segments[0].number == p.number {
		return nil
	}
	s := before.segments[len(before.segments)-1]
	base := before.end - uint64(s.end)
	s.end = math.MaxInt64
	if err := p.printSegment(s, base); err != nil {
		return err
	}
	return p.flush()
}

func (p *printer) flush() error {
	if len(p.pending) == 0 && (p.marked || p.options.Mark == nil) {
		return nil
	}
	if p.marked = true; p.options.Mark != nil {
		p.options.Mark(p.cursor)
	}
	_, err := p.out.Write(p.pending)
	p.pending = p.pending[:0]
	return err
}

// printSegment takes the cursor at which the segment's file begins.
func (p *printer) printSegment(s segment, base uint64) error {
	if s.number != p.number {
		p.number, p.position = s.number, 0
	}
	p.position = min(max(p.position, s.start), s.end)
	p.in.Reset(io.NewSectionReader(s.file, p.position, s.end-p.position))
	for {
		raw, err := p.in.ReadSlice('\n')
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil && !errors.Is(err, bufio.ErrBufferFull) {
			return err
		}
		if len(p.pending) >= pieceBytes {
			if err := p.flush(); err != nil {
				return err
			}
		}
		p.position += int64(len(raw))
		p.cursor = base + uint64(p.position)
		if parsed, ok := parseLine(raw); ok && !parsed.time.Before(p.options.Since) {
			if err := p.printLine(parsed); err != nil {
				return err
			}
		}
	}
}

func (p *printer) printLine(l line) error {
	if p.options.Timestamps && !p.midLine {
		if err := p.write(append(l.time.AppendFormat(nil, printedStamp), ' ')); err != nil {
			return err
		}
	}
	p.midLine = l.partial
	return p.write(l.text)
}

func (p *printer) write(text []byte) error {
	limit := p.options.LimitBytes
	if limit != nil {
		text = text[:min(int64(len(text)), *limit-p.written)]
	}
	p.written += int64(len(text))
	p.pending = append(p.pending, text...)
	if limit != nil && p.written == *limit {
		return errLimitReached
	}
	return nil
}
