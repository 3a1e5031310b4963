package snapshot

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"
)

// Collect removes all that no pin or lease keeps. It runs beside every other call, and works on
// a full disk. While a pin or a pinned manifest can't be read, nothing tells what that needs, so
// Collect removes only staged chunks and returns the reason.
func (s *Store) Collect(ctx context.Context) error {
	s.collecting.Lock()
	defer s.collecting.Unlock()
	now := time.Now()
	s.locked(func() {
		maps.DeleteFunc(s.resumable, func(_ Digest, until time.Time) bool { return now.After(until) })
		// A lease may commit, pin and close between the marking and the sweep.
		s.spared = map[Digest]bool{}
		for d := range s.heldChunks {
			s.spared[d] = true
		}
	})
	defer s.locked(func() { s.spared = nil })

	live, err := s.collectManifests()
	if err == nil {
		// No manifest may come back from a crash without its chunks.
		err = s.syncDir(manifestsDir)
	}
	if err == nil {
		err = s.sweep(ctx, chunksDir, live, now)
	}
	if err := errors.Join(err, s.sweep(ctx, stagedDir, live, now), s.empty(damagedDir)); err != nil {
		return fmt.Errorf("collect the snapshot store: %w", err)
	}
	return nil
}

// collectManifests removes the manifests that nothing keeps, and returns the chunks of the others.
func (s *Store) collectManifests() (map[Digest]bool, error) {
	s.roots.Lock()
	defer s.roots.Unlock()
	manifests, chunks := map[Digest]bool{}, map[Digest]bool{}
	var mark func(Digest) error
	mark = func(d Digest) error {
		if manifests[d] {
			return nil
		}
		manifests[d] = true
		m, err := s.Manifest(d)
		for _, c := range Chunks(m) {
			chunks[c] = true
		}
		for _, dep := range m.GetRequires() {
			err = errors.Join(err, mark(manifestOf(dep)))
		}
		return err
	}
	for _, pin := range s.Pins() {
		err := pin.Err
		if err == nil {
			err = mark(pin.Manifest)
		}
		if err != nil {
			return chunks, fmt.Errorf("can't tell what pin %s needs: %w", pin.Name, err)
		}
	}
	var held []Digest
	s.locked(func() { held = slices.Collect(maps.Keys(s.heldManifests)) })
	for _, d := range held {
		// A lease holds a manifest before it is written, and holds its chunks one by one too.
		if err := mark(d); err != nil && !lost(err) {
			return chunks, err
		}
	}
	// An Unpin that failed or was killed must not come undone after its manifest has gone.
	if err := s.syncDir(pinsDir); err != nil {
		return chunks, err
	}
	all, err := s.list(manifestsDir)
	for _, d := range all {
		if !manifests[d] {
			err = errors.Join(err, s.disk.remove(s.path(manifestsDir, d)))
		}
	}
	return chunks, err
}

func (s *Store) sweep(ctx context.Context, dir string, live map[Digest]bool, now time.Time) error {
	all, err := s.list(dir)
	if err != nil {
		return err
	}
	for _, d := range all {
		if err := ctx.Err(); err != nil {
			return err
		}
		if live[d] {
			continue
		}
		freed, err := s.removeUnused(dir, d, now)
		if err != nil {
			return err
		}
		s.locked(func() { s.stats.CollectedBytes += freed })
	}
	return nil
}

// removeUnused removes a chunk unless a lease or a broken fetch has a claim on it. A lease that
// comes a moment too late waits for the chunk's files, and finds them gone.
func (s *Store) removeUnused(dir string, d Digest, now time.Time) (int64, error) {
	defer s.lockFiles(d)()
	var used bool
	s.locked(func() {
		used = s.heldChunks[d] > 0 || dir == chunksDir && s.spared[d] || dir == stagedDir && now.Before(s.resumable[d])
	})
	if used {
		return 0, nil
	}
	return s.removeChunk(dir, d)
}
