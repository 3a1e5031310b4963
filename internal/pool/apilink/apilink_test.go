package apilink

import (
	"context"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"k8s.io/client-go/rest"
)

// server answers with what status returns for a path, and refuses the connection at zero.
type server struct {
	status   func(path string) int
	requests atomic.Int64
}

func (s *server) RoundTrip(request *http.Request) (*http.Response, error) {
	s.requests.Add(1)
	status := s.status(request.URL.Path)
	if status == 0 {
		return nil, syscall.ECONNREFUSED
	}
	return &http.Response{StatusCode: status, Body: io.NopCloser(strings.NewReader(""))}, nil
}

// connect returns a function that gets a path, and says with which status and after how long it was answered.
func (s *server) connect(t *testing.T) func(ctx context.Context, path string) (int, time.Duration) {
	config, err := Resilient(&rest.Config{Host: "http://api.test/prefix", Transport: s}, &Dialer{}, slog.New(slog.DiscardHandler))
	require.NoError(t, err)
	client, err := rest.HTTPClientFor(config)
	require.NoError(t, err)
	return func(ctx context.Context, path string) (int, time.Duration) {
		start := time.Now()
		request, _ := http.NewRequestWithContext(ctx, http.MethodGet, "http://api.test/prefix"+path, nil)
		response, err := client.Do(request)
		if err != nil {
			return 0, time.Since(start)
		}
		defer response.Body.Close()
		return response.StatusCode, time.Since(start)
	}
}

func downFor(outage time.Duration, status int) func(string) int {
	end := time.Now().Add(outage)
	return func(string) int {
		if time.Now().Before(end) {
			return status
		}
		return http.StatusOK
	}
}

func TestWatchesResumeWithinASecondOfALongOutageAndSpareTheServer(t *testing.T) {
	for _, meanwhile := range []int{0, http.StatusServiceUnavailable} {
		synctest.Test(t, func(t *testing.T) {
			const outage, watches = 10*time.Minute + 7*time.Second, 100
			s := &server{status: downFor(outage, meanwhile)}
			get := s.connect(t)
			var waiting sync.WaitGroup
			for range watches {
				waiting.Go(func() {
					status, took := get(t.Context(), "/pods?watch=true")
					assert.Equal(t, http.StatusOK, status)
					assert.LessOrEqual(t, took, outage+time.Second)
				})
			}
			waiting.Wait()
			assert.Less(t, s.requests.Load(), int64(outage/probeInterval+watches*(outage/longestWait+5)))
		})
	}
}

func TestOtherCallsAndCancelledWatchesDoNotWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		get := (&server{status: downFor(time.Hour, 0)}).connect(t)
		status, took := get(t.Context(), "/pods")
		assert.Zero(t, status)
		assert.Zero(t, took)

		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		status, took = get(ctx, "/pods?watch=true")
		assert.Zero(t, status)
		assert.Equal(t, time.Second, took)
		time.Sleep(longestWait) // The probes end by themselves.
	})
}

func TestAWatchThatAHealthyServerRefusesFailsAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &server{status: func(path string) int {
			if path == "/prefix/readyz" {
				return http.StatusOK
			}
			return http.StatusServiceUnavailable
		}}
		status, took := s.connect(t)(t.Context(), "/pods?watch=true")
		assert.Equal(t, http.StatusServiceUnavailable, status)
		assert.Zero(t, took)
	})
}

func TestWatchesResumeWhereTheProbeIsForbidden(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		others := downFor(time.Second, 0)
		s := &server{status: func(path string) int {
			if path == "/prefix/readyz" {
				return http.StatusForbidden
			}
			return others(path)
		}}
		status, took := s.connect(t)(t.Context(), "/pods?watch=true")
		assert.Equal(t, http.StatusOK, status)
		assert.LessOrEqual(t, took, longestWait+time.Second)
	})
}

func TestConnectionsHaveTheLimitOnSilence(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	config, err := Resilient(&rest.Config{Host: listener.Addr().String()}, &Dialer{}, slog.Default())
	require.NoError(t, err)

	conn, err := config.Dial(t.Context(), "tcp", listener.Addr().String())
	require.NoError(t, err)
	defer conn.Close()
	raw, err := conn.(*net.TCPConn).SyscallConn()
	require.NoError(t, err)
	require.NoError(t, raw.Control(func(fd uintptr) {
		limit, err := unix.GetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT)
		assert.NoError(t, err)
		assert.EqualValues(t, silenceLimit.Milliseconds(), limit)
	}))
}

func TestWhatAStalledConnectionHasNotDeliveredNeverArrives(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	var dialer Dialer
	connect := func() (client, server net.Conn) {
		client, err := dialer.dial(t.Context(), "tcp", listener.Addr().String())
		require.NoError(t, err)
		server, err = listener.Accept()
		require.NoError(t, err)
		t.Cleanup(func() { _, _ = client.Close(), server.Close() })
		return client, server
	}
	idle, _ := connect()
	stalled, peer := connect()
	// The peer reads nothing, so the write ends with the buffers of both sides full.
	require.NoError(t, stalled.SetWriteDeadline(time.Now().Add(time.Second)))
	written, err := stalled.Write(make([]byte, 64<<20))
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)

	dialer.DropUndelivered()
	arrived, err := io.Copy(io.Discard, peer)
	assert.ErrorIs(t, err, syscall.ECONNRESET)
	assert.Less(t, arrived, int64(written))
	_, err = idle.Write([]byte("watch"))
	assert.NoError(t, err)
}
