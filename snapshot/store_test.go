package snapshot

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAStoreHasOneUser(t *testing.T) {
	r := newRig(t)
	_, err := Open(r.dir, Options{})
	require.ErrorContains(t, err, "in use")
}

func TestANewerStoreIsLeftAlone(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, versionFile), []byte("2\n"), 0o600))
	_, err := Open(dir, Options{})
	require.ErrorIs(t, err, ErrNewerVersion)
	entries, err := os.ReadDir(dir)
	require.NoError(t, err)
	assert.Len(t, entries, 1)
}

func TestPinsOutliveTheProcess(t *testing.T) {
	r := newRig(t)
	d := r.save("b", kindPod, input(marked(1, 1)))
	require.NoError(t, r.Pin("a", d, []byte("note")))
	require.NoError(t, r.Pin("c", d, nil))
	require.NoError(t, r.Unpin("c"))
	require.NoError(t, r.Unpin("c"))
	r.restart()
	assert.Equal(t, []Pin{{Name: "a", Manifest: d, Note: []byte("note")}, {Name: "b", Manifest: d}}, r.Pins())

	assert.ErrorIs(t, r.Pin("d", Digest{1}, nil), ErrNotFound)
	for _, name := range []string{"", "..", "../version", "a/b", strings.Repeat("a", 201)} {
		assert.ErrorIs(t, r.Pin(name, d, nil), ErrInvalid, name)
		assert.ErrorIs(t, r.Unpin(name), ErrInvalid, name)
	}
}

func TestAnyFlippedBitIsFoundOrHarmless(t *testing.T) {
	r := newRig(t)
	content := marked(2, 1)
	r.save("a", kindPod, input(content))
	d := Sum(content)
	compressed, err := r.CompressedChunk(d)
	require.NoError(t, err)
	var plain buffer
	for bit := range 8 * len(compressed) {
		compressed[bit/8] ^= 1 << (bit % 8)
		if got, err := r.codec.expand(d, compressed, &plain); err == nil {
			requireSame(t, content, got)
		}
		compressed[bit/8] ^= 1 << (bit % 8)
	}
}

func TestDamageIsFoundSetAsideAndMended(t *testing.T) {
	content := marked(2*chunkPages+1, 1)
	for name, read := range map[string]func(*rig, Digest) error{
		"Verify": func(r *rig, d Digest) error { return r.Verify(t.Context(), d) },
		"Extract": func(r *rig, d Digest) error {
			return r.Extract(t.Context(), d, memory, make(sliceWriter, len(content)), ExtractOptions{})
		},
	} {
		t.Run(name, func(t *testing.T) {
			r, other := newRig(t), newRig(t)
			d := r.save("a", kindPod, input(content))
			other.save("a", kindPod, input(content))
			unrelated := r.save("b", kindPod, input(marked(1, 2)))
			r.corruptChunk(r.chunks(d)[0])
			r.corruptChunk(r.chunks(d)[2])
			require.NoError(t, r.Check(d), "nothing has read it")

			require.ErrorIs(t, read(r, d), ErrDamaged)
			assert.EqualValues(t, 2, r.reports.Load())
			assert.EqualValues(t, 2, r.Stats().Corrupt)
			assert.Len(t, r.files(damagedDir), 2)
			r.restart()
			require.ErrorIs(t, r.Check(d), ErrDamaged)
			require.NoError(t, r.Check(unrelated))
			require.NoError(t, r.lease().Hold(d))
			r.collect()
			assert.Empty(t, r.files(damagedDir))

			stats, err := r.fetch("a", d, FetchOptions{}, other.AsRemote())
			require.NoError(t, err)
			assert.EqualValues(t, 2, stats.Chunks)
			r.requireContent(d, content)
		})
	}
}

func TestVerifyOwnReadsNoDependency(t *testing.T) {
	r := newRig(t)
	base := r.save("t", kindTemplate, input(marked(1, 1)))
	d := r.save("a", kindPod, over(base, marked(2, 1)))
	r.corruptChunk(r.chunks(base)[0])
	require.NoError(t, r.VerifyOwn(t.Context(), d))
	require.ErrorIs(t, r.VerifyOwn(t.Context(), base), ErrDamaged)
	require.ErrorIs(t, r.VerifyOwn(t.Context(), d), ErrDamaged)
}

func TestCollectKeepsEverythingWhileItCannotTellWhatAPinNeeds(t *testing.T) {
	newer := []byte{versionField << 3, Version + 1}
	for name, test := range map[string]struct {
		spoil func(r *rig, base Digest)
		want  error
	}{
		"corrupt manifest": {func(r *rig, base Digest) { r.disk.corrupt(t, r.path(manifestsDir, base)) }, ErrDamaged},
		"corrupt pin":      {func(r *rig, _ Digest) { r.disk.corrupt(t, filepath.Join(r.dir, pinsDir, "a")) }, ErrDamaged},
		"newer pin": {func(r *rig, _ Digest) {
			require.NoError(t, r.disk.write(filepath.Join(r.dir, pinsDir, "a"), []byte(`{"version":2,"manifest":[]}`)))
		}, ErrNewerVersion},
		"newer manifest": {func(r *rig, _ Digest) {
			require.NoError(t, r.disk.write(r.path(manifestsDir, Sum(newer)), newer))
			require.NoError(t, r.disk.write(filepath.Join(r.dir, pinsDir, "a"), fmt.Appendf(nil, `{"version":1,"manifest":%q}`, Sum(newer))))
		}, ErrNewerVersion},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			base := r.save("a", kindTemplate, input(marked(1, 1)))
			r.save("a", kindPod, over(base, marked(2, 2)))
			test.spoil(r, base)
			r.restart()
			manifests := len(r.files(manifestsDir))

			require.ErrorIs(t, r.Collect(t.Context()), test.want)
			require.ErrorContains(t, r.Collect(t.Context()), "pin a")
			assert.Len(t, r.files(chunksDir), 2)
			assert.Len(t, r.files(manifestsDir), manifests-int(r.Stats().Corrupt))

			if name == "newer pin" {
				require.ErrorIs(t, r.Unpin("a"), ErrNewerVersion)
				require.ErrorIs(t, r.Pin("a", base, nil), ErrNewerVersion)
				r.restart()
				require.ErrorIs(t, r.Pins()[0].Err, ErrNewerVersion)
				return
			}
			require.NoError(t, r.Unpin("a"))
			r.collect()
			assert.Empty(t, r.files(chunksDir))
		})
	}
}

func TestALeaseKeepsWhatItTouched(t *testing.T) {
	r := newRig(t)
	base := r.save("a", kindTemplate, input(marked(1, 1)))
	content := marked(2, 1)
	d := r.save("a", kindPod, over(base, content))
	holder, putter := r.lease(), r.lease()
	require.NoError(t, holder.Hold(d))
	_, err := putter.PutBytes(t.Context(), "a", []byte("not committed"))
	require.NoError(t, err)
	require.NoError(t, r.Unpin("a"))

	r.collect()
	r.requireContent(d, content)
	assert.Len(t, r.files(stagedDir), 1)
	putter.Close()
	assert.Empty(t, r.files(stagedDir))

	held := r.Stats().Bytes
	holder.Close()
	r.collect()
	assert.Equal(t, held, r.Stats().CollectedBytes)
	assert.Zero(t, r.Stats().Bytes)
	assert.ErrorIs(t, r.lease().Hold(d), ErrNotFound)
}

// interrupted runs a function when its error is first asked for.
type interrupted struct {
	context.Context
	interrupt func()
}

func (c interrupted) Err() error {
	c.interrupt()
	return nil
}

func TestASaveBetweenMarkAndSweepKeepsTheGarbageThatItReuses(t *testing.T) {
	r := newRig(t)
	content := marked(1, 1)
	d := r.save("a", kindPod, input(content))
	require.NoError(t, r.Unpin("a"))
	require.NoError(t, r.Collect(interrupted{t.Context(), sync.OnceFunc(func() {
		require.Empty(t, r.files(manifestsDir))
		require.Len(t, r.files(chunksDir), 1)
		r.save("b", kindPod, input(content))
	})}))
	r.requireContent(d, content)
}

func TestAFullDiskLosesNothing(t *testing.T) {
	r := newRig(t)
	kept, content := marked(2, 1), marked(chunkPages+1, 2)
	d := r.save("kept", kindPod, input(kept))
	before := r.Stats().Bytes
	// Two chunks, the manifest and the pin.
	for writes := range 4 {
		r.disk.setFault(fullAfter(writes))
		_, err := r.trySave("new", kindPod, input(content))
		require.ErrorIs(t, err, ErrFull)
		require.ErrorIs(t, err, syscall.ENOSPC)
		assert.Empty(t, r.files(stagedDir))

		require.NoError(t, r.Close())
		r.open(r.dir)
		r.collect()
		assert.Equal(t, before, r.Stats().Bytes)
		r.requireContent(d, kept)
	}
	require.NoError(t, r.Unpin("kept"))
	r.disk.setFault(nil)
	r.requireContent(r.save("new", kindPod, input(content)), content)
}

func TestAChunkWhoseSyncFailedIsNotCommittedLater(t *testing.T) {
	r := newRig(t)
	lease := r.lease()
	r.disk.setFault(func(operation, _ string) error {
		if operation == "sync" {
			return syscall.EIO
		}
		return nil
	})
	_, err := commitFile(t.Context(), lease, kindPod, input(marked(1, 1)))
	require.ErrorIs(t, err, syscall.EIO)
	assert.Empty(t, r.files(stagedDir))
	assert.Empty(t, r.files(chunksDir))
}

func TestOnlyACommitSyncs(t *testing.T) {
	r := newRig(t)
	lease := r.lease()
	r.disk.syncs = 0
	in := input(marked(chunkPages+1, 1))
	_, err := lease.PutFile(t.Context(), in)
	require.NoError(t, err)
	assert.Zero(t, r.disk.syncs)
	_, err = commitFile(t.Context(), lease, kindPod, in)
	require.NoError(t, err)
	assert.Equal(t, 5, r.disk.syncs, "two chunks, the manifest and two directories")
}

func TestAPowerCutAtEveryStepOfReplacingASnapshot(t *testing.T) {
	old, content := marked(1, 1), marked(2, 2)
	for steps, done := 0, false; !done; steps++ {
		for seed := range uint64(6) {
			r := newRig(t)
			first := r.save("a", kindPod, input(old))
			r.disk.setFault(killAfter(steps))
			_, saveErr := r.trySave("a", kindPod, input(content))
			done = r.Collect(t.Context()) == nil && saveErr == nil
			r.disk.cutPower(t, seed)
			r.restart()

			for _, d := range r.files(manifestsDir) {
				require.NoError(t, r.Verify(t.Context(), d), "after %d steps", steps)
			}
			require.Len(t, r.Pins(), 1)
			if d := r.Pins()[0].Manifest; d == first {
				require.Error(t, saveErr)
				r.requireContent(d, old)
			} else {
				r.requireContent(d, content)
			}
			r.requireContent(r.save("a", kindPod, input(content)), content)
		}
	}
}
