package leases

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

type metrics struct {
	leases   *prometheus.GaugeVec
	blind    prometheus.Gauge
	renewals prometheus.Counter
	writes   *prometheus.CounterVec
}

func newMetrics(registerer prometheus.Registerer) metrics {
	factory := promauto.With(registerer)
	return metrics{
		leases: factory.NewGaugeVec(prometheus.GaugeOpts{
			Name: "vmpool_host_leases", Help: "Hosts, by the reason of their Leased condition.",
		}, []string{"reason"}),
		blind: factory.NewGauge(prometheus.GaugeOpts{
			Name: "vmpool_leader_blind", Help: "1 while the leader has lost sight of most hosts, and gives up no pods.",
		}),
		renewals: factory.NewCounter(prometheus.CounterOpts{
			Name: "vmpool_host_lease_renewals_total", Help: "Renewals that the leader has granted.",
		}),
		writes: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "vmpool_host_lease_writes_total", Help: "Writes of a VMHost's status.lease, by the state written: Held, Revoked or Expired.",
		}, []string{"state"}),
	}
}

func (m metrics) show(census map[string]int, sight Sight) {
	for _, reason := range reasons {
		m.leases.WithLabelValues(reason).Set(float64(census[reason]))
	}
	if sight.Blind() {
		m.blind.Set(1)
	} else {
		m.blind.Set(0)
	}
}
