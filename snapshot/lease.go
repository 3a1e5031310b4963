package snapshot

import (
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/protobuf/proto"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
)

// concurrentSyncs lets the file system gather many chunks into one commit of its journal.
const concurrentSyncs = 32

// Lease keeps all that is put, fetched or held through it from [Store.Collect]. It is safe for
// concurrent use, and does not outlive the process.
type Lease struct {
	store *Store
	// Guarded by store.mu, and nil once closed.
	manifests, chunks map[Digest]bool
}

// Begin starts a lease, which the caller must close.
func (s *Store) Begin() *Lease {
	return &Lease{store: s, manifests: map[Digest]bool{}, chunks: map[Digest]bool{}}
}

// Close ends the lease, and frees the chunks that it put but did not commit. It may be called twice.
func (l *Lease) Close() {
	s := l.store
	var abandoned []Digest
	s.locked(func() {
		for d := range l.manifests {
			release(s.heldManifests, d)
		}
		for d := range l.chunks {
			if release(s.heldChunks, d); s.staged[d] {
				abandoned = append(abandoned, d)
			}
		}
		l.manifests, l.chunks = nil, nil
	})
	for _, d := range abandoned {
		// Collect tries again, and reports the error.
		_, _ = s.removeUnused(stagedDir, d, time.Now())
	}
}

func release(counts map[Digest]int, d Digest) {
	if counts[d]--; counts[d] == 0 {
		delete(counts, d)
	}
}

// holdChunks comes before looking for a chunk, so that what is found stays.
func (l *Lease) holdChunks(digests ...Digest) error {
	s := l.store
	s.mu.Lock()
	defer s.mu.Unlock()
	if l.chunks == nil {
		return errLeaseClosed
	}
	for _, d := range digests {
		if !l.chunks[d] {
			l.chunks[d] = true
			s.heldChunks[d]++
		}
		if s.spared != nil {
			s.spared[d] = true
		}
	}
	return nil
}

// holdManifest needs store.roots read-locked.
func (l *Lease) holdManifest(d Digest, m *snapshotv1.Manifest) error {
	l.store.locked(func() {
		if l.manifests != nil && !l.manifests[d] {
			l.manifests[d] = true
			l.store.heldManifests[d]++
		}
	})
	return l.holdChunks(Chunks(m)...)
}

// Hold adds a manifest's closure to the lease. Only the manifest itself has to be readable.
func (l *Lease) Hold(d Digest) error {
	l.store.roots.RLock()
	defer l.store.roots.RUnlock()
	members, err := l.store.members(d)
	if members[len(members)-1].manifest == nil {
		return err
	}
	for _, m := range members {
		if err := l.holdManifest(m.digest, m.manifest); err != nil {
			return err
		}
	}
	return nil
}

// Commit stores a manifest of files that were put, and returns once it and its whole closure are
// durable. It fills in the version, in a copy. The order of files and dependencies is kept, and
// so is part of the digest.
func (l *Lease) Commit(m *snapshotv1.Manifest) (Digest, error) {
	if m == nil {
		return Digest{}, invalid("manifest", "it is nil")
	}
	if m.Version == 0 {
		m = proto.CloneOf(m)
		m.Version = Version
	}
	encoded, err := proto.MarshalOptions{Deterministic: true}.Marshal(m)
	if err != nil {
		return Digest{}, invalid("manifest", "%v", err)
	}
	if m, err = ParseManifest(encoded); err != nil {
		return Digest{}, err
	}
	d := Sum(encoded)
	if err := l.commit(context.Background(), d, m, encoded); err != nil {
		return Digest{}, fmt.Errorf("commit a %v: %w", m.Kind, err)
	}
	return d, nil
}

func (l *Lease) commit(ctx context.Context, d Digest, m *snapshotv1.Manifest, encoded []byte) error {
	s := l.store
	for _, dep := range m.Requires {
		if err := l.require(m, dep); err != nil {
			return fmt.Errorf("its %v: %w", dep.Kind, err)
		}
	}
	s.roots.RLock()
	err := l.holdManifest(d, m)
	s.roots.RUnlock()
	if err != nil {
		return err
	}
	chunks := Chunks(m)
	if err := each(ctx, len(chunks), concurrentSyncs, func(i int) error { return s.promote(chunks[i]) }); err != nil {
		return err
	}
	// The directories are synced even if nothing was added: whoever added it may not have got that far.
	if err := s.syncDir(chunksDir); err != nil {
		return err
	}
	if _, err = s.ManifestBytes(d); lost(err) {
		err = s.writeManifest(d, encoded)
	}
	if err != nil {
		return err
	}
	return s.syncDir(manifestsDir)
}

func (s *Store) writeManifest(d Digest, encoded []byte) error {
	defer s.lockFiles(d)()
	return s.replace(s.path(manifestsDir, d), encoded)
}

// require holds a dependency of m, and checks that it is whole and is what m takes it for.
func (l *Lease) require(m *snapshotv1.Manifest, dep *snapshotv1.Dependency) error {
	d := manifestOf(dep)
	if err := l.Hold(d); err != nil {
		return err
	}
	actual, err := l.store.Manifest(d)
	if err != nil {
		return err
	}
	return errors.Join(checkDependency(m, dep, actual), l.store.Check(d))
}
