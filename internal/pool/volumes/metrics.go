package volumes

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

type metrics struct{ orders *prometheus.CounterVec }

func newMetrics(registerer prometheus.Registerer, c *Controller) metrics {
	factory := promauto.With(registerer)
	// over folds a figure over what this term remembers of each volume.
	over := func(fold func(sofar float64, m *memo) float64) func() float64 {
		return func() (figure float64) {
			c.mu.Lock()
			defer c.mu.Unlock()
			for _, m := range c.memos {
				figure = fold(figure, m)
			}
			return figure
		}
	}
	count := func(counts func(*memo) bool) func() float64 {
		return over(func(sofar float64, m *memo) float64 {
			if counts(m) {
				sofar++
			}
			return sofar
		})
	}
	for _, state := range states {
		factory.NewGaugeFunc(prometheus.GaugeOpts{
			Name: "vmpool_volumes", Help: "Persistent volumes, by state.", ConstLabels: prometheus.Labels{"state": string(state)},
		}, count(func(m *memo) bool { return m.state == state }))
	}
	factory.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "vmpool_orphan_volumes", Help: "Volumes of which a host keeps a disk, and that Kubernetes does not have.",
	}, count(func(m *memo) bool { return m.orphan }))
	factory.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "vmpool_volume_uncopied_seconds", Help: "The age of the oldest write to a volume that its last copy may lack.",
	}, over(func(oldest float64, m *memo) float64 {
		if m.record.Changed.IsZero() || m.record.Erased {
			return oldest
		}
		return max(oldest, time.Since(m.record.Changed).Seconds())
	}))
	return metrics{orders: factory.NewCounterVec(prometheus.CounterOpts{
		Name: "vmpool_volume_orders_total", Help: "Orders about volumes, by kind (close, copy or drop) and by result (ok, cancelled or error).",
	}, []string{"kind", "result"})}
}
