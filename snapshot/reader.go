package snapshot

import (
	"io"
	"slices"
	"sync"
)

// cachedChunks is how many a reader keeps. A file that reuses chunks takes turns among several.
const cachedChunks = 8

// OpenFile returns a reader of a file, whose manifest the caller keeps pinned or held. For a whole
// large file, [Store.Extract] is faster.
func (s *Store) OpenFile(d Digest, name string) (*io.SectionReader, error) {
	f, err := s.file(FileRef{d, name})
	if err != nil {
		return nil, err
	}
	runs, err := s.flatten(f)
	if err != nil {
		return nil, err
	}
	return io.NewSectionReader(&reader{store: s, runs: runs}, 0, f.Size), nil
}

// reader leaves the file's bounds to the SectionReader around it.
type reader struct {
	store *Store
	runs  []run

	mu    sync.Mutex
	cache []cachedChunk // the last used is last
}

type cachedChunk struct {
	chunk   *chunk
	content []byte
}

func (r *reader) ReadAt(p []byte, offset int64) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	clear(p)
	for _, run := range from(r.runs, offset/PageSize) {
		ahead := run.start*PageSize - offset
		if ahead >= int64(len(p)) {
			break
		}
		content, err := r.content(run.chunk)
		if err != nil {
			return int(max(ahead, 0)), err
		}
		copy(p[max(ahead, 0):], run.bytes(content)[max(-ahead, 0):])
	}
	return len(p), nil
}

func (r *reader) content(c *chunk) ([]byte, error) {
	entry := cachedChunk{chunk: c}
	if i := slices.IndexFunc(r.cache, func(e cachedChunk) bool { return e.chunk == c }); i >= 0 {
		entry = r.cache[i]
		r.cache = slices.Delete(r.cache, i, i+1)
	} else {
		plain := newBuffer()
		defer plain.free()
		content, err := r.store.readPart(*c, plain)
		if err != nil {
			return nil, err
		}
		if len(r.cache) == cachedChunks {
			entry.content = r.cache[0].content
			r.cache = slices.Delete(r.cache, 0, 1)
		}
		entry.content = append(entry.content[:0], content...)
	}
	r.cache = append(r.cache, entry)
	return entry.content, nil
}
