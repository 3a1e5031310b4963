package server

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"sync/atomic"
	"time"
)

// lingerTimeout is how long a slow caller gets to read the end of a finished stream.
const lingerTimeout = 2 * time.Minute

// errHungUp is the cause of a request's end when its connection can carry nothing more.
var errHungUp = errors.New("the caller has hung up")

// watchHangUp makes the request's context end when the caller of an upgraded connection goes
// away. net/http stops watching a connection once it is hijacked.
func watchHangUp(w http.ResponseWriter, r *http.Request) (_ http.ResponseWriter, _ *http.Request, done func()) {
	ctx, cancel := context.WithCancelCause(r.Context())
	return &hijackWatcher{ResponseWriter: w, ctx: ctx, cancel: cancel}, r.WithContext(ctx), func() { cancel(nil) }
}

type hijackWatcher struct {
	http.ResponseWriter
	ctx    context.Context
	cancel context.CancelCauseFunc
}

func (h *hijackWatcher) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, buffered, err := http.NewResponseController(h.ResponseWriter).Hijack()
	if err != nil {
		return nil, nil, err
	}
	watched := &upgradedConn{Conn: conn, reader: buffered.Reader, cancel: h.cancel}
	context.AfterFunc(h.ctx, func() { _ = watched.Close() })
	return watched, bufio.NewReadWriter(bufio.NewReader(watched), bufio.NewWriter(watched)), nil
}

type upgradedConn struct {
	net.Conn
	reader io.Reader
	cancel context.CancelCauseFunc
	closed atomic.Bool
}

func (c *upgradedConn) Read(buffer []byte) (int, error) {
	n, err := c.reader.Read(buffer)
	if err != nil {
		_ = c.Close()
	}
	return n, err
}

func (c *upgradedConn) Write(data []byte) (int, error) {
	if c.closed.Load() {
		return 0, net.ErrClosed
	}
	return c.Conn.Write(data)
}

// Close lets the caller close first. A keep-alive that reached a closed socket would be answered
// with a reset, which discards the output that the caller has not read yet.
func (c *upgradedConn) Close() error {
	if c.closed.Swap(true) {
		return nil
	}
	c.cancel(errHungUp)
	go func() {
		defer time.AfterFunc(lingerTimeout, func() { _ = c.Conn.Close() }).Stop()
		if half, ok := c.Conn.(interface{ CloseWrite() error }); ok {
			_ = half.CloseWrite()
		}
		_, _ = io.Copy(io.Discard, c.Conn)
		_ = c.Conn.Close()
	}()
	return nil
}
