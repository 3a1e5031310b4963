package proxy

import (
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"net/url"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func allowAll(netip.AddrPort) error { return nil }

func start(t *testing.T, handler http.Handler) *url.URL {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	address, err := url.Parse(server.URL)
	require.NoError(t, err)
	return address
}

// fetchThrough gets a page from a local HTTPS server through a proxy.
func fetchThrough(t *testing.T, proxy Connect) (string, error) {
	target := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "a layer") }))
	defer target.Close()
	client := target.Client()
	client.Transport.(*http.Transport).Proxy = http.ProxyURL(start(t, proxy))
	response, err := client.Get(target.URL)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	return string(body), err
}

func TestConnectTunnelsHTTPS(t *testing.T) {
	body, err := fetchThrough(t, Connect{Allow: allowAll})
	require.NoError(t, err)
	assert.Equal(t, "a layer", body)
}

func TestConnectRefusesTheMachinesOwnServices(t *testing.T) {
	_, err := fetchThrough(t, Connect{Allow: OutsideHTTPS})
	assert.ErrorContains(t, err, "Bad Gateway")
}

func TestOutsideHTTPS(t *testing.T) {
	for target, allowed := range map[string]bool{
		"198.51.100.7:443": true, "[2001:db8::1]:443": true, "198.51.100.7:22": false,
		"127.0.0.1:443": false, "[::ffff:127.0.0.1]:443": false, "0.0.0.0:443": false, "[fe80::1]:443": false,
	} {
		assert.Equal(t, allowed, OutsideHTTPS(netip.MustParseAddrPort(target)) == nil, target)
	}
}

func TestConnectUsesTheMachinesProxy(t *testing.T) {
	var tunnels atomic.Int32
	upstream := start(t, http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		if request.Header.Get("Proxy-Authorization") != "Basic dXNlcjp3b3Jk" {
			http.Error(w, "who are you?", http.StatusProxyAuthRequired)
			return
		}
		tunnels.Add(1)
		Connect{Allow: allowAll}.ServeHTTP(w, request)
	}))
	withPassword := *upstream
	withPassword.User = url.UserPassword("user", "word")

	_, err := fetchThrough(t, Connect{Allow: allowAll, Upstream: http.ProxyURL(upstream)})
	require.Error(t, err)
	body, err := fetchThrough(t, Connect{Allow: allowAll, Upstream: http.ProxyURL(&withPassword)})

	require.NoError(t, err)
	assert.Equal(t, "a layer", body)
	assert.EqualValues(t, 1, tunnels.Load())
}

func TestConnectRefusesPlainRequests(t *testing.T) {
	recorder := httptest.NewRecorder()
	Connect{Allow: func(netip.AddrPort) error { return errors.New("unreached") }}.ServeHTTP(recorder, httptest.NewRequest(http.MethodGet, "/", nil))
	assert.Equal(t, http.StatusMethodNotAllowed, recorder.Code)
}

func TestForwardPassesOnTheEndOfInput(t *testing.T) {
	listen := func() net.Listener {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		t.Cleanup(func() { _ = listener.Close() })
		return listener
	}
	front, back := listen(), listen()
	go func() { _ = Forward(front, func() (net.Conn, error) { return net.Dial("tcp", back.Addr().String()) }) }()
	client, err := net.Dial("tcp", front.Addr().String())
	require.NoError(t, err)
	defer client.Close()
	_, err = io.WriteString(client, "question")
	require.NoError(t, errors.Join(err, client.(*net.TCPConn).CloseWrite()))

	server, err := back.Accept()
	require.NoError(t, err)
	question, err := io.ReadAll(server)
	require.NoError(t, err)
	_, err = io.WriteString(server, "answer")
	require.NoError(t, errors.Join(err, server.Close()))
	answer, err := io.ReadAll(client)

	require.NoError(t, err)
	assert.Equal(t, "question answer", string(question)+" "+string(answer))
}
