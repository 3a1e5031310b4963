package probe

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/protobuf/types/known/durationpb"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/guest/podclock"
)

var loopback = Target{Address: func() string { return "127.0.0.1" }, Clock: &podclock.Clock{}}

func portOf(listener net.Listener) uint32 { return uint32(listener.Addr().(*net.TCPAddr).Port) }

func get(action *podv1.Action_HTTP) *podv1.Action {
	return &podv1.Action{Kind: &podv1.Action_Http{Http: action}}
}

func TestHTTPAndTCP(t *testing.T) {
	mux := http.NewServeMux()
	mux.Handle("/near", http.RedirectHandler("/missing", http.StatusFound))
	mux.Handle("/far", http.RedirectHandler("http://127.0.0.2:1/", http.StatusFound))
	mux.Handle("/loop", http.RedirectHandler("/loop", http.StatusFound))
	mux.HandleFunc("/ok", func(_ http.ResponseWriter, r *http.Request) {
		assert.Equal(t, []string{"site", "1", probeAgent}, []string{r.Host, r.URL.Query().Get("q"), r.UserAgent()})
	})
	plain, secure := httptest.NewServer(mux), httptest.NewTLSServer(mux)
	defer plain.Close()
	defer secure.Close()
	port, host := portOf(plain.Listener), []*podv1.Action_Header{{Name: "host", Value: "site"}}
	check := func(action *podv1.Action) Result { return loopback.Check(t.Context(), action, time.Minute) }

	assert.Zero(t, check(get(&podv1.Action_HTTP{Port: port, Path: "ok?q=1", Headers: host})))
	assert.Zero(t, check(get(&podv1.Action_HTTP{Port: portOf(secure.Listener), Tls: true, Path: "/ok?q=1", Headers: host})))
	assert.Equal(t, Result{Failed, "HTTP probe failed with statuscode: 404"}, check(get(&podv1.Action_HTTP{Port: port, Path: "/near"})))
	assert.Contains(t, check(get(&podv1.Action_HTTP{Port: port, Path: "/loop"})).Detail, "stopped after 10 redirects")
	far := check(get(&podv1.Action_HTTP{Port: port, Path: "/far"}))
	assert.Equal(t, Passed, far.Verdict)
	assert.Contains(t, far.Detail, "terminated redirects")
	assert.NoError(t, loopback.RunHook(t.Context(), get(&podv1.Action_HTTP{Port: port, Tls: true, Path: "/missing"})))

	tcp := &podv1.Action{Kind: &podv1.Action_Tcp{Tcp: &podv1.Action_TCP{Port: port}}}
	assert.Zero(t, check(tcp))
	tcp.GetTcp().Port = 0
	assert.Equal(t, Failed, check(tcp).Verdict)
	assert.Equal(t, Result{Errored, "why"}, check(&podv1.Action{Kind: &podv1.Action_Invalid{Invalid: "why"}}))
}

func TestGRPCAgainstTheRealLibrary(t *testing.T) {
	serve := func(checker *health.Server) uint32 {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		server := grpc.NewServer()
		if checker != nil {
			grpc_health_v1.RegisterHealthServer(server, checker)
		}
		go func() { _ = server.Serve(listener) }()
		t.Cleanup(server.Stop)
		return portOf(listener)
	}
	check := func(port uint32, service string) Result {
		return loopback.Check(t.Context(), &podv1.Action{Kind: &podv1.Action_Grpc{Grpc: &podv1.Action_GRPC{Port: port, Service: service}}}, time.Minute)
	}
	checker := health.NewServer()
	checker.SetServingStatus("down", grpc_health_v1.HealthCheckResponse_NOT_SERVING)
	port := serve(checker)
	assert.Zero(t, check(port, ""))
	assert.Equal(t, Result{Failed, `service unhealthy (responded with "NOT_SERVING")`}, check(port, "down"))
	assert.Contains(t, check(port, "other").Detail, "unknown service")
	assert.Contains(t, check(serve(nil), "").Detail, "does not implement the grpc health protocol")
}

func TestWatchTimingAndThresholds(t *testing.T) {
	for _, c := range []struct {
		kind    Kind
		delay   time.Duration
		results string // pass, fail, error, timeout, late timeout
		want    []string
	}{
		{Liveness, 0, "fpfeft", []string{"1m1s false"}},
		{Liveness, 3 * time.Second, "fff", []string{"23s false"}},
		{Liveness, 0, "fflp", nil},
		{Liveness, 0, "llllll", []string{"1m2s false"}},
		{Readiness, 0, "fppfffpp", []string{"11s true", "41s false", "1m1s true"}},
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			began, results := time.Now(), c.results
			exec := func([]string) (func(context.Context) (int32, string, error), error) {
				if results == "" {
					cancel()
					return nil, ctx.Err()
				}
				result := results[0]
				if results = results[1:]; result == 'e' {
					return nil, errors.New("no such command")
				}
				return func(ctx context.Context) (int32, string, error) {
					switch result {
					case 't':
						<-ctx.Done()
					case 'l':
						time.Sleep(2 * time.Second)
					}
					return int32(result - 'p'), "", ctx.Err()
				}, nil
			}
			var got []string
			Watch{Target: Target{Exec: exec, Clock: &podclock.Clock{}}, Kind: c.kind, StartedAt: began, Warn: func(string, string) {}, Probe: &podv1.Probe{
				Action: &podv1.Action{Kind: &podv1.Action_Exec_{Exec: &podv1.Action_Exec{}}}, InitialDelay: durationpb.New(c.delay), SuccessThreshold: 2,
			}}.Run(ctx, func(healthy bool) bool {
				got = append(got, fmt.Sprint(time.Since(began), healthy))
				return true
			})
			assert.Equal(t, c.want, got)
		})
	}
}
