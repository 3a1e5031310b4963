//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"net"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/internal/tracing"
	"github.com/vmpool/vmpool/internal/tracing/tracingtest"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

// addHostSettings restarts a host's hostd with more lines in its file, and undoes that after the test.
func addHostSettings(e *harness.Env, host, lines string) {
	file, err := e.Path(e.T.Context(), host, "/etc/vmpool/hostd.yaml")
	require.NoError(e.T, err)
	original, err := os.ReadFile(file)
	require.NoError(e.T, err)
	restartWith := func(settings string) {
		require.NoError(e.T, os.WriteFile(file, []byte(settings), 0o600))
		require.NoError(e.T, e.RestartHost(context.Background(), host))
	}
	e.T.Cleanup(func() { restartWith(string(original)) })
	restartWith(string(original) + lines)
}

func TestAPodsStartIsOneTraceAcrossLeaderAndHost(t *testing.T) {
	e := harness.Plain(t)
	var listener net.Listener
	require.NoError(t, e.InNetwork(t.Context(), devcluster.ControlPlane, func() (err error) {
		listener, err = net.Listen("tcp", devcluster.OutOfBandAddress+":0")
		return err
	}))
	collector := tracingtest.Collect(t, listener)
	const pprofAddress = "127.0.0.1:6060"
	for _, host := range e.Hosts(harness.SecondPool, 1) {
		addHostSettings(e, host, fmt.Sprintf("trace-endpoint: %s\npprof-address: %s\n", collector.Endpoint, pprofAddress))
	}
	t.Cleanup(func() { require.NoError(t, e.SetControllerArgs(context.Background(), harness.SecondPool)) })
	require.NoError(t, e.SetControllerArgs(t.Context(), harness.SecondPool, "--trace-endpoint="+string(collector.Endpoint), "--pprof-address="+pprofAddress))

	pod := e.Start(harness.OnPool(harness.Pod("traced", harness.Idle), harness.SecondPool))
	var starts []tracingtest.Collected
	e.Eventually("the leader's and the host's span of the start", func() error {
		starts = slices.DeleteFunc(collector.Spans(), func(span tracingtest.Collected) bool {
			return span.Attributes[string(tracing.PodUID)] != string(pod.UID) || span.Attributes[string(tracing.Result)] != string(tracing.Ready)
		})
		if len(starts) != 2 {
			return fmt.Errorf("the collector has %v", collector.Spans())
		}
		return nil
	})
	assert.Equal(t, starts[0].TraceID, starts[1].TraceID)

	names := map[string]string{}
	trace := slices.DeleteFunc(collector.Spans(), func(span tracingtest.Collected) bool { return span.TraceID != starts[0].TraceID })
	for _, span := range trace {
		names[span.ID] = span.Name
	}
	var edges []string
	for _, span := range trace {
		edges = append(edges, fmt.Sprintf("%s: %s > %s", span.Attributes["service.name"], names[span.ParentID], span.Name))
	}
	assert.Subset(t, edges, []string{
		"vmpool-controller: start pod > place",
		"vmpool-controller: start pod > write status",
		"vmpool-controller: start pod > EnsurePod",
		"vmpool-hostd: EnsurePod > start on host",
		"vmpool-hostd: start on host > admit",
		"vmpool-hostd: start on host > pull image",
		"vmpool-hostd: start on host > plug network",
		"vmpool-hostd: start on host > start VM",
		"vmpool-hostd: start on host > connect guest",
		"vmpool-hostd: start on host > sync guest",
	})

	leader, err := e.Leader(t.Context(), harness.SecondPool)
	require.NoError(t, err)
	for _, machine := range []string{leader.Name, harness.HostOf(pod)} {
		profile, err := e.Get(t.Context(), machine, "http://"+pprofAddress+"/debug/pprof/goroutine?debug=1")
		require.NoError(t, err)
		assert.Contains(t, profile, "goroutine profile", machine)
	}
}
