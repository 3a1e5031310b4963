package image

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/image/registry"
)

func TestMirrorsComeFirstAndGetNoCredentials(t *testing.T) {
	upstream, bare, mirror := startRegistry(t, httptest.NewServer), startRegistry(t, httptest.NewServer), startRegistry(t, httptest.NewServer)
	store := openStore(t, Config{Mirrors: []string{upstream.host + "=" + bare.URL, upstream.host + "=" + mirror.URL + "/cache/"}})
	mirror.push(t, "cache/app:1", textImage(t, "mirrored"))
	image := mustPull(t, store, "pod", spec(upstream.host+"/app:1", always, login("ann", "right")))
	assert.Equal(t, []string{"mirrored"}, image.Config.Command)
	assert.True(t, strings.HasPrefix(image.ID, upstream.host+"/app@"), image.ID)
	assert.Equal(t, 1, mirror.count("/manifests/1?ns=127.0.0.1"))
	assert.Zero(t, upstream.count("/"))

	// This mirror has the manifest, but gives no layers.
	source := textImage(t, "upstream")
	mirror.push(t, "cache/app:2", source)
	mirror.intercept(func(w http.ResponseWriter, request *http.Request) bool {
		return !strings.Contains(request.URL.Path, "/manifests/") && demandLogin(w, request)
	})
	upstream.intercept(demandLogin)
	name := upstream.push(t, "app:2", source)
	assert.Equal(t, []string{"upstream"}, mustPull(t, store, "pod", spec(name, always, login("ann", "right"))).Config.Command)
	assert.Zero(t, bare.count("as ann")+mirror.count("as ann"))
}

func TestPrivateCA(t *testing.T) {
	server := startRegistry(t, httptest.NewTLSServer)
	wanted := spec(server.push(t, "app:1", textImage(t, "a")), always)
	assert.ErrorContains(t, pullError(t, openStore(t, Config{}), wanted), "certificate signed by unknown authority")
	mustPull(t, openStore(t, Config{CAFiles: []string{server.caFile(t)}}), "pod", wanted)
	mustPull(t, openStore(t, Config{InsecureRegistries: []string{server.host}}), "pod", wanted)
}

// proxyTo sets the proxy variables to a proxy that sends all requests, for any host, to one server.
func proxyTo(t *testing.T, server *testRegistry) {
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		if request.Method != http.MethodConnect {
			server.Config.Handler.ServeHTTP(w, request)
			return
		}
		far, err := net.Dial("tcp", server.host)
		if !assert.NoError(t, err) {
			return
		}
		defer far.Close()
		near, _, err := http.NewResponseController(w).Hijack()
		if !assert.NoError(t, err) {
			return
		}
		defer near.Close()
		_, _ = io.WriteString(near, "HTTP/1.1 200 OK\r\n\r\n")
		go func() { _, _ = io.Copy(far, near) }()
		_, _ = io.Copy(near, far)
	}))
	t.Cleanup(proxy.Close)
	for name, value := range map[string]string{"HTTPS_PROXY": proxy.URL, "HTTP_PROXY": proxy.URL, "NO_PROXY": ""} {
		t.Setenv(name, value)
		t.Setenv(strings.ToLower(name), value)
	}
}

func TestProxyVariablesAndBearerTokens(t *testing.T) {
	server := startRegistry(t, httptest.NewTLSServer)
	server.push(t, "app:1", textImage(t, "a"))
	proxyTo(t, server)
	server.intercept(func(w http.ResponseWriter, request *http.Request) bool {
		switch {
		case request.URL.Path == "/token":
			if request.PostFormValue("refresh_token") == "refresh" || !demandLogin(w, request) {
				_, _ = io.WriteString(w, `{"access_token": "granted"}`)
			}
		case request.Header.Get("Authorization") != "Bearer granted":
			w.Header().Set("WWW-Authenticate", `Bearer realm="https://example.com/token",service="test"`)
			w.WriteHeader(http.StatusUnauthorized)
		default:
			return false
		}
		return true
	})
	// The test server's certificate is for example.com, and the proxy keeps the traffic on loopback.
	store := openStore(t, Config{CAFiles: []string{server.caFile(t)}})
	for _, credential := range []*podv1.RegistryCredential{login("ann", "right"), {IdentityToken: "refresh"}, {RegistryToken: "granted"}} {
		mustPull(t, store, "pod", spec("example.com/app:1", always, credential))
	}
	assert.ErrorContains(t, pullError(t, store, spec("example.com/app:1", ifNotPresent, login("ann", "wrong"))), "401")
}

func TestPlainHTTPMustBeAllowed(t *testing.T) {
	server := startRegistry(t, httptest.NewServer)
	server.push(t, "app:1", textImage(t, "a"))
	proxyTo(t, server)
	// The registry library would take this name for a local one, and fall back to plain HTTP.
	const host = "registry.localhost:5000"
	t.Run("refused", func(t *testing.T) {
		require.Error(t, pullError(t, openStore(t, Config{}), spec(host+"/app:1", always, login("ann", "right"))))
		assert.Zero(t, server.count("/"))
	})
	mustPull(t, openStore(t, Config{InsecureRegistries: []string{host}}), "pod", spec(host+"/app:1", always))
}

func TestStalledRegistryEndsThePull(t *testing.T) {
	for _, midBody := range []bool{false, true} {
		t.Run(fmt.Sprint("after the headers ", midBody), func(t *testing.T) {
			t.Parallel()
			server := startRegistry(t, httptest.NewServer)
			name := server.push(t, "app:1", textImage(t, "a"))
			server.intercept(func(w http.ResponseWriter, request *http.Request) bool {
				if !strings.Contains(request.URL.Path, "/blobs/") {
					return false
				}
				if midBody {
					_, _ = w.Write([]byte("{"))
					_ = http.NewResponseController(w).Flush()
				}
				<-request.Context().Done()
				return true
			})
			store := openStore(t, Config{StallTimeout: 300 * time.Millisecond})
			assert.ErrorContains(t, pullError(t, store, spec(name, always)), registry.ErrStalled.Error())
		})
	}
}

func TestBadSettingsAreNamed(t *testing.T) {
	for want, config := range map[string]Config{
		"want REGISTRY=URL":         {Mirrors: []string{"https://mirror.test"}},
		"must not hold credentials": {Mirrors: []string{"docker.io=https://ann:hunter2@mirror.test"}},
		"want a host":               {InsecureRegistries: []string{"http://registry.test"}},
		"holds no PEM certificate":  {CAFiles: []string{"reach_test.go"}},
		"low 90% and high 85%":      {LowPercent: 90},
		"must not be negative":      {CacheBytes: -1},
	} {
		config.Dir = t.TempDir()
		_, err := Open(config)
		require.ErrorContains(t, err, want)
		assert.NotContains(t, err.Error(), "hunter2")
	}
}
