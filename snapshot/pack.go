package snapshot

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"

	"golang.org/x/sync/errgroup"
)

var zeroPage [PageSize]byte

func page(pages []byte, n int64) []byte { return pages[n*PageSize : (n+1)*PageSize] }

// pageReader reads whole pages of a file, padding the last with zeros.
type pageReader struct {
	data io.ReaderAt
	size int64
}

func (r pageReader) read(pages []byte, first int64) error {
	offset := first * PageSize
	want := int(min(int64(len(pages)), r.size-offset))
	clear(pages[want:])
	n, err := r.data.ReadAt(pages[:want], offset)
	if n == want {
		return nil
	}
	if err == nil || errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	return fmt.Errorf("read at byte %d of %d: %w", offset+int64(n), r.size, err)
}

// packer fills chunks with pages in the file's order, however far apart they lie.
type packer struct {
	lease *Lease
	group *errgroup.Group

	open    *chunk // being filled
	content *buffer
	runs    []run
	zeros   []span
}

// pack stores the pages in todo, but for the zeros, which it returns.
func (l *Lease) pack(ctx context.Context, data pageReader, todo []span) ([]run, []span, error) {
	group, running := errgroup.WithContext(ctx)
	group.SetLimit(workers())
	p := &packer{lease: l, group: group}
	err := p.scan(running, data, todo)
	// A worker's failure is the cause of the scan's.
	if err := group.Wait(); err != nil {
		return nil, nil, err
	}
	return p.runs, p.zeros, err
}

func (p *packer) scan(ctx context.Context, data pageReader, todo []span) error {
	window := newBuffer()
	defer window.free()
	for _, s := range todo {
		for first := s.start; first < s.end; first += chunkPages {
			if err := ctx.Err(); err != nil {
				return err
			}
			count := min(s.end-first, chunkPages)
			if err := data.read(window[:count*PageSize], first); err != nil {
				return err
			}
			for n := range count {
				p.add(first+n, page(window[:], n))
			}
		}
	}
	p.seal()
	return nil
}

func (p *packer) add(number int64, content []byte) {
	if bytes.Equal(content, zeroPage[:]) {
		if n := len(p.zeros); n > 0 && p.zeros[n-1].end == number {
			p.zeros[n-1].end++
		} else {
			p.zeros = append(p.zeros, span{number, number + 1})
		}
		return
	}
	if p.open == nil {
		p.open, p.content = &chunk{}, newBuffer()
	}
	copy(page(p.content[:], p.open.pages), content)
	p.runs = extend(p.runs, run{span{number, number + 1}, p.open, p.open.pages})
	if p.open.pages++; p.open.pages == chunkPages {
		p.seal()
	}
}

// seal hands the open chunk to a worker, which fills in its digest.
func (p *packer) seal() {
	c, b := p.open, p.content
	if c == nil {
		return
	}
	p.open, p.content = nil, nil
	p.group.Go(func() error {
		defer b.free()
		content := b[:c.pages*PageSize]
		c.digest = Sum(content)
		return p.lease.putChunk(c.digest, content)
	})
}

func (l *Lease) putChunk(d Digest, content []byte) error {
	if err := l.holdChunks(d); err != nil {
		return err
	}
	s := l.store
	scratch := newBuffer()
	defer scratch.free()
	if _, err := s.readChunk(d, scratch); !lost(err) {
		return err
	}
	compressed := s.codec.compress(content, scratch)
	added, err := s.stage(d, compressed)
	if added {
		s.locked(func() { s.stats.PutBytes += int64(len(compressed)) })
	}
	return err
}
