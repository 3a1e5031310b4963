package host

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/tracing"
	"github.com/vmpool/vmpool/internal/tracing/tracingtest"
)

func (f *fixture) onlyStart() tracetest.SpanStub {
	f.t.Helper()
	starts := f.spans.Named("start on host")
	require.Len(f.t, starts, 1)
	return starts[0]
}

func TestAStartContinuesTheLeadersTraceUntilThePodIsReady(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		leader := tracingtest.NewRecorder()
		ctx, call := leader.Begin("start pod").Call(t.Context(), "EnsurePod")
		_, err := f.host.EnsurePod(tracingtest.Received(ctx), &hostv1.EnsurePodRequest{Order: f.nextOrder(), Generation: 1, Pod: testPod(1)})
		require.NoError(t, err)
		call.End(nil)
		f.settle()

		start := f.onlyStart()
		assert.Equal(t, leader.Named("EnsurePod")[0].SpanContext.WithRemote(true), start.Parent)
		assert.Equal(t, "uid-1", tracingtest.Attribute(start, tracing.PodUID))
		assert.EqualValues(t, tracing.Ready, tracingtest.Attribute(start, tracing.Result))
		assert.Subset(t, f.spans.Steps(start), []string{"admit", "pull image", "plug network", "start VM", "connect guest", "prepare guest", "attach image", "sync guest"})

		f.spans.Reset()
		f.ensure(stopping(testPod(1), time.Second))
		f.restart()
		assert.Empty(t, f.spans.GetSpans(), "the rest of the pod's life is not traced")
	})
}

func TestARefusalIsAFailedStart(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		pod := testPod(1)
		pod.Machine.Charge.MemoryBytes = 2 << 30
		f.refused(f.send(f.nextOrder(), 1, pod), hostv1.Refusal_REASON_NO_MEMORY)
		assert.Equal(t, codes.Error, f.onlyStart().Status.Code)
		assert.Equal(t, []string{"admit"}, f.spans.Steps(f.onlyStart()))
	})
}

func TestAStartThatIsCutShortSaysHowAndHoldsNoSecret(t *testing.T) {
	for outcome, cutShort := range map[tracing.Outcome]func(*fixture){
		tracing.Withdrawn:   func(f *fixture) { f.remove("uid-1") },
		tracing.Interrupted: (*fixture).restart,
	} {
		withHost(t, func(t *testing.T, f *fixture) {
			f.change(func() { f.pullError = errors.New("GET https://registry.test/blob?signature=hush") })
			pod := testPod(1)
			pod.Containers[0].Env = []*podv1.EnvVar{{Name: "PASSWORD", Value: []byte("hush")}}
			f.ensure(pod)
			assert.Empty(t, f.spans.Named("start on host"))

			cutShort(f)
			assert.EqualValues(t, outcome, tracingtest.Attribute(f.onlyStart(), tracing.Result))
			assert.Equal(t, codes.Error, f.spans.Named("pull image")[0].Status.Code)
			assert.NotContains(t, fmt.Sprint(f.spans.GetSpans()), "hush")
		})
	}
}
