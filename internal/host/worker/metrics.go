package worker

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// Metrics counts what happens to the VMs of a host.
type Metrics struct {
	startSeconds     prometheus.Histogram
	pauseSeconds     prometheus.Histogram
	restoreSeconds   prometheus.Histogram
	moves            *prometheus.CounterVec
	moveSeconds      prometheus.Histogram
	movePauseSeconds prometheus.Histogram
	movedBytes       prometheus.Counter
	failedRestores   prometheus.Counter
	failures         *prometheus.CounterVec
	reconnects       prometheus.Counter
	droppedEvents    prometheus.Counter
	logBytes         prometheus.Counter
	missingLogBytes  prometheus.Counter
}

// Why a VM failed, as the label of vmpool_host_vm_failures_total.
const (
	failureStart        = "start"
	failureExit         = "exit"
	failureUnresponsive = "unresponsive"
	failureStopIgnored  = "stop_ignored"
)

// How a move ended, as the label of vmpool_host_moves_total.
const (
	moveHandedOver = "handed_over"
	moveFailed     = "failed"
	moveArrived    = "arrived"
	moveDiscarded  = "discarded"
)

// NewMetrics registers the workers' metrics.
func NewMetrics(registerer prometheus.Registerer) *Metrics {
	factory := promauto.With(registerer)
	counter := func(name, help string) prometheus.Counter {
		return factory.NewCounter(prometheus.CounterOpts{Name: name, Help: help})
	}
	m := &Metrics{
		startSeconds: factory.NewHistogram(prometheus.HistogramOpts{
			Name:    "vmpool_host_vm_start_seconds",
			Help:    "Time from the decision to start a VM until its guest is prepared.",
			Buckets: prometheus.ExponentialBuckets(0.025, 2, 13),
		}),
		pauseSeconds: factory.NewHistogram(prometheus.HistogramOpts{
			Name:    "vmpool_host_vm_pause_seconds",
			Help:    "Time from the order to freeze a pod for a capture until its VM can run on.",
			Buckets: prometheus.ExponentialBuckets(0.01, 2, 14),
		}),
		restoreSeconds: factory.NewHistogram(prometheus.HistogramOpts{
			Name:    "vmpool_host_vm_restore_seconds",
			Help:    "Time from the decision to restore a VM until its pod is thawed, the fetch included.",
			Buckets: prometheus.ExponentialBuckets(0.025, 2, 15),
		}),
		moves: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "vmpool_host_moves_total",
			Help: "Moves that this host took part in, by how they ended for it.",
		}, []string{"result"}),
		moveSeconds: factory.NewHistogram(prometheus.HistogramOpts{
			Name:    "vmpool_host_move_seconds",
			Help:    "Time from the start of a move on its source until the handover.",
			Buckets: prometheus.ExponentialBuckets(0.1, 2, 15),
		}),
		movePauseSeconds: factory.NewHistogram(prometheus.HistogramOpts{
			Name:    "vmpool_host_move_pause_seconds",
			Help:    "Time from a moving VM's pause until its target said that it runs.",
			Buckets: prometheus.ExponentialBuckets(0.00625, 2, 13),
		}),
		movedBytes:     counter("vmpool_host_move_sent_bytes_total", "Memory and disk sent in moves that were handed over."),
		failedRestores: counter("vmpool_host_vm_restore_failures_total", "Placements whose snapshot could not be restored."),
		failures: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "vmpool_host_vm_failures_total",
			Help: "VMs that failed to start, exited, or had to be killed.",
		}, []string{"cause"}),
		reconnects:      counter("vmpool_host_guest_reconnects_total", "Sessions with guests that broke and were tried again."),
		droppedEvents:   counter("vmpool_host_guest_events_dropped_total", "Events from guests that were malformed or past the rate limit."),
		logBytes:        counter("vmpool_host_log_bytes_total", "Bytes of container logs read from guests."),
		missingLogBytes: counter("vmpool_host_log_missing_bytes_total", "Bytes of container logs that guests say they dropped."),
	}
	for _, cause := range []string{failureStart, failureExit, failureUnresponsive, failureStopIgnored} {
		m.failures.WithLabelValues(cause)
	}
	return m
}
