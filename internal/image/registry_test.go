package image

import (
	"encoding/pem"
	"io"
	"log"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/stretchr/testify/require"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/image/imagetest"
)

const (
	always       = podv1.PullPolicy_PULL_POLICY_ALWAYS
	ifNotPresent = podv1.PullPolicy_PULL_POLICY_IF_NOT_PRESENT
	never        = podv1.PullPolicy_PULL_POLICY_NEVER
)

// testRegistry serves one set of images twice: plainly for pushes, and through a hook for pulls.
type testRegistry struct {
	*httptest.Server
	host, pushHost string
	// hook may answer a request itself, and says whether it did.
	hook atomic.Pointer[func(http.ResponseWriter, *http.Request) bool]

	mu       sync.Mutex
	requests []string
}

func startRegistry(t *testing.T, start func(http.Handler) *httptest.Server) *testRegistry {
	images := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	forPushes := httptest.NewServer(images)
	t.Cleanup(forPushes.Close)
	r := &testRegistry{pushHost: forPushes.Listener.Addr().String()}
	r.Server = start(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		user, _, _ := request.BasicAuth()
		r.mu.Lock()
		r.requests = append(r.requests, request.URL.String()+" as "+user)
		r.mu.Unlock()
		if hook := r.hook.Load(); hook == nil || !(*hook)(w, request) {
			images.ServeHTTP(w, request)
		}
	}))
	t.Cleanup(r.Close)
	r.host = r.Listener.Addr().String()
	return r
}

func (r *testRegistry) intercept(hook func(http.ResponseWriter, *http.Request) bool) {
	r.hook.Store(&hook)
}

// count returns how many requests had part in their URL or user.
func (r *testRegistry) count(part string) (n int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, request := range r.requests {
		if strings.Contains(request, part) {
			n++
		}
	}
	return n
}

// push stores an image or an index, and returns its name for pulling.
func (r *testRegistry) push(t *testing.T, path string, image remote.Taggable) string {
	target, err := name.ParseReference(r.pushHost + "/" + path)
	require.NoError(t, err)
	require.NoError(t, remote.Push(target, image))
	return r.host + "/" + path
}

func (r *testRegistry) caFile(t *testing.T) string {
	path := filepath.Join(t.TempDir(), "ca.pem")
	require.NoError(t, os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: r.Certificate().Raw}), 0o600))
	return path
}

// demandLogin lets in any user whose password is "right".
func demandLogin(w http.ResponseWriter, request *http.Request) bool {
	if _, password, _ := request.BasicAuth(); password == "right" {
		return false
	}
	w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
	w.WriteHeader(http.StatusUnauthorized)
	return true
}

func login(user, password string) *podv1.RegistryCredential {
	return &podv1.RegistryCredential{Username: user, Password: password}
}

func spec(reference string, policy podv1.PullPolicy, credentials ...*podv1.RegistryCredential) *podv1.Image {
	return &podv1.Image{Reference: reference, PullPolicy: policy, Credentials: credentials}
}

// textImage has text as its one file's content and as its command.
func textImage(t *testing.T, text string) v1.Image {
	return imagetest.Image(t, v1.Config{Cmd: []string{text}}, imagetest.Tar(t, imagetest.File("text", text)))
}

func digestOf(t *testing.T, of interface{ Digest() (v1.Hash, error) }) string {
	digest, err := of.Digest()
	require.NoError(t, err)
	return digest.String()
}

func firstLayer(t *testing.T, image v1.Image) string {
	layers, err := image.Layers()
	require.NoError(t, err)
	return digestOf(t, layers[0])
}

func openStore(t *testing.T, config Config) *Store {
	if config.Dir == "" {
		config.Dir = t.TempDir()
	}
	config.Logger = slog.New(slog.DiscardHandler)
	store, err := Open(config)
	require.NoError(t, err)
	t.Cleanup(func() { _ = store.Close() })
	return store
}

func mustPull(t *testing.T, store *Store, owner string, spec *podv1.Image) *Image {
	t.Helper()
	image, err := store.Pull(t.Context(), owner, spec)
	require.NoError(t, err)
	return image
}

func pullError(t *testing.T, store *Store, spec *podv1.Image) error {
	_, err := store.Pull(t.Context(), "pod", spec)
	return err
}
