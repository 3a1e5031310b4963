package guestlink

import (
	"bufio"
	"bytes"
	"crypto/rand"
	"io"
)

// A serial port has no connection boundaries, so sessions are marked in the byte stream itself:
//
//	escape literal      one data byte of the value escape
//	escape reset nonce  a new session starts here
//
// Any escape byte abandons the sequence before it. A writer that dies at any byte therefore
// leaves a clean prefix of its session, and the next reset is still recognised. This framing
// never changes; what runs on it is versioned by ProtocolVersion.
const (
	escape  = 0xF5 // never occurs in UTF-8
	literal = 0x00
	reset   = 0x01

	readBufferSize = 32 << 10
)

// nonce names a session. It is text, so it holds no escape byte.
type nonce [24]byte

func newNonce() (n nonce) {
	copy(n[:], rand.Text())
	return n
}

func resetMarker(n nonce) []byte {
	return append([]byte{escape, reset}, n[:]...)
}

// appendEscaped appends data to out in its wire form.
func appendEscaped(out, data []byte) []byte {
	for {
		i := bytes.IndexByte(data, escape)
		if i < 0 {
			return append(out, data...)
		}
		out = append(append(out, data[:i+1]...), literal)
		data = data[i+1:]
	}
}

// decoder splits the wire into sessions.
type decoder struct {
	wire *bufio.Reader
	// pending is the session whose marker has been read, but which nextSession has not returned.
	pending *nonce
}

func newDecoder(wire io.Reader) *decoder {
	return &decoder{wire: bufio.NewReaderSize(wire, readBufferSize)}
}

// Read returns the current session's data, and io.EOF where the next session starts.
func (d *decoder) Read(p []byte) (int, error) {
	n := 0
	for n < len(p) && d.pending == nil {
		if n > 0 && d.wire.Buffered() == 0 {
			break
		}
		if _, err := d.wire.Peek(1); err != nil {
			return n, err
		}
		window, _ := d.wire.Peek(min(d.wire.Buffered(), len(p)-n))
		if i := bytes.IndexByte(window, escape); i != 0 {
			if i > 0 {
				window = window[:i]
			}
			n += copy(p[n:], window)
			_, _ = d.wire.Discard(len(window))
			continue
		}
		if n > 0 && !d.literalIsBuffered() {
			break // what has arrived must not wait for the rest of a sequence
		}
		isLiteral, err := d.readSequence()
		if err != nil {
			return n, err
		}
		if isLiteral {
			p[n] = escape
			n++
		}
	}
	if n == 0 && d.pending != nil {
		return 0, io.EOF
	}
	return n, nil
}

func (d *decoder) literalIsBuffered() bool {
	next, _ := d.wire.Peek(min(2, d.wire.Buffered()))
	return len(next) == 2 && next[1] == literal
}

// readSequence consumes the escape sequence at the head of the wire. A torn one has no effect.
func (d *decoder) readSequence() (isLiteral bool, err error) {
	_, _ = d.wire.Discard(1)
	var session nonce
	for i := -1; i < len(session); i++ {
		b, err := d.wire.ReadByte()
		switch {
		case err != nil:
			return false, err
		case b == escape:
			return false, d.wire.UnreadByte()
		case i >= 0:
			session[i] = b
		case b != reset:
			return b == literal, nil
		}
	}
	d.pending = &session
	return false, nil
}

// nextSession drops what is left of the current session and returns the name of the next.
func (d *decoder) nextSession() (nonce, error) {
	if _, err := io.Copy(io.Discard, d); err != nil {
		return nonce{}, err
	}
	if d.pending == nil {
		return nonce{}, io.EOF
	}
	session := *d.pending
	d.pending = nil
	return session, nil
}

// encoder writes a session's data. It is not safe for concurrent use.
type encoder struct {
	wire    io.Writer
	scratch []byte
}

func (e *encoder) Write(p []byte) (int, error) {
	out := p
	if bytes.IndexByte(p, escape) >= 0 {
		e.scratch = appendEscaped(e.scratch[:0], p)
		out = e.scratch
	}
	if _, err := e.wire.Write(out); err != nil {
		return 0, err
	}
	return len(p), nil
}
