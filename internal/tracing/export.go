package tracing

import (
	"context"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"

	"github.com/vmpool/vmpool/internal/version"
)

const (
	// maxQueuedSpans is room for the starts of about a thousand pods. Further spans are dropped.
	maxQueuedSpans = 8192
	batchInterval  = time.Second
	exportTimeout  = 10 * time.Second
	// flushTimeout is all that a collector can add to the end of a process.
	flushTimeout = time.Second
)

// Process says where spans come from.
type Process struct{ Service, Instance, Pool string }

// Open returns a nil Tracer if the settings name no collector. It does not wait for the collector,
// and neither does any span. stop sends the spans that are left.
func Open(settings Settings, process Process, logger *slog.Logger) (tracer *Tracer, stop func(), err error) {
	if settings.Endpoint == "" {
		return nil, func() {}, nil
	}
	reconnect := backoff.DefaultConfig
	reconnect.MaxDelay = exportTimeout
	exporter, err := otlptracegrpc.New(context.Background(),
		otlptracegrpc.WithEndpointURL(string(settings.Endpoint)),
		// A host's proxy is for its registries.
		otlptracegrpc.WithDialOption(grpc.WithNoProxy(), grpc.WithConnectParams(grpc.ConnectParams{Backoff: reconnect, MinConnectTimeout: exportTimeout})),
	)
	if err != nil {
		return nil, nil, fmt.Errorf("export traces to %s: %w", settings.Endpoint, err)
	}
	logger = logger.With("endpoint", settings.Endpoint)
	provider := sdktrace.NewTracerProvider(
		sdktrace.WithBatcher(&outageLogger{SpanExporter: exporter, logger: logger},
			sdktrace.WithMaxQueueSize(maxQueuedSpans), sdktrace.WithBatchTimeout(batchInterval), sdktrace.WithExportTimeout(exportTimeout)),
		sdktrace.WithSampler(sdktrace.ParentBased(sdktrace.TraceIDRatioBased(settings.SampleRatio))),
		sdktrace.WithResource(resource.NewSchemaless(
			attribute.String("service.name", process.Service),
			attribute.String("service.instance.id", process.Instance),
			attribute.String("service.version", version.Version),
			attribute.String("vmpool.pool", process.Pool),
		)),
	)
	return New(provider), func() {
		ctx, cancel := context.WithTimeout(context.Background(), flushTimeout)
		defer cancel()
		if err := provider.Shutdown(ctx); err != nil {
			logger.Warn("the last spans were not exported", "error", err)
		}
	}, nil
}

// outageLogger logs the start and the end of an outage, where the SDK would print every failed batch.
type outageLogger struct {
	sdktrace.SpanExporter
	logger  *slog.Logger
	failing atomic.Bool
}

func (o *outageLogger) ExportSpans(ctx context.Context, spans []sdktrace.ReadOnlySpan) error {
	err := o.SpanExporter.ExportSpans(ctx, spans)
	switch wasFailing := o.failing.Swap(err != nil); {
	case err != nil && !wasFailing:
		o.logger.Warn("spans are dropped until the collector takes them", "error", err)
	case err == nil && wasFailing:
		o.logger.Info("the collector takes spans again")
	}
	return nil
}
