package main

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/keepalive"

	enrolmentv1 "github.com/vmpool/vmpool/api/enrolment/v1"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/enrol"
	"github.com/vmpool/vmpool/internal/host"
	"github.com/vmpool/vmpool/internal/host/podlog"
	"github.com/vmpool/vmpool/internal/host/records"
	"github.com/vmpool/vmpool/internal/host/snapshots"
	"github.com/vmpool/vmpool/internal/host/worker"
	"github.com/vmpool/vmpool/internal/version"
)

const (
	// Each host has three ports from firstPort on. The kernel's own choices begin at 32768.
	firstPort = 10000
	maxHosts  = (32768 - firstPort) / 3
	diskBytes = 16 << 40
)

// startHost joins one more host to the pool. It serves until the process ends.
func (s *site) startHost(ctx context.Context, number int) error {
	if number >= maxHosts {
		return fmt.Errorf("one address has ports for fewer than %d hosts", maxHosts)
	}
	name := fmt.Sprintf("sim-%04d", number)
	dir, logger := filepath.Join(s.dir, name), s.logger.With("host", name)
	apiPort := uint16(firstPort + 3*number)
	keeperPort, gossipPort := apiPort+1, apiPort+2
	h, err := s.openHost(name, dir)
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", netip.AddrPortFrom(s.address, apiPort).String())
	if err != nil {
		return err
	}
	identity, err := enrol.Start(ctx, enrol.Config{
		StateDir: dir, Pool: s.pool, Name: name, Controllers: s.controllers, CAFingerprint: s.caFingerprint,
		Token: func() (string, error) { return s.token, nil },
		Endpoints: &enrolmentv1.Endpoints{
			Address: s.address.String(), ApiPort: uint32(apiPort), KeeperPort: uint32(keeperPort), GossipPort: uint32(gossipPort),
		},
		Logger: logger,
	})
	if err != nil {
		return err
	}
	server := grpc.NewServer(append(identity.ServerOptions(),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 5 * time.Second, PermitWithoutStream: true}),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: 30 * time.Second, Timeout: 30 * time.Second}),
	)...)
	hostv1.RegisterHostServer(server, h)
	go func() { logger.Error("stopped serving", "error", server.Serve(listener)) }()
	return s.keepers.Start(ctx, name, dir, netip.AddrPortFrom(s.address, keeperPort), logger)
}

func (s *site) openHost(name, dir string) (*host.Host, error) {
	logger, registry := s.logger.With("host", name), prometheus.NewRegistry()
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, err
	}
	// Each host would set 8 MiB aside against a full disk. One such file does for all.
	if err := os.Symlink(filepath.Join(s.dir, "ballast"), filepath.Join(dir, "ballast")); err != nil {
		return nil, err
	}
	store, err := records.Open(dir)
	if err != nil {
		return nil, err
	}
	holder, err := snapshots.Open(snapshots.Config{
		Limits: snapshots.Limits{MaxSaves: 1, MaxFetches: 1, ScrubInterval: time.Hour, CollectInterval: time.Hour},
		Dir:    filepath.Join(dir, "store"), Records: store, Logger: logger, Registerer: registry,
		FreeBytes: func() (uint64, error) { return diskBytes, nil },
	})
	if err != nil {
		return nil, err
	}
	offered := &podv1.Resources{MilliCpu: 256_000, MemoryBytes: 512 << 30, DiskBytes: diskBytes, Pods: s.podsPerHost}
	return host.Start(host.Config{
		Workers: &worker.Environment{
			Machines: machines{}, Images: images{}, Network: network{}, Lease: &worker.Lease{}, Records: store, Snapshots: holder,
			Logs:              podlog.Layout{Dir: filepath.Join(dir, "logs"), LinkDir: filepath.Join(dir, "links"), MaxFileBytes: 1 << 20, MaxFiles: 2},
			LogBytesPerSecond: 1 << 20,
			Resolver:          func() (*podv1.Resolver, error) { return &podv1.Resolver{}, nil },
			Metrics:           worker.NewMetrics(registry),
			Logger:            logger,
		},
		Offered: offered, DiskOvercommit: 1, Fabric: network{}, Registerer: registry,
		Info: &hostv1.HostInfo{
			Name: name, Architecture: runtime.GOARCH, Version: version.Version, Accelerator: hostv1.Accelerator_ACCELERATOR_EMULATION,
			CachedImages: []string{s.image}, SetAside: offered, Platform: platform, Build: build,
		},
		StateFilesystem: func() (*podv1.FilesystemUsage, error) {
			return &podv1.FilesystemUsage{CapacityBytes: diskBytes, AvailableBytes: diskBytes}, nil
		},
	})
}
