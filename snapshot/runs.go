package snapshot

import (
	"cmp"
	"slices"
	"sort"
)

// PageSize is the unit in which files are compared and packed.
const PageSize = 4096

func pagesIn(size int64) int64 { return (size + PageSize - 1) / PageSize }

// span is the pages from start up to end.
type span struct{ start, end int64 }

func (s span) pages() int64 { return s.end - s.start }

// chunk is a chunk as a file declares it.
type chunk struct {
	digest Digest
	pages  int64
}

// run says where a span of a file is stored.
type run struct {
	span
	chunk *chunk // nil for zeros
	at    int64  // the first page's place in the chunk
}

// cut returns the part of r inside s, which must overlap it.
func (r run) cut(s span) run {
	part := run{span: span{max(r.start, s.start), min(r.end, s.end)}, chunk: r.chunk}
	if r.chunk != nil {
		part.at = r.at + part.start - r.start
	}
	return part
}

// bytes returns the run's share of its chunk's content.
func (r run) bytes(content []byte) []byte {
	return content[r.at*PageSize : (r.at+r.pages())*PageSize]
}

// extend appends r, joined to the last run if it continues that.
func extend(runs []run, r run) []run {
	if n := len(runs); n > 0 {
		last := &runs[n-1]
		if last.end == r.start && last.chunk == r.chunk && (r.chunk == nil || last.at+last.pages() == r.at) {
			last.end = r.end
			return runs
		}
	}
	return append(runs, r)
}

func sortRuns(runs []run) {
	slices.SortFunc(runs, func(a, b run) int { return cmp.Compare(a.start, b.start) })
}

// The functions below take and return lists that are sorted and free of overlaps.

// from returns the runs that end after page.
func from(runs []run, page int64) []run {
	return runs[sort.Search(len(runs), func(i int) bool { return runs[i].end > page }):]
}

// within returns the parts of runs that lie in spans.
func within(runs []run, spans []span) []run {
	var parts []run
	for _, s := range spans {
		for _, r := range from(runs, s.start) {
			if r.start >= s.end {
				break
			}
			parts = append(parts, r.cut(s))
		}
	}
	return parts
}

// without returns the parts of spans that no run covers.
func without(spans []span, runs []run) []span {
	var rest []span
	for _, s := range spans {
		for _, r := range from(runs, s.start) {
			if r.start >= s.end {
				break
			}
			if r.start > s.start {
				rest = append(rest, span{s.start, r.start})
			}
			s.start = r.end
		}
		if s.start < s.end {
			rest = append(rest, s)
		}
	}
	return rest
}

// stored returns the runs that are not zeros.
func stored(runs []run) []run {
	return slices.DeleteFunc(slices.Clone(runs), func(r run) bool { return r.chunk == nil })
}

// byChunk groups stored runs, so that each chunk is read once however its pages are scattered.
func byChunk(runs []run) [][]run {
	var groups [][]run
	index := map[*chunk]int{}
	for _, r := range runs {
		if r.chunk == nil {
			continue
		}
		i, ok := index[r.chunk]
		if !ok {
			i = len(groups)
			index[r.chunk] = i
			groups = append(groups, nil)
		}
		groups[i] = append(groups[i], r)
	}
	return groups
}
