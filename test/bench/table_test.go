//go:build e2e

// Package bench measures a dev cluster, and fails if a figure misses its target.
package bench

import (
	"cmp"
	"fmt"
	"os"
	"slices"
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
	seconds   = unit{"s", float64(time.Second)}
	megabytes = unit{"MB", 1e6}
)

// A sample is the measurements of one figure.
type sample []float64

func timings(times []time.Duration) sample {
	values := make(sample, len(times))
	for i, took := range times {
		values[i] = float64(took)
	}
	return values
}

func (s sample) format(in unit) string {
	if len(s) == 0 {
		return "\t"
	}
	return fmt.Sprintf("%.3g %s\t%.3g %[2]s", median(s)/in.size, in.name, slices.Max(s)/in.size)
}

// A figure is a row of the table.
type figure struct {
	name            string
	unit            unit
	ours, reference sample
	// atMost bounds the ratio of the medians, or without a reference our median, in the unit.
	atMost float64
}

func (f figure) value() float64 {
	if len(f.reference) > 0 {
		return median(f.ours) / median(f.reference)
	}
	return median(f.ours) / f.unit.size
}

func (f figure) String() string {
	ratio, target := "", fmt.Sprintf("at most %g %s", f.atMost, f.unit.name)
	if len(f.reference) > 0 {
		ratio, target = fmt.Sprintf("%.2f", f.value()), fmt.Sprintf("at most %g", f.atMost)
	}
	if f.value() > f.atMost {
		target += ": MISSED"
	}
	return fmt.Sprintf("%s\t%d\t%s\t%s\t%s\t%s", f.name, len(f.ours), f.ours.format(f.unit), f.reference.format(f.unit), ratio, target)
}

// table needs no lock, since benchmarks run one at a time.
var table []figure

// report adds a figure to the table, and fails the test if it misses its target.
func report(t *testing.T, f figure) {
	t.Helper()
	table = append(table, f)
	if f.value() > f.atMost {
		t.Errorf("%s: %.3g is over the target of %g", f.name, f.value(), f.atMost)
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
