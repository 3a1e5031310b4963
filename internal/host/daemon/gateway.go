package daemon

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"sync"

	"github.com/prometheus/client_golang/prometheus"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/host/config"
	"github.com/vmpool/vmpool/internal/host/gateway"
	"github.com/vmpool/vmpool/internal/network"
)

// RunGateway keeps the node a member of the pool's overlay until ctx ends.
func RunGateway(ctx context.Context, settings *config.Settings, credentialsDir string, logger *slog.Logger) error {
	if settings.NodeName == "" || len(settings.Controllers) == 0 || !settings.Address.IsValid() {
		return errors.New("a gateway needs node-name, address and controllers")
	}
	metrics, ready := prometheus.NewRegistry(), &readiness{reason: errors.New("no routes from the leader yet")}
	// A node has a gateway for each pool, so they cannot share a default port.
	if settings.Flags().Changed("metrics-port") {
		listener, err := net.Listen("tcp", netip.AddrPortFrom(settings.Address, settings.MetricsPort).String())
		if err != nil {
			return fmt.Errorf("serve metrics: %w", err)
		}
		defer serveHealth(listener, ready, metrics, logger)()
	}
	fabric, err := network.Open(network.Config{
		Address: settings.Address, StateDir: settings.StateDir, GatewayOnly: true, Logger: logger, Registerer: metrics,
	})
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(ctx)
	var repairs sync.WaitGroup
	defer repairs.Wait()
	defer stop()
	repairs.Go(func() { fabric.Run(ctx) })
	return gateway.Follow(ctx, gateway.Config{
		Pool: settings.Pool, NodeName: settings.NodeName, Address: settings.Address,
		Controllers: settings.Controllers, CredentialsDir: credentialsDir, Logger: logger,
	}, func(routes *hostv1.Routes) error {
		err := fabric.SetRoutes(routes)
		ready.set(err)
		return err
	})
}
