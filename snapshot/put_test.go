package snapshot

import (
	"bytes"
	"context"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
)

func TestZerosCostNothing(t *testing.T) {
	r := newRig(t)
	content := make([]byte, 600*PageSize+17)
	d := r.save("a", kindPod, input(content))
	assert.Empty(t, r.entry(d).Runs)
	assert.Zero(t, r.Stats().Bytes)
	r.requireContent(d, content)
}

func TestOnlyPagesThatDifferFromTheBaseAreStored(t *testing.T) {
	r := newRig(t)
	template := marked(900, 1)
	base := r.save("template", kindTemplate, input(template))
	content := bytes.Clone(template)
	for n := 0; n < 900; n += 3 {
		mark(content, n, 2)
	}
	clear(page(content, 1))

	d := r.save("a", kindPod, over(base, content))
	assert.Equal(t, []uint32{255, 45}, r.entry(d).ChunkPages, "scattered pages are packed")
	assert.Equal(t, []Extent{{0, 2 * PageSize}, {3 * PageSize, PageSize}}, Extents(r.entry(d))[:2])
	r.requireContent(d, content)

	for _, c := range r.chunks(base) {
		r.corruptChunk(c)
	}
	require.NoError(t, r.Extract(t.Context(), d, memory, sliceWriter(template), ExtractOptions{OverBase: true}), "the base is not read")
	requireSame(t, content, template)
}

func TestBaseDataSavesReadingTheBase(t *testing.T) {
	r := newRig(t)
	template := marked(10, 1)
	base := r.save("template", kindTemplate, input(template))
	content := bytes.Clone(template)
	mark(content, 4, 2)
	want := r.entry(r.save("a", kindPod, over(base, content)))

	r.corruptChunk(r.chunks(base)[0])
	in := over(base, content)
	in.BaseData = bytes.NewReader(template)
	got, err := r.lease().PutFile(t.Context(), in)
	require.NoError(t, err)
	assert.True(t, proto.Equal(want, got))
	assert.Zero(t, r.Stats().Corrupt)
}

func TestPagesOfThePreviousSnapshotAreReused(t *testing.T) {
	r := newRig(t)
	content := marked(2*chunkPages, 1)
	first := r.save("a", kindPod, input(content))
	old := r.chunks(first)
	// The first chunk loses one page, and the second all but one.
	mark(content, 7, 2)
	for n := chunkPages + 1; n < 2*chunkPages; n++ {
		clear(page(content, int64(n)))
	}
	in := input(content)
	in.Previous = FileRef{first, memory}
	second := r.save("a", kindPod, in)

	assert.Equal(t, []uint32{chunkPages, 2}, r.entry(second).ChunkPages)
	assert.Equal(t, old[0], r.chunks(second)[0])
	r.collect()
	assert.ElementsMatch(t, r.chunks(second), r.files(chunksDir))
	r.requireContent(second, content)

	r.requireContent(r.save("b", kindPod, in), content) // first is gone by now
}

func TestAPutOverACorruptChunkMendsIt(t *testing.T) {
	for _, previous := range []bool{false, true} {
		r := newRig(t)
		content := marked(3, 1)
		first := r.save("a", kindPod, input(content))
		r.corruptChunk(r.chunks(first)[0])
		in := input(content)
		in.Executable = true
		if previous {
			in.Previous = FileRef{first, memory}
		}
		r.requireContent(r.save("b", kindPod, in), content)
		require.NoError(t, r.Verify(t.Context(), first))
	}
}

// everyOtherPage is an endless file, whose odd pages must not be read.
type everyOtherPage struct{}

func (everyOtherPage) ReadAt(p []byte, offset int64) (int, error) {
	if len(p) != PageSize || offset/PageSize%2 == 1 {
		return 0, os.ErrPermission
	}
	clear(p)
	mark(p, 0, int(offset>>20)+1)
	return len(p), nil
}

func TestAHugeFileCostsOnlyItsExtents(t *testing.T) {
	r := newRig(t)
	const pages, step = 1000, 1 << 30
	in := Input{Name: memory, Size: pages * step, Data: everyOtherPage{}, Sparse: true}
	for n := range int64(pages) {
		in.Extents = append(in.Extents, Extent{n*step + 100, 1})
	}
	d := r.save("a", kindPod, in)
	assert.Len(t, r.chunks(d), 4)
	encoded, err := r.ManifestBytes(d)
	require.NoError(t, err)
	assert.Less(t, len(encoded), 8*pages)

	reader, err := r.OpenFile(d, memory)
	require.NoError(t, err)
	got := make([]byte, 4)
	_, err = reader.ReadAt(got, 999*step-1)
	require.NoError(t, err)
	assert.Equal(t, []byte{0, 0x01, 0x9c, 0x0f}, got)
}

func TestAChunkThatDoesNotCompressFitsTheLimit(t *testing.T) {
	r := newRig(t)
	content := noise(chunkSize)
	d := r.save("a", kindImage, input(content))
	compressed, err := r.CompressedChunk(Sum(content))
	require.NoError(t, err)
	assert.Greater(t, len(compressed), chunkSize)
	assert.LessOrEqual(t, len(compressed), MaxCompressedChunkSize)
	size, err := r.StoredBytes(d)
	require.NoError(t, err)
	assert.EqualValues(t, len(compressed), size)
	assert.Equal(t, Stats{Chunks: 1, Bytes: size, PutBytes: size, Pins: 1}, r.Stats())
}

func TestPathsKeepHolesAndTheExecutableBit(t *testing.T) {
	s, dir := openForTest(t, t.TempDir()), t.TempDir()
	source, target := filepath.Join(dir, "source"), filepath.Join(dir, "target")
	f, err := os.OpenFile(source, os.O_CREATE|os.O_WRONLY, 0o755)
	require.NoError(t, err)
	_, err = f.WriteAt([]byte("data"), 1<<30)
	require.NoError(t, err)
	require.NoError(t, f.Truncate(4<<30+1))
	require.NoError(t, f.Close())

	lease := s.Begin()
	defer lease.Close()
	entry, err := lease.PutPath(t.Context(), "bin/tool", source)
	require.NoError(t, err)
	d, err := lease.Commit(&snapshotv1.Manifest{Kind: kindBundle, Files: []*snapshotv1.File{entry}})
	require.NoError(t, err)
	require.NoError(t, s.ExtractPath(t.Context(), d, "bin/tool", target))
	require.ErrorIs(t, s.ExtractPath(t.Context(), d, "bin/tool", target), os.ErrExist)
	require.ErrorIs(t, s.ExtractPath(t.Context(), d, "other", target), ErrNotFound)

	again, err := lease.PutPath(t.Context(), "bin/tool", target)
	require.NoError(t, err)
	assert.True(t, proto.Equal(entry, again))
	assert.True(t, again.Executable)
	assert.Equal(t, []Extent{{1 << 30, PageSize}}, Extents(again))

	_, err = lease.PutPath(t.Context(), "dir", dir)
	require.ErrorIs(t, err, ErrInvalid)

	require.NoError(t, os.Remove(s.path(chunksDir, Digest(entry.ChunkDigests))))
	require.ErrorIs(t, s.ExtractPath(t.Context(), d, "bin/tool", target+"2"), ErrDamaged)
	assert.NoFileExists(t, target+"2")
}

func TestPutRefusesBadInput(t *testing.T) {
	r := newRig(t)
	base := r.save("template", kindTemplate, input(marked(1, 1)))
	pod := r.save("pod", kindPod, over(base, marked(1, 2)))
	before := r.Stats().Chunks
	for name, test := range map[string]struct {
		change func(*Input)
		want   error
	}{
		"name leaves its directory": {func(in *Input) { in.Name = "../x" }, ErrInvalid},
		"negative size":             {func(in *Input) { in.Size = -1 }, ErrInvalid},
		"no data":                   {func(in *Input) { in.Data = nil }, ErrInvalid},
		"extents but not sparse":    {func(in *Input) { in.Extents = []Extent{{0, 1}} }, ErrInvalid},
		"extent past the end":       {func(in *Input) { in.Sparse, in.Extents = true, []Extent{{1, in.Size}} }, ErrInvalid},
		"extent that overflows":     {func(in *Input) { in.Sparse, in.Extents = true, []Extent{{1, 1<<63 - 1}} }, ErrInvalid},
		"data ends early":           {func(in *Input) { in.Size++ }, io.ErrUnexpectedEOF},
		"unknown base":              {func(in *Input) { in.Base = FileRef{Digest{1}, memory} }, ErrNotFound},
		"unknown file as base":      {func(in *Input) { in.Base = FileRef{base, "other"} }, ErrNotFound},
		"base with a base":          {func(in *Input) { in.Base = FileRef{pod, memory} }, ErrInvalid},
	} {
		in := input(marked(chunkPages+1, 3))
		test.change(&in)
		_, err := r.trySave("a", kindPod, in)
		assert.ErrorIs(t, err, test.want, name)
		assert.Equal(t, before, r.Stats().Chunks, name)
	}

	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	lease := r.lease()
	_, err := lease.PutBytes(cancelled, "a", []byte("a"))
	require.ErrorIs(t, err, context.Canceled)
	lease.Close()
	_, err = lease.PutBytes(t.Context(), "a", []byte("a"))
	require.ErrorIs(t, err, errLeaseClosed)
}

func TestCommitRefusesWhatWouldNotRestore(t *testing.T) {
	r := newRig(t)
	base := r.save("template", kindTemplate, input(marked(1, 1)))
	disk := r.save("disk", kindImage, input(marked(1, 2)))
	lease := r.lease()
	needs := func(kind, of snapshotv1.Kind, d Digest, files ...*snapshotv1.File) (Digest, error) {
		return lease.Commit(&snapshotv1.Manifest{Kind: kind, Files: files, Requires: []*snapshotv1.Dependency{{Kind: of, Manifest: d.String()}}})
	}

	_, err := needs(kindPod, kindImage, Digest{1})
	assert.ErrorIs(t, err, ErrNotFound)
	_, err = needs(kindPod, kindImage, base)
	assert.ErrorContains(t, err, "but that is a KIND_TEMPLATE")
	_, err = needs(kindPod, kindTemplate, base, &snapshotv1.File{Name: "a", Base: &snapshotv1.Base{Manifest: base.String(), Name: "b"}})
	assert.ErrorContains(t, err, "is absent or has a base itself")
	_, err = needs(kindPod, kindTemplate, base, newRig(t).entryOf(marked(1, 3)))
	assert.ErrorIs(t, err, ErrDamaged, "its chunk is in another store")

	described, err := needs(kindImage, kindImage, disk)
	require.NoError(t, err)
	_, err = needs(kindImage, kindImage, described)
	assert.ErrorContains(t, err, "has a dependency itself")

	r.corruptChunk(r.chunks(disk)[0])
	require.ErrorIs(t, r.Verify(t.Context(), disk), ErrDamaged)
	_, err = needs(kindPod, kindImage, described)
	assert.ErrorIs(t, err, ErrDamaged)
}

func (r *rig) entryOf(content []byte) *snapshotv1.File {
	return r.entry(r.save("a", kindPod, input(content)))
}
