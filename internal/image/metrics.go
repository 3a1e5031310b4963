package image

import (
	"context"
	"errors"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/vmpool/vmpool/internal/image/rootfs"
)

type metrics struct {
	pulls           *prometheus.CounterVec
	downloading     prometheus.Gauge
	downloadSeconds prometheus.Histogram
	downloadedBytes prometheus.Counter
	collectedBytes  prometheus.Counter
}

func newMetrics(registerer prometheus.Registerer, current func() *index) *metrics {
	factory := promauto.With(registerer)
	factory.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "vmpool_image_cache_bytes", Help: "Size of the cached image disks.",
	}, func() float64 { return float64(current().size()) })
	factory.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "vmpool_image_cache_disks", Help: "Cached image disks.",
	}, func() float64 { return float64(len(current().Disks)) })
	factory.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "vmpool_image_cache_pinned_disks", Help: "Image disks that a pod holds.",
	}, func() float64 { return float64(len(current().pinned())) })
	return &metrics{
		pulls: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "vmpool_image_pulls_total", Help: "Requests for an image, by result.",
		}, []string{"result"}),
		downloading: factory.NewGauge(prometheus.GaugeOpts{
			Name: "vmpool_image_downloads_in_progress", Help: "Images that are being downloaded and flattened.",
		}),
		downloadSeconds: factory.NewHistogram(prometheus.HistogramOpts{
			Name: "vmpool_image_download_duration_seconds", Help: "Time to download and flatten an image.",
			Buckets: prometheus.ExponentialBuckets(0.125, 2, 14),
		}),
		downloadedBytes: factory.NewCounter(prometheus.CounterOpts{
			Name: "vmpool_image_downloaded_bytes_total", Help: "Compressed size of the layers of downloaded images.",
		}),
		collectedBytes: factory.NewCounter(prometheus.CounterOpts{
			Name: "vmpool_image_collected_bytes_total", Help: "Size of the image disks that garbage collection removed.",
		}),
	}
}

func (m *metrics) countPull(ctx context.Context, image *Image, err error) {
	result := "failed"
	switch {
	case err == nil && image.Downloaded:
		result = "downloaded"
	case err == nil:
		result = "cached"
	case ctx.Err() != nil:
		result = "cancelled"
	case errors.Is(err, rootfs.ErrEscapes) || errors.Is(err, rootfs.ErrTooLarge):
		result = "refused"
	}
	m.pulls.WithLabelValues(result).Inc()
}
