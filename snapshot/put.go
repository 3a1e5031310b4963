package snapshot

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
)

// A chunk of the previous snapshot is reused if at least one in this many of its pages is. So old
// chunks can't pile up for the sake of a page each.
const reuseOneIn = 4

// Input is a file to be put.
type Input struct {
	Name       string
	Size       int64
	Executable bool
	// Data is read concurrently, some of it twice, and must not change meanwhile.
	Data io.ReaderAt

	// Sparse says that outside Extents the file equals Base, or is zeros if it has none. Data is
	// then read only in the pages that Extents touch. They may overlap and come in any order.
	Sparse  bool
	Extents []Extent

	// Base is a file, itself without a base, whose pages need not be stored. The manifest that is
	// committed must require Base's.
	Base FileRef
	// BaseData, if set, is Base's content, and saves decompressing it. Its holes are not read.
	BaseData io.ReaderAt
	// Previous is an earlier state of the file, whose chunks are reused for pages that have not
	// changed. It is ignored if it is absent or damaged, and the result does not depend on its staying.
	Previous FileRef
}

// PutFile stores a file's pages, and returns its entry for [Lease.Commit]. The same content, Base
// and Previous give the same entry on every host. A chunk that the store has already is verified,
// and replaced if it is corrupt.
func (l *Lease) PutFile(ctx context.Context, in Input) (*snapshotv1.File, error) {
	f, err := l.putFile(ctx, in)
	if err != nil {
		return nil, fmt.Errorf("store %.80q: %w", in.Name, err)
	}
	return f, nil
}

// PutBytes is [Lease.PutFile] for content in memory.
func (l *Lease) PutBytes(ctx context.Context, name string, content []byte) (*snapshotv1.File, error) {
	return l.PutFile(ctx, Input{Name: name, Size: int64(len(content)), Data: bytes.NewReader(content)})
}

// PutPath is [Lease.PutFile] for a regular file on disk. It does not read the file's holes.
func (l *Lease) PutPath(ctx context.Context, name, path string) (*snapshotv1.File, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() {
		return nil, invalid("file", "%s is not a regular file", path)
	}
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	extents, err := DataExtents(f)
	if err != nil {
		return nil, err
	}
	return l.PutFile(ctx, Input{Name: name, Size: info.Size(), Executable: info.Mode()&0o100 != 0, Data: f, Sparse: true, Extents: extents})
}

func (l *Lease) putFile(ctx context.Context, in Input) (*snapshotv1.File, error) {
	todo, err := in.candidates()
	if err != nil {
		return nil, invalid("file", "%v", err)
	}
	f := &snapshotv1.File{Name: in.Name, Size: in.Size, Executable: in.Executable}
	data := pageReader{in.Data, in.Size}

	var baseRuns []run
	if in.Base != (FileRef{}) {
		f.Base = &snapshotv1.Base{Manifest: in.Base.Manifest.String(), Name: in.Base.Name}
		base, err := l.holdFile(in.Base)
		if err != nil {
			return nil, fmt.Errorf("its base: %w", err)
		}
		if base.Base != nil {
			return nil, invalid("file", "its base has a base itself")
		}
		baseRuns = runsOf(base)
		same, err := l.store.unchanged(ctx, data, within(baseRuns, todo), pageReader{in.BaseData, base.Size})
		if err != nil {
			return nil, err
		}
		todo = without(todo, inOrder(same))
	}

	reused, err := l.reuse(ctx, data, in.Previous, todo)
	if err != nil {
		return nil, err
	}
	packed, zeros, err := l.pack(ctx, data, without(todo, reused))
	if err != nil {
		return nil, err
	}
	// Zeros need a run only where they hide something.
	var hiding []run
	for _, r := range within(baseRuns, zeros) {
		hiding = extend(hiding, run{span: r.span})
	}
	setRuns(f, inOrder([][]run{reused, packed, hiding}))
	return f, nil
}

// candidates returns the pages that may have to be stored.
func (in Input) candidates() ([]span, error) {
	if err := checkNameAndSize(in.Name, in.Size); err != nil {
		return nil, err
	}
	extents := in.Extents
	if !in.Sparse {
		if len(extents) > 0 {
			return nil, errors.New("it has extents but is not sparse")
		}
		extents = []Extent{{0, in.Size}}
	}
	spans, err := spansOf(extents, in.Size)
	if len(spans) > 0 && in.Data == nil {
		return nil, errors.New("it has no data")
	}
	return spans, err
}

func (l *Lease) holdFile(ref FileRef) (*snapshotv1.File, error) {
	if err := l.Hold(ref.Manifest); err != nil {
		return nil, err
	}
	return l.store.file(ref)
}

// reuse returns the runs of the previous file that can stand for pages in todo.
func (l *Lease) reuse(ctx context.Context, data pageReader, ref FileRef, todo []span) ([]run, error) {
	if ref == (FileRef{}) {
		return nil, nil
	}
	previous, err := l.holdFile(ref)
	if lost(err) {
		return nil, nil
	}
	if err != nil {
		return nil, fmt.Errorf("its previous state: %w", err)
	}
	same, err := l.store.unchanged(ctx, data, within(runsOf(previous), todo), pageReader{})
	return inOrder(slices.DeleteFunc(same, func(runs []run) bool {
		var pages int64
		for _, r := range runs {
			pages += r.pages()
		}
		return pages == 0 || pages*reuseOneIn < runs[0].chunk.pages
	})), err
}

func inOrder(lists [][]run) []run {
	runs := slices.Concat(lists...)
	sortRuns(runs)
	return runs
}

// unchanged returns, chunk by chunk, the parts of another file's runs that data equals. It reads
// that file from plain if it can, and otherwise from its chunks, of which a damaged one equals nothing.
func (s *Store) unchanged(ctx context.Context, data pageReader, runs []run, plain pageReader) ([][]run, error) {
	groups := byChunk(runs)
	same := make([][]run, len(groups))
	err := each(ctx, len(groups), workers(), func(i int) error {
		theirs, ours := newBuffer(), newBuffer()
		defer theirs.free()
		defer ours.free()
		content := theirs[:]
		if plain.data == nil {
			var err error
			if content, err = s.readPart(*groups[i][0].chunk, theirs); lost(err) {
				return nil
			} else if err != nil {
				return err
			}
		}
		for _, r := range groups[i] {
			old, now := r.bytes(content), r.bytes(ours[:])
			if plain.data != nil {
				if err := plain.read(old, r.start); err != nil {
					return fmt.Errorf("its base: %w", err)
				}
			}
			if err := data.read(now, r.start); err != nil {
				return err
			}
			for n := range r.pages() {
				if bytes.Equal(page(old, n), page(now, n)) {
					same[i] = extend(same[i], r.cut(span{r.start + n, r.start + n + 1}))
				}
			}
		}
		return nil
	})
	return same, err
}
