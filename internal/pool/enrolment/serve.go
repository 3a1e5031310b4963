package enrolment

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"path"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"

	enrolmentv1 "github.com/vmpool/vmpool/api/enrolment/v1"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/pki"
)

// DefaultCertificateLifetime is how long a host's certificate lasts unless Config says otherwise.
const DefaultCertificateLifetime = 7 * 24 * time.Hour

// Anyone who reaches the port may call, so every call and connection is bounded.
const (
	maxRequestBytes = 16 << 10
	maxStreams      = 4
	callTimeout     = 15 * time.Second
)

// Hosts is the part of the VMHost client that enrolment uses.
type Hosts interface {
	Get(ctx context.Context, name string, options metav1.GetOptions) (*v1alpha1.VMHost, error)
	Create(ctx context.Context, host *v1alpha1.VMHost, options metav1.CreateOptions) (*v1alpha1.VMHost, error)
	Patch(ctx context.Context, name string, kind types.PatchType, patch []byte, options metav1.PatchOptions, subresources ...string) (*v1alpha1.VMHost, error)
}

// Config is what Serve needs.
type Config struct {
	Keys  *Keys
	Hosts Hosts
	// Seeds returns some live gossip members, this replica among them, as address:port.
	Seeds func() []string
	// NodeAddresses returns a cluster node's addresses, and none for a node that does not exist.
	NodeAddresses func(name string) []netip.Addr
	// CertificateLifetime is that of hosts' certificates. Zero means the default.
	CertificateLifetime time.Duration
	// TokenLifetime is how often the pool's own join token is replaced. Zero means never.
	TokenLifetime time.Duration
	Recorder      record.EventRecorder
	Logger        *slog.Logger
	Registerer    prometheus.Registerer
}

// Serve admits hosts and keeps the join Secret until ctx ends. Every replica runs it, leader or not.
func Serve(ctx context.Context, listener net.Listener, config Config) error {
	config.CertificateLifetime = cmp.Or(config.CertificateLifetime, DefaultCertificateLifetime)
	config.Logger = cmp.Or(config.Logger, slog.Default())
	calls := promauto.With(config.Registerer).NewCounterVec(prometheus.CounterOpts{
		Name: "vmpool_enrolment_calls_total",
		Help: "Join and Renew calls from hosts, by gRPC result code.",
	}, []string{"call", "code"})

	server := grpc.NewServer(
		grpc.Creds(credentials.NewTLS(pki.ServerConfig(config.Keys.controller, nil))),
		grpc.MaxRecvMsgSize(maxRequestBytes),
		grpc.MaxConcurrentStreams(maxStreams),
		grpc.ConnectionTimeout(callTimeout),
		grpc.KeepaliveParams(keepalive.ServerParameters{MaxConnectionAge: callTimeout, MaxConnectionAgeGrace: callTimeout}),
		grpc.UnaryInterceptor(func(ctx context.Context, request any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
			ctx, cancel := context.WithTimeout(ctx, callTimeout)
			defer cancel()
			response, err := handle(ctx, request)
			calls.WithLabelValues(path.Base(info.FullMethod), status.Code(err).String()).Inc()
			return response, err
		}),
	)
	secret := newJoinSecret(config)
	enrolmentv1.RegisterEnrolmentServer(server, &service{Config: config, secret: secret})

	var background sync.WaitGroup
	defer background.Wait()
	running, stop := context.WithCancel(ctx)
	defer stop()
	background.Go(func() { secret.run(running) })
	context.AfterFunc(running, server.Stop)
	if err := server.Serve(listener); ctx.Err() == nil {
		return fmt.Errorf("serve enrolment: %w", err)
	}
	return nil
}
