package qemu

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

type metrics struct {
	info            *prometheus.GaugeVec
	launches        *prometheus.HistogramVec
	templateBuilds  *prometheus.HistogramVec
	templateFetches *prometheus.CounterVec
	fallbacks       prometheus.Counter
	captures        *prometheus.HistogramVec
	capturedBytes   *prometheus.CounterVec
	movedBytes      *prometheus.CounterVec
	earlyPauses     prometheus.Counter
	missedPages     prometheus.Counter
	baseBuilds      prometheus.Histogram
}

func newMetrics(registerer prometheus.Registerer) *metrics {
	factory := promauto.With(registerer)
	return &metrics{
		info: factory.NewGaugeVec(prometheus.GaugeOpts{
			Name: "vmpool_qemu_info", Help: "What new VMs run on.",
		}, []string{"accelerator", "qemu_version", "guest_kernel"}),
		launches: factory.NewHistogramVec(prometheus.HistogramOpts{
			Name: "vmpool_qemu_launch_seconds", Help: "Time until a VM's processors run, by boot: warm, template, cold or snapshot.",
			Buckets: prometheus.ExponentialBuckets(0.025, 2, 12),
		}, []string{"boot"}),
		templateBuilds: factory.NewHistogramVec(prometheus.HistogramOpts{
			Name: "vmpool_qemu_template_build_seconds", Help: "Time to build a template, by result: ok or error.",
			Buckets: prometheus.ExponentialBuckets(0.5, 2, 9),
		}, []string{"result"}),
		templateFetches: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "vmpool_qemu_template_fetches_total", Help: "Templates that were asked of other hosts, by result: ok or error.",
		}, []string{"result"}),
		captures: factory.NewHistogramVec(prometheus.HistogramOpts{
			Name: "vmpool_qemu_capture_seconds", Help: "Time to copy a paused VM, by result: ok or error.",
			Buckets: prometheus.ExponentialBuckets(0.01, 2, 14),
		}, []string{"result"}),
		capturedBytes: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "vmpool_qemu_captured_bytes_total", Help: "What was copied from paused VMs, by part: memory or disk.",
		}, []string{"part"}),
		movedBytes: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "vmpool_qemu_moved_bytes_total", Help: "What was sent of running VMs to other hosts, by part: memory or disk.",
		}, []string{"part"}),
		earlyPauses: factory.NewCounter(prometheus.CounterOpts{
			Name: "vmpool_qemu_early_move_pauses_total", Help: "Moves in which QEMU paused the VM before its traffic was diverted, which may lose a packet.",
		}),
		missedPages: factory.NewCounter(prometheus.CounterOpts{
			Name: "vmpool_qemu_move_missed_pages_total", Help: "Pages whose last change the emulator had not recorded, found and sent in a move's pause.",
		}),
		baseBuilds: factory.NewHistogram(prometheus.HistogramOpts{
			Name: "vmpool_qemu_base_build_seconds", Help: "Time to unpack a snapshot for its forks to share.",
			Buckets: prometheus.ExponentialBuckets(0.025, 2, 12),
		}),
		fallbacks: factory.NewCounter(prometheus.CounterOpts{
			Name: "vmpool_qemu_cold_boot_fallbacks_total", Help: "VMs that were booted because their template could not be built or cloned.",
		}),
	}
}
