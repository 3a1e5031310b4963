package copies

import (
	"context"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

type metrics struct {
	orders           *prometheus.CounterVec
	fetched, damaged prometheus.Counter
}

func newMetrics(registerer prometheus.Registerer, k *Keeper) metrics {
	registerer.MustRegister(collector{k})
	with := promauto.With(registerer)
	return metrics{
		orders: with.NewCounterVec(prometheus.CounterOpts{
			Name: "vmpool_snapshot_orders_total", Help: "Work on snapshots, by kind (copy, drop, push, erase) and result (ok, cancelled, error).",
		}, []string{"kind", "result"}),
		fetched: with.NewCounter(prometheus.CounterOpts{
			Name: "vmpool_snapshot_copied_bytes_total", Help: "What hosts fetched to make copies of snapshots.",
		}),
		damaged: with.NewCounter(prometheus.CounterOpts{
			Name: "vmpool_snapshot_damaged_copies_total", Help: "Copies that hosts reported as damaged.",
		}),
	}
}

func (m metrics) count(ctx context.Context, kind string, err error) {
	result := "ok"
	if err != nil {
		if result = "error"; ctx.Err() != nil {
			result = "cancelled"
		}
	}
	m.orders.WithLabelValues(kind, result).Inc()
}

var (
	snapshotsDesc = prometheus.NewDesc("vmpool_snapshots",
		"Snapshots, by state: saving, durable, degraded (too few copies), unavailable (none that answers) or orphan.", []string{"state"}, nil)
	unpushedDesc = prometheus.NewDesc("vmpool_snapshots_unpushed", "Snapshots that the pool's registry does not have yet.", nil, nil)
	bytesDesc    = prometheus.NewDesc("vmpool_snapshot_namespace_bytes", "What a namespace's snapshots count towards its quota.", []string{"namespace"}, nil)
)

// collector counts the snapshots at each scrape.
type collector struct{ keeper *Keeper }

func (collector) Describe(out chan<- *prometheus.Desc) {
	out <- snapshotsDesc
	out <- unpushedDesc
	out <- bytesDesc
}

func (c collector) Collect(out chan<- prometheus.Metric) {
	states, unpushed, bytes := c.keeper.tally()
	for state, count := range states {
		out <- prometheus.MustNewConstMetric(snapshotsDesc, prometheus.GaugeValue, float64(count), state)
	}
	out <- prometheus.MustNewConstMetric(unpushedDesc, prometheus.GaugeValue, float64(unpushed))
	for namespace, used := range bytes {
		out <- prometheus.MustNewConstMetric(bytesDesc, prometheus.GaugeValue, float64(used), namespace)
	}
}

func (k *Keeper) tally() (states map[string]int, unpushed int, bytes map[string]int64) {
	k.mu.Lock()
	defer k.mu.Unlock()
	states = map[string]int{"saving": 0, "durable": 0, "degraded": 0, "unavailable": 0, "orphan": 0}
	for _, e := range k.entries {
		switch {
		case e.orphan:
			states["orphan"]++
		case !e.wanted:
		case !e.committed:
			states["saving"]++
		case e.told.Durable:
			states["durable"]++
		case len(e.told.Holders) > 0:
			states["degraded"]++
		default:
			states["unavailable"]++
		}
		if k.Registry != nil && e.wanted && e.committed && e.artifact == "" {
			unpushed++
		}
	}
	bytes = map[string]int64{}
	for namespace := range k.byNamespace {
		bytes[namespace], _ = k.used(namespace)
	}
	return states, unpushed, bytes
}
