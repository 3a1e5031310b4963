// Package check holds the pool's promises against a history. Every checker is a pure function.
//
// A breach of safety is never excused. A time limit has the history's Slack added, and does not run
// while another fault keeps the pool from acting.
package check

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/vmpool/vmpool/test/chaos/history"
)

// A Rule is one part of a promise.
type Rule string

// A Violation is a place at which a history breaks a Rule.
type Violation struct {
	Rule Rule
	At   history.Time
	// Pod is the UID of the pod that it is about, if any.
	Pod  string
	Text string
}

func (v Violation) String() string {
	return fmt.Sprintf("%s: %s: %s", history.Stamp(v.At), v.Rule, v.Text)
}

type findings []Violation

func (f *findings) add(rule Rule, at history.Time, format string, args ...any) {
	*f = append(*f, Violation{Rule: rule, At: at, Text: fmt.Sprintf(format, args...)})
}

// addFor starts the text with the pod's name.
func (f *findings) addFor(pod *life, rule Rule, at history.Time, format string, args ...any) {
	*f = append(*f, Violation{Rule: rule, At: at, Pod: pod.uid, Text: pod.String() + " " + fmt.Sprintf(format, args...)})
}

// All returns every violation, the earliest first.
func All(h history.History) []Violation {
	v := newView(h)
	var all findings
	for _, checker := range []func(*view) findings{oneCopy, undisturbed, leadership, fencing, keeping, convergence, activity} {
		all = append(all, checker(v)...)
	}
	slices.SortStableFunc(all, func(a, b Violation) int { return cmp.Compare(a.At, b.At) })
	return all
}
