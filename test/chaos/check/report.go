package check

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/vmpool/vmpool/test/chaos/history"
)

// Summary says what a run did: its faults by kind, its feats, and how soon the pool reacted.
func Summary(h history.History) string {
	v := newView(h)
	kinds := map[history.Kind]int{}
	for _, fault := range v.Faults {
		if fault.Began != history.Never {
			kinds[fault.Kind]++
		}
	}
	var text strings.Builder
	fmt.Fprintf(&text, "seed %d\nfaults: %s\ndone: %s\n", v.Settings.Seed, counts(kinds), counts(feats(v)))
	times := reactions(v)
	for _, name := range slices.Sorted(maps.Keys(times)) {
		all := slices.Sorted(slices.Values(times[name]))
		fmt.Fprintf(&text, "%s: median %s, longest %s, of %d\n", name, history.Stamp(all[len(all)/2]), history.Stamp(all[len(all)-1]), len(all))
	}
	return text.String()
}

func counts[K ~string](all map[K]int) string {
	var parts []string
	for _, key := range slices.Sorted(maps.Keys(all)) {
		parts = append(parts, fmt.Sprintf("%d %s", all[key], key))
	}
	return strings.Join(parts, ", ")
}

// reactions measures from faults to what the pool did about them, where no fault of the leader was in the way.
func reactions(v *view) map[string][]time.Duration {
	times := map[string][]time.Duration{}
	for _, fault := range v.Faults {
		note := func(name string, at history.Time) {
			if at != history.Never && !v.hindered(fault.ID).overlap(span{fault.From, at}) {
				times[name] = append(times[name], at-fault.From)
			}
		}
		if fault.Kind == history.LeaderStop || fault.Kind == history.LeaderKill {
			note("from "+string(fault.Kind)+" to a new leader", v.succession(fault))
		}
		if !fault.Kind.Has(history.Isolates) || fault.Kind == history.DeclaredDead || fault.Kind == history.HostLoss {
			continue
		}
		notReady, failed := history.Never, history.Never
		for _, pod := range v.pods {
			if state := pod.stateAt(fault.From); state.Host == fault.Machines[0] && state.Ready && !state.Gone {
				during := func(p history.Pod) bool { return fault.From < p.At && p.At < fault.To && !p.Deleting && p.Sleep == "" }
				notReady = min(notReady, pod.first(func(p history.Pod) bool { return during(p) && !p.Ready }).At)
				failed = min(failed, pod.first(func(p history.Pod) bool { return during(p) && p.Phase == "Failed" }).At)
			}
		}
		note("from a host's silence to its pods not Ready", notReady)
		note("from a host's silence to its pods failed", failed)
	}
	return times
}

// Account tells of a violation, with the faults before it and the life of its pod.
func Account(h history.History, violation Violation) string {
	const lookBack = 45 * time.Second
	type line struct {
		at   history.Time
		text string
	}
	var lines []line
	for _, fault := range h.Faults {
		if (span{fault.From, fault.To}).overlaps(span{violation.At - lookBack, violation.At}) || fault.Pod != "" && fault.Pod == violation.Pod {
			lines = append(lines, line{fault.From, "fault: " + fault.String()})
		}
	}
	if pod := newView(h).byUID[violation.Pod]; pod != nil {
		for _, order := range h.Orders {
			if order.Pod == pod.uid {
				lines = append(lines, line{order.At, fmt.Sprintf("order: %s %s", order.Action, order.Name)})
			}
		}
		for _, state := range pod.states {
			lines = append(lines, line{state.At, "API: " + describe(state)})
		}
		for i, beat := range pod.beats {
			// Only the two ends of each stretch of beats.
			follows := func(a, b history.Beat) bool { return a.VM == b.VM && a.Run == b.Run && b.At-a.At < 2*time.Second }
			if i == 0 || i+1 == len(pod.beats) || !follows(pod.beats[i-1], beat) || !follows(beat, pod.beats[i+1]) {
				lines = append(lines, line{beat.At, fmt.Sprintf("beat %d of start %d, from VM %d on %s", beat.Count, beat.Starts, beat.VM, beat.Host)})
			}
		}
	}
	slices.SortStableFunc(lines, func(a, b line) int { return cmp.Compare(a.at, b.at) })
	const before, after = 25, 8
	middle, _ := slices.BinarySearchFunc(lines, violation.At, func(l line, at history.Time) int { return cmp.Compare(l.at, at) })
	var text strings.Builder
	fmt.Fprintln(&text, violation)
	for _, l := range lines[max(middle-before, 0):min(middle+after, len(lines))] {
		fmt.Fprintf(&text, "  %s %9s  %s\n", h.Settings.Start.Add(l.at).Format("15:04:05.000"), history.Stamp(l.at), l.text)
	}
	return text.String()
}

func describe(p history.Pod) string {
	words := []string{p.Phase, p.Reason, p.Sleep}
	for _, part := range []struct {
		is   bool
		text string
	}{
		{p.Host != "", fmt.Sprintf("on %s, generation %d", p.Host, p.Generation)}, {p.MovingTo != "", "moving to " + p.MovingTo},
		{p.Ready, "Ready"}, {p.WantsSleep, "asked to sleep"}, {p.Disrupted, "DisruptionTarget"}, {p.Deleting, "Terminating"}, {p.Gone, "gone"},
	} {
		if part.is {
			words = append(words, part.text)
		}
	}
	return strings.Join(slices.DeleteFunc(words, func(word string) bool { return word == "" }), ", ")
}

// Report returns a history's summary and an account of each violation, and whether there is none.
func Report(h history.History) (text string, sound bool) {
	violations := All(h)
	text = Summary(h) + fmt.Sprintf("violations: %d\n", len(violations))
	for _, violation := range violations {
		if text += "\n"; violation.Rule == Idle {
			text += violation.String() + "\n"
		} else {
			text += Account(h, violation)
		}
	}
	return text, len(violations) == 0
}
