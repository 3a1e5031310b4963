package pods

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/tracing"
	"github.com/vmpool/vmpool/internal/tracing/tracingtest"
)

func (f *fixture) awaitTrace(outcome tracing.Outcome) tracetest.SpanStub {
	f.Helper()
	f.eventually("the trace to end", func() bool { return len(f.spans.Named("start pod")) > 0 })
	starts := f.spans.Named("start pod")
	require.Len(f, starts, 1)
	assert.EqualValues(f, outcome, tracingtest.Attribute(starts[0], tracing.Result))
	return starts[0]
}

func TestAStartIsOneTraceThroughARefusal(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 10, "b": 2})
	f.hosts["a"].Change(refuseWith(hostv1.Refusal_REASON_NO_MEMORY))
	uid := f.lead().create("p")

	start := f.awaitTrace(tracing.Ready)
	assert.Equal(t, uid, tracingtest.Attribute(start, tracing.PodUID))
	assert.Subset(t, f.spans.Steps(start), []string{"place", "describe", "write status", "EnsurePod"})
	assert.Len(t, f.spans.Named("write status"), f.statusWrites())
	var orders []string
	for _, order := range f.spans.Named("EnsurePod") {
		assert.Equal(t, start.SpanContext, order.Parent)
		orders = append(orders, tracingtest.Attribute(order, tracing.Host)+" "+tracingtest.Attribute(order, tracing.Result))
	}
	assert.Equal(t, []string{"a no_memory", "b ok"}, orders)

	f.spans.Reset()
	f.terminate("p")
	f.awaitNothingHeld()
	assert.Empty(t, f.spans.GetSpans(), "the rest of the pod's life is not traced")
}

func TestTheTraceOfAPodThatNeverStartsEndsToo(t *testing.T) {
	for _, test := range []struct {
		name    string
		end     func(*fixture)
		outcome tracing.Outcome
	}{
		{"deleted", func(f *fixture) { f.terminate("p") }, tracing.Withdrawn},
		{"deleted by force", func(f *fixture) { f.forceDelete("p") }, tracing.Withdrawn},
		{"the term ends", func(f *fixture) { f.resign() }, tracing.Interrupted},
	} {
		t.Run(test.name, func(t *testing.T) {
			f := newFixture(t, map[string]int64{"a": 0}).lead()
			f.create("p")
			f.awaitReason("p", reasonNoHost)
			test.end(f)
			f.awaitTrace(test.outcome)
		})
	}
}
