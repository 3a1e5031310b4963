package snapshots

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/vmpool/vmpool/snapshot"
)

// The values of the label `operation`.
const (
	operationSave    = "save"
	operationCopy    = "copy"
	operationRestore = "restore_fetch"
	operationPush    = "push"
	operationScrub   = "scrub"
	operationCollect = "collect"
)

type metrics struct {
	saveSeconds prometheus.Histogram
	operations  *prometheus.CounterVec
}

func newMetrics(h *Holder) *metrics {
	factory := promauto.With(h.config.Registerer)
	m := &metrics{
		saveSeconds: factory.NewHistogram(prometheus.HistogramOpts{
			Name:    "vmpool_host_snapshot_save_seconds",
			Help:    "Time from the order to freeze a pod until its snapshot is on disk.",
			Buckets: prometheus.ExponentialBuckets(0.05, 2, 15),
		}),
		operations: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "vmpool_host_snapshot_operations_total",
			Help: "Saves, copies, fetches for restores, pushes, scrubs and collections, by whether they succeeded.",
		}, []string{"operation", "result"}),
	}
	for _, state := range []string{"whole", "damaged", "unreadable"} {
		factory.NewGaugeFunc(prometheus.GaugeOpts{
			Name:        "vmpool_host_snapshots",
			Help:        "Snapshots that the host holds, by the state of its copy.",
			ConstLabels: prometheus.Labels{"state": state},
		}, func() float64 { return float64(h.census()[state]) })
	}
	stat := func(read func(snapshot.Stats) int64) func() float64 {
		return func() float64 { return float64(read(h.store.Stats())) }
	}
	counter := func(name, help string, read func(snapshot.Stats) int64) {
		factory.NewCounterFunc(prometheus.CounterOpts{Name: name, Help: help}, stat(read))
	}
	factory.NewGaugeFunc(prometheus.GaugeOpts{Name: "vmpool_host_store_bytes", Help: "Compressed chunks in the snapshot store."},
		stat(func(s snapshot.Stats) int64 { return s.Bytes }))
	counter("vmpool_host_store_written_bytes_total", "Compressed chunks that this host made.", func(s snapshot.Stats) int64 { return s.PutBytes })
	counter("vmpool_host_store_fetched_bytes_total", "Compressed chunks from peers and registries.", func(s snapshot.Stats) int64 { return s.FetchedBytes })
	counter("vmpool_host_store_collected_bytes_total", "Compressed chunks removed since nothing needed them.", func(s snapshot.Stats) int64 { return s.CollectedBytes })
	counter("vmpool_host_store_corrupt_total", "Chunks and manifests found corrupt on this host's disk.", func(s snapshot.Stats) int64 { return s.Corrupt })
	counter("vmpool_host_store_rejected_total", "Chunks and manifests that a peer or a registry got wrong.", func(s snapshot.Stats) int64 { return s.Rejected })
	return m
}

func (m *metrics) count(operation string, err error) {
	result := "success"
	if err != nil {
		result = "failure"
	}
	m.operations.WithLabelValues(operation, result).Inc()
}

func (h *Holder) census() map[string]int {
	h.mu.Lock()
	defer h.mu.Unlock()
	counts := map[string]int{"unreadable": len(h.unreadable)}
	for id := range h.entries {
		if report := h.held(id); report.GetDamage() != "" {
			counts["damaged"]++
		} else if report != nil {
			counts["whole"]++
		}
	}
	return counts
}
