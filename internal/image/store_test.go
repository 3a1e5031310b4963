package image

import (
	"fmt"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func TestReopenKeepsPinsAndClearsLeftovers(t *testing.T) {
	registry, config := startRegistry(t, httptest.NewServer), Config{Dir: t.TempDir(), CacheBytes: 1, MinAge: time.Nanosecond}
	store := openStore(t, config)
	kept := mustPull(t, store, "kept", spec(registry.push(t, "app:1", textImage(t, "1")), always))
	cut := mustPull(t, store, "cut", spec(registry.push(t, "app:2", textImage(t, "2")), always))
	_, err := Open(config)
	require.ErrorContains(t, err, "in use by another process")
	require.NoError(t, store.Close())

	leftovers := []string{store.path("scratch/disk1"), store.path("disks/sha256-00.ext4"), store.path(".index.json.tmp1")}
	require.NoError(t, os.Remove(cut.DiskPath))
	for _, path := range append(leftovers, cut.DiskPath) {
		require.NoError(t, os.WriteFile(path, []byte("half"), 0o600))
	}
	store = openStore(t, config)
	for _, path := range leftovers {
		assert.NoFileExists(t, path)
	}
	_, err = store.Collect()
	require.NoError(t, err)
	assert.Equal(t, []string{kept.Name, kept.ID}, store.Cached())
	assert.True(t, mustPull(t, store, "cut", spec(cut.Name, ifNotPresent)).Downloaded)

	require.NoError(t, os.Remove(kept.DiskPath))
	assert.True(t, mustPull(t, store, "kept", spec(kept.Name, ifNotPresent)).Downloaded, "a disk lost while running")
	assert.FileExists(t, kept.DiskPath)
}

func TestUnreadableIndexIsRefusedUntouched(t *testing.T) {
	for content, want := range map[string]string{`{"version": 2, "disks": []}`: "has version 2", `{"version": 1, "dis`: "is damaged"} {
		dir := t.TempDir()
		require.NoError(t, os.Mkdir(filepath.Join(dir, disksDir), 0o700))
		for _, name := range []string{indexFile, "disks/precious"} {
			require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600))
		}
		_, err := Open(Config{Dir: dir})
		require.ErrorContains(t, err, want)
		for _, name := range []string{indexFile, "disks/precious"} {
			after, err := os.ReadFile(filepath.Join(dir, name))
			require.NoError(t, err)
			assert.Equal(t, content, string(after))
		}
	}
}

func TestDiskPressureRemovesTheLeastRecentlyUsed(t *testing.T) {
	registry, store := startRegistry(t, httptest.NewServer), openStore(t, Config{})
	now := time.Now()
	store.now = func() time.Time { return now }
	var images []*Image
	for i := range 3 {
		name := registry.push(t, fmt.Sprint("app:", i), textImage(t, fmt.Sprint(i)))
		images = append(images, mustPull(t, store, fmt.Sprint(i), spec(name, always)))
	}
	for _, owner := range []string{"2", "1", "unknown"} {
		now = now.Add(time.Second)
		require.NoError(t, store.Release(owner))
	}
	collectAt := func(percent int64) int64 {
		store.usage = func(string) (filesystemUsage, error) { return filesystemUsage{used: percent, capacity: 100}, nil }
		freed, err := store.Collect()
		require.NoError(t, err)
		return freed
	}
	assert.Zero(t, collectAt(99), "too young")
	now = now.Add(DefaultMinAge)
	assert.Zero(t, collectAt(84))
	assert.Equal(t, images[2].Size, collectAt(85))
	assert.NoFileExists(t, images[2].DiskPath)
	assert.Equal(t, images[1].Size, collectAt(85))
	assert.Zero(t, collectAt(99), "pinned")
	assert.Equal(t, []string{images[0].Name, images[0].ID}, store.Cached())
}

func TestCollectionNeverTakesAnImageFromAPull(t *testing.T) {
	registry, store := startRegistry(t, httptest.NewServer), openStore(t, Config{CacheBytes: 1, MinAge: time.Nanosecond})
	// The two repositories share one disk.
	names := []string{registry.push(t, "one:1", textImage(t, "a")), registry.push(t, "two:1", textImage(t, "a"))}
	var pods sync.WaitGroup
	for pod := range 4 {
		pods.Go(func() {
			for range 8 {
				image, err := store.Pull(t.Context(), fmt.Sprint(pod), spec(names[pod%2], ifNotPresent))
				if !assert.NoError(t, err) {
					return
				}
				assert.FileExists(t, image.DiskPath)
				assert.NoError(t, store.Release(fmt.Sprint(pod)))
				_, err = store.Collect()
				assert.NoError(t, err)
			}
		})
	}
	pods.Wait()
	assert.Empty(t, store.Cached())
}

func TestVictimsMeetTheDemandAndNoMore(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		now, x := time.Unix(1000, 0), (&index{}).clone()
		var removable int64
		for i := range rapid.IntRange(0, 10).Draw(t, "disks") {
			digest, size := fmt.Sprint(i), rapid.Int64Range(1, 100).Draw(t, "size")
			x.Disks[digest] = diskRecord{Size: size, LastUsed: time.Unix(rapid.Int64Range(0, 999).Draw(t, "used"), 0)}
			if rapid.Bool().Draw(t, "pinned") {
				x.Pins["pod"] = append(x.Pins["pod"], digest)
			} else {
				removable += size
			}
		}
		want := rapid.Int64Range(0, 500).Draw(t, "bytes")
		victims := x.victims(demand{bytes: want}, nil, now)
		var freed int64
		for _, digest := range victims {
			require.Less(t, freed, want)
			require.NotContains(t, x.Pins["pod"], digest)
			freed += x.Disks[digest].Size
		}
		require.GreaterOrEqual(t, freed, min(want, removable))
		require.True(t, slices.IsSortedFunc(victims, func(a, b string) int { return x.Disks[a].LastUsed.Compare(x.Disks[b].LastUsed) }))
	})
}
