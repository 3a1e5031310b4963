package tracing

import (
	"context"

	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc/metadata"
)

// header is W3C Trace Context's. It travels as metadata, which a host of an older version ignores,
// whereas that would refuse an order with a field that it does not know.
const header = "traceparent"

// Call is Step for a gRPC call, which is to be made with the context that it returns.
func (s *Span) Call(ctx context.Context, name string) (context.Context, *Span) {
	call := s.step(name, trace.SpanKindClient)
	if call == nil {
		return ctx, nil
	}
	carrier := propagation.MapCarrier{}
	propagation.TraceContext{}.Inject(trace.ContextWithSpan(ctx, call.span), carrier)
	return metadata.AppendToOutgoingContext(ctx, header, carrier[header]), call
}

// Continue begins a span under the Call that a gRPC handler's context comes from, and keeps to the
// caller's sampling. If the caller does not trace, it begins a trace. The span may outlast the call.
func (t *Tracer) Continue(ctx context.Context, name string) *Span {
	if t == nil {
		return nil
	}
	parent := context.Background()
	if values := metadata.ValueFromIncomingContext(ctx, header); len(values) > 0 {
		parent = propagation.TraceContext{}.Extract(parent, propagation.MapCarrier{header: values[0]})
	}
	return t.begin(parent, name, trace.SpanKindServer)
}
