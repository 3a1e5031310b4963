package snapshot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
)

const (
	defaultPatience = 30 * time.Second
	// resumeWindow is how long the chunks of a broken fetch are kept for the next one.
	resumeWindow = 10 * time.Minute
)

// FetchOptions are the settings of [Lease.Fetch].
type FetchOptions struct {
	// Fallback remotes are asked, one after the other, only for what no other remote gave.
	Fallback []Remote
	// Local is called for each dependency that the store lacks in whole or in part, and may put
	// and commit a copy that the host has in another form. What is still missing then is fetched,
	// also if Local fails.
	Local func(context.Context, *Lease, *snapshotv1.Dependency) error
	// Patience is how long a remote may send nothing before it is given up. Zero means 30 seconds.
	Patience time.Duration
}

// FetchStats says what came from remotes, also in a fetch that failed.
type FetchStats struct {
	// Bytes counts manifests, and chunks as compressed.
	Chunks, Bytes int64
	// Rejected counts the chunks and manifests that failed verification.
	Rejected int64
}

// Fetch makes a manifest's closure whole and durable, and holds it. It asks all the remotes at
// once, each for a share of the missing chunks, and asks another for any that one lacks, is slow
// with or gets wrong. What arrived before a failure is kept for the next fetch, unless the error or
// the cause of ctx's end is [ErrFull].
//
// Chunks that the store has are not read, so one that is corrupt is mended only after a read, or
// [Store.Verify], has found it.
func (l *Lease) Fetch(ctx context.Context, d Digest, remotes []Remote, options FetchOptions) (FetchStats, error) {
	options.Patience = cmp.Or(options.Patience, defaultPatience)
	f := &fetch{lease: l, store: l.store, options: options, tiers: [][]*contact{contacts(remotes...)}}
	for _, remote := range options.Fallback {
		f.tiers = append(f.tiers, contacts(remote))
	}
	err := f.closure(ctx, d, nil)
	if err != nil {
		err = fmt.Errorf("fetch %s: %w", d, err)
	}
	full := errors.Is(err, ErrFull) || errors.Is(context.Cause(ctx), ErrFull)
	until := time.Now().Add(resumeWindow)
	f.store.locked(func() {
		f.store.stats.FetchedBytes += f.stats.Bytes
		f.store.stats.Rejected += f.stats.Rejected
		for c := range l.chunks {
			if full {
				delete(f.store.resumable, c)
			} else if err != nil && f.store.staged[c] {
				f.store.resumable[c] = until
			}
		}
	})
	return f.stats, err
}

type fetch struct {
	lease   *Lease
	store   *Store
	options FetchOptions
	// tiers are tried in turn, and the remotes of one at once.
	tiers [][]*contact

	mu    sync.Mutex
	stats FetchStats
}

func (f *fetch) count(add FetchStats) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.stats.Chunks += add.Chunks
	f.stats.Bytes += add.Bytes
	f.stats.Rejected += add.Rejected
}

// closure fetches d after all that it requires. If d is a dependency, fits checks it before
// anything else is done with it, which bounds the depth.
func (f *fetch) closure(ctx context.Context, d Digest, fits func(*snapshotv1.Manifest) error) error {
	encoded, err := f.manifest(ctx, d)
	if err != nil {
		return err
	}
	m, err := ParseManifest(encoded)
	if err == nil && fits != nil {
		err = fits(m)
	}
	if err != nil {
		return err
	}
	if err := f.lease.holdChunks(Chunks(m)...); err != nil {
		return err
	}
	for _, dep := range m.Requires {
		if err := f.dependency(ctx, m, dep); err != nil {
			return fmt.Errorf("its %v %s: %w", dep.Kind, dep.Manifest, err)
		}
	}
	done, err := f.store.takeTurn(ctx, d)
	if err != nil {
		return err
	}
	defer done()
	if err := f.chunks(ctx, d, m); err != nil {
		return err
	}
	return f.lease.commit(ctx, d, m, encoded)
}

func (f *fetch) dependency(ctx context.Context, m *snapshotv1.Manifest, dep *snapshotv1.Dependency) error {
	d := manifestOf(dep)
	whole := func() bool { return f.lease.Hold(d) == nil && f.store.Check(d) == nil }
	if whole() {
		return nil
	}
	var localErr error
	if f.options.Local != nil {
		if localErr = f.options.Local(ctx, f.lease, dep); whole() {
			return nil
		}
	}
	err := f.closure(ctx, d, func(actual *snapshotv1.Manifest) error { return checkDependency(m, dep, actual) })
	if err != nil && localErr != nil {
		return fmt.Errorf("%w; the host's own copy: %w", err, localErr)
	}
	return err
}

// takeTurn waits until no other fetch is at a manifest's chunks, so that many forks fetch them once.
func (s *Store) takeTurn(ctx context.Context, d Digest) (done func(), err error) {
	mine := make(chan struct{})
	for {
		var other chan struct{}
		s.locked(func() {
			if other = s.fetching[d]; other == nil {
				s.fetching[d] = mine
			}
		})
		if other == nil {
			return func() {
				s.locked(func() { delete(s.fetching, d) })
				close(mine)
			}, nil
		}
		select {
		case <-other:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

func (f *fetch) manifest(ctx context.Context, d Digest) ([]byte, error) {
	encoded, err := f.store.ManifestBytes(d)
	if !lost(err) {
		return encoded, err
	}
	var failures []error
	for _, tier := range f.tiers {
		encoded, errs := f.firstManifest(ctx, d, tier)
		if encoded != nil {
			f.count(FetchStats{Bytes: int64(len(encoded))})
			return encoded, nil
		}
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		failures = append(failures, errs...)
	}
	return nil, unavailable("the manifest", failures)
}

// firstManifest asks all the remotes at once, so that a dead one costs no time.
func (f *fetch) firstManifest(ctx context.Context, d Digest, remotes []*contact) (first []byte, failures []error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	failures = make([]error, len(remotes))
	var once sync.Once
	var asking sync.WaitGroup
	for i, remote := range remotes {
		asking.Go(func() {
			var encoded []byte
			err := remote.call(ctx, f.options.Patience, func(ctx context.Context, _ *time.Timer) (err error) {
				encoded, err = remote.Manifest(ctx, d)
				return err
			})
			if err == nil && Sum(encoded) != d {
				f.count(FetchStats{Rejected: 1})
				err = errors.New("the manifest that it sent does not match its digest")
			}
			if err != nil {
				failures[i] = remote.blame(err)
				return
			}
			once.Do(func() { first = encoded })
			cancel()
		})
	}
	asking.Wait()
	return first, failures
}

func (f *fetch) chunks(ctx context.Context, d Digest, m *snapshotv1.Manifest) error {
	var missing []Digest
	for _, c := range Chunks(m) {
		present, err := f.store.hasChunk(c)
		if err != nil {
			return err
		}
		if !present {
			missing = append(missing, c)
		}
	}
	var failures []error
	for i, tier := range f.tiers {
		if len(missing) == 0 {
			break
		}
		t := newTransfer(f, d, missing)
		if err := t.run(ctx, tier, i > 0); err != nil {
			return err
		}
		missing, failures = t.missing(), append(failures, t.failures...)
	}
	if len(missing) > 0 {
		return unavailable(fmt.Sprintf("chunk %s (%d missing in all)", missing[0], len(missing)), failures)
	}
	return nil
}

func unavailable(what string, failures []error) error {
	err := fmt.Errorf("%w: no source gave %s", ErrUnavailable, what)
	for _, failure := range failures {
		if failure != nil {
			err = fmt.Errorf("%w; %w", err, failure)
		}
	}
	return err
}
