package guestlink

import (
	"errors"
	"io"
	"sync"
	"time"

	"github.com/hashicorp/yamux"
)

// readers ends the reads of a session's streams as soon as yamux closes its connection. yamux ends
// them only some steps later, and meanwhile they spin, which with many keeps it from those steps.
type readers struct {
	mu    sync.Mutex
	open  map[*yamux.Stream]struct{}
	ended bool
}

// of returns the reader of a stream. It is looked after only while a Read is under way.
func (r *readers) of(stream *yamux.Stream) io.Reader { return streamReader{r, stream} }

func (r *readers) end() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.ended = true
	for stream := range r.open {
		expire(stream)
	}
}

// expire leaves what the stream has received to be read.
func expire(stream *yamux.Stream) { _ = stream.SetReadDeadline(time.Unix(0, 1)) }

func (r *readers) enter(stream *yamux.Stream) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.open == nil {
		r.open = map[*yamux.Stream]struct{}{}
	}
	if r.open[stream] = struct{}{}; r.ended {
		expire(stream)
	}
}

func (r *readers) leave(stream *yamux.Stream) (ended bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.open, stream)
	return r.ended
}

type streamReader struct {
	readers *readers
	stream  *yamux.Stream
}

func (s streamReader) Read(into []byte) (int, error) {
	s.readers.enter(s.stream)
	n, err := s.stream.Read(into)
	if s.readers.leave(s.stream) && errors.Is(err, yamux.ErrTimeout) {
		err = io.EOF
	}
	return n, err
}

// endingCloser is the Closer of a multiplexer's connection.
type endingCloser struct {
	readers *readers
	conn    io.Closer
}

func (c endingCloser) Close() error {
	c.readers.end()
	return c.conn.Close()
}
