package tracingtest

import (
	"context"
	"encoding/hex"
	"net"
	"slices"
	"sync"
	"testing"

	collectorv1 "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	commonv1 "go.opentelemetry.io/proto/otlp/common/v1"
	"google.golang.org/grpc"

	"github.com/vmpool/vmpool/internal/tracing"
)

// Collector receives OTLP over gRPC.
type Collector struct {
	collectorv1.UnimplementedTraceServiceServer
	Endpoint tracing.Endpoint

	mu    sync.Mutex
	spans []Collected
}

// Collected is a span as it has arrived. Its attributes include those of its process.
type Collected struct {
	Name, TraceID, ID, ParentID string
	Attributes                  map[string]string
}

// Collect serves on the listener until the test ends.
func Collect(t *testing.T, listener net.Listener) *Collector {
	collector := &Collector{Endpoint: tracing.Endpoint("http://" + listener.Addr().String())}
	server := grpc.NewServer()
	collectorv1.RegisterTraceServiceServer(server, collector)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	return collector
}

// Export implements collectorv1.TraceServiceServer.
func (c *Collector) Export(_ context.Context, request *collectorv1.ExportTraceServiceRequest) (*collectorv1.ExportTraceServiceResponse, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, process := range request.ResourceSpans {
		for _, scope := range process.ScopeSpans {
			for _, span := range scope.Spans {
				c.spans = append(c.spans, Collected{
					Name: span.Name, TraceID: hex.EncodeToString(span.TraceId), ID: hex.EncodeToString(span.SpanId), ParentID: hex.EncodeToString(span.ParentSpanId),
					Attributes: texts(slices.Concat(process.Resource.Attributes, span.Attributes)),
				})
			}
		}
	}
	return &collectorv1.ExportTraceServiceResponse{}, nil
}

func texts(attributes []*commonv1.KeyValue) map[string]string {
	values := map[string]string{}
	for _, attribute := range attributes {
		values[attribute.Key] = attribute.Value.GetStringValue()
	}
	return values
}

// Spans returns all that have arrived.
func (c *Collector) Spans() []Collected {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.spans)
}
