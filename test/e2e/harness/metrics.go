package harness

import (
	"fmt"
	"strings"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	"github.com/stretchr/testify/require"
)

// HostMetric returns the sum of those series of one of hostd's counters or gauges that have the given labels.
func (e *Env) HostMetric(host, name string, labels map[string]string) (sum float64) {
	machine, err := e.Machine(e.T.Context(), host)
	require.NoError(e.T, err)
	text, err := e.Get(e.T.Context(), host, "http://"+machine.Address.String()+":9811/metrics")
	require.NoError(e.T, err)
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(strings.NewReader(text))
	require.NoError(e.T, err)
	for _, series := range families[name].GetMetric() {
		matched := 0
		for _, label := range series.GetLabel() {
			if want, named := labels[label.GetName()]; named && want == label.GetValue() {
				matched++
			}
		}
		if matched == len(labels) {
			sum += series.GetCounter().GetValue() + series.GetGauge().GetValue()
		}
	}
	return sum
}

// WaitStocked returns once a host has all the warm VMs that it wants, and at least so many.
func (e *Env) WaitStocked(host string, atLeast int) {
	e.T.Helper()
	e.Eventually(host+" to have its warm VMs", func() error {
		wanted := max(e.HostMetric(host, "vmpool_host_warm_vms_wanted", nil), float64(atLeast))
		if ready := e.HostMetric(host, "vmpool_host_warm_vms", nil); ready < wanted {
			return fmt.Errorf("it has %v of %v", ready, wanted)
		}
		return nil
	})
}
