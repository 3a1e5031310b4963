package snapshot

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
)

// ExtractOptions are the settings of [Store.Extract].
type ExtractOptions struct {
	// OverBase says that the destination holds the file's base already. Only what differs from it
	// is written, zeros included, and the base's chunks are not read.
	OverBase bool
}

// Extract writes a file to w, concurrently and in no order. It skips zeros, so w must start as
// zeros, at the file's size. After [ErrDamaged], every corrupt chunk that it needs is set aside.
func (s *Store) Extract(ctx context.Context, d Digest, name string, w io.WriterAt, options ExtractOptions) error {
	if err := s.extract(ctx, FileRef{d, name}, w, options); err != nil {
		return fmt.Errorf("extract %q: %w", name, err)
	}
	return nil
}

func (s *Store) extract(ctx context.Context, ref FileRef, w io.WriterAt, options ExtractOptions) error {
	lease := s.Begin()
	defer lease.Close()
	f, err := lease.holdFile(ref)
	if err != nil {
		return err
	}
	var runs []run
	if options.OverBase {
		runs = runsOf(f)
	} else if runs, err = s.flatten(f); err != nil {
		return err
	}
	write := func(pages []byte, first int64) error {
		offset := first * PageSize
		_, err := w.WriteAt(pages[:min(int64(len(pages)), f.Size-offset)], offset)
		return err
	}

	groups := byChunk(runs)
	var damage error
	var once sync.Once
	err = each(ctx, len(groups), workers(), func(i int) error {
		plain := newBuffer()
		defer plain.free()
		content, err := s.readPart(*groups[i][0].chunk, plain)
		if errors.Is(err, ErrDamaged) {
			once.Do(func() { damage = err })
			return nil
		}
		for _, r := range groups[i] {
			if err == nil {
				err = write(r.bytes(content), r.start)
			}
		}
		return err
	})
	if err := errors.Join(damage, err); err != nil {
		return err
	}

	zeros := newBuffer()
	defer zeros.free()
	clear(zeros[:])
	for _, r := range runs {
		for first := r.start; r.chunk == nil && first < r.end; first += chunkPages {
			if err := errors.Join(ctx.Err(), write(zeros[:min(r.end-first, chunkPages)*PageSize], first)); err != nil {
				return err
			}
		}
	}
	return nil
}

// ExtractPath extracts a file to a new, sparse file that only its owner may use. It does not sync
// the file, and removes it after a failure.
func (s *Store) ExtractPath(ctx context.Context, d Digest, name, path string) error {
	f, err := s.file(FileRef{d, name})
	if err != nil {
		return err
	}
	mode := os.FileMode(0o600)
	if f.Executable {
		mode = 0o700
	}
	out, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if err != nil {
		return err
	}
	if err = out.Truncate(f.Size); err == nil {
		err = s.Extract(ctx, d, name, out, ExtractOptions{})
	}
	if err := errors.Join(err, out.Close()); err != nil {
		return errors.Join(err, os.Remove(path))
	}
	return nil
}
