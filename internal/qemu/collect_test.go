package qemu

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/bundle"
	"github.com/vmpool/vmpool/snapshot"
)

type collectFixture struct {
	*Launcher
	t   *testing.T
	now time.Time
}

func newCollectFixture(t *testing.T) collectFixture {
	l := &Launcher{state: layout(t.TempDir()), bundle: &bundle.Bundle{Digest: "current"}}
	l.templates = newTemplates(l)
	for _, dir := range []string{l.state.links(), l.state.blankDisks(), l.state.templates()} {
		require.NoError(t, os.MkdirAll(dir, 0o700))
	}
	for _, digest := range []string{"current", "pinned", "old"} {
		require.NoError(t, os.MkdirAll(filepath.Join(l.state.bundles(), digest), 0o700))
	}
	return collectFixture{l, t, time.Now()}
}

func (f collectFixture) addVM(r record) string {
	dir := f.t.TempDir()
	require.NoError(f.t, f.state.register(dir))
	require.NoError(f.t, r.write(dir))
	return dir
}

func (f collectFixture) addTemplate(digest, key string, idle time.Duration) {
	dir := filepath.Join(f.state.templates(), digest)
	require.NoError(f.t, os.Mkdir(dir, 0o700))
	require.NoError(f.t, os.WriteFile(filepath.Join(dir, templateMemory), nil, 0o400))
	require.NoError(f.t, writeJSON(filepath.Join(dir, templateManifest), template{versioned: currentVersion, Key: key, Shape: smallShape}))
	require.NoError(f.t, os.Chtimes(dir, f.now, f.now.Add(-idle)))
}

func (f collectFixture) names(dir string) (names []string) {
	paths, err := children(dir)
	require.NoError(f.t, err)
	for _, path := range paths {
		names = append(names, filepath.Base(path))
	}
	return names
}

func TestOnlyWhatIsOfNoUseIsCollected(t *testing.T) {
	f := newCollectFixture(t)
	key := f.templates.key(smallShape)
	f.addTemplate("fresh", key, 0)
	f.addTemplate("idle", key, time.Hour)
	f.addTemplate("forgotten", key, 2*removeAfter)
	f.addTemplate("of-an-old-bundle", "other", time.Hour)
	f.addTemplate("pinned-template", "other", 2*removeAfter)
	dir := f.addVM(record{versioned: currentVersion, Bundle: "pinned", Template: "pinned-template"})

	require.NoError(t, f.collect(f.now))
	assert.Equal(t, []string{"current", "pinned"}, f.names(f.state.bundles()))
	assert.Equal(t, []string{"fresh", "idle", "pinned-template"}, f.names(f.state.templates()))

	require.NoError(t, os.RemoveAll(dir))
	require.NoError(t, f.collect(f.now))
	assert.Equal(t, []string{"current"}, f.names(f.state.bundles()))
	assert.Equal(t, []string{"fresh", "idle"}, f.names(f.state.templates()))
	assert.Empty(t, f.names(f.state.links()))
}

func TestAnUnreadableRecordStopsCollection(t *testing.T) {
	f := newCollectFixture(t)
	f.addVM(record{versioned: versioned{Version: 2}})
	assert.ErrorIs(t, f.collect(f.now), errNewerFormat)
	assert.Len(t, f.names(f.state.bundles()), 3)
}

func TestManySizesDoNotFillTheDisk(t *testing.T) {
	f := newCollectFixture(t)
	for i := range maxIdle + 3 {
		path := filepath.Join(f.state.blankDisks(), fmt.Sprintf("%02d", i))
		require.NoError(t, os.WriteFile(path, nil, 0o400))
		require.NoError(t, os.Chtimes(path, f.now, f.now.Add(-time.Duration(i)*time.Minute)))
	}
	require.NoError(t, f.collect(f.now))
	kept := f.names(f.state.blankDisks())
	require.Len(t, kept, maxIdle)
	assert.Equal(t, "00", kept[0])
}

func TestWhatARestoreUsesIsNotCollected(t *testing.T) {
	f := newCollectFixture(t)
	for _, dir := range []string{"bundles/old.partial1", "qemu/scratch", "qemu/bases/held", "qemu/bases/mapped", "qemu/bases/unused"} {
		require.NoError(t, os.MkdirAll(filepath.Join(string(f.state), dir), 0o700))
	}
	f.addTemplate("held", "other", 2*removeAfter)
	f.addTemplate("of-a-snapshot", "", time.Hour)
	f.addVM(record{versioned: currentVersion, Bundle: "current", Base: "mapped"})
	release := f.holds.take("old", "held")

	require.NoError(t, f.collect(f.now))
	assert.Equal(t, []string{"held", "mapped", "unused"}, f.names(f.state.bases()))
	require.NoError(t, f.collect(f.now.Add(time.Hour)))
	assert.Equal(t, []string{"current", "old", "old.partial1"}, f.names(f.state.bundles()))
	assert.Equal(t, []string{"held", "of-a-snapshot"}, f.names(f.state.templates()))
	assert.Equal(t, []string{"held", "mapped"}, f.names(f.state.bases()))

	release()
	require.NoError(t, f.collect(f.now.Add(removeAfter)))
	assert.Equal(t, []string{"current"}, f.names(f.state.bundles()))
	assert.Empty(t, f.names(f.state.templates()))
	assert.Equal(t, []string{"mapped"}, f.names(f.state.bases()))
}

func TestUnusedBasesAreFewAndGoWithTheirSnapshots(t *testing.T) {
	f := newCollectFixture(t)
	store, err := snapshot.Open(t.TempDir(), snapshot.Options{})
	require.NoError(t, err)
	defer store.Close()
	f.config.Store = store
	require.NoError(t, os.MkdirAll(f.state.scratch(), 0o700))
	orphan, err := f.state.baseOf(snapshot.Sum([]byte("dropped")))
	require.NoError(t, err)
	for i, name := range []string{"a", "b", "c", filepath.Base(orphan.dir)} {
		dir := filepath.Join(f.state.bases(), name)
		require.NoError(t, os.MkdirAll(dir, 0o700))
		require.NoError(t, os.Chtimes(dir, f.now, f.now.Add(-time.Duration(i)*time.Minute)))
	}
	require.NoError(t, f.collect(f.now))
	assert.Equal(t, []string{"a", "b"}, f.names(f.state.bases()))

	require.NoError(t, os.Mkdir(orphan.dir, 0o700))
	require.NoError(t, f.collect(f.now))
	assert.NoDirExists(t, orphan.dir)
}

func TestPinsGoWithTheirDirectoriesOrManifests(t *testing.T) {
	f, dir := newCollectFixture(t), t.TempDir()
	store, err := snapshot.Open(dir, snapshot.Options{})
	require.NoError(t, err)
	defer store.Close()
	f.config.Store = store
	f.addTemplate("damaged", "", 0)
	lease := store.Begin()
	defer lease.Close()
	for _, name := range []string{"another", "qemu-current", "qemu-old", "qemu-damaged"} {
		manifest, err := lease.Commit(&snapshotv1.Manifest{Kind: snapshotv1.Kind_KIND_BUNDLE, Files: []*snapshotv1.File{{Name: name}}})
		require.NoError(t, err)
		require.NoError(t, store.Pin(name, manifest, nil))
		if name == "qemu-damaged" {
			require.NoError(t, os.WriteFile(fmt.Sprintf("%s/manifests/%x", dir, manifest[:]), nil, 0o600))
		}
	}
	require.NoError(t, f.collect(f.now))
	var left []string
	for _, pin := range store.Pins() {
		left = append(left, pin.Name)
	}
	assert.Equal(t, []string{"another", "qemu-current"}, left)
}
