//go:build e2e

// Package bench measures a dev cluster, and fails if a figure misses its target.
package bench

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"text/tabwriter"
	"time"

	"github.com/vmpool/vmpool/test/e2e/harness"
)

func TestMain(m *testing.M) { harness.Main(withTable{m}) }

type withTable struct{ *testing.M }

func (m withTable) Run() int {
	defer printTable()
	return m.M.Run()
}

func median[T cmp.Ordered](values []T) T { return slices.Sorted(slices.Values(values))[len(values)/2] }

// A unit says how a figure is printed.
type unit struct {
	name string
	size float64
}

var (
	seconds            = unit{"s", float64(time.Second)}
	milliseconds       = unit{"ms", float64(time.Millisecond)}
	microseconds       = unit{"µs", float64(time.Microsecond)}
	megabytes          = unit{"MB", 1e6}
	mebibytes          = unit{"MiB", 1 << 20}
	kilobytesPerSecond = unit{"kB/s", 1e3}
	megabytesPerSecond = unit{"MB/s", 1e6}
	perSecond          = unit{"/s", 1}
	percent            = unit{"%", 0.01}
	plainNumber        = unit{"", 1}
)

func (u unit) format(amount float64) string {
	digits := fmt.Sprintf("%.3g", amount)
	if amount >= 100 {
		digits = fmt.Sprintf("%.0f", amount)
	}
	return strings.TrimSpace(digits + " " + u.name)
}

// A sample is the measurements of one figure.
type sample []float64

func timings(times []time.Duration) sample {
	values := make(sample, len(times))
	for i, took := range times {
		values[i] = float64(took)
	}
	return values
}

// A figure is a row of the table.
type figure struct {
	name            string
	unit            unit
	ours, reference sample
	// At most one of these is set. It bounds the ratio of the medians, or without a reference our median, in the unit.
	// A figure with neither has no target.
	atMost, atLeast float64
}

func (f figure) value() float64 {
	if len(f.reference) > 0 {
		return median(f.ours) / median(f.reference)
	}
	return median(f.ours) / f.unit.size
}

func (f figure) missed() bool {
	return f.atMost > 0 && f.value() > f.atMost || f.value() < f.atLeast
}

func (f figure) target() string {
	in := f.unit
	if len(f.reference) > 0 {
		in = plainNumber
	}
	switch {
	case f.atMost > 0:
		return "at most " + in.format(f.atMost)
	case f.atLeast > 0:
		return "at least " + in.format(f.atLeast)
	}
	return ""
}

func (f figure) medianAndWorst(s sample) string {
	if len(s) == 0 {
		return "\t"
	}
	worst := slices.Max(s)
	if f.atLeast > 0 {
		worst = slices.Min(s)
	}
	return f.unit.format(median(s)/f.unit.size) + "\t" + f.unit.format(worst/f.unit.size)
}

func (f figure) String() string {
	ratio, target := "", f.target()
	if len(f.reference) > 0 {
		ratio = fmt.Sprintf("%.2f", f.value())
	}
	if f.missed() {
		target += ": MISSED"
	}
	return fmt.Sprintf("%s\t%d\t%s\t%s\t%s\t%s", f.name, len(f.ours), f.medianAndWorst(f.ours), f.medianAndWorst(f.reference), ratio, target)
}

// table needs no lock, since benchmarks run one at a time.
var table []figure

// report adds a figure to the table, and fails the test if it misses its target.
func report(t *testing.T, f figure) {
	t.Helper()
	table = append(table, f)
	// A long run may be cut short before its table is printed.
	t.Log(f)
	if f.missed() {
		t.Errorf("%s: %.3g misses the target of %s", f.name, f.value(), f.target())
	}
}

func printTable() {
	if len(table) == 0 {
		return
	}
	columns := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintln(columns, "FIGURE\tN\tMEDIAN\tWORST\tREFERENCE\tWORST\tRATIO\tTARGET")
	for _, f := range table {
		fmt.Fprintln(columns, f)
	}
	_ = columns.Flush()
}
