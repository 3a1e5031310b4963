// Package server answers the kubelet API for a pool: logs, exec, attach, port forwarding, the
// pod list and usage. Every request is authenticated and authorized with the API server.
package server

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	vkapi "github.com/virtual-kubelet/virtual-kubelet/node/api"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// Backend reaches the pool's pods. The pods that it returns are not changed.
type Backend interface {
	Pod(namespace, name string) (*corev1.Pod, bool)
	Pods() []*corev1.Pod
	ReadLog(context.Context, *corev1.Pod, *hostv1.ReadLogRequest, io.Writer) error
	// OpenStream returns a stream that ends when the context does.
	OpenStream(context.Context, *corev1.Pod, *podv1.StreamTarget) (Stream, error)
	// Usage returns the answers of the hosts that gave one, by host name.
	Usage(context.Context) map[string]*hostv1.ReadUsageResponse
}

// Stream is an open exec, attach or forwarded port. One Send and one Recv may run at a time.
type Stream interface {
	Send(*podv1.StreamInput) error
	Recv() (*podv1.StreamOutput, error)
}

// Config is what a Server needs.
type Config struct {
	Client   kubernetes.Interface
	NodeName string
	// ClientCAFile holds the CAs of client certificates. Empty means the cluster's own.
	ClientCAFile   string
	GetCertificate func(*tls.ClientHelloInfo) (*tls.Certificate, error)
	Backend        Backend
	Logger         *slog.Logger
	Registerer     prometheus.Registerer
}

// Server is the kubelet API of one pool.
type Server struct {
	config   Config
	guard    *guard
	usage    *usageReader
	requests *prometheus.CounterVec
	inFlight *prometheus.GaugeVec
}

// New checks the configuration and returns a Server that does nothing until Serve.
func New(config Config) (*Server, error) {
	config.Logger = cmp.Or(config.Logger, slog.Default())
	guard, err := newGuard(config)
	if err != nil {
		return nil, err
	}
	s := &Server{
		config: config,
		guard:  guard,
		usage:  newUsageReader(config.Backend, config.NodeName),
		requests: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "vmpool_kubelet_requests_total",
			Help: "Requests to the kubelet API, by route and by whether they were let in.",
		}, []string{"route", "access"}),
		inFlight: prometheus.NewGaugeVec(prometheus.GaugeOpts{
			Name: "vmpool_kubelet_requests_in_flight",
			Help: "Requests and streams that the kubelet API is serving now.",
		}, []string{"route"}),
	}
	if config.Registerer != nil {
		if err := errors.Join(config.Registerer.Register(s.requests), config.Registerer.Register(s.inFlight)); err != nil {
			return nil, fmt.Errorf("register the kubelet API's metrics: %w", err)
		}
	}
	return s, nil
}

// Serve answers over TLS until ctx ends, which also ends every open stream.
func (s *Server) Serve(ctx context.Context, listener net.Listener) error {
	s.guard.clientCAs.start(ctx)
	server := &http.Server{
		Handler: s.routes(),
		TLSConfig: &tls.Config{
			MinVersion:     tls.VersionTLS12,
			GetCertificate: s.config.GetCertificate,
			// The guard verifies a certificate, so that a bad one gets 401 and the CAs may change.
			ClientAuth: tls.RequestClientCert,
		},
		ReadHeaderTimeout: 30 * time.Second,
		IdleTimeout:       90 * time.Second,
		BaseContext:       func(net.Listener) context.Context { return ctx },
		ErrorLog:          slog.NewLogLogger(s.config.Logger.Handler(), slog.LevelDebug),
	}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.ServeTLS(listener, "", ""); !errors.Is(err, http.ErrServerClosed) {
		return fmt.Errorf("serve the kubelet API: %w", err)
	}
	return nil
}

// permission lists the subresources of the Node, any of which grants a route.
type permission struct {
	verb         string
	subresources []string
}

func (s *Server) routes() http.Handler {
	mux := http.NewServeMux()
	handle := func(route string, needs permission, handler http.HandlerFunc, patterns ...string) {
		for _, pattern := range patterns {
			mux.Handle(pattern, s.guarded(route, needs, handler))
		}
	}
	get := func(subresources ...string) permission { return permission{"get", subresources} }
	pods := func(keep func(*corev1.Pod) bool) http.HandlerFunc {
		return vkapi.HandleRunningPods(func(context.Context) ([]*corev1.Pod, error) {
			return slices.DeleteFunc(slices.Clone(s.config.Backend.Pods()), func(pod *corev1.Pod) bool { return !keep(pod) }), nil
		})
	}
	handle("logs", get("proxy"), s.serveLogs, "GET /containerLogs/{namespace}/{pod}/{container}")
	handle("pods", get("pods", "proxy"), pods(func(*corev1.Pod) bool { return true }), "GET /pods", "GET /pods/{$}")
	handle("pods", get("pods", "proxy"), pods(func(pod *corev1.Pod) bool { return pod.Status.Phase == corev1.PodRunning }),
		"GET /runningpods", "GET /runningpods/{$}")
	handle("stats", get("stats"), s.serveSummary, "GET /stats/summary", "GET /stats/summary/{$}")
	handle("metrics", get("metrics"), vkapi.HandlePodMetricsResource(s.usage.metrics), "GET /metrics/resource", "GET /metrics/resource/{$}")
	handle("healthz", get("healthz", "proxy"), func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "ok") }, "GET /healthz")
	handle("unknown", get("proxy"), http.NotFound, "/")

	// A WebSocket opens with GET, but the right to read must not be enough to run commands.
	create := permission{"create", []string{"proxy"}}
	for _, method := range []string{http.MethodGet, http.MethodPost} {
		for _, pod := range []string{"/{namespace}/{pod}", "/{namespace}/{pod}/{uid}"} {
			handle("exec", create, s.serveExec, method+" /exec"+pod+"/{container}")
			handle("attach", create, s.serveAttach, method+" /attach"+pod+"/{container}")
			handle("portforward", create, s.servePortForward, method+" /portForward"+pod)
		}
	}
	return mux
}

func (s *Server) guarded(route string, needs permission, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if denial := s.guard.admit(r, needs); denial != nil {
			s.requests.WithLabelValues(route, denial.access).Inc()
			http.Error(w, denial.message, denial.code)
			return
		}
		s.requests.WithLabelValues(route, "allowed").Inc()
		s.inFlight.WithLabelValues(route).Inc()
		defer s.inFlight.WithLabelValues(route).Dec()
		next.ServeHTTP(w, r)
	})
}

// findPod returns the pod that the path names, or answers the request and returns nil.
func (s *Server) findPod(w http.ResponseWriter, r *http.Request) *corev1.Pod {
	name, uid, container := r.PathValue("pod"), r.PathValue("uid"), r.PathValue("container")
	pod, found := s.config.Backend.Pod(r.PathValue("namespace"), name)
	if !found || uid != "" && uid != string(pod.UID) {
		http.Error(w, fmt.Sprintf("pod %q does not exist", name), http.StatusNotFound)
		return nil
	}
	if container != "" && !slices.Contains(containerNames(pod), container) {
		http.Error(w, fmt.Sprintf("container %q not found in pod %q", container, name), http.StatusNotFound)
		return nil
	}
	return pod
}

func containerNames(pod *corev1.Pod) []string {
	var names []string
	for _, container := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		names = append(names, container.Name)
	}
	for _, container := range pod.Spec.EphemeralContainers {
		names = append(names, container.Name)
	}
	return names
}
