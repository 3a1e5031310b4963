// Package tracingtest catches spans for tests, in memory or over OTLP.
package tracingtest

import (
	"context"
	"slices"

	"go.opentelemetry.io/otel/attribute"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"google.golang.org/grpc/metadata"

	"github.com/vmpool/vmpool/internal/tracing"
)

// Recorder has each span of its Tracer from the moment that it ends.
type Recorder struct {
	*tracing.Tracer
	*tracetest.InMemoryExporter
}

// NewRecorder returns one that samples every trace.
func NewRecorder() Recorder {
	exporter := tracetest.NewInMemoryExporter()
	return Recorder{tracing.New(sdktrace.NewTracerProvider(sdktrace.WithSyncer(exporter))), exporter}
}

// Named returns the spans of that name, in the order in which they ended.
func (r Recorder) Named(name string) tracetest.SpanStubs {
	return slices.DeleteFunc(r.GetSpans(), func(span tracetest.SpanStub) bool { return span.Name != name })
}

// Steps returns the names of a span's children, in the order in which they ended.
func (r Recorder) Steps(parent tracetest.SpanStub) (names []string) {
	for _, span := range r.GetSpans() {
		if span.Parent.Equal(parent.SpanContext) {
			names = append(names, span.Name)
		}
	}
	return names
}

// Attribute returns nothing if the span lacks it.
func Attribute(span tracetest.SpanStub, key tracing.Key) string {
	attributes := attribute.NewSet(span.Attributes...)
	value, _ := attributes.Value(attribute.Key(key))
	return value.AsString()
}

// Received returns the context that a gRPC handler gets for a call that is made with ctx.
func Received(ctx context.Context) context.Context {
	sent, _ := metadata.FromOutgoingContext(ctx)
	return metadata.NewIncomingContext(ctx, sent)
}
