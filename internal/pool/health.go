package pool

import (
	"context"
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/vmpool/vmpool/internal/version"
)

type replicaMetrics struct {
	leader, epoch prometheus.Gauge
	terms         prometheus.Counter
}

func newReplicaMetrics(registry *prometheus.Registry) replicaMetrics {
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	factory := promauto.With(registry)
	factory.NewGauge(prometheus.GaugeOpts{
		Name: "vmpool_controller_info", Help: "Always 1.", ConstLabels: prometheus.Labels{"version": version.Version},
	}).Set(1)
	return replicaMetrics{
		leader: factory.NewGauge(prometheus.GaugeOpts{Name: "vmpool_leader", Help: "1 while this replica leads."}),
		epoch:  factory.NewGauge(prometheus.GaugeOpts{Name: "vmpool_leader_epoch", Help: "The epoch of this replica's latest term."}),
		terms:  factory.NewCounter(prometheus.CounterOpts{Name: "vmpool_leader_terms_total", Help: "Terms that this replica has begun."}),
	}
}

// serveHealth ties neither check to the API server or the hosts: a restart would cure no outage of
// theirs, and hosts join through the replicas that are ready.
func (r *replica) serveHealth(ctx context.Context) error {
	listener, err := r.listen("metrics and health", r.Ports.Metrics)
	if err != nil {
		return err
	}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(r.registry, promhttp.HandlerOpts{}))
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "ok\n") })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if !r.ready.Load() {
			http.Error(w, "the replica is filling its caches, or stopping", http.StatusServiceUnavailable)
			return
		}
		_, _ = io.WriteString(w, "ok\n")
	})
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second, WriteTimeout: time.Minute, IdleTimeout: 2 * time.Minute}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}
