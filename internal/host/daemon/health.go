package daemon

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
)

// readiness is why the host should get no pods, or nil.
type readiness struct {
	mu     sync.Mutex
	reason error
}

func (r *readiness) set(reason error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.reason = reason
}

func (r *readiness) get() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.reason
}

func (r *readiness) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	if reason := r.get(); reason != nil {
		http.Error(w, reason.Error(), http.StatusServiceUnavailable)
		return
	}
	fmt.Fprintln(w, "ok")
}

// serveHealth answers /healthz, /readyz and /metrics until stop is called.
func serveHealth(listener net.Listener, ready *readiness, metrics prometheus.Gatherer, logger *slog.Logger) (stop func()) {
	mux := http.NewServeMux()
	mux.Handle("GET /healthz", &readiness{})
	mux.Handle("GET /readyz", ready)
	mux.Handle("GET /metrics", promhttp.HandlerFor(metrics, promhttp.HandlerOpts{MaxRequestsInFlight: 4}))
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second, WriteTimeout: time.Minute, IdleTimeout: 5 * time.Minute}
	go func() {
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			logger.Error("cannot serve health and metrics", "error", err)
		}
	}()
	return func() { _ = server.Close() }
}
