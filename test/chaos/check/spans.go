package check

import (
	"cmp"
	"slices"
	"time"

	"github.com/vmpool/vmpool/test/chaos/history"
)

type span struct{ from, to history.Time }

func (s span) overlaps(other span) bool { return s.from <= other.to && other.from <= s.to }

func moment(at history.Time) span { return span{at, at} }

// spans may overlap, and come in any order.
type spans []span

func (all spans) overlap(s span) bool { return slices.ContainsFunc(all, s.overlaps) }

// joined returns the same times in order, as spans that do not overlap.
func (all spans) joined() (joined spans) {
	for _, s := range slices.SortedFunc(slices.Values(all), func(a, b span) int { return cmp.Compare(a.from, b.from) }) {
		if last := len(joined) - 1; last >= 0 && joined[last].overlaps(s) {
			joined[last].to = max(joined[last].to, s.to)
		} else {
			joined = append(joined, s)
		}
	}
	return joined
}

// gaps returns the parts of s that no span covers, in order.
func (all spans) gaps(s span) (free spans) {
	for _, covered := range slices.SortedFunc(slices.Values(all), func(a, b span) int { return cmp.Compare(a.from, b.from) }) {
		if end := min(covered.from, s.to); end > s.from {
			free = append(free, span{s.from, end})
		}
		s.from = max(s.from, covered.to)
	}
	if s.from < s.to {
		free = append(free, s)
	}
	return free
}

// after returns when a length of time has passed since start, not counting the spans.
func (all spans) after(start history.Time, length time.Duration) history.Time {
	for _, free := range all.gaps(span{start, history.Never}) {
		if free.to-free.from >= length {
			return free.from + length
		}
		length -= free.to - free.from
	}
	return history.Never
}
