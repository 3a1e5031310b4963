package pods

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/vmpool/vmpool/internal/pool/moves"
)

type metrics struct {
	placements    prometheus.Counter
	startDuration prometheus.Histogram
	statusWrites  *prometheus.CounterVec
	failed        *prometheus.CounterVec
	orphans       prometheus.Gauge

	asleep            prometheus.Gauge
	hibernations      *prometheus.CounterVec
	hibernateDuration prometheus.Histogram
	restores          *prometheus.CounterVec
	restoreDuration   *prometheus.HistogramVec

	moves        *prometheus.CounterVec
	moveDuration prometheus.Histogram
}

func newMetrics(registerer prometheus.Registerer, r *Reconciler) metrics {
	factory := promauto.With(registerer)
	factory.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "vmpool_pods_waiting", Help: "Pods that wait for room on a host, or for an address.",
	}, func() float64 { return float64(r.waitlist.len()) })
	factory.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "vmpool_pod_queue_depth", Help: "Pods that wait for a worker of the reconciler.",
	}, func() float64 { return float64(r.queue.Len()) })
	for _, state := range []moves.State{moves.Queued, moves.Unsteady, moves.NoTarget, moves.Moving, moves.Failed} {
		factory.NewGaugeFunc(prometheus.GaugeOpts{
			Name: "vmpool_pods_to_move", Help: "Pods that are moving or wait to, by state.", ConstLabels: prometheus.Labels{"state": string(state)},
		}, func() float64 { return float64(r.Moves.Count()[state]) })
	}
	return metrics{
		moves: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "vmpool_moves_total", Help: "Live moves, by cause and by result: ok, failed or cancelled.",
		}, []string{"cause", "result"}),
		moveDuration: factory.NewHistogram(prometheus.HistogramOpts{
			Name: "vmpool_move_seconds", Help: "Time from the start of a move until the pod is placed on its target.",
			Buckets: prometheus.ExponentialBuckets(0.1, 2, 14),
		}),
		placements: factory.NewCounter(prometheus.CounterOpts{
			Name: "vmpool_placements_total", Help: "Placements recorded in pods.",
		}),
		startDuration: factory.NewHistogram(prometheus.HistogramOpts{
			Name: "vmpool_placed_to_ready_seconds", Help: "Time from a pod's placement until it is Ready.",
			Buckets: prometheus.ExponentialBuckets(0.05, 2, 13),
		}),
		statusWrites: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "vmpool_pod_status_writes_total", Help: "Patches of pods' status, by result: ok, conflict or error.",
		}, []string{"result"}),
		failed: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "vmpool_pods_failed_by_pool_total", Help: "Pods that the controller itself has failed, by reason.",
		}, []string{"reason"}),
		orphans: factory.NewGauge(prometheus.GaugeOpts{
			Name: "vmpool_orphan_vms", Help: "VMs that are kept although Kubernetes does not have their pods.",
		}),
		asleep: factory.NewGauge(prometheus.GaugeOpts{
			Name: "vmpool_pods_asleep", Help: "Pods that are hibernated and not asked to wake.",
		}),
		hibernations: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "vmpool_hibernations_total", Help: "Tries at hibernating a pod, by result: ok, failed or withdrawn.",
		}, []string{"result"}),
		hibernateDuration: factory.NewHistogram(prometheus.HistogramOpts{
			Name: "vmpool_hibernate_seconds", Help: "Time from the start of a save until the pod is recorded as asleep.",
			Buckets: prometheus.ExponentialBuckets(0.05, 2, 15),
		}),
		restores: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "vmpool_pod_restores_total", Help: "Placements that start from a snapshot, by kind (wake or fork) and result (ok or failed).",
		}, []string{"kind", "result"}),
		restoreDuration: factory.NewHistogramVec(prometheus.HistogramOpts{
			Name: "vmpool_placed_to_restored_seconds", Help: "Time from the placement of a waking pod or a fork until it runs.",
			Buckets: prometheus.ExponentialBuckets(0.05, 2, 15),
		}, []string{"kind"}),
	}
}
