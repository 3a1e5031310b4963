// Package daemon joins the host to the real QEMU, images, network, enrolment and gossip.
package daemon

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"golang.org/x/sync/errgroup"

	enrolmentv1 "github.com/vmpool/vmpool/api/enrolment/v1"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/enrol"
	"github.com/vmpool/vmpool/internal/host"
	"github.com/vmpool/vmpool/internal/host/capacity"
	"github.com/vmpool/vmpool/internal/host/config"
	"github.com/vmpool/vmpool/internal/host/fullvm"
	"github.com/vmpool/vmpool/internal/host/keeper"
	"github.com/vmpool/vmpool/internal/host/records"
	"github.com/vmpool/vmpool/internal/host/share"
	"github.com/vmpool/vmpool/internal/host/snapshots"
	"github.com/vmpool/vmpool/internal/host/worker"
	"github.com/vmpool/vmpool/internal/image"
	"github.com/vmpool/vmpool/internal/network"
	"github.com/vmpool/vmpool/internal/profiling"
	"github.com/vmpool/vmpool/internal/tracing"
	"github.com/vmpool/vmpool/internal/version"
	"github.com/vmpool/vmpool/membership"
)

const (
	// Under minFreeBytes of disk, the host takes no new pod.
	minFreeBytes = 256 << 20
	// maxListedImages bounds the hint that the scheduler gets.
	maxListedImages = 500
)

type daemon struct {
	settings  *config.Settings
	logger    *slog.Logger
	registry  *prometheus.Registry
	tracer    *tracing.Tracer
	address   netip.Addr
	offer     capacity.Offer
	diskBytes int64
	ready     readiness
	records   *records.Store
	keeper    *keeper.Supervisor
	lease     worker.Lease
	machines  *machines
	warm      *warmVMs
	images    *image.Store
	snapshots *snapshots.Holder
	transfers *transfers
	sharer    *share.Sharer
	network   *network.Network
	host      *host.Host
}

var errNotJoined = errors.New("the host has yet to join its pool")

func newDaemon(settings *config.Settings, logger *slog.Logger) *daemon {
	d := &daemon{settings: settings, logger: logger, registry: prometheus.NewRegistry()}
	d.registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	d.ready.set(errors.New("hostd is starting"))
	return d
}

// Run serves as a host until ctx ends. However it returns, VMs keep running.
func Run(ctx context.Context, settings *config.Settings, logger *slog.Logger) error {
	if err := newDaemon(settings, logger).run(ctx); ctx.Err() == nil {
		return err
	}
	logger.Info("stopped; VMs keep running")
	return nil
}

func (d *daemon) run(ctx context.Context) (err error) {
	if err := membership.ValidateRecord(d.gossipRecord(&hostv1.Capacity{})); err != nil {
		return fmt.Errorf("labels: %w", err)
	}
	if d.records, err = records.Open(d.settings.StateDir); err != nil {
		return err
	}
	defer d.records.Close()
	if d.address, err = d.settings.OwnAddress(ctx); err != nil {
		return err
	}
	// This comes first, so that a hostd which gets no further still leaves the VMs a keeper.
	stopSupervising, err := d.superviseKeeper(ctx)
	if err != nil {
		return err
	}
	defer stopSupervising()
	machine, err := capacity.Detect(d.settings.StateDir)
	if err != nil {
		return err
	}
	d.diskBytes = machine.DiskBytes
	if d.offer, err = d.settings.Capacity.Offer(machine); err != nil {
		return err
	}
	health, err := d.listen("metrics-port", d.settings.MetricsPort)
	if err != nil {
		return err
	}
	defer serveHealth(health, &d.ready, d.registry, d.logger)()
	stopProfiles, err := profiling.Serve(d.settings.PprofAddress, d.logger)
	if err != nil {
		return err
	}
	defer stopProfiles()
	tracer, stopTracing, err := tracing.Open(d.settings.Tracing, tracing.Process{Service: "vmpool-hostd", Instance: d.settings.Name, Pool: d.settings.Pool}, d.logger)
	if err != nil {
		return err
	}
	defer stopTracing()
	d.tracer = tracer
	d.logger.Info("starting", "version", version.Version, "pool", d.settings.Pool, "name", d.settings.Name, "address", d.address)
	if d.settings.SharesLogDirWithKubelet() {
		d.logger.Warn("this node's kubelet deletes the logs of pods that it does not know; set log-dir to another directory", "log-dir", d.settings.Logs.Dir)
	}

	if err := d.openSnapshots(); err != nil {
		return err
	}
	defer d.snapshots.Close()
	imageConfig, networkConfig := d.settings.Images, d.settings.Network
	imageConfig.Snapshots, imageConfig.Logger, imageConfig.Registerer = d.snapshots.Store(), d.logger, d.registry
	imageConfig.BlockedRanges = slices.Concat(image.OwnRanges(d.address), networkConfig.BlockedRanges)
	if d.images, err = image.Open(imageConfig); err != nil {
		return err
	}
	defer d.images.Close()
	networkConfig.Address, networkConfig.Logger, networkConfig.Registerer = d.address, d.logger, d.registry
	if d.network, err = network.Open(networkConfig); err != nil {
		return err
	}
	return d.runHost(ctx)
}

// runHost looks after the VMs from the start, also while the host waits to join its pool.
func (d *daemon) runHost(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	group, ctx := errgroup.WithContext(ctx)
	started := make(chan struct{})
	group.Go(func() error {
		identity, err := d.enrol(ctx)
		if err != nil {
			d.keeper.SetRemoved(errors.Is(err, enrol.ErrRemoved))
			return err
		}
		d.keeper.Joined()
		defer func() { cancel(); <-identity.Done() }()
		d.transfers.identity.Store(identity)
		select {
		case <-started:
			return d.serve(ctx, identity)
		case <-ctx.Done():
			return nil
		}
	})

	vms := d.settings.VMs
	vms.Store, vms.Keeper, vms.Logger, vms.Registerer = d.snapshots.Store(), d.keeper, d.logger, d.registry
	d.machines = newMachines(vms)
	d.sharer = share.New(share.Config{
		Store:          d.snapshots.Store(),
		Images:         d.images,
		Peers:          d.transfers.peers,
		ExportTemplate: d.machines.exportTemplate,
		Logger:         d.logger,
		Registerer:     d.registry,
	})
	d.machines.sharer = d.sharer
	d.machines.fullVMs = fullvm.NewHost(d.network, d.logger, d.registry)
	d.warm = newWarmVMs(d.machines, d.network, d.settings.WarmVMs)
	d.machines.warm = d.warm
	defer d.machines.close()
	var background sync.WaitGroup
	defer background.Wait()
	background.Go(func() { d.machines.keepOpening(ctx) })
	background.Go(func() { d.network.Run(ctx) })
	background.Go(func() { d.images.Run(ctx) })
	select {
	case <-d.machines.tried:
	case <-time.After(launcherWait):
	case <-ctx.Done():
		return group.Wait()
	}
	if err := d.startHost(); err != nil {
		cancel()
		_ = group.Wait()
		return err
	}
	defer d.host.Close()
	d.warm.host.Store(d.host)
	background.Go(func() { d.warm.Run(ctx) })
	d.ready.set(errNotJoined)
	close(started)
	return group.Wait()
}

func (d *daemon) startHost() (err error) {
	if err := d.openVolumes(); err != nil {
		return err
	}
	d.host, err = host.Start(host.Config{
		Workers: &worker.Environment{
			Machines:          d.machines,
			Stock:             d.warm,
			Lease:             &d.lease,
			Images:            images{d.images, d.sharer},
			Network:           vmNetwork{d.network},
			Records:           d.records,
			Snapshots:         d.snapshots,
			Volumes:           d.machines.volumes,
			Logs:              d.settings.Logs,
			LogBytesPerSecond: d.settings.LogBytesPerSecond,
			Resolver:          d.settings.Resolver,
			DialTarget:        d.dialTarget,
			Metrics:           worker.NewMetrics(d.registry),
			Logger:            d.logger,
		},
		Offered:         d.offer.Offered,
		DiskReserve:     max(d.diskBytes-d.offer.SetAside.DiskBytes, 0),
		DiskOvercommit:  d.settings.Capacity.Disk.Overcommit,
		Info:            d.info(),
		Fabric:          d.network,
		Caller:          d.caller,
		StateFilesystem: d.stateFilesystem,
		Registerer:      d.registry,
		Tracer:          d.tracer,
	})
	if err != nil {
		return err
	}
	for _, owner := range d.images.Owners() {
		if !d.host.HoldsImages(owner) {
			if err := d.images.Release(owner); err != nil {
				d.logger.Error("cannot release the images of a pod that is gone", "uid", owner, "error", err)
			}
		}
	}
	return nil
}

func (d *daemon) enrol(ctx context.Context) (*enrol.Identity, error) {
	s := d.settings
	return enrol.Start(ctx, enrol.Config{
		StateDir:      s.StateDir,
		Pool:          s.Pool,
		Name:          s.Name,
		Controllers:   s.Controllers,
		Token:         s.JoinToken,
		CAFingerprint: s.CAFingerprint,
		Endpoints: &enrolmentv1.Endpoints{
			Address: d.address.String(), NodeName: s.NodeName,
			ApiPort: uint32(s.APIPort), KeeperPort: uint32(s.KeeperPort), GossipPort: uint32(s.GossipPort),
		},
		Logger:     d.logger,
		Registerer: d.registry,
	})
}

func (d *daemon) listen(setting string, port uint16) (net.Listener, error) {
	listener, err := net.Listen("tcp", netip.AddrPortFrom(d.address, port).String())
	if err != nil {
		return nil, fmt.Errorf("check address and %s: %w", setting, err)
	}
	return listener, nil
}

func (d *daemon) stateFilesystem() (*podv1.FilesystemUsage, error) {
	return capacity.Filesystem(d.settings.StateDir)
}

func (d *daemon) info() *hostv1.HostInfo {
	cached := d.images.Cached()
	info := &hostv1.HostInfo{
		Name:         d.settings.Name,
		Architecture: runtime.GOARCH,
		Labels:       d.settings.Labels,
		Version:      version.Version,
		CachedImages: cached[:min(len(cached), maxListedImages)],
		SetAside:     d.offer.SetAside,
	}
	if err := d.machines.describe(info); err != nil {
		info.Problem = err.Error()
	} else if err := d.keeper.Err(); err != nil {
		info.Problem = err.Error()
	} else if disk, err := d.stateFilesystem(); err != nil {
		info.Problem = err.Error()
	} else if disk.AvailableBytes < minFreeBytes {
		info.Problem = fmt.Sprintf("less than %dMi is free in %s", minFreeBytes>>20, d.settings.StateDir)
	}
	info.Problem = strings.ToValidUTF8(info.Problem, "?")
	return info
}

func (d *daemon) gossipRecord(capacity *hostv1.Capacity) membership.Record {
	return membership.Record{Role: membership.RoleHost, Architecture: runtime.GOARCH, Labels: d.settings.Labels, Capacity: capacity}
}
