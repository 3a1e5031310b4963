// Package gateways is the controller's side of the gateways: their certificate, their membership
// of the overlay, and the routes that they follow.
package gateways

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"slices"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/vmpool/vmpool/api"
	gatewayv1 "github.com/vmpool/vmpool/api/gateway/v1"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/pki"
	"github.com/vmpool/vmpool/internal/pool/clusternet"
)

// Config is what the server needs on every replica.
type Config struct {
	Pool      string
	Namespace string
	Kube      kubernetes.Interface
	Authority *pki.Authority
	// Node looks a cluster node up in a cache.
	Node       func(name string) (*corev1.Node, bool)
	Registerer prometheus.Registerer
}

// Routes returns the pool's routes, which may be nil, and a channel that is closed when they change.
type Routes func() (*hostv1.Routes, <-chan struct{})

type term struct {
	ctx    context.Context
	epoch  uint64
	routes Routes
}

// Server listens on every replica, and answers while this one leads.
type Server struct {
	gatewayv1.UnimplementedGatewayServer
	config    Config
	term      atomic.Pointer[term]
	connected prometheus.Gauge
}

// NewServer returns a server to Serve.
func NewServer(config Config) *Server {
	return &Server{config: config, connected: promauto.With(config.Registerer).NewGauge(prometheus.GaugeOpts{
		Name: "vmpool_gateways_connected", Help: "Gateways that follow this replica's routes.",
	})}
}

// Serve answers gateways until ctx ends.
func (s *Server) Serve(ctx context.Context, listener net.Listener) error {
	authority, pool := s.config.Authority, s.config.Pool
	server := grpc.NewServer(
		grpc.Creds(credentials.NewTLS(pki.ServerConfig(authority.Own(pki.Controller(pool)), pki.Is(authority.Certificate(), pki.Gateway(pool))))),
		grpc.MaxRecvMsgSize(4<<10),
		grpc.MaxConcurrentStreams(2),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: time.Minute}),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 5 * time.Second}),
	)
	gatewayv1.RegisterGatewayServer(server, s)
	defer context.AfterFunc(ctx, server.Stop)()
	if err := server.Serve(listener); ctx.Err() == nil {
		return fmt.Errorf("serve gateways: %w", err)
	}
	return nil
}

// Lead sends gateways these routes until the term ends.
func (s *Server) Lead(ctx context.Context, epoch uint64, routes Routes) {
	s.term.Store(&term{ctx, epoch, routes})
}

// WatchRoutes implements the Gateway service.
func (s *Server) WatchRoutes(request *gatewayv1.WatchRoutesRequest, stream grpc.ServerStreamingServer[gatewayv1.WatchRoutesResponse]) error {
	notLeading := status.Error(codes.Unavailable, "this replica is not the leader")
	current := s.term.Load()
	if current == nil || current.ctx.Err() != nil {
		return notLeading
	}
	s.connected.Inc()
	defer s.connected.Dec()
	name, address := request.GetNodeName(), request.GetAddress()
	for {
		routes, replaced := current.routes()
		// Each round, because the label goes when its node is re-created.
		if err := s.admit(current.ctx, name, address); err != nil {
			return err
		}
		// The routes list the node only once its label has come back through the cache.
		if slices.ContainsFunc(routes.GetPeers(), func(peer *hostv1.Routes_Peer) bool { return peer.GetAddress() == address }) {
			if err := stream.Send(&gatewayv1.WatchRoutesResponse{Epoch: current.epoch, Routes: routes}); err != nil {
				return err
			}
		}
		select {
		case <-replaced:
		case <-current.ctx.Done():
			return notLeading
		case <-stream.Context().Done():
			return stream.Context().Err()
		}
	}
}

// admit labels a node as a gateway. The label outlasts the gateway's process, as its routes do.
func (s *Server) admit(ctx context.Context, name, address string) error {
	node, ok := s.config.Node(name)
	if !ok {
		return status.Errorf(codes.NotFound, "the cluster has no node %q", name)
	}
	if addresses := clusternet.NodeAddresses(node); len(addresses) == 0 || addresses[0].String() != address {
		return status.Errorf(codes.FailedPrecondition, "%s is not the first of node %s's internal IPv4 addresses, %v", address, name, addresses)
	}
	label := api.LabelGateway(s.config.Pool)
	if _, labelled := node.Labels[label]; !labelled {
		patch, err := json.Marshal(metav1.PartialObjectMetadata{ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{label: "true"}}})
		if err == nil {
			_, err = s.config.Kube.CoreV1().Nodes().Patch(ctx, name, types.MergePatchType, patch, metav1.PatchOptions{})
		}
		if err != nil {
			return status.Errorf(codes.Internal, "label node %s: %v", name, err)
		}
	}
	return nil
}
