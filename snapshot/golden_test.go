package snapshot

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
)

// testdata/v1 was written by saveGolden in format version 1. It must never be written again.
const goldenDigest = "sha256:1b2f7de93c173bcf779ff9bb79704e311cbe86bf9a2393a6def5742c1047da6e"

const goldenLog = "listening on :8080\n"

// goldenMemory returns a template, and a pod's memory at two moments.
func goldenMemory() (template, first, second []byte) {
	template = resized(marked(chunkPages+5, 1), 300*PageSize)
	first = resized(template, len(template)+100)
	for _, n := range []int{3, 4, 100, 280, 300} {
		mark(first, n, 2)
	}
	clear(page(first, 7))
	second = resized(first, len(first))
	mark(second, 4, 3)
	return template, first, second
}

func saveGolden(t *testing.T, s *Store) Digest {
	template, first, second := goldenMemory()
	lease := s.Begin()
	defer lease.Close()
	base, err := commitFile(t.Context(), lease, kindTemplate, input(template))
	require.NoError(t, err)
	previous, err := commitFile(t.Context(), lease, kindPod, over(base, first))
	require.NoError(t, err)
	in := over(base, second)
	in.Previous = FileRef{previous, memory}
	pages, err := lease.PutFile(t.Context(), in)
	require.NoError(t, err)
	log, err := lease.PutBytes(t.Context(), "logs/web/0.log", []byte(goldenLog))
	require.NoError(t, err)
	d, err := lease.Commit(&manifest{
		Kind: kindPod, Files: []*snapshotv1.File{pages, log},
		Requires: []*snapshotv1.Dependency{{Kind: kindTemplate, Id: "template", Manifest: base.String()}},
		Origin:   &snapshotv1.Origin{Namespace: "default", PodName: "web", SpecDigests: map[string]string{"b": "2", "a": "1"}},
	})
	require.NoError(t, err)
	require.NoError(t, s.Pin("golden", d, []byte("note")))
	return d
}

func TestAStoreOfVersion1Opens(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, os.DirFS("testdata/v1")))
	r := &rig{Store: openForTest(t, dir), t: t}
	d, err := ParseDigest(goldenDigest)
	require.NoError(t, err)
	require.Equal(t, []Pin{{Name: "golden", Manifest: d, Note: []byte("note")}}, r.Pins())
	r.collect()
	require.NoError(t, r.Verify(t.Context(), d))

	_, _, want := goldenMemory()
	r.requireContent(d, want)
	log := make(sliceWriter, len(goldenLog))
	require.NoError(t, r.Extract(t.Context(), d, "logs/web/0.log", log, ExtractOptions{}))
	assert.Equal(t, goldenLog, string(log))
	m, err := r.Manifest(d)
	require.NoError(t, err)
	assert.Equal(t, "web", m.Origin.PodName)
}

// Hosts of different releases share a template or an image only if they cut it alike.
func TestTheSameInputStillGivesTheSameDigest(t *testing.T) {
	assert.Equal(t, goldenDigest, saveGolden(t, newRig(t).Store).String())
}
