package snapshot

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"syscall"
)

// CompressedChunk returns a chunk as a [Remote] gives it, after verifying it. A corrupt one is
// [ErrDamaged] once, and [ErrNotFound] from then on.
func (s *Store) CompressedChunk(d Digest) ([]byte, error) {
	raw, plain := newBuffer(), newBuffer()
	defer raw.free()
	defer plain.free()
	defer s.lockFiles(d)()
	compressed, _, err := s.loadChunk(d, raw, plain)
	return bytes.Clone(compressed), err
}

// readChunk returns the verified content of a chunk.
func (s *Store) readChunk(d Digest, into *buffer) ([]byte, error) {
	raw := newBuffer()
	defer raw.free()
	defer s.lockFiles(d)()
	_, content, err := s.loadChunk(d, raw, into)
	return content, err
}

// readPart reads a chunk that a file in the store refers to.
func (s *Store) readPart(c chunk, into *buffer) ([]byte, error) {
	content, err := s.readChunk(c.digest, into)
	if errors.Is(err, ErrNotFound) {
		s.reportDamage()
	}
	if err != nil {
		return nil, asDamage("chunk", c.digest, err)
	}
	if pages := pagesIn(int64(len(content))); pages != c.pages {
		return nil, invalid("manifest", "chunk %s has %d pages, not %d", c.digest, pages, c.pages)
	}
	return content, nil
}

// loadChunk needs the chunk's files locked, lest it set aside a good copy that has just come.
func (s *Store) loadChunk(d Digest, raw, plain *buffer) (compressed, content []byte, err error) {
	for _, dir := range []string{chunksDir, stagedDir} {
		compressed, err = readInto(s.path(dir, d), raw)
		switch {
		case errors.Is(err, fs.ErrNotExist):
			continue
		case err == nil:
			content, err = s.codec.expand(d, compressed, plain)
		case !errors.Is(err, syscall.EIO):
			return nil, nil, err
		}
		if err != nil {
			return nil, nil, errors.Join(fmt.Errorf("%w: chunk %s: %w", ErrDamaged, d, err), s.reject(dir, d))
		}
		if dir == stagedDir {
			s.locked(func() { s.staged[d] = true })
		}
		return compressed, content, nil
	}
	s.locked(func() { delete(s.staged, d) })
	return nil, nil, fmt.Errorf("chunk %s: %w", d, ErrNotFound)
}

// reject takes a bad chunk away. A staged one was torn by a crash, which damages no manifest.
func (s *Store) reject(dir string, d Digest) error {
	if dir == stagedDir {
		_, err := s.removeChunk(dir, d)
		return err
	}
	size, _, err := sizeOf(s.path(dir, d))
	if err == nil {
		err = s.setAside(dir, d)
	}
	if err == nil {
		s.account(-1, -size)
	}
	return err
}

func readInto(path string, into *buffer) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	n, err := f.ReadAt(into[:], 0)
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return into[:n], errors.Join(err, f.Close())
}

func (s *Store) account(chunks, size int64) {
	s.locked(func() {
		s.stats.Chunks += chunks
		s.stats.Bytes += size
	})
}

// removeChunk needs the chunk's files locked. It returns the bytes freed.
func (s *Store) removeChunk(dir string, d Digest) (int64, error) {
	if dir == stagedDir {
		s.locked(func() { delete(s.staged, d) })
	}
	size, exists, err := sizeOf(s.path(dir, d))
	if !exists {
		return 0, err
	}
	if err := s.disk.remove(s.path(dir, d)); err != nil {
		return 0, err
	}
	s.account(-1, -size)
	return size, nil
}

// lost tells whether a read failed because the chunk or manifest is no longer there.
func lost(err error) bool { return errors.Is(err, ErrNotFound) || errors.Is(err, ErrDamaged) }

// present needs the chunk's files locked. It reads only a chunk that an earlier process staged.
func (s *Store) present(d Digest) (bool, error) {
	if _, exists, err := sizeOf(s.path(chunksDir, d)); exists || err != nil {
		return exists, err
	}
	var staged bool
	s.locked(func() { staged = s.staged[d] })
	if staged {
		return true, nil
	}
	raw, plain := newBuffer(), newBuffer()
	defer raw.free()
	defer plain.free()
	_, _, err := s.loadChunk(d, raw, plain)
	if lost(err) {
		return false, nil
	}
	return err == nil, err
}

func (s *Store) hasChunk(d Digest) (bool, error) {
	defer s.lockFiles(d)()
	return s.present(d)
}

// stage writes a held chunk without syncing it, and tells whether it was new.
func (s *Store) stage(d Digest, compressed []byte) (bool, error) {
	defer s.lockFiles(d)()
	if present, err := s.present(d); present || err != nil {
		return false, err
	}
	path := s.path(stagedDir, d)
	if err := s.disk.write(path, compressed); err != nil {
		return false, errors.Join(asFull(err), s.disk.remove(path))
	}
	s.locked(func() { s.staged[d] = true })
	s.account(1, int64(len(compressed)))
	return true, nil
}

// promote syncs a held chunk, if it is staged, and moves it to where it is trusted.
func (s *Store) promote(d Digest) error {
	defer s.lockFiles(d)()
	if _, exists, err := sizeOf(s.path(chunksDir, d)); exists || err != nil {
		return err
	}
	present, err := s.present(d)
	if err != nil {
		return err
	}
	if !present {
		return asDamage("chunk", d, ErrNotFound)
	}
	if err := s.disk.sync(s.path(stagedDir, d)); err != nil {
		// The kernel reports a failed write once, and a second sync would succeed.
		_, removeErr := s.removeChunk(stagedDir, d)
		return errors.Join(asFull(err), removeErr)
	}
	if err := s.disk.rename(s.path(stagedDir, d), s.path(chunksDir, d)); err != nil {
		return asFull(err)
	}
	s.locked(func() {
		delete(s.staged, d)
		delete(s.resumable, d)
	})
	return nil
}
