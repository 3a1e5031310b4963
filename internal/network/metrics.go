package network

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

type metrics struct {
	routes   prometheus.Gauge
	services prometheus.Gauge
	isolated prometheus.Gauge
	repairs  *prometheus.CounterVec
	failures prometheus.Counter
	uplinks  prometheus.Counter
}

func newMetrics(registerer prometheus.Registerer) *metrics {
	factory := promauto.With(registerer)
	gauge := func(name, help string) prometheus.Gauge {
		return factory.NewGauge(prometheus.GaugeOpts{Name: name, Help: help})
	}
	counter := func(name, help string) prometheus.Counter {
		return factory.NewCounter(prometheus.CounterOpts{Name: name, Help: help})
	}
	return &metrics{
		routes:   gauge("vmpool_network_routes", "Routes to other machines of the overlay."),
		services: gauge("vmpool_network_services", "Services that this host translates for its VMs."),
		isolated: gauge("vmpool_network_isolated_pods", "Pods on this host that a NetworkPolicy selects."),
		repairs: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "vmpool_network_repairs_total", Help: "Times that routes or rules were found missing and put back.",
		}, []string{"what"}),
		failures: counter("vmpool_network_repair_failures_total", "Times that putting them back failed."),
		uplinks:  counter("vmpool_network_gateway_changes_total", "Times that this host gave up on a silent gateway."),
	}
}
