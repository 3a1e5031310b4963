package image

import (
	"context"
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/image/imagetest"
	"github.com/vmpool/vmpool/internal/image/rootfs"
)

func TestNormalise(t *testing.T) {
	digest := "@sha256:" + strings.Repeat("a", 64)
	for given, want := range map[string]string{
		"nginx":                    "docker.io/library/nginx:latest",
		"index.docker.io/team/a:1": "docker.io/team/a:1",
		"localhost:5000/a":         "localhost:5000/a:latest",
		"r.test/a:1" + digest:      "r.test/a" + digest,
	} {
		got, err := Normalise(given)
		require.NoError(t, err)
		assert.Equal(t, want, got)
	}
	for _, bad := range []string{"", "UPPER", "a b", "a:", "../a", "a@sha256:12", "https://r.test/a"} {
		_, err := Normalise(bad)
		assert.ErrorIs(t, err, ErrInvalidName, bad)
	}
}

func TestPullDescribesTheImage(t *testing.T) {
	registry, store := startRegistry(t, httptest.NewServer), openStore(t, Config{})
	var layers [][]byte
	for i := range 5 {
		layers = append(layers, imagetest.Zstd(t, imagetest.Tar(t, imagetest.File("text", fmt.Sprint("from layer ", i)))))
	}
	source := imagetest.Image(t, v1.Config{
		Entrypoint: []string{"sh"}, Cmd: []string{"-c"}, Env: []string{"A=1"}, User: "7", WorkingDir: "/w", StopSignal: "SIGQUIT",
		Volumes: map[string]struct{}{"/b": {}, "/a": {}},
	}, layers...)
	name := registry.push(t, "a:1", source)

	image := mustPull(t, store, "pod", spec(name, ifNotPresent))
	disk, err := os.ReadFile(image.DiskPath)
	require.NoError(t, err)
	assert.True(t, strings.Contains(string(disk), "from layer 4") && !strings.Contains(string(disk), "from layer 3"))
	assert.True(t, proto.Equal(&guestv1.ImageConfig{
		Entrypoint: []string{"sh"}, Command: []string{"-c"}, Env: []string{"A=1"}, User: "7", WorkingDir: "/w", StopSignal: "SIGQUIT",
		Volumes: []string{"/a", "/b"},
	}, image.Config), image.Config)
	id := registry.host + "/a@" + digestOf(t, source)
	assert.Equal(t, &Image{
		Name: name, ID: id, DiskPath: image.DiskPath, Filesystem: "ext4", DiskDigest: fmt.Sprintf("sha256:%x", sha256.Sum256(disk)),
		Config: image.Config, Size: int64(len(disk)), Downloaded: true,
	}, image)
	assert.Equal(t, []string{name, id}, store.Cached())
	assert.Equal(t, image.DiskDigest, mustPull(t, openStore(t, Config{}), "pod", spec(id, always)).DiskDigest, "on another host")
}

func TestPullPolicies(t *testing.T) {
	registry, store := startRegistry(t, httptest.NewServer), openStore(t, Config{})
	name := registry.push(t, "app:1", textImage(t, "old"))
	require.ErrorIs(t, pullError(t, store, spec(name, never)), ErrNeverPull)
	assert.False(t, store.Present(spec(name, ifNotPresent)))
	assert.Zero(t, registry.count("/"))

	old := mustPull(t, store, "pod", spec(name, ifNotPresent))
	assert.False(t, mustPull(t, store, "pod", spec(name, always)).Downloaded)
	assert.False(t, store.Present(spec(name, always)))
	registry.push(t, "app:1", textImage(t, "new"))
	requests := registry.count("/")
	for _, cached := range []*podv1.Image{spec(name, ifNotPresent), spec(name, never), spec(old.ID, never)} {
		assert.True(t, store.Present(cached))
		assert.Equal(t, old.ID, mustPull(t, store, "pod", cached).ID)
	}
	assert.Equal(t, requests, registry.count("/"))

	assert.Equal(t, []string{"new"}, mustPull(t, store, "pod", spec(name, always)).Config.Command)
	assert.Equal(t, []string{"new"}, mustPull(t, store, "pod", spec(name, never)).Config.Command)
	assert.ErrorContains(t, pullError(t, store, spec(registry.host+"/app:2", always)), "MANIFEST_UNKNOWN")
	for result, want := range map[string]float64{"downloaded": 2, "cached": 5, "failed": 2} {
		assert.Equal(t, want, testutil.ToFloat64(store.metrics.pulls.WithLabelValues(result)), result)
	}
}

func TestIndexGivesThisMachinesImage(t *testing.T) {
	registry, store := startRegistry(t, httptest.NewServer), openStore(t, Config{})
	entry := func(text, os, architecture, variant string) mutate.IndexAddendum {
		platform := &v1.Platform{OS: os, Architecture: architecture, Variant: variant}
		return mutate.IndexAddendum{Add: textImage(t, text), Descriptor: v1.Descriptor{Platform: platform}}
	}
	foreign := mutate.AppendManifests(empty.Index,
		entry("a", "linux", "s390x", ""), entry("b", "windows", runtime.GOARCH, ""), entry("c", "linux", runtime.GOARCH, "v9"))
	assert.ErrorContains(t, pullError(t, store, spec(registry.push(t, "app:foreign", foreign), always)), "the image offers [linux/s390x")

	index := mutate.AppendManifests(foreign, entry("ours", "linux", runtime.GOARCH, ""))
	image := mustPull(t, store, "pod", spec(registry.push(t, "app:1", index), always))
	assert.Equal(t, []string{"ours"}, image.Config.Command)
	assert.Equal(t, registry.host+"/app@"+digestOf(t, index), image.ID)

	single, err := mutate.ConfigFile(textImage(t, "d"), &v1.ConfigFile{OS: "linux", Architecture: "s390x"})
	require.NoError(t, err)
	assert.ErrorContains(t, pullError(t, store, spec(registry.push(t, "app:single", single), always)), "the image is for linux/s390x")
}

func TestCachedPrivateImageNeedsCredentials(t *testing.T) {
	registry, store := startRegistry(t, httptest.NewServer), openStore(t, Config{})
	source := textImage(t, "secret")
	name := registry.push(t, "app:1", source)
	registry.intercept(demandLogin)
	image := mustPull(t, store, "ann", spec(name, ifNotPresent, login("ann", "wrong"), login("ann", "right")))

	for _, reference := range []string{name, image.ID} {
		assert.ErrorContains(t, pullError(t, store, spec(reference, ifNotPresent)), "401")
		assert.ErrorContains(t, pullError(t, store, spec(reference, ifNotPresent, login("ann", "wrong"))), "401")
		assert.ErrorIs(t, pullError(t, store, spec(reference, never)), ErrNeverPull)
		assert.False(t, store.Present(spec(reference, ifNotPresent)))
	}
	assert.False(t, mustPull(t, store, "bob", spec(name, ifNotPresent, login("bob", "right"))).Downloaded)
	assert.Equal(t, 1, registry.count(firstLayer(t, source)))

	// Someone who has only the manifest, and serves it from a registry of their own, gets nothing.
	other := startRegistry(t, httptest.NewServer)
	copied := other.push(t, "app:1", source)
	other.intercept(func(w http.ResponseWriter, request *http.Request) bool {
		return strings.Contains(request.URL.Path, firstLayer(t, source)) && demandLogin(w, request)
	})
	assert.ErrorContains(t, pullError(t, store, spec(copied, always)), "401")

	registry.Close()
	require.NoError(t, store.Close())
	store = openStore(t, Config{Dir: store.config.Dir})
	mustPull(t, store, "ann", spec(name, never, login("ann", "right")))
	stored, err := os.ReadFile(store.path(indexFile))
	require.NoError(t, err)
	assert.NotContains(t, string(stored), "right")
}

// holdLayer makes requests for an image's layer wait, and reports when each arrives and is abandoned.
func holdLayer(t *testing.T, registry *testRegistry, image v1.Image) (arrived, abandoned chan struct{}, release func()) {
	arrived, abandoned = make(chan struct{}, 16), make(chan struct{}, 16)
	released, digest := make(chan struct{}), firstLayer(t, image)
	registry.intercept(func(w http.ResponseWriter, request *http.Request) bool {
		if demandLogin(w, request) {
			return true
		}
		if strings.HasSuffix(request.URL.Path, digest) {
			arrived <- struct{}{}
			select {
			case <-released:
			case <-request.Context().Done():
				abandoned <- struct{}{}
			}
		}
		user, _, _ := request.BasicAuth()
		return user == "revoked" && strings.HasSuffix(request.URL.Path, digest)
	})
	return arrived, abandoned, func() { close(released) }
}

func waitForWaiters[T any](t *testing.T, group *flights[T], want int) {
	require.Eventually(t, func() bool {
		group.mu.Lock()
		defer group.mu.Unlock()
		waiters := 0
		for _, flight := range group.byKey {
			waiters += flight.waiters
		}
		return waiters == want
	}, time.Minute, 5*time.Millisecond)
}

func TestWaitersShareOneDownload(t *testing.T) {
	registry, store := startRegistry(t, httptest.NewServer), openStore(t, Config{})
	source := textImage(t, "shared")
	name := registry.push(t, "app:1", source)
	arrived, _, release := holdLayer(t, registry, source)

	var pulls sync.WaitGroup
	first, cancelFirst := context.WithCancel(t.Context())
	pulls.Go(func() {
		_, err := store.Pull(first, "first", spec(name, always, login("ann", "right")))
		assert.ErrorIs(t, err, context.Canceled)
	})
	<-arrived
	for i := range 8 {
		pulls.Go(func() {
			_, err := store.Pull(t.Context(), fmt.Sprint(i), spec(name, always, login([]string{"ann", "bob"}[i%2], "right")))
			assert.NoError(t, err)
		})
	}
	waitForWaiters(t, &store.fetches, 9)
	assert.ErrorContains(t, pullError(t, store, spec(name, always)), "401", "a pod without credentials joins nobody")
	cancelFirst()
	waitForWaiters(t, &store.fetches, 8)
	release()
	pulls.Wait()
	assert.Equal(t, 1, registry.count(firstLayer(t, source)))
	assert.Equal(t, 1, registry.count("/manifests/1 as ann"))
	assert.Len(t, store.Owners(), 8)
}

func TestWaiterOutlivesAnotherPodsFailedDownload(t *testing.T) {
	registry, store := startRegistry(t, httptest.NewServer), openStore(t, Config{})
	source := textImage(t, "shared")
	name := registry.push(t, "app:1", source)
	arrived, _, release := holdLayer(t, registry, source)

	var pulls sync.WaitGroup
	pulls.Go(func() { assert.Error(t, pullError(t, store, spec(name, always, login("revoked", "right")))) })
	<-arrived
	pulls.Go(func() { assert.NoError(t, pullError(t, store, spec(name, always, login("bob", "right")))) })
	waitForWaiters(t, &store.builds, 2)
	release()
	pulls.Wait()
}

func TestDownloadEndsWithItsLastWaiter(t *testing.T) {
	registry, store := startRegistry(t, httptest.NewServer), openStore(t, Config{})
	source := textImage(t, "unwanted")
	wanted := spec(registry.push(t, "app:1", source), always, login("ann", "right"))
	arrived, abandoned, release := holdLayer(t, registry, source)

	ctx, cancel := context.WithCancel(t.Context())
	go func() { <-arrived; cancel() }()
	_, err := store.Pull(ctx, "pod", wanted)
	require.ErrorIs(t, err, context.Canceled)
	<-abandoned
	assert.Empty(t, store.Cached())
	release()
	assert.True(t, mustPull(t, store, "pod", wanted).Downloaded)
}

func TestBadImagesLeaveNothing(t *testing.T) {
	registry, store := startRegistry(t, httptest.NewServer), openStore(t, Config{MaxImageBytes: 1 << 20})
	push := func(entry imagetest.Entry) *podv1.Image {
		return spec(registry.push(t, "bad:1", imagetest.Image(t, v1.Config{}, imagetest.Tar(t, entry))), always)
	}
	assert.ErrorIs(t, pullError(t, store, push(imagetest.File("../../escaped", ""))), rootfs.ErrEscapes)
	err := pullError(t, store, push(imagetest.File("bomb", strings.Repeat("\x00", 2<<20))))
	assert.ErrorIs(t, err, rootfs.ErrTooLarge)
	assert.ErrorContains(t, err, "limit of 1048576 bytes")

	source := textImage(t, "genuine")
	name, digest := registry.push(t, "bad:2", source), firstLayer(t, source)
	registry.intercept(func(w http.ResponseWriter, request *http.Request) bool {
		if !strings.HasSuffix(request.URL.Path, digest) {
			return false
		}
		_, _ = w.Write(imagetest.Gzip(t, imagetest.Tar(t, imagetest.File("text", "x"))))
		return true
	})
	assert.ErrorContains(t, pullError(t, store, spec(name, always)), "checksum")

	assert.Empty(t, store.Cached())
	for _, dir := range []string{disksDir, scratchDir} {
		left, err := os.ReadDir(store.path(dir))
		require.NoError(t, err)
		assert.Empty(t, left)
	}
}

func TestBrokenLayerDownloadIsRepeated(t *testing.T) {
	registry, store := startRegistry(t, httptest.NewServer), openStore(t, Config{})
	source := textImage(t, "a")
	name, digest := registry.push(t, "app:1", source), firstLayer(t, source)
	var broken atomic.Bool
	registry.intercept(func(w http.ResponseWriter, request *http.Request) bool {
		if !strings.HasSuffix(request.URL.Path, digest) || broken.Swap(true) {
			return false
		}
		_, _ = w.Write([]byte("\x1f\x8b"))
		_ = http.NewResponseController(w).Flush()
		panic(http.ErrAbortHandler)
	})
	mustPull(t, store, "pod", spec(name, always))
	assert.Equal(t, 2, registry.count(digest))
}
