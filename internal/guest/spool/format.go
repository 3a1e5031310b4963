package spool

import (
	"bytes"
	"slices"
	"sync"
	"time"

	"github.com/vmpool/vmpool/internal/guestlink"
)

const (
	// maxLine is where containerd splits a line into partial ones.
	maxLine    = 16 << 10
	maxPrefix  = 64
	timeLayout = "2006-01-02T15:04:05.000000000Z"
	tagFull    = 'F'
	tagPartial = 'P'
)

// Writer turns one output of a container into CRI log lines: "TIME STREAM TAG TEXT".
type Writer struct {
	spool  *Spool
	stream string

	mu      sync.Mutex
	pending []byte // the line so far
	batch   []byte
}

// Writer returns the writer for "stdout" or "stderr".
func (s *Spool) Writer(stream string) *Writer { return &Writer{spool: s, stream: stream} }

// Write never fails.
func (w *Writer) Write(data []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	prefix := w.prefix()
	for piece := range bytes.Lines(data) {
		line := piece
		if len(w.pending) > 0 {
			w.pending = append(w.pending, piece...)
			line = w.pending
		}
		line, complete := bytes.CutSuffix(line, []byte("\n"))
		if complete {
			line = bytes.TrimSuffix(line, []byte("\r"))
		}
		for ; len(line) > maxLine; line = line[maxLine:] {
			w.add(prefix, tagPartial, line[:maxLine])
		}
		if complete {
			w.add(prefix, tagFull, line)
			line = nil
		}
		w.pending = append(w.pending[:0], line...)
	}
	w.appendBatch()
	return len(data), nil
}

// Flush logs the line so far as a partial one, which readers join with its rest.
func (w *Writer) Flush() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.pending) > 0 {
		w.add(w.prefix(), tagPartial, w.pending)
		w.pending = w.pending[:0]
		w.appendBatch()
	}
}

func (w *Writer) prefix() []byte {
	prefix := time.Now().UTC().AppendFormat(make([]byte, 0, maxPrefix), timeLayout)
	return append(append(append(prefix, ' '), w.stream...), ' ')
}

func (w *Writer) add(prefix []byte, tag byte, text []byte) {
	if len(w.batch)+maxPrefix+len(text) > guestlink.MaxData {
		w.appendBatch()
	}
	w.batch = append(append(append(append(w.batch, prefix...), tag, ' '), text...), '\n')
}

func (w *Writer) appendBatch() {
	if len(w.batch) > 0 {
		w.spool.append(w.batch)
		w.batch = w.batch[:0]
	}
}

// Tail returns the end of the log as the container wrote it, within both limits.
func (s *Spool) Tail(maxLines, maxBytes int) []byte {
	s.mu.Lock()
	defer s.mu.Unlock()
	var tail []byte
	for _, c := range slices.Backward(s.chunks[s.spilled:]) {
		for rest := c.lines; len(rest) > 0 && maxLines > 0 && len(tail) < maxBytes; maxLines-- {
			start := bytes.LastIndexByte(rest[:len(rest)-1], '\n') + 1
			fields := bytes.SplitN(rest[start:], []byte(" "), 4)
			text := fields[3]
			if fields[2][0] == tagPartial {
				text = text[:len(text)-1]
			}
			tail, rest = slices.Concat(text, tail), rest[:start]
		}
	}
	return tail[max(0, len(tail)-maxBytes):]
}
