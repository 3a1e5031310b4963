package snapshot

import (
	"context"
	"errors"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
)

type yielder = func(Digest, []byte) error

// testRemote serves a store, through send if that is set.
type testRemote struct {
	Remote
	send           func(ctx context.Context, d Digest, compressed []byte, yield yielder) error
	manifest       func(ctx context.Context) ([]byte, error)
	requests, sent atomic.Int64
}

func (r *testRemote) String() string { return "the test's remote" }

func (r *testRemote) Manifest(ctx context.Context, d Digest) ([]byte, error) {
	if r.manifest != nil {
		return r.manifest(ctx)
	}
	return r.Remote.Manifest(ctx, d)
}

func (r *testRemote) Chunks(ctx context.Context, manifest Digest, chunks []Digest, yield yielder) error {
	r.requests.Add(1)
	return r.Remote.Chunks(ctx, manifest, chunks, func(d Digest, compressed []byte) error {
		r.sent.Add(1)
		if r.send != nil {
			return r.send(ctx, d, compressed, yield)
		}
		return yield(d, compressed)
	})
}

func (r *rig) remote() *testRemote { return &testRemote{Remote: r.AsRemote()} }

// slowRemote takes a while over each chunk, on a synctest clock.
func (r *rig) slowRemote(delay time.Duration) *testRemote {
	remote := r.remote()
	remote.send = func(ctx context.Context, d Digest, compressed []byte, yield yielder) error {
		select {
		case <-time.After(delay):
			return yield(d, compressed)
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return remote
}

func (r *rig) deadRemote() *testRemote {
	remote := r.slowRemote(time.Hour)
	remote.manifest = func(ctx context.Context) ([]byte, error) {
		<-ctx.Done()
		return nil, ctx.Err()
	}
	return remote
}

// inBubble runs a test on a fake clock. The codec's channels have to be made outside.
func inBubble(t *testing.T, test func(*testing.T)) {
	warm := newRig(t)
	warm.requireContent(warm.save("a", kindPod, input([]byte("a"))), []byte("a"))
	synctest.Test(t, test)
}

func TestFetchTakesOnlyWhatIsMissing(t *testing.T) {
	source, r := newRig(t), newRig(t)
	template, content := marked(3, 1), marked(4, 1)
	d := source.save("a", kindPod, over(source.save("t", kindTemplate, input(template)), content))
	r.save("same-pages", kindImage, input(template))

	remote := source.remote()
	stats, err := r.fetch("a", d, FetchOptions{}, remote)
	require.NoError(t, err)
	assert.EqualValues(t, 1, stats.Chunks)
	assert.EqualValues(t, 1, remote.sent.Load())
	assert.Equal(t, stats.Bytes, r.Stats().FetchedBytes)
	r.disk.cutPower(t, 0)
	r.restart()
	r.requireContent(d, content)
	closure, err := r.Closure(d)
	require.NoError(t, err)
	assert.Equal(t, []Digest{source.Pins()[1].Manifest, d}, closure)

	stats, err = r.fetch("b", d, FetchOptions{})
	require.NoError(t, err, "a whole copy needs no remote")
	assert.Zero(t, stats)
}

func TestFetchLetsTheHostPutItsOwnCopy(t *testing.T) {
	source := newRig(t)
	template, content := marked(3, 1), marked(4, 1)
	d := source.save("a", kindPod, over(source.save("t", kindTemplate, input(template)), content))
	for name, test := range map[string]struct {
		own    []byte
		err    error
		chunks int64
	}{
		"the same": {template, nil, 1},
		"another":  {marked(3, 2), nil, 2},
		"failure":  {nil, os.ErrPermission, 2},
	} {
		r := newRig(t)
		stats, err := r.fetch("a", d, FetchOptions{Local: func(ctx context.Context, lease *Lease, dep *snapshotv1.Dependency) error {
			assert.Equal(t, "template", dep.Id)
			_, err := commitFile(ctx, lease, dep.Kind, input(test.own))
			return errors.Join(err, test.err)
		}}, source.AsRemote())
		require.NoError(t, err, name)
		assert.Equal(t, test.chunks, stats.Chunks, name)
		r.requireContent(d, content)
	}
}

func TestFetchSharesTheWorkAndSparesTheFallback(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		source, r := newRig(t), newRig(t)
		d := source.saveMany("a", 24)
		a, b, fallback := source.slowRemote(time.Millisecond), source.slowRemote(time.Millisecond), source.remote()
		fallback.manifest = func(context.Context) ([]byte, error) {
			t.Error("the fallback was asked for the manifest")
			return nil, io.EOF
		}
		start := time.Now()
		_, err := r.fetch("a", d, FetchOptions{Fallback: []Remote{fallback}}, a, b, newRig(t).AsRemote())
		require.NoError(t, err)
		assert.EqualValues(t, 24, a.sent.Load()+b.sent.Load())
		assert.Less(t, time.Since(start), 12*time.Millisecond, "more than two chunks travel at once")
		assert.Zero(t, fallback.requests.Load())
		require.NoError(t, r.Verify(t.Context(), d))
	})
}

func TestFetchPutsTogetherDamagedCopies(t *testing.T) {
	a, b, registry, r := newRig(t), newRig(t), newRig(t), newRig(t)
	d := a.saveMany("a", 12)
	b.saveMany("a", 12)
	registry.saveMany("a", 12)
	for i, c := range a.chunks(d) {
		if i < 7 {
			a.corruptChunk(c)
		}
		if i >= 5 {
			b.corruptChunk(c)
		}
	}
	fallback := registry.remote()
	_, err := r.fetch("a", d, FetchOptions{Fallback: []Remote{fallback}}, a.AsRemote(), b.AsRemote())
	require.NoError(t, err)
	assert.EqualValues(t, 2, fallback.sent.Load())
	assert.EqualValues(t, 1, fallback.requests.Load())
	assert.ErrorIs(t, a.Check(d), ErrDamaged, "serving found it out")
	require.NoError(t, r.Verify(t.Context(), d))
}

func TestFetchTrustsNoRemote(t *testing.T) {
	source := newRig(t)
	d := source.saveMany("a", 4)
	encoder, err := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(1))
	require.NoError(t, err)
	other := encoder.EncodeAll(marked(1, 9), nil)
	// Frames add up, and each of these is small enough by itself.
	var bomb []byte
	for frame := encoder.EncodeAll(make([]byte, chunkSize), nil); len(bomb) < chunkSize/2; {
		bomb = append(bomb, frame...)
	}
	for want, send := range map[string]func(Digest, []byte, yielder) error{
		"does not match its digest": func(d Digest, _ []byte, yield yielder) error { return yield(d, other) },
		"unexpected EOF":            func(d Digest, b []byte, yield yielder) error { return yield(d, b[:len(b)-1]) },
		"exceeds configured limit":  func(d Digest, _ []byte, yield yielder) error { return yield(d, bomb) },
		"is larger than":            func(d Digest, _ []byte, yield yielder) error { return yield(d, make([]byte, 1<<20)) },
		"are not 1 to 255 pages":    func(d Digest, _ []byte, yield yielder) error { return yield(d, nil) },
		"unasked":                   func(_ Digest, _ []byte, yield yielder) error { return yield(Sum(marked(1, 9)), other) },
	} {
		t.Run(want, func(t *testing.T) {
			r, bad := newRig(t), source.remote()
			bad.send = func(_ context.Context, d Digest, b []byte, yield yielder) error { return send(d, b, yield) }
			_, err := r.fetch("a", d, FetchOptions{}, bad)
			require.ErrorIs(t, err, ErrUnavailable)
			assert.ErrorContains(t, err, "the test's remote: ")
			assert.ErrorContains(t, err, want)
			assert.Zero(t, r.Stats().Chunks)
			assert.Empty(t, r.files(manifestsDir))

			_, err = r.fetch("a", d, FetchOptions{}, bad, source.AsRemote())
			require.NoError(t, err)
			require.NoError(t, r.Verify(t.Context(), d))
		})
	}

	r, bad := newRig(t), source.remote()
	newer := []byte{versionField << 3, Version + 1}
	bad.manifest = func(context.Context) ([]byte, error) { return newer, nil }
	stats, err := r.fetch("a", d, FetchOptions{}, bad)
	require.ErrorIs(t, err, ErrUnavailable)
	assert.EqualValues(t, 1, stats.Rejected)
	_, err = r.fetch("a", Sum(newer), FetchOptions{}, bad)
	require.ErrorIs(t, err, ErrNewerVersion)
}

func TestADeadRemoteDelaysLittle(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		source := newRig(t)
		d := source.saveMany("a", 8)
		start := time.Now()
		_, err := newRig(t).fetch("a", d, FetchOptions{}, source.deadRemote(), source.slowRemote(time.Millisecond))
		require.NoError(t, err)
		assert.Less(t, time.Since(start), 2*hedgeAfter)

		d = source.save("b", kindPod, over(source.save("t", kindTemplate, input(marked(1, 1))), marked(2, 1)))
		start = time.Now()
		_, err = newRig(t).fetch("a", d, FetchOptions{Fallback: []Remote{source.AsRemote()}}, source.deadRemote())
		require.NoError(t, err)
		assert.Equal(t, defaultPatience, time.Since(start), "it is waited for once")
	})
}

func TestASlowRemoteIsWaitedForWhileItSends(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		source := newRig(t)
		d := source.saveMany("a", 8)
		_, err := newRig(t).fetch("a", d, FetchOptions{Patience: time.Second}, source.slowRemote(2*time.Second))
		require.ErrorIs(t, err, errSilent)
		_, err = newRig(t).fetch("a", d, FetchOptions{Patience: 3 * time.Second}, source.slowRemote(2*time.Second))
		require.NoError(t, err)

		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err = newRig(t).lease().Fetch(ctx, d, []Remote{source.slowRemote(time.Hour)}, FetchOptions{})
		require.ErrorIs(t, err, context.DeadlineExceeded)
	})
}

func TestFetchAsksAgainAfterABreak(t *testing.T) {
	source, r := newRig(t), newRig(t)
	d := source.saveMany("a", 9)
	flaky := source.remote()
	flaky.send = func(_ context.Context, d Digest, b []byte, yield yielder) error {
		return errors.Join(yield(d, b), io.ErrClosedPipe)
	}
	_, err := r.fetch("a", d, FetchOptions{}, flaky)
	require.NoError(t, err)
	assert.EqualValues(t, 9, flaky.requests.Load())
}

func TestFetchResumes(t *testing.T) {
	for name, test := range map[string]struct {
		meanwhile func(*rig)
		fetched   int64
	}{
		"after a collection": {(*rig).collect, 3},
		"after a crash that tore a chunk": {func(r *rig) {
			r.disk.corrupt(r.t, r.path(stagedDir, r.files(stagedDir)[0]))
			r.restart()
		}, 4},
		"not for ever": {func(r *rig) {
			<-time.After(resumeWindow + time.Second)
			r.collect()
		}, 8},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T) {
				source, r := newRig(t), newRig(t)
				d := source.saveMany("a", 8)
				var passed atomic.Int64
				breaking := source.remote()
				breaking.send = func(_ context.Context, d Digest, b []byte, yield yielder) error {
					if passed.Add(1) > 5 {
						return io.ErrClosedPipe
					}
					return yield(d, b)
				}
				_, err := r.fetch("a", d, FetchOptions{}, breaking)
				require.ErrorIs(t, err, io.ErrClosedPipe)
				require.ErrorIs(t, r.Check(d), ErrNotFound)

				test.meanwhile(r)
				stats, err := r.fetch("a", d, FetchOptions{}, source.AsRemote())
				require.NoError(t, err)
				assert.Equal(t, test.fetched, stats.Chunks)
				assert.Zero(t, r.reports.Load())
				require.NoError(t, r.Verify(t.Context(), d))
			})
		})
	}
}

func TestFetchOntoAFullDiskGivesTheSpaceBack(t *testing.T) {
	source, r := newRig(t), newRig(t)
	d := source.saveMany("a", 8)
	r.disk.setFault(fullAfter(4))
	_, err := r.fetch("a", d, FetchOptions{}, source.AsRemote())
	require.ErrorIs(t, err, ErrFull)
	assert.NotErrorIs(t, err, ErrUnavailable)
	assert.Empty(t, r.files(stagedDir))

	r.disk.setFault(nil)
	ctx, cancel := context.WithCancelCause(t.Context())
	defer cancel(nil)
	remote := source.remote()
	remote.send = func(_ context.Context, d Digest, b []byte, yield yielder) error {
		defer cancel(ErrFull)
		return yield(d, b)
	}
	lease := r.lease()
	stats, err := lease.Fetch(ctx, d, []Remote{remote}, FetchOptions{})
	require.ErrorIs(t, err, context.Canceled)
	require.NotZero(t, stats.Chunks)
	lease.Close()
	assert.Empty(t, r.files(stagedDir), "the caller has its own idea of a full disk")
}

func TestForksFetchOnce(t *testing.T) {
	source, r := newRig(t), newRig(t)
	d := source.saveMany("a", 8)
	remote := source.remote()
	var forks sync.WaitGroup
	for range 20 {
		forks.Go(func() {
			_, err := r.fetch("a", d, FetchOptions{}, remote)
			assert.NoError(t, err)
		})
	}
	forks.Wait()
	assert.EqualValues(t, 8, remote.sent.Load())
}
