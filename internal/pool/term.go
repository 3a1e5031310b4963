package pool

import (
	"context"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vmpool/vmpool/internal/pool/autoscale"
	"github.com/vmpool/vmpool/internal/pool/clusternodes"
	"github.com/vmpool/vmpool/internal/pool/election"
	"github.com/vmpool/vmpool/internal/pool/fit"
	"github.com/vmpool/vmpool/internal/pool/gaps"
	"github.com/vmpool/vmpool/internal/pool/hosts"
	"github.com/vmpool/vmpool/internal/pool/leases"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/moves"
	"github.com/vmpool/vmpool/internal/pool/pods"
	"github.com/vmpool/vmpool/internal/pool/sessions"
	"github.com/vmpool/vmpool/internal/pool/snapshots"
	"github.com/vmpool/vmpool/internal/pool/tolerations"
	"github.com/vmpool/vmpool/internal/pool/volumes"
	"github.com/vmpool/vmpool/kubelet/resolver"
)

// lead is one term. All that it knows it learns afresh from Kubernetes and the hosts, and it leaves
// nothing behind, so a needless change of leader costs only time.
func (r *replica) lead(ctx context.Context, epoch uint64) error {
	r.metrics.terms.Inc()
	r.metrics.epoch.Set(float64(epoch))
	r.metrics.leader.Set(1)
	defer r.metrics.leader.Set(0)
	// This comes before the lease is handed over, so no write of the term waits out a partition.
	defer r.clients.dialer.DropUndelivered()
	caching, stopCaching := context.WithCancel(ctx)
	defer stopCaching()
	storage := volumes.StartCache(caching, r.clients.work)
	if err := r.pods.CatchUp(ctx); err != nil {
		return err
	}
	if err := storage.Await(ctx); err != nil {
		return err
	}

	ctx, resign := context.WithCancelCause(ctx)
	defer resign(nil)
	// A standby must not go on reporting the figures of its last term.
	registry := prometheus.NewRegistry()
	recorder := election.GuardEvents(ctx, r.recorder)
	books := ledger.New(ledger.Config{Range: r.PodRange, Policy: r.Placement, AddressSeed: rand.Uint32(), Now: time.Now, Leased: true})
	hostLeases, err := leases.New(ctx, leases.Config{
		Settings: leases.Settings{Duration: r.HostLeaseDuration, ElectionLease: r.LeaseDuration},
		Pool:     r.Pool, Epoch: epoch, Hosts: r.clients.hosts, Informer: r.hosts, Keepers: r.fleet, Ledger: books,
		Recorder: recorder, Logger: r.Logger, Registerer: registry,
	})
	if err != nil {
		return err
	}
	hostSessions := sessions.Start(ctx, sessions.Config{
		Epoch: epoch, Ledger: books, Connect: r.fleet.Client, Cluster: r.network,
		Overlay: sessions.Overlay{PodRange: r.PodRange.Prefix().String(), VNI: r.OverlayVNI, Port: uint32(r.OverlayPort)},
		OnEvent: pods.RelayEvents(r.pods, books, recorder),
		Resign:  resign, Logger: r.Logger, Registerer: registry,
	})
	copyKeeper := r.newCopies(books, hostSessions, recorder, registry)
	catalog := &snapshots.Catalog{Pool: r.Pool, Client: r.clients.snapshots, Informer: r.snapshots, Copies: copyKeeper}
	snapshotController := snapshots.New(snapshots.Config{
		Catalog: catalog, Kube: r.clients.work, Pods: r.pods, Ledger: books, Orders: hostSessions,
		Recorder: recorder, Logger: r.Logger, Registerer: registry,
	})
	volumeController := r.newVolumes(storage, books, hostSessions, copyKeeper, recorder, registry)
	board := moves.NewBoard(r.MoveLimits)
	// The placements go into the ledger before the hosts do, so the first routes are already whole.
	reconciler := pods.New(pods.Config{
		Pool: r.Pool, Client: r.clients.work, Hosts: r.clients.hosts, Pods: r.pods, Ledger: books, Orders: hostSessions,
		NewResolver: func(changed func(types.UID)) pods.Resolver {
			return resolver.Start(ctx, resolver.Config{Client: r.clients.work, Cluster: r.cluster(), OnChange: changed, Logger: r.Logger})
		},
		Copies: copyKeeper, Snapshots: catalog, Shared: r.sharedSources(books), SetAsleep: r.node.SetAsleep,
		Moves: board, Grant: r.keys.Grant, Volumes: volumeController,
		Policies: r.network, Sizing: r.Sizing, Requester: r.requester(), KeepRoomAfter: r.KeepRoomAfter, SetWaiting: r.node.SetWaiting, OrphanPolicy: r.OrphanPolicy,
		Recorder: recorder, Logger: r.Logger, Registerer: registry, Tracer: r.tracer,
	})
	hostKeeper := hosts.New(hosts.Config{
		Client: r.clients.work, Hosts: r.clients.hosts, Informer: r.hosts, Nodes: r.nodes, Pods: r.pods,
		Moves: board, Request: r.requester().Request, GiveUpAfter: r.DrainGiveUpAfter,
		Autoscaled: r.Autoscale.Target != (autoscale.Target{}) && r.Autoscale.Max > 1 && !r.ObserveOnly,
		Ledger:     books, Sessions: hostSessions, Handover: copyKeeper.Handover, Gossip: r.gossip.Member, SetCapacity: r.node.SetCapacity,
		PendingDrops: copyKeeper.PendingDrops, InBurst: reconciler.InBurst, Recorder: recorder, Logger: r.Logger, Registerer: registry,
	})
	copyKeeper.OnPendingDrop(hostKeeper.Recheck)
	gapMaker := gaps.New(gaps.Config{
		Ledger: books, Moves: board, Waiting: reconciler.Waiting, Pod: r.pods.ByUID, Request: r.requester().Request,
		ObserveOnly: r.ObserveOnly, Recorder: recorder, Registerer: registry,
	})
	nodeKeeper := clusternodes.Keeper{
		Client: r.clients.work, Hosts: r.clients.hosts, Informer: r.hosts, Cache: r.nodes, Ledger: books,
		Recorder: recorder, Logger: r.Logger,
	}

	lifter := tolerations.Lifter{Client: r.clients.work, Pods: r.pods, Logger: r.Logger}
	autoscaler := r.newAutoscaler(books, reconciler.Waiting, gapMaker.Making, recorder, registry)

	r.hostKeeper.Store(hostKeeper)
	defer r.hostKeeper.Store(nil)
	r.registry.MustRegister(registry)
	defer r.registry.Unregister(registry)

	var running sync.WaitGroup
	for _, loop := range []func(context.Context) error{hostKeeper.Run, reconciler.Run, nodeKeeper.Run, lifter.Run, copyKeeper.Run, snapshotController.Run, gapMaker.Run} {
		running.Go(func() { resign(loop(ctx)) })
	}
	running.Go(func() { resign(hostLeases.Run(ctx)) })
	running.Go(func() { resign(autoscaler.Run(ctx)) })
	running.Go(func() { resign(volumeController.Run(ctx)) })
	running.Go(func() { r.node.Run(ctx) })
	running.Go(func() { fit.ShowLargest(ctx, books.Candidates, r.node.SetLargestPod) })
	if r.Gateways {
		r.gateways.Lead(ctx, epoch, hostSessions.Routes)
		running.Go(func() { r.gateways.KeepSecret(ctx, r.Logger) })
	}
	running.Go(hostSessions.Wait)
	running.Wait()
	return context.Cause(ctx)
}
