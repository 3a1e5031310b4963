package snapshot

import (
	"bytes"
	"errors"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
)

type manifest = snapshotv1.Manifest

func validManifest() *manifest {
	base := Digest{1}.String()
	return &manifest{
		Version: Version, Kind: kindPod, Origin: &snapshotv1.Origin{PodName: "web"},
		Requires: []*snapshotv1.Dependency{{Kind: kindTemplate, Id: "t", Manifest: base}},
		Files: []*snapshotv1.File{{
			Name: memory, Size: 9*PageSize + 1, Base: &snapshotv1.Base{Manifest: base, Name: memory},
			ChunkDigests: bytes.Repeat([]byte{7}, digestSize), ChunkPages: []uint32{4},
			Runs: []uint32{1, 2, 1, 0, 0, 1, 0, 0, 4, 2, 1, 2},
		}, {Name: "logs/web/0.log"}},
	}
}

// faults maps a part of the error that each change must cause.
var faults = map[string]func(*manifest){
	"no version":                  func(m *manifest) { m.Version = 0 },
	"its kind is 9":               func(m *manifest) { m.Kind = 9 },
	"has no origin":               func(m *manifest) { m.Kind = kindImage },
	"describes no image":          func(m *manifest) { m.Image = &snapshotv1.ImageDescription{} },
	"cannot require a KIND_POD":   func(m *manifest) { m.Requires[0].Kind = kindPod },
	"one dependency at most":      func(m *manifest) { m.Kind, m.Origin, m.Requires = kindImage, nil, append(m.Requires, m.Requires...) },
	"is longer than":              func(m *manifest) { m.Requires[0].Id = strings.Repeat("a", 257) },
	"invalid digest":              func(m *manifest) { m.Requires[0].Manifest = "sha256:../x" },
	"not required":                func(m *manifest) { m.Requires = nil },
	`"../a": the name`:            func(m *manifest) { m.Files[1].Name = "../a" },
	`"/a": the name`:              func(m *manifest) { m.Files[1].Name = "/a" },
	`".": the name`:               func(m *manifest) { m.Files[1].Name = "." },
	`"": the name`:                func(m *manifest) { m.Files[1].Name = "" },
	`"a\x00": the name`:           func(m *manifest) { m.Files[1].Name = "a\x00" },
	"listed twice":                func(m *manifest) { m.Files[1].Name = memory },
	"both a file and a directory": func(m *manifest) { m.Files[0].Name = "logs" },
	"the size -1":                 func(m *manifest) { m.Files[1].Size = -1 },
	"the size 17592186044416":     func(m *manifest) { m.Files[1].Size = 1 << 44 },
	"31 bytes of digests":         func(m *manifest) { m.Files[0].ChunkDigests = make([]byte, 31) },
	"has 256 pages":               func(m *manifest) { m.Files[0].ChunkPages[0] = 256 },
	"cut short":                   func(m *manifest) { m.Files[0].Runs = m.Files[0].Runs[:5] },
	"is empty":                    func(m *manifest) { m.Files[0].Runs[1] = 0 },
	"ends after the file":         func(m *manifest) { m.Files[0].Size-- },
	"page 4294967298 ends after":  func(m *manifest) { m.Files[0].Runs[4] = 1<<32 - 1 },
	"in chunk 2 of 1":             func(m *manifest) { m.Files[0].Runs[2] = 2 },
	"ends after its chunk":        func(m *manifest) { m.Files[0].Runs[11] = 3 },
	"hides no base":               func(m *manifest) { m.Files[0].Base = nil },
	"no run uses chunk 1":         func(m *manifest) { m.Files[0].Runs = nil },
}

func encode(t testing.TB, m *manifest) []byte {
	encoded, err := proto.Marshal(m)
	require.NoError(t, err)
	return encoded
}

func TestParseManifestNamesTheFault(t *testing.T) {
	_, err := ParseManifest(encode(t, validManifest()))
	require.NoError(t, err)
	for want, spoil := range faults {
		m := validManifest()
		spoil(m)
		_, err := ParseManifest(encode(t, m))
		assert.ErrorIs(t, err, ErrInvalid, want)
		assert.ErrorContains(t, err, want)
	}
}

func TestParseManifestBoundsWhatItDecodes(t *testing.T) {
	fields := (&manifest{}).ProtoReflect().Descriptor().Fields()
	for want, test := range map[string]struct {
		field  byte
		name   string
		copies int
	}{
		"files, and the limit":        {filesField, "files", maxFiles},
		"dependencies, and the limit": {requiresField, "requires", maxRequires},
		"its origin has":              {originField, "origin", maxOriginSize / 2},
	} {
		assert.EqualValues(t, test.field, fields.ByTextName(test.name).Number())
		_, err := ParseManifest(append(encode(t, validManifest()), bytes.Repeat([]byte{test.field<<3 | 2, 0}, test.copies)...))
		assert.ErrorContains(t, err, want)
	}
}

func TestANewerManifestNeedNotDecode(t *testing.T) {
	_, err := ParseManifest([]byte{versionField << 3, Version + 1, filesField<<3 | 2, 1, 0xff})
	require.ErrorIs(t, err, ErrNewerVersion)
	assert.NotErrorIs(t, err, ErrInvalid)
}

func TestAManifestThatLiesAboutAChunkIsNotExtracted(t *testing.T) {
	r := newRig(t)
	f := r.entryOf(marked(1, 1))
	f.Size, f.ChunkPages[0], f.Runs[1] = 2*PageSize, 2, 2
	d, err := r.lease().Commit(&manifest{Kind: kindPod, Files: []*snapshotv1.File{f}})
	require.NoError(t, err)
	assert.ErrorIs(t, r.Extract(t.Context(), d, memory, make(sliceWriter, f.Size), ExtractOptions{}), ErrInvalid)
	assert.ErrorIs(t, r.Verify(t.Context(), d), ErrInvalid)
}

func TestParseDigest(t *testing.T) {
	const text = "sha256:e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
	d, err := ParseDigest(text)
	require.NoError(t, err)
	assert.Equal(t, Sum(nil), d)
	assert.Equal(t, text, d.String())
	for _, bad := range []string{"", text[7:], text[:70], text + "00", "sha256:" + strings.ToUpper(text[7:])} {
		_, err := ParseDigest(bad)
		assert.ErrorIs(t, err, ErrInvalid, bad)
	}
}

// FuzzManifest checks that whatever is accepted is safe to act on.
func FuzzManifest(f *testing.F) {
	f.Add(encode(f, validManifest()))
	for _, spoil := range faults {
		m := validManifest()
		spoil(m)
		f.Add(encode(f, m))
	}
	f.Fuzz(func(t *testing.T, encoded []byte) {
		m, err := ParseManifest(encoded)
		if err != nil {
			require.True(t, errors.Is(err, ErrInvalid) || errors.Is(err, ErrNewerVersion), err)
			return
		}
		require.EqualValues(t, Version, m.Version)
		for _, dep := range m.Requires {
			require.Equal(t, dep.Manifest, manifestOf(dep).String())
		}
		for _, file := range m.Files {
			require.True(t, filepath.IsLocal(file.Name), file.Name)
			var end int64
			for _, r := range runsOf(file) {
				require.True(t, end <= r.start && r.start < r.end && (r.end-1)*PageSize < file.Size, r)
				require.True(t, r.chunk == nil || r.at+r.pages() <= r.chunk.pages && r.chunk.pages <= chunkPages, r)
				end = r.end
			}
			_, err := spansOf(Extents(file), file.Size)
			require.NoError(t, err)
		}
		again, err := ParseManifest(encode(t, m))
		require.NoError(t, err)
		require.Equal(t, Chunks(m), Chunks(again))
	})
}
