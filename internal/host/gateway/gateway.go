// Package gateway follows a pool's routes for a node that runs no VMs.
package gateway

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"

	gatewayv1 "github.com/vmpool/vmpool/api/gateway/v1"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/api/strict"
	"github.com/vmpool/vmpool/internal/network"
	"github.com/vmpool/vmpool/internal/pki"
)

const (
	shortestRetry = 100 * time.Millisecond
	longestRetry  = 2 * time.Second
	// quietRetries are not logged: behind a Service, some tries reach a standby.
	quietRetries   = 8
	maxRoutesBytes = 64 << 20
)

// Config says who the gateway is and whom it follows.
type Config struct {
	Pool, NodeName string
	Address        netip.Addr
	// Controllers are host:port of the gateway service, or of a Service before it.
	Controllers []string
	// CredentialsDir holds ca.crt, tls.crt and tls.key. They are read anew for each connection.
	CredentialsDir string
	Logger         *slog.Logger
}

type follower struct {
	Config
	apply    func(*hostv1.Routes) error
	epoch    uint64
	failures int
}

// Follow applies each version of the routes until ctx ends, or the machine cannot take them at all.
func Follow(ctx context.Context, config Config, apply func(*hostv1.Routes) error) error {
	f := &follower{Config: config, apply: apply}
	for turn := rand.IntN(len(f.Controllers)); ; turn++ {
		controller := f.Controllers[turn%len(f.Controllers)]
		err := f.watch(ctx, controller)
		if errors.Is(err, network.ErrOverlap) {
			return err
		}
		if f.failures++; f.failures%quietRetries == 0 {
			f.Logger.Warn("Not following the leader; the routes stay as they are", "controller", controller, "err", err)
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(rand.N(min(time.Duration(f.failures)*shortestRetry, longestRetry))):
		}
	}
}

func (f *follower) watch(ctx context.Context, controller string) error {
	config, err := f.tls()
	if err != nil {
		return fmt.Errorf("read the gateway's credentials: %w", err)
	}
	conn, err := grpc.NewClient("passthrough:///"+controller,
		grpc.WithTransportCredentials(credentials.NewTLS(config)),
		grpc.WithNoProxy(),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: backoff.DefaultConfig, MinConnectTimeout: 5 * time.Second}),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 10 * time.Second, Timeout: 5 * time.Second}),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxRoutesBytes)))
	if err != nil {
		return err
	}
	defer conn.Close()
	stream, err := gatewayv1.NewGatewayClient(conn).WatchRoutes(ctx, &gatewayv1.WatchRoutesRequest{NodeName: f.NodeName, Address: f.Address.String()})
	if err != nil {
		return err
	}
	for {
		update, err := stream.Recv()
		if err != nil {
			return err
		}
		if update.GetEpoch() < f.epoch {
			return fmt.Errorf("the controller leads epoch %d, but %d has begun", update.GetEpoch(), f.epoch)
		}
		if err := strict.Check(update); err != nil {
			return fmt.Errorf("this gateway is too old for the routes: %w", err)
		}
		if err := f.apply(update.GetRoutes()); err != nil {
			return err
		}
		if update.GetEpoch() > f.epoch {
			f.Logger.Info("Following the leader", "epoch", update.GetEpoch(), "range", update.GetRoutes().GetPodRange())
		}
		f.epoch, f.failures = update.GetEpoch(), 0
	}
}

func (f *follower) tls() (*tls.Config, error) {
	file := func(name string) string { return filepath.Join(f.CredentialsDir, name) }
	own, err := tls.LoadX509KeyPair(file("tls.crt"), file("tls.key"))
	if err != nil {
		return nil, err
	}
	caPEM, err := os.ReadFile(file("ca.crt"))
	if err != nil {
		return nil, err
	}
	ca, err := pki.ParseCertificate(caPEM)
	if err != nil {
		return nil, err
	}
	return pki.ClientConfig(func() (*tls.Certificate, error) { return &own, nil }, pki.Is(ca, pki.Controller(f.Pool))), nil
}
