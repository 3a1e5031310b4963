package tracing_test

import (
	"errors"
	"log/slog"
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/codes"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"google.golang.org/grpc/metadata"

	"github.com/vmpool/vmpool/internal/tracing"
	"github.com/vmpool/vmpool/internal/tracing/tracingtest"
)

func open(t *testing.T, service string, endpoint tracing.Endpoint, ratio float64) (tracer *tracing.Tracer, stop func()) {
	tracer, stop, err := tracing.Open(tracing.Settings{Endpoint: endpoint, SampleRatio: ratio}, tracing.Process{Service: service}, slog.New(slog.DiscardHandler))
	require.NoError(t, err)
	return tracer, stop
}

func listen(t *testing.T) net.Listener {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

func TestTracingThatIsOffAllocatesNothing(t *testing.T) {
	tracer, stop := open(t, "leader", "", 1)
	defer stop()
	ctx := t.Context()
	assert.Zero(t, testing.AllocsPerRun(10, func() {
		start := tracer.Begin("start").WithPod("ns", "name", "uid")
		start.Step("step").With(tracing.Host, "a").End(nil)
		calling, call := start.Call(ctx, "call")
		tracer.Continue(calling, "serve").End(nil)
		call.End(nil)
		start.Finish(tracing.Ready)
	}))
}

func TestTheHostKeepsToTheLeadersSampling(t *testing.T) {
	for _, test := range []struct {
		name                   string
		leaderOff              bool
		leaderRatio, hostRatio float64
		want                   []string
	}{
		{name: "the leader samples", leaderRatio: 1, want: []string{"leader call", "leader start", "host serve"}},
		{name: "the leader does not", hostRatio: 1},
		{name: "only the host traces", leaderOff: true, hostRatio: 1, want: []string{"host serve"}},
		{name: "only the host traces, and does not sample", leaderOff: true},
	} {
		t.Run(test.name, func(t *testing.T) {
			collector := tracingtest.Collect(t, listen(t))
			leader, stopLeader := open(t, "leader", collector.Endpoint, test.leaderRatio)
			host, stopHost := open(t, "host", collector.Endpoint, test.hostRatio)
			if test.leaderOff {
				leader = nil
			}
			start := leader.Begin("start")
			ctx, call := start.Call(t.Context(), "call")
			host.Continue(tracingtest.Received(ctx), "serve").End(nil)
			call.End(nil)
			start.End(nil)
			stopLeader()
			stopHost()

			var got []string
			for _, span := range collector.Spans() {
				got = append(got, span.Attributes["service.name"]+" "+span.Name)
				assert.Equal(t, collector.Spans()[0].TraceID, span.TraceID)
			}
			assert.Equal(t, test.want, got)
		})
	}
}

func TestACollectorThatNeverAnswersHoldsNothingUp(t *testing.T) {
	tracer, stop := open(t, "leader", tracing.Endpoint("http://"+listen(t).Addr().String()), 1)
	defer stop()
	// Were a span to wait for room in the queue, these would outlast the test's timeout.
	for range 100_000 {
		tracer.Begin("start").End(nil)
	}
}

func TestAMalformedParentBeginsATrace(t *testing.T) {
	spans := tracingtest.NewRecorder()
	spans.Continue(metadata.NewIncomingContext(t.Context(), metadata.Pairs("traceparent", "00-zz")), "serve").End(nil)
	assert.False(t, spans.Named("serve")[0].Parent.IsValid())
}

func TestStepsAreBoundedAndEndWithTheirSpan(t *testing.T) {
	spans := tracingtest.NewRecorder()
	retrying := spans.Begin("retrying")
	for range 1000 {
		retrying.Step("retry").End(errors.New("hush"))
	}
	require.Len(t, spans.Named("retry"), 100)
	assert.Equal(t, sdktrace.Status{Code: codes.Error}, spans.Named("retry")[0].Status)

	done := spans.Begin("done")
	done.Finish(tracing.Ready)
	done.Finish(tracing.Interrupted)
	assert.Nil(t, done.Step("late"))
	require.Len(t, spans.Named("done"), 1)
	assert.EqualValues(t, tracing.Ready, tracingtest.Attribute(spans.Named("done")[0], tracing.Result))
}

func TestSettings(t *testing.T) {
	for text, want := range map[string]tracing.Endpoint{"": "", "http://otel:4317/": "http://otel:4317", "https://[::1]:443": "https://[::1]:443"} {
		endpoint, err := tracing.ParseEndpoint(text)
		assert.NoError(t, err)
		assert.Equal(t, want, endpoint)
	}
	for _, text := range []string{"otel:4317", "192.0.2.1:4317", "grpc://otel:4317", "http://otel", "http://:4317", "http://otel:0", "http://otel:70000", "http://otel:4318/v1/traces", "http://otel:4317?a"} {
		_, err := tracing.ParseEndpoint(text)
		assert.ErrorContains(t, err, "http://HOST:PORT", text)
	}
	_, err := tracing.ParseEndpoint("https://me:hush@otel:4317")
	assert.ErrorContains(t, err, "OTEL_EXPORTER_OTLP_HEADERS")
	for _, text := range []string{"", "-0.1", "1.5", "NaN", "10%"} {
		_, err := tracing.ParseSampleRatio(text)
		assert.ErrorContains(t, err, "from 0 to 1", text)
	}
}
