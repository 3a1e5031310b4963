package image

import (
	"context"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/snapshot"
)

func openSharingStore(t *testing.T, config Config) *Store {
	snapshots, err := snapshot.Open(t.TempDir(), snapshot.Options{})
	require.NoError(t, err)
	t.Cleanup(func() { _ = snapshots.Close() })
	config.Snapshots = snapshots
	store := openStore(t, config)
	store.startGrace = time.Millisecond
	return store
}

func begin(t *testing.T, store *Store) *snapshot.Lease {
	lease := store.config.Snapshots.Begin()
	t.Cleanup(lease.Close)
	return lease
}

func copyDisk(t *testing.T, from, to *Store, disk *snapshotv1.Dependency) {
	manifest, err := snapshot.ParseDigest(disk.GetManifest())
	require.NoError(t, err)
	_, err = begin(t, to).Fetch(t.Context(), manifest, []snapshot.Remote{from.config.Snapshots.AsRemote()}, snapshot.FetchOptions{})
	require.NoError(t, err)
}

// pullVia pulls with one peer, whose offer may be edited on its way.
func pullVia(t *testing.T, peer, store *Store, spec *podv1.Image, edits ...func(PeerOffer)) (*Image, error) {
	return store.PullShared(t.Context(), "pod", spec, func(ctx context.Context, want func(PeerOffer) bool, take func(context.Context, PeerOffer) error) bool {
		digest, err := peer.Describe(ctx, begin(t, peer), spec.GetReference())
		if err != nil {
			return !assert.ErrorIs(t, err, ErrNotCached)
		}
		manifest, err := peer.config.Snapshots.Manifest(digest)
		require.NoError(t, err)
		offer := PeerOffer{Description: manifest.GetImage(), Disk: manifest.GetRequires()[0]}
		for _, edit := range edits {
			edit(offer)
		}
		if !want(offer) {
			return false
		}
		copyDisk(t, peer, store, offer.Disk)
		return take(ctx, offer) == nil
	})
}

func TestADiskMovesWithoutItsName(t *testing.T) {
	registry, from := startRegistry(t, httptest.NewServer), openSharingStore(t, Config{})
	to := openSharingStore(t, Config{CacheBytes: 1, MinAge: time.Nanosecond})
	pulled := mustPull(t, from, "pod", spec(registry.push(t, "app:1", textImage(t, "1")), always))
	disk, err := from.Export(t.Context(), begin(t, from), pulled.DiskPath)
	require.NoError(t, err)
	_, err = to.Import(t.Context(), "pod", disk)
	require.ErrorIs(t, err, snapshot.ErrNotFound)

	copyDisk(t, from, to, disk)
	path, err := to.Import(t.Context(), "pod", disk)
	require.NoError(t, err)
	require.NoError(t, verifyDisk(path, pulled.DiskDigest))
	assert.Empty(t, to.Cached())
	require.NoError(t, os.Remove(path))
	_, err = to.Import(t.Context(), "pod", disk)
	require.NoError(t, err, "a disk lost while running")

	_, err = to.Collect()
	require.NoError(t, err)
	assert.FileExists(t, path)
	require.NoError(t, to.Release("pod"))
	_, err = to.Collect()
	require.NoError(t, err)
	assert.NoFileExists(t, path)
	assert.Empty(t, to.config.Snapshots.Pins())
}

func TestAHostThatPulledAnImageItselfOffersTheSameManifest(t *testing.T) {
	registry, first, second := startRegistry(t, httptest.NewServer), openSharingStore(t, Config{}), openSharingStore(t, Config{})
	wanted := spec(registry.push(t, "app:1", textImage(t, "1")), always)
	disk, err := first.Export(t.Context(), begin(t, first), mustPull(t, first, "pod", wanted).DiskPath)
	require.NoError(t, err)
	require.NoError(t, second.Offer(t.Context(), begin(t, second), disk))
	assert.Empty(t, second.config.Snapshots.Pins())

	mustPull(t, second, "pod", wanted)
	require.NoError(t, second.Offer(t.Context(), begin(t, second), disk))
	assert.Equal(t, disk.GetManifest(), second.config.Snapshots.Pins()[0].Manifest.String())
}

func TestADiskMustMatchItsDigest(t *testing.T) {
	registry, from, to := startRegistry(t, httptest.NewServer), openSharingStore(t, Config{}), openSharingStore(t, Config{})
	disk, err := from.Export(t.Context(), begin(t, from), mustPull(t, from, "pod", spec(registry.push(t, "app:1", textImage(t, "1")), always)).DiskPath)
	require.NoError(t, err)
	copyDisk(t, from, to, disk)
	for id, want := range map[string]string{"sha256:" + strings.Repeat("0", 64): "its content has the digest", "../index.json": "digest"} {
		_, err := to.Import(t.Context(), "pod", &snapshotv1.Dependency{Id: id, Manifest: disk.GetManifest()})
		assert.ErrorContains(t, err, want)
	}

	decayed := mustPull(t, from, "pod", spec(registry.push(t, "app:2", textImage(t, "2")), always))
	require.NoError(t, os.Remove(decayed.DiskPath))
	require.NoError(t, os.WriteFile(decayed.DiskPath, make([]byte, decayed.Size), 0o400))
	_, err = from.Export(t.Context(), begin(t, from), decayed.DiskPath)
	assert.ErrorContains(t, err, "its content has the digest")
}

func TestPullPoliciesKeepTheirMeaningWithPeers(t *testing.T) {
	registry, peer := startRegistry(t, httptest.NewServer), openSharingStore(t, Config{})
	name := registry.push(t, "app:1", textImage(t, "old"))
	old := mustPull(t, peer, "pod", spec(name, always))
	requests, blobs := registry.count(""), registry.count("/blobs/")

	_, err := pullVia(t, peer, openSharingStore(t, Config{}), spec(name, never))
	require.ErrorIs(t, err, ErrNeverPull)

	store := openSharingStore(t, Config{})
	got, err := pullVia(t, peer, store, spec(name, ifNotPresent))
	require.NoError(t, err)
	assert.Equal(t, old.ID, got.ID)
	assert.True(t, proto.Equal(old.Config, got.Config))
	assert.True(t, store.Present(spec(name, ifNotPresent)))
	assert.Equal(t, requests, registry.count(""))

	_, err = pullVia(t, peer, openSharingStore(t, Config{}), spec(name, always))
	require.NoError(t, err)
	assert.Greater(t, registry.count(""), requests)
	assert.Equal(t, blobs, registry.count("/blobs/"))

	registry.push(t, "app:1", textImage(t, "new"))
	got, err = pullVia(t, peer, openSharingStore(t, Config{}), spec(name, always))
	require.NoError(t, err)
	assert.Equal(t, []string{"new"}, got.Config.GetCommand())
}

func TestAPeerGivesAPrivateImageOnlyAfterTheRegistryHasAgreed(t *testing.T) {
	registry, peer, store := startRegistry(t, httptest.NewServer), openSharingStore(t, Config{}), openSharingStore(t, Config{})
	name := registry.push(t, "app:1", textImage(t, "private"))
	registry.intercept(demandLogin)
	mustPull(t, peer, "pod", spec(name, always, login("ann", "right")))
	blobs := registry.count("/blobs/")

	for _, refused := range []*podv1.Image{spec(name, ifNotPresent), spec(name, ifNotPresent, login("ann", "wrong"))} {
		_, err := pullVia(t, peer, store, refused)
		require.ErrorContains(t, err, "401")
	}
	assert.Zero(t, store.config.Snapshots.Stats().Chunks)

	_, err := pullVia(t, peer, store, spec(name, ifNotPresent, login("bob", "right")))
	require.NoError(t, err)
	assert.Equal(t, blobs, registry.count("/blobs/"))
	_, err = pullVia(t, peer, store, spec(name, ifNotPresent))
	assert.ErrorContains(t, err, "401")
}

func TestABadOfferLeadsToTheRegistry(t *testing.T) {
	registry, peer := startRegistry(t, httptest.NewServer), openSharingStore(t, Config{})
	name := registry.push(t, "app:1", textImage(t, "1"))
	want := mustPull(t, peer, "pod", spec(name, always))
	for fault, edit := range map[string]func(PeerOffer){
		"another repository":   func(o PeerOffer) { o.Description.Id = strings.Replace(o.Description.Id, "app", "other", 1) },
		"no digest":            func(o PeerOffer) { o.Description.Id = name },
		"another architecture": func(o PeerOffer) { o.Description.Architecture = "vax" },
		"a bad configuration":  func(o PeerOffer) { o.Description.Config = []byte("{") },
		"another disk":         func(o PeerOffer) { o.Disk.Id = "sha256:" + strings.Repeat("0", 64) },
	} {
		blobs := registry.count("/blobs/")
		got, err := pullVia(t, peer, openSharingStore(t, Config{}), spec(name, ifNotPresent), edit)
		require.NoError(t, err, fault)
		assert.Equal(t, want.DiskDigest, got.DiskDigest, fault)
		assert.Greater(t, registry.count("/blobs/"), blobs, fault)
	}
}

func TestAPeerWaitsForAPullThatIsAboutToStart(t *testing.T) {
	registry, store := startRegistry(t, httptest.NewServer), openSharingStore(t, Config{})
	name := registry.push(t, "app:1", textImage(t, "1"))
	_, err := store.Describe(t.Context(), begin(t, store), name)
	require.ErrorIs(t, err, ErrNotCached)

	store.startGrace = time.Hour
	var peer sync.WaitGroup
	peer.Go(func() {
		_, err := store.Describe(t.Context(), begin(t, store), name)
		assert.NoError(t, err)
	})
	mustPull(t, store, "pod", spec(name, always))
	peer.Wait()
}

func TestASilentRegistryDoesNotHoldACachedImageBack(t *testing.T) {
	registry, store := startRegistry(t, httptest.NewServer), openSharingStore(t, Config{})
	name := registry.push(t, "app:1", textImage(t, "1"))
	mustPull(t, store, "pod", spec(name, always))
	var (
		asked, described = make(chan struct{}), make(chan struct{})
		signal           = sync.OnceFunc(func() { close(asked) })
		pod              sync.WaitGroup
	)
	registry.intercept(func(http.ResponseWriter, *http.Request) bool {
		signal()
		<-described
		return false
	})
	pod.Go(func() { assert.NoError(t, pullError(t, store, spec(name, always))) })
	<-asked
	_, err := store.Describe(t.Context(), begin(t, store), name)
	assert.NoError(t, err)
	close(described)
	pod.Wait()
}
