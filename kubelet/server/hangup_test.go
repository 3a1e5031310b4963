package server

import (
	"bytes"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestASlowCallerGetsAllOutputThoughItSendsKeepAlivesAfterTheEnd(t *testing.T) {
	output, ended := bytes.Repeat([]byte("x"), 16<<10), make(chan struct{})
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		defer close(ended)
		w, _, done := watchHangUp(w, r)
		defer done()
		conn, _, err := http.NewResponseController(w).Hijack()
		if assert.NoError(t, err) {
			_, err = conn.Write(output)
			assert.NoError(t, err)
			assert.NoError(t, conn.Close())
		}
	}))
	defer server.Close()
	caller, err := net.Dial("tcp", server.Listener.Addr().String())
	require.NoError(t, err)
	defer caller.Close()
	_, err = io.WriteString(caller, "GET / HTTP/1.1\r\nHost: node\r\n\r\n")
	require.NoError(t, err)
	<-ended

	// A closed socket answers the first with a reset, which fails a later one.
	for range 1000 {
		_, err = io.WriteString(caller, "ping")
		require.NoError(t, err)
	}
	received, err := io.ReadAll(caller)
	require.NoError(t, err)
	assert.Equal(t, output, received)
}
