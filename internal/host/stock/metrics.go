package stock

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

type metrics struct {
	requests, discards *prometheus.CounterVec
	makes              *prometheus.HistogramVec
}

// level is how full a stock is.
type level struct {
	ready, wanted int
	bytes         int64
}

func newMetrics(registerer prometheus.Registerer, now func() level) *metrics {
	factory := promauto.With(registerer)
	gauge := func(name, help string, read func(level) float64) {
		factory.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, func() float64 { return read(now()) })
	}
	gauge("vmpool_host_warm_vms", "Warm VMs that wait for a pod.", func(l level) float64 { return float64(l.ready) })
	gauge("vmpool_host_warm_vms_wanted", "Warm VMs that the host keeps if it has the memory.", func(l level) float64 { return float64(l.wanted) })
	gauge("vmpool_host_warm_vms_memory_bytes", "What warm VMs are charged of the memory that no pod has claimed.", func(l level) float64 { return float64(l.bytes) })
	return &metrics{
		requests: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "vmpool_host_warm_vm_requests_total", Help: "New pods that asked the stock for a VM, by result: hit or miss.",
		}, []string{"result"}),
		discards: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "vmpool_host_warm_vms_discarded_total", Help: "Warm VMs that got no pod, by cause: room, unwanted or died.",
		}, []string{"cause"}),
		makes: factory.NewHistogramVec(prometheus.HistogramOpts{
			Name: "vmpool_host_warm_vm_make_seconds", Help: "Time to start and rehearse a warm VM, by result: ok or error.",
			Buckets: prometheus.ExponentialBuckets(0.1, 2, 12),
		}, []string{"result"}),
	}
}
