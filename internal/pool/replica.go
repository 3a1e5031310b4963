package pool

import (
	"cmp"
	"context"
	"errors"
	"net"
	"os"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/pool/clusternet"
	"github.com/vmpool/vmpool/internal/pool/clusternodes"
	"github.com/vmpool/vmpool/internal/pool/copies"
	"github.com/vmpool/vmpool/internal/pool/election"
	"github.com/vmpool/vmpool/internal/pool/enrolment"
	"github.com/vmpool/vmpool/internal/pool/events"
	"github.com/vmpool/vmpool/internal/pool/fit"
	"github.com/vmpool/vmpool/internal/pool/fleet"
	"github.com/vmpool/vmpool/internal/pool/gateways"
	"github.com/vmpool/vmpool/internal/pool/hosts"
	"github.com/vmpool/vmpool/internal/pool/podcache"
	"github.com/vmpool/vmpool/internal/pool/vmhosts"
	"github.com/vmpool/vmpool/internal/pool/vmsnapshots"
	"github.com/vmpool/vmpool/internal/profiling"
	"github.com/vmpool/vmpool/internal/tracing"
	"github.com/vmpool/vmpool/internal/version"
	"github.com/vmpool/vmpool/kubelet/node"
	"github.com/vmpool/vmpool/membership"
)

// replica is what lasts for the life of the process, across terms.
type replica struct {
	Config
	name     string
	clients  clients
	registry *prometheus.Registry
	metrics  replicaMetrics
	recorder record.EventRecorder
	tracer   *tracing.Tracer
	keys     *enrolment.Keys
	node     *node.Keeper
	hosts    *vmhosts.Informer
	pods     *podcache.Cache
	nodes    *clusternodes.Cache
	network  *clusternet.View
	gateways *gateways.Server
	fleet    *fleet.Fleet
	gossip   *membership.Group

	snapshots *vmsnapshots.Informer
	// snapshotRegistry is nil when the pool has none.
	snapshotRegistry copies.Registry

	ready atomic.Bool
	// hostKeeper is set while this replica leads.
	hostKeeper atomic.Pointer[hosts.Keeper]
}

// Run is a replica until ctx ends. It leaves the Node and every VM as they are.
func Run(ctx context.Context, config Config) error {
	r, err := newReplica(config)
	if err != nil {
		return err
	}
	stopEvents, err := r.startEvents()
	if err != nil {
		return err
	}
	defer stopEvents()
	stopProfiles, err := profiling.Serve(r.PprofAddress, r.Logger)
	if err != nil {
		return err
	}
	defer stopProfiles()
	tracer, stopTracing, err := tracing.Open(r.Tracing, tracing.Process{Service: "vmpool-controller", Instance: r.name, Pool: r.Pool}, r.Logger)
	if err != nil {
		return err
	}
	defer stopTracing()
	r.tracer = tracer

	r.Logger.Info("Starting", "pool", r.Pool, "version", version.Version, "address", r.Address)
	group, running := errgroup.WithContext(ctx)
	group.Go(func() error { return r.serveHealth(running) })
	group.Go(func() error { return r.run(running) })
	return unlessStopped(ctx, group.Wait())
}

func unlessStopped(ctx context.Context, err error) error {
	if ctx.Err() != nil && errors.Is(err, ctx.Err()) {
		return nil
	}
	return err
}

func newReplica(config Config) (r *replica, err error) {
	if err := config.Validate(); err != nil {
		return nil, err
	}
	r = &replica{Config: config, registry: prometheus.NewRegistry()}
	r.metrics = newReplicaMetrics(r.registry)
	if r.name, err = os.Hostname(); err != nil {
		return nil, err
	}
	if r.clients, err = newClients(config.Kube, config.Logger); err != nil {
		return nil, err
	}
	r.hosts = vmhosts.NewInformer(r.clients.hosts, r.Pool)
	if r.pods, err = podcache.New(r.clients.work, api.NodeName(r.Pool)); err != nil {
		return nil, err
	}
	if r.snapshots, err = vmsnapshots.NewInformer(r.clients.snapshots); err != nil {
		return nil, err
	}
	if r.nodes, err = clusternodes.NewCache(r.clients.work, r.Pool, r.Namespace, r.Guards); err != nil {
		return nil, err
	}
	annotations := labels.Merge(r.Node.Annotations, r.networkSettings().NodeAnnotations())
	annotations[api.AnnotationNamespace], annotations[api.AnnotationDefaultSize] = r.Namespace, fit.FormatSizing(r.Sizing)
	r.node, err = node.New(node.Config{
		Client: r.clients.heartbeat, Pool: r.Pool, Address: r.Address, Port: int(r.Ports.Kubelet),
		Architecture: r.Node.Architecture, ProviderID: r.Node.ProviderID, Version: version.Version,
		Labels: r.Node.Labels, Annotations: annotations, Logger: r.Logger,
	})
	return r, err
}

func (r *replica) startEvents() (stop func(), err error) {
	kinds := runtime.NewScheme()
	if err := errors.Join(scheme.AddToScheme(kinds), v1alpha1.AddToScheme(kinds)); err != nil {
		return nil, err
	}
	sink := &typedcorev1.EventSinkImpl{Interface: r.clients.events.CoreV1().Events("")}
	r.recorder, stop = events.Start(sink, kinds, corev1.EventSource{Component: "vmpool", Host: api.NodeName(r.Pool)})
	return stop, nil
}

func (r *replica) run(ctx context.Context) (err error) {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	defer func(whole context.Context) { err = cmp.Or(context.Cause(whole), err) }(ctx)
	if r.keys, err = enrolment.LoadKeys(ctx, r.clients.work, r.Namespace, r.Pool); err != nil {
		return err
	}
	if err := r.prepareSnapshots(ctx); err != nil {
		return err
	}
	// These are not waited for: an informer can sit out a long back-off, and writes nothing.
	go r.hosts.RunWithContext(ctx)
	go r.pods.RunWithContext(ctx)
	go r.nodes.RunWithContext(ctx)
	go r.snapshots.RunWithContext(ctx)
	if !cache.WaitForCacheSync(ctx.Done(), r.hosts.HasSynced, r.pods.HasSynced, r.nodes.HasSynced, r.snapshots.HasSynced) {
		return ctx.Err()
	}
	if err := r.followNetwork(ctx, fail); err != nil {
		return err
	}
	if r.fleet, err = fleet.Connect(r.hosts, r.keys.HostTLS); err != nil {
		return err
	}
	defer r.fleet.Close()
	stopGossip, err := r.startGossip()
	if err != nil {
		return err
	}
	defer stopGossip()

	services, err := r.services(ctx)
	if err != nil {
		return err
	}
	// All listen before any serves: a replica that cannot serve must be neither ready nor leader.
	listeners := make([]net.Listener, len(services))
	for i, s := range services {
		if listeners[i], err = r.listen(s.name, s.port); err != nil {
			return err
		}
		defer listeners[i].Close()
	}
	group, ctx := errgroup.WithContext(ctx)
	for i, s := range services {
		group.Go(func() error { return s.serve(ctx, listeners[i]) })
	}
	group.Go(func() error {
		return election.Run(ctx, election.Config{
			Client: r.clients.heartbeat, Namespace: r.Namespace, Name: api.NodeName(r.Pool),
			Replica: r.name, LeaseDuration: r.LeaseDuration, Logger: r.Logger,
		}, r.lead)
	})
	r.ready.Store(true)
	context.AfterFunc(ctx, func() { r.ready.Store(false) })
	return group.Wait()
}
