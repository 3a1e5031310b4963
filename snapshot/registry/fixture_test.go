package registry

import (
	"bytes"
	"io"
	"log"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	ociregistry "github.com/google/go-containerregistry/pkg/registry"
	"github.com/stretchr/testify/require"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/snapshot"
)

const podKind, imageKind = snapshotv1.Kind_KIND_POD, snapshotv1.Kind_KIND_IMAGE

// Noise does not compress, so it would show in a blob that was not encrypted. Memory has three chunks.
var memory, disk, poolKey = noise(1, 2<<20), noise(2, 256<<10), noise(3, keyBytes)

func noise(seed byte, size int) []byte {
	content := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(content)
	return content
}

func keyOf(t testing.TB, namespace string) []byte {
	key, err := DeriveKey(poolKey, namespace)
	require.NoError(t, err)
	return key
}

type store struct {
	*snapshot.Store
	t testing.TB
}

func newStore(t testing.TB) store {
	opened, err := snapshot.Open(t.TempDir(), snapshot.Options{})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, opened.Close()) })
	return store{opened, t}
}

func (s store) put(kind snapshotv1.Kind, content []byte, image ...snapshot.Digest) snapshot.Digest {
	lease := s.Begin()
	s.t.Cleanup(lease.Close)
	file, err := lease.PutBytes(s.t.Context(), "a-telling-name", content)
	require.NoError(s.t, err)
	manifest := &snapshotv1.Manifest{Kind: kind, Files: []*snapshotv1.File{file}}
	for _, digest := range image {
		manifest.Requires = append(manifest.Requires, &snapshotv1.Dependency{Kind: imageKind, Id: digest.String(), Manifest: digest.String()})
	}
	digest, err := lease.Commit(manifest)
	require.NoError(s.t, err)
	return digest
}

func (s store) push(digest snapshot.Digest, artifact *snapshotv1.Artifact) string {
	reference, err := NewPusher(s.Store, nil).Push(s.t.Context(), digest, artifact)
	require.NoError(s.t, err)
	return reference
}

func (s store) pull(artifact *snapshotv1.Artifact) (snapshot.Digest, error) {
	remote, err := NewRemote(artifact)
	if err != nil {
		return snapshot.Digest{}, err
	}
	defer remote.Close()
	root, err := remote.Root(s.t.Context())
	if err != nil {
		return root, err
	}
	lease := s.Begin()
	s.t.Cleanup(lease.Close)
	_, err = lease.Fetch(s.t.Context(), root, nil, snapshot.FetchOptions{Fallback: []snapshot.Remote{remote}})
	return root, err
}

// requireContent compares digests, since a failure would print megabytes.
func (s store) requireContent(digest snapshot.Digest, want []byte) {
	file, err := s.OpenFile(digest, "a-telling-name")
	require.NoError(s.t, err)
	got, err := io.ReadAll(file)
	require.NoError(s.t, err)
	require.Equal(s.t, snapshot.Sum(want), snapshot.Sum(got))
}

// fakeRegistry is one in memory, which keeps what passes and can be made to misbehave.
type fakeRegistry struct {
	t      *testing.T
	server *httptest.Server
	inner  http.Handler

	mutex                sync.Mutex
	uploaded, downloaded []byte
	// intercept answers a request itself if it returns true. alter changes a download.
	intercept func(http.ResponseWriter, *http.Request) bool
	alter     func(body []byte) []byte
}

func newFakeRegistry(t *testing.T) *fakeRegistry {
	f := &fakeRegistry{t: t, inner: ociregistry.New(ociregistry.Logger(log.New(io.Discard, "", 0)))}
	f.server = httptest.NewServer(f)
	t.Cleanup(f.server.Close)
	return f
}

func (f *fakeRegistry) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	body, _ := io.ReadAll(request.Body)
	request.Body = io.NopCloser(bytes.NewReader(body))
	f.mutex.Lock()
	defer f.mutex.Unlock()
	if f.intercept != nil && f.intercept(w, request) {
		return
	}
	f.uploaded = append(f.uploaded, body...)
	if request.Method != http.MethodGet || request.URL.Path == "/v2/" {
		f.inner.ServeHTTP(w, request)
		return
	}
	recorder := httptest.NewRecorder()
	f.inner.ServeHTTP(recorder, request)
	answer := recorder.Body.Bytes()
	if f.alter != nil {
		answer = f.alter(answer)
	}
	f.downloaded = append(f.downloaded, answer...)
	w.WriteHeader(recorder.Code)
	_, _ = w.Write(answer)
}

func (f *fakeRegistry) set(intercept func(http.ResponseWriter, *http.Request) bool, alter func([]byte) []byte) {
	f.mutex.Lock()
	defer f.mutex.Unlock()
	f.intercept, f.alter = intercept, alter
}

// traffic returns what has passed since the last call.
func (f *fakeRegistry) traffic() (uploaded, downloaded []byte) {
	f.mutex.Lock()
	defer f.mutex.Unlock()
	uploaded, downloaded, f.uploaded, f.downloaded = f.uploaded, f.downloaded, nil, nil
	return uploaded, downloaded
}

func (f *fakeRegistry) artifact(tag string) *snapshotv1.Artifact {
	return &snapshotv1.Artifact{Reference: strings.TrimPrefix(f.server.URL, "http://") + "/snapshots:" + tag, Key: keyOf(f.t, "team")}
}
