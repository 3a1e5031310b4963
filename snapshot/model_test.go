package snapshot

import (
	"bytes"
	"errors"
	"io"
	"maps"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

// change draws a file from another: resized, with some spans rewritten, zeroed or taken from base.
func change(t *rapid.T, from, base []byte, maxPages int) []byte {
	size := len(from)
	if size == 0 || rapid.Bool().Draw(t, "resize") {
		size = max(rapid.IntRange(0, maxPages).Draw(t, "pages")*PageSize-rapid.SampledFrom([]int{0, 1, PageSize - 3}).Draw(t, "short"), 0)
	}
	content := make([]byte, size)
	copy(content, from)
	pages := int(pagesIn(int64(size)))
	for range rapid.IntRange(0, min(pages, 4)).Draw(t, "changes") {
		first := rapid.IntRange(0, pages-1).Draw(t, "first")
		end := pages - rapid.IntRange(0, pages-first-1).Draw(t, "left alone")
		step, tag := rapid.IntRange(1, 3).Draw(t, "step"), rapid.IntRange(-1, 3).Draw(t, "tag")
		for n := first; n < end; n += step {
			p := content[n*PageSize : min((n+1)*PageSize, size)]
			clear(p)
			if tag > 0 {
				mark(content, n, tag)
				p[len(p)-1] = byte(tag)
			} else if tag < 0 && n*PageSize < len(base) {
				copy(p, base[n*PageSize:])
			}
		}
	}
	return content
}

func resized(content []byte, size int) []byte {
	out := make([]byte, size)
	copy(out, content)
	return out
}

// differing returns the pages in which two files of one size differ, and how many are not zeros.
func differing(content, base []byte) (extents []Extent, nonZero int) {
	for at := 0; at < len(content); at += PageSize {
		end := min(at+PageSize, len(content))
		if !bytes.Equal(content[at:end], base[at:end]) {
			extents = append(extents, Extent{int64(at), int64(end - at)})
			if !bytes.Equal(content[at:end], zeroPage[:end-at]) {
				nonZero++
			}
		}
	}
	return extents, nonZero
}

func TestFilesComeBackAsTheyWerePut(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		r := newRig(t)
		maxPages := rapid.SampledFrom([]int{8, 40, 40, chunkPages + 40}).Draw(t, "scale")
		template := change(t, nil, nil, maxPages)
		base := r.save("template", kindTemplate, input(template))
		content := template
		var previous FileRef
		for range rapid.IntRange(1, 3).Draw(t, "rounds") {
			content = change(t, content, template, maxPages)
			under := resized(template, len(content))
			extents, nonZero := differing(content, under)
			in := over(base, content)
			in.Previous = previous
			if rapid.Bool().Draw(t, "sparse") {
				slices.Reverse(extents)
				in.Sparse, in.Extents = true, append(extents, extents...)
			}
			if rapid.Bool().Draw(t, "base data") {
				in.BaseData = bytes.NewReader(template)
			}
			d := r.save("pod", kindPod, in)
			require.Equal(t, d, r.save("pod", kindPod, in), "a put is deterministic")
			// A last page that is cut shorter than the base's may be stored though it is the same.
			require.LessOrEqual(t, storedPages(r.entry(d)), (nonZero+1)*reuseOneIn)
			if previous == (FileRef{}) {
				require.LessOrEqual(t, storedPages(r.entry(d)), nonZero+1)
			}
			previous = FileRef{d, memory}
			r.collect()

			r.requireContent(d, content)
			require.NoError(t, r.Extract(t.Context(), d, memory, sliceWriter(under), ExtractOptions{OverBase: true}))
			requireSame(t, content, under)
			reader, err := r.OpenFile(d, memory)
			require.NoError(t, err)
			offset := rapid.IntRange(0, len(content)).Draw(t, "offset")
			_, err = reader.Seek(int64(offset), io.SeekStart)
			require.NoError(t, err)
			got, err := io.ReadAll(reader)
			require.NoError(t, err)
			requireSame(t, content[offset:], got)
		}
	})
}

// model is what a store must hold. The mirror has a whole copy of everything that was ever saved.
type model struct {
	store, mirror *rig
	template      []byte
	base          Digest
	contents      map[Digest][]byte
	saved         []Digest
	pins          map[string]Digest
	leases        map[*Lease]Digest
}

var drawPin = rapid.SampledFrom([]string{"a", "b", "c"})

// kept returns the manifests that must be whole.
func (m *model) kept() []Digest {
	all := slices.AppendSeq(slices.Collect(maps.Values(m.pins)), maps.Values(m.leases))
	slices.SortFunc(all, func(a, b Digest) int { return bytes.Compare(a[:], b[:]) })
	return all
}

// disturbed runs a change of one pin beside collections, and perhaps into a full disk or a crash.
// The change returns the pin's new manifest, or zero if there is none, even when it fails.
func (m *model) disturbed(t *rapid.T, pin string, change func() (Digest, error)) {
	fault := rapid.SampledFrom([]string{"none", "none", "full", "kill", "power"}).Draw(t, "fault")
	switch fault {
	case "full":
		m.store.disk.setFault(fullAfter(rapid.IntRange(0, 4).Draw(t, "writes")))
	case "kill", "power":
		m.store.disk.setFault(killAfter(rapid.IntRange(0, 30).Draw(t, "operations")))
	}
	var collector sync.WaitGroup
	collections := rapid.IntRange(0, 4).Draw(t, "collections")
	collector.Go(func() {
		for range collections {
			if err := m.store.Collect(t.Context()); !errors.Is(err, errKilled) {
				assert.NoError(t, err)
			}
		}
	})
	d, err := change()
	collector.Wait()
	m.store.disk.setFault(nil)
	if err != nil {
		require.True(t, fault == "full" && errors.Is(err, ErrFull) || errors.Is(err, errKilled), err)
	}
	if fault == "power" {
		m.store.disk.cutPower(t, rapid.Uint64().Draw(t, "seed"))
	}
	if fault == "power" || fault == "kill" {
		m.store.restart()
		clear(m.leases)
	}

	var actual Digest
	for _, p := range m.store.Pins() {
		if p.Name == pin {
			actual = p.Manifest
		}
	}
	if err == nil {
		require.Equal(t, d, actual)
	} else {
		require.Contains(t, []Digest{d, m.pins[pin]}, actual)
		// What a failed change left is not promised to last, until it is done again.
		require.NoError(t, m.store.syncDir(pinsDir))
	}
	if m.pins[pin] = actual; actual == (Digest{}) {
		delete(m.pins, pin)
	}
}

func (m *model) save(t *rapid.T) {
	pin := drawPin.Draw(t, "pin")
	previous := m.pins[pin]
	content := change(t, m.contents[previous], m.template, 12)
	in := over(m.base, content)
	in.Previous = FileRef{previous, memory}
	want := m.mirror.save("new", kindPod, in)
	m.contents[want], m.saved = content, append(m.saved, want)
	m.disturbed(t, pin, func() (Digest, error) {
		lease := m.store.Begin()
		defer lease.Close()
		if _, err := commitFile(t.Context(), lease, kindTemplate, input(m.template)); err != nil {
			return want, err
		}
		_, err := m.store.trySave(pin, kindPod, in)
		return want, err
	})
}

func (m *model) fetch(t *rapid.T) {
	pin, d := drawPin.Draw(t, "pin"), rapid.SampledFrom(m.saved).Draw(t, "manifest")
	m.disturbed(t, pin, func() (Digest, error) {
		_, err := m.store.fetch(pin, d, FetchOptions{}, m.mirror.AsRemote(), m.mirror.AsRemote())
		return d, err
	})
}

func (m *model) unpin(t *rapid.T) {
	pin := drawPin.Draw(t, "pin")
	m.disturbed(t, pin, func() (Digest, error) { return Digest{}, m.store.Unpin(pin) })
}

func (m *model) hold(t *rapid.T) {
	if d, ok := m.pins[drawPin.Draw(t, "pin")]; ok {
		lease := m.store.Begin()
		require.NoError(t, lease.Hold(d))
		m.leases[lease] = d
	}
}

func (m *model) release(*rapid.T) {
	for lease := range m.leases {
		lease.Close()
	}
	clear(m.leases)
}

// rot corrupts a part of a snapshot, which a scrub must find and one fetch mend.
func (m *model) rot(t *rapid.T) {
	d, ok := m.pins[drawPin.Draw(t, "pin")]
	if !ok {
		return
	}
	paths := []string{m.store.path(manifestsDir, d), m.store.path(manifestsDir, m.base)}
	for _, c := range append(m.mirror.chunks(d), m.mirror.chunks(m.base)...) {
		paths = append(paths, m.store.path(chunksDir, c))
	}
	m.store.disk.corrupt(t, rapid.SampledFrom(paths).Draw(t, "file"))
	require.ErrorIs(t, m.store.Verify(t.Context(), d), ErrDamaged)
	require.Error(t, m.store.Check(d))
	if err := m.store.Collect(t.Context()); err != nil {
		require.ErrorIs(t, err, ErrNotFound)
	}
	lease := m.store.Begin()
	defer lease.Close()
	stats, err := lease.Fetch(t.Context(), d, []Remote{m.mirror.AsRemote()}, FetchOptions{})
	require.NoError(t, err)
	require.LessOrEqual(t, stats.Chunks, int64(1))
}

// collect checks that exactly the garbage goes.
func (m *model) collect(t *rapid.T) {
	m.store.collect()
	manifests, chunks := map[Digest]bool{}, map[Digest]bool{}
	for _, d := range m.kept() {
		manifests[d], manifests[m.base] = true, true
	}
	for d := range manifests {
		for _, c := range m.mirror.chunks(d) {
			chunks[c] = true
		}
	}
	require.ElementsMatch(t, slices.Collect(maps.Keys(manifests)), m.store.files(manifestsDir))
	require.ElementsMatch(t, slices.Collect(maps.Keys(chunks)), m.store.files(chunksDir))
}

func (m *model) check(t *rapid.T) {
	require.Len(t, m.store.Pins(), len(m.pins))
	for _, d := range slices.Compact(m.kept()) {
		require.NoError(t, m.store.Check(d))
		m.store.requireContent(d, m.contents[d])
	}
	require.EqualValues(t, len(m.store.files(chunksDir))+len(m.store.files(stagedDir)), m.store.Stats().Chunks)
}

func TestTheStoreKeepsItsPromises(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		m := &model{store: newRig(t), mirror: newRig(t), template: marked(6, 1), pins: map[string]Digest{}, leases: map[*Lease]Digest{}}
		m.base = m.mirror.save("template", kindTemplate, input(m.template))
		m.contents = map[Digest][]byte{}
		m.save(t)
		t.Repeat(map[string]func(*rapid.T){
			"save": m.save, "fetch": m.fetch, "unpin": m.unpin, "hold": m.hold, "release": m.release,
			"rot": m.rot, "collect": m.collect, "": m.check,
		})
	})
}
