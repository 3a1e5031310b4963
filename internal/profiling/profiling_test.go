package profiling

import (
	"io"
	"log/slog"
	"net"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestProfilesAreServedUntilStopped(t *testing.T) {
	logger := slog.New(slog.DiscardHandler)
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	address, err := ParseAddress(taken.Addr().String())
	require.NoError(t, err)
	_, err = Serve(address, logger)
	assert.ErrorContains(t, err, "check pprof-address")
	require.NoError(t, taken.Close())

	stop, err := Serve(address, logger)
	require.NoError(t, err)
	get := func() (string, error) {
		response, err := http.Get("http://" + address.String() + "/debug/pprof/goroutine?debug=1")
		if err != nil {
			return "", err
		}
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		return string(body), err
	}
	profile, err := get()
	require.NoError(t, err)
	assert.Contains(t, profile, t.Name())
	stop()
	_, err = get()
	assert.Error(t, err)
}

func TestAnAddressNeedsAnIPAndAPort(t *testing.T) {
	off, err := ParseAddress("")
	require.NoError(t, err)
	assert.False(t, off.IsValid())
	for _, text := range []string{"6060", ":6060", "localhost:6060", "127.0.0.1", "127.0.0.1:0"} {
		_, err := ParseAddress(text)
		assert.ErrorContains(t, err, "write IP:PORT", text)
	}
}
