package snapshot

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
)

// Extent is a range of a file, in bytes.
type Extent struct{ Offset, Length int64 }

// Extents returns where a file differs from its base, or from zeros if it has none.
func Extents(f *snapshotv1.File) []Extent {
	var extents []Extent
	var end int64
	for runs := f.GetRuns(); len(runs) >= runFields; runs = runs[runFields:] {
		start := end + int64(runs[0])*PageSize
		end = min(start+int64(runs[1])*PageSize, f.Size)
		if n := len(extents); n > 0 && runs[0] == 0 {
			extents[n-1].Length += end - start
		} else {
			extents = append(extents, Extent{start, end - start})
		}
	}
	return extents
}

// DataExtents returns the parts of f that are not holes. It moves f's offset.
func DataExtents(f *os.File) ([]Extent, error) {
	var extents []Extent
	for end := int64(0); ; {
		start, err := f.Seek(end, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			return extents, nil
		}
		if err == nil {
			end, err = f.Seek(start, unix.SEEK_HOLE)
		}
		if err != nil {
			return nil, fmt.Errorf("find holes: %w", err)
		}
		extents = append(extents, Extent{start, end - start})
	}
}

// spansOf widens extents to whole pages, sorts them and joins those that touch.
func spansOf(extents []Extent, size int64) ([]span, error) {
	all := make([]span, 0, len(extents))
	for _, e := range extents {
		if e.Offset < 0 || e.Length < 0 || e.Offset > size || e.Length > size-e.Offset {
			return nil, fmt.Errorf("the extent of %d bytes at %d lies outside its %d bytes", e.Length, e.Offset, size)
		}
		if e.Length > 0 {
			all = append(all, span{e.Offset / PageSize, pagesIn(e.Offset + e.Length)})
		}
	}
	slices.SortFunc(all, func(a, b span) int { return cmp.Compare(a.start, b.start) })
	joined := all[:0]
	for _, s := range all {
		if n := len(joined); n > 0 && s.start <= joined[n-1].end {
			joined[n-1].end = max(joined[n-1].end, s.end)
		} else {
			joined = append(joined, s)
		}
	}
	return joined, nil
}
