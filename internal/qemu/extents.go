package qemu

import (
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/snapshot"
)

func totalLength(extents []snapshot.Extent) (total int64) {
	for _, e := range extents {
		total += e.Length
	}
	return total
}

// dataExtents returns the whole pages of a file's first size bytes that are not holes.
func dataExtents(file *os.File, size int64) ([]snapshot.Extent, error) {
	extents := []snapshot.Extent{}
	for offset := int64(0); offset < size; {
		start, err := file.Seek(offset, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) || err == nil && start >= size {
			break
		}
		if err != nil {
			return nil, err
		}
		end, err := file.Seek(start, unix.SEEK_HOLE)
		if err != nil {
			return nil, err
		}
		start &^= pageBytes - 1
		offset = min((max(end, start+1)+pageBytes-1)&^(pageBytes-1), size)
		extents = append(extents, snapshot.Extent{Offset: start, Length: offset - start})
	}
	return extents, nil
}

// shareOrList begins to make an empty file a copy of source, cut to limit bytes unless that is
// zero. It returns what is left to copy: nothing, where the file system lets files share blocks.
func shareOrList(target, source *os.File, limit int64) ([]snapshot.Extent, error) {
	info, err := source.Stat()
	if err != nil {
		return nil, err
	}
	size := min(info.Size(), cmp.Or(limit, info.Size()))
	shared := unix.IoctlFileClone(int(target.Fd()), int(source.Fd())) == nil
	if err := target.Truncate(size); err != nil || shared {
		return nil, err
	}
	return dataExtents(source, size)
}

// copyFile makes an empty file a copy of the one at path, with the same holes.
func copyFile(ctx context.Context, target *os.File, path string) error {
	source, err := os.Open(path)
	if err != nil {
		return err
	}
	defer source.Close()
	extents, err := shareOrList(target, source, 0)
	if err != nil {
		return err
	}
	if err := checkRoom(target, totalLength(extents)); err != nil {
		return err
	}
	return copyExtents(ctx, target, source, extents)
}

func copyExtents(ctx context.Context, to io.WriterAt, from io.ReaderAt, extents []snapshot.Extent) error {
	buffer := make([]byte, min(256<<10, totalLength(extents)))
	for _, e := range extents {
		for offset, end := e.Offset, e.Offset+e.Length; offset < end; offset += int64(len(buffer)) {
			if ctx.Err() != nil {
				return context.Cause(ctx)
			}
			piece := buffer[:min(int64(len(buffer)), end-offset)]
			if n, err := from.ReadAt(piece, offset); n < len(piece) {
				return err
			}
			if _, err := to.WriteAt(piece, offset); err != nil {
				return err
			}
		}
	}
	return nil
}

// overlay reads as top within extents, which are in order, and as bottom elsewhere.
type overlay struct {
	top, bottom io.ReaderAt
	extents     []snapshot.Extent
}

func (o overlay) ReadAt(data []byte, offset int64) (int, error) {
	if n, err := o.bottom.ReadAt(data, offset); n < len(data) {
		return 0, err
	}
	end := offset + int64(len(data))
	first, _ := slices.BinarySearchFunc(o.extents, offset, func(e snapshot.Extent, offset int64) int {
		return cmp.Compare(e.Offset+e.Length-1, offset)
	})
	for _, e := range o.extents[first:] {
		if e.Offset >= end {
			break
		}
		from, to := max(e.Offset, offset), min(e.Offset+e.Length, end)
		if n, err := o.top.ReadAt(data[from-offset:to-offset], from); int64(n) < to-from {
			return 0, err
		}
	}
	return len(data), nil
}
