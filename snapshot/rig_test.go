package snapshot

import (
	"bytes"
	"context"
	"encoding/binary"
	"io"
	"math/rand/v2"
	"os"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
)

const (
	kindPod      = snapshotv1.Kind_KIND_POD
	kindTemplate = snapshotv1.Kind_KIND_TEMPLATE
	kindBundle   = snapshotv1.Kind_KIND_BUNDLE
	kindImage    = snapshotv1.Kind_KIND_IMAGE

	memory = "memory"
)

// tester is what testing.T and rapid.T share.
type tester interface {
	require.TestingT
	Helper()
	Cleanup(func())
	Context() context.Context
}

// rig is a store on a testDisk.
type rig struct {
	*Store
	t       tester
	disk    *testDisk
	reports atomic.Int64
}

func newRig(t tester) *rig {
	dir, err := os.MkdirTemp("", "snapshot")
	require.NoError(t, err)
	r := &rig{t: t, disk: newTestDisk()}
	r.open(dir)
	t.Cleanup(func() {
		require.NoError(t, r.Close())
		require.NoError(t, os.RemoveAll(dir))
	})
	return r
}

func (r *rig) open(dir string) {
	s, err := open(dir, Options{OnDamage: func() { r.reports.Add(1) }}, r.disk)
	require.NoError(r.t, err)
	r.Store = s
}

func (r *rig) restart() {
	require.NoError(r.t, r.Close())
	r.disk.setFault(nil)
	r.open(r.dir)
}

func (r *rig) lease() *Lease {
	lease := r.Begin()
	r.t.Cleanup(lease.Close)
	return lease
}

func input(content []byte) Input {
	return Input{Name: memory, Size: int64(len(content)), Data: bytes.NewReader(content)}
}

func over(base Digest, content []byte) Input {
	in := input(content)
	in.Base = FileRef{base, memory}
	return in
}

// commitFile commits a manifest of one file, which requires the template that is its base.
func commitFile(ctx context.Context, lease *Lease, kind snapshotv1.Kind, in Input) (Digest, error) {
	f, err := lease.PutFile(ctx, in)
	if err != nil {
		return Digest{}, err
	}
	m := &snapshotv1.Manifest{Kind: kind, Files: []*snapshotv1.File{f}}
	if f.Base != nil {
		m.Requires = []*snapshotv1.Dependency{{Kind: kindTemplate, Id: "template", Manifest: f.Base.Manifest}}
	}
	return lease.Commit(m)
}

func (r *rig) trySave(pin string, kind snapshotv1.Kind, in Input) (Digest, error) {
	lease := r.Begin()
	defer lease.Close()
	d, err := commitFile(r.t.Context(), lease, kind, in)
	if err != nil {
		return d, err
	}
	return d, r.Pin(pin, d, nil)
}

func (r *rig) save(pin string, kind snapshotv1.Kind, in Input) Digest {
	r.t.Helper()
	d, err := r.trySave(pin, kind, in)
	require.NoError(r.t, err)
	return d
}

func (r *rig) fetch(pin string, d Digest, options FetchOptions, remotes ...Remote) (FetchStats, error) {
	lease := r.Begin()
	defer lease.Close()
	stats, err := lease.Fetch(r.t.Context(), d, remotes, options)
	if err != nil {
		return stats, err
	}
	return stats, r.Pin(pin, d, nil)
}

func (r *rig) entry(d Digest) *snapshotv1.File {
	r.t.Helper()
	f, err := r.file(FileRef{d, memory})
	require.NoError(r.t, err)
	return f
}

func (r *rig) chunks(d Digest) []Digest {
	r.t.Helper()
	m, err := r.Manifest(d)
	require.NoError(r.t, err)
	return Chunks(m)
}

func (r *rig) corruptChunk(d Digest) { r.disk.corrupt(r.t, r.path(chunksDir, d)) }

func (r *rig) files(dir string) []Digest {
	digests, err := r.list(dir)
	require.NoError(r.t, err)
	return digests
}

func (r *rig) collect() {
	r.t.Helper()
	require.NoError(r.t, r.Collect(r.t.Context()))
}

func (r *rig) requireContent(d Digest, want []byte) {
	r.t.Helper()
	require.EqualValues(r.t, len(want), r.entry(d).Size)
	got := make(sliceWriter, len(want))
	require.NoError(r.t, r.Extract(r.t.Context(), d, memory, got, ExtractOptions{}))
	requireSame(r.t, want, got)
}

func requireSame(t tester, want, got []byte) {
	t.Helper()
	require.Equal(t, len(want), len(got))
	for at := 0; at < len(want); at += PageSize {
		if end := min(at+PageSize, len(want)); !bytes.Equal(want[at:end], got[at:end]) {
			require.FailNowf(t, "the content differs", "at page %d", at/PageSize)
		}
	}
}

type sliceWriter []byte

func (w sliceWriter) WriteAt(p []byte, offset int64) (int, error) {
	if offset+int64(len(p)) > int64(len(w)) {
		return 0, io.ErrShortWrite
	}
	return copy(w[offset:], p), nil
}

// mark makes a page unlike every page with another number or tag. It compresses fast.
func mark(content []byte, number, tag int) {
	copy(content[number*PageSize:], binary.LittleEndian.AppendUint64(nil, uint64(number)<<32|uint64(tag)))
}

func marked(pages, tag int) []byte {
	content := make([]byte, pages*PageSize)
	for n := range pages {
		mark(content, n, tag)
	}
	return content
}

func noise(size int) []byte {
	content := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(content)
	return content
}

func storedPages(f *snapshotv1.File) (pages int) {
	for _, n := range f.ChunkPages {
		pages += int(n)
	}
	return pages
}

// saveMany saves a manifest of n chunks, cheaply: each is a small file.
func (r *rig) saveMany(pin string, n int) Digest {
	lease := r.Begin()
	defer lease.Close()
	m := &snapshotv1.Manifest{Kind: kindPod}
	for i := range n {
		name := pin + "/" + Sum([]byte{byte(i)}).hex()
		f, err := lease.PutBytes(r.t.Context(), name, []byte(name))
		require.NoError(r.t, err)
		m.Files = append(m.Files, f)
	}
	d, err := lease.Commit(m)
	require.NoError(r.t, err)
	require.NoError(r.t, r.Pin(pin, d, nil))
	return d
}

func openForTest(t testing.TB, dir string) *Store {
	s, err := Open(dir, Options{})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, s.Close()) })
	return s
}
