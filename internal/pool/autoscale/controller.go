package autoscale

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/ctxtime"
	"github.com/vmpool/vmpool/internal/pool/clusternodes"
	"github.com/vmpool/vmpool/internal/pool/fit"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/podcache"
	"github.com/vmpool/vmpool/internal/pool/vmhosts"
	"github.com/vmpool/vmpool/scheduler"
)

const (
	// Rounds come this often with a target, and without one. In a large pool they are further
	// apart, so that they take a tenth of the time at most.
	roundInterval, idleInterval = time.Second, 10 * time.Second
	longestIdleInterval         = 5 * time.Minute
	roundTimeout                = time.Minute
)

// Nodes knows the cluster nodes that are hosts.
type Nodes interface {
	Standing(*v1alpha1.VMHost) clusternodes.Standing
}

// Config sets up the autoscaler of one term.
type Config struct {
	Settings
	Pool        string
	ObserveOnly bool
	// SnapshotCopies is how many hosts stay while the pool holds any snapshot.
	SnapshotCopies int

	Client   kubernetes.Interface
	Scalable Scalable
	Hosts    vmhosts.Client
	Informer *vmhosts.Informer
	Nodes    Nodes
	Pods     *podcache.Cache
	Ledger   *ledger.Ledger
	Request  func(*corev1.Pod) (scheduler.Request, error)
	// Waiting lists the pods that are bound and have no host.
	Waiting func() []fit.Waiter
	// MakingGap reports whether moves are making room for a waiting pod.
	MakingGap  func(types.UID) bool
	Recorder   record.EventRecorder
	Logger     *slog.Logger
	Registerer prometheus.Registerer
}

// Controller lasts for one term.
type Controller struct {
	Config
	observer observer
	unbound  cache.SharedIndexInformer
	reporter *reporter
	// superseded is the version of a VMHost that was last written over. No round begins while the cache has it.
	superseded *v1alpha1.VMHost
}

// New returns a controller that does nothing until it is run.
func New(config Config) *Controller {
	node := &corev1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: api.NodeName(config.Pool), UID: types.UID(api.NodeName(config.Pool))}
	return &Controller{
		Config:   config,
		observer: observer{Settings: config.Settings, copies: config.SnapshotCopies, spared: map[string]time.Time{}},
		reporter: newReporter(node, config.Recorder, config.Logger, config.Registerer),
		unbound: coreinformers.NewFilteredPodInformer(config.Client, metav1.NamespaceAll, 0, cache.Indexers{}, func(options *metav1.ListOptions) {
			options.FieldSelector = "spec.nodeName=,status.phase=Pending"
		}),
	}
}

// Run scales until ctx ends.
func (c *Controller) Run(ctx context.Context) error {
	go c.unbound.RunWithContext(ctx)
	if !cache.WaitForCacheSync(ctx.Done(), c.unbound.HasSynced) {
		return nil
	}
	// Without a target a round feeds only metrics, which are not worth much of a large pool's leader.
	interval, longest, restPerWork := idleInterval, longestIdleInterval, 200
	if c.hasTarget() {
		interval, longest, restPerWork = roundInterval, roundTimeout, 9
	}
	for pause := roundInterval; ctxtime.Sleep(ctx, pause); {
		began := time.Now()
		if err := c.round(ctx, began); err != nil && ctx.Err() == nil && !apierrors.IsConflict(err) {
			c.reporter.failed(began, err)
		}
		pause = max(interval, min(time.Duration(restPerWork)*time.Since(began), longest))
	}
	return nil
}

func (c *Controller) round(ctx context.Context, now time.Time) error {
	ctx, cancel := context.WithTimeout(ctx, roundTimeout)
	defer cancel()
	objects := c.Informer.List()
	awaited := func(host ledger.Host) bool { return host.Link == ledger.Awaited }
	if slices.Contains(objects, c.superseded) || c.observer.peaks == nil && slices.ContainsFunc(c.Ledger.Hosts(), awaited) {
		return nil
	}
	acts := c.hasTarget() && !c.ObserveOnly
	if !acts {
		if err := c.letGo(ctx, objects); err != nil {
			return err
		}
	}

	v := view{now: now, group: group{replicas: len(objects), machines: selectedMachines(nil, len(objects), objects)}}
	var err error
	if c.hasTarget() {
		if v.group, err = c.Scalable.read(ctx, objects); err != nil {
			return fmt.Errorf("read %s: %w", c.Target, err)
		}
	}
	var whole bool
	if v.hosts, whole = c.lookAtHosts(objects); !whole {
		return nil
	}
	v.waiting = c.lookAtWaiting()
	s := c.observer.observe(v)
	c.reporter.measure(s)
	if !c.hasTarget() {
		return nil
	}
	c.reporter.warn(now, s)
	next := decide(s)
	if next.action == nothing {
		return nil
	}
	if !acts {
		c.reporter.wouldTake(now, next)
		return nil
	}
	var host *v1alpha1.VMHost
	if i := slices.IndexFunc(objects, func(object *v1alpha1.VMHost) bool { return object.Name == next.host }); i >= 0 {
		host = objects[i]
	}
	if err := c.take(ctx, next, host, v.group); err != nil {
		return err
	}
	c.observer.took(next, now)
	c.reporter.took(next, host)
	return nil
}

// take changes the host and the target only if they are still as the step saw them.
func (c *Controller) take(ctx context.Context, next step, host *v1alpha1.VMHost, read group) error {
	if next.machine != "" {
		if err := c.Scalable.mark(ctx, next.machine, next.action == resize); err != nil {
			return fmt.Errorf("annotate Machine %s: %w", next.machine, err)
		}
	}
	switch {
	case next.action == resize:
		if err := c.Scalable.resize(ctx, read, next.replicas); err != nil {
			return fmt.Errorf("scale %s to %d: %w", c.Target, next.replicas, err)
		}
	case next.action == forget:
		c.superseded = host
		err := c.Hosts.Delete(ctx, host.Name, metav1.DeleteOptions{Preconditions: &metav1.Preconditions{UID: &host.UID, ResourceVersion: &host.ResourceVersion}})
		if err != nil && !apierrors.IsNotFound(err) {
			c.superseded = nil
			return fmt.Errorf("delete VMHost %s: %w", host.Name, err)
		}
	case host != nil:
		return c.record(ctx, host, next.next)
	}
	return nil
}

func (c *Controller) record(ctx context.Context, host *v1alpha1.VMHost, next leaving) error {
	written, err := c.Hosts.Patch(ctx, host.Name, types.MergePatchType, next.patch(host), metav1.PatchOptions{})
	if err != nil {
		return fmt.Errorf("annotate VMHost %s: %w", host.Name, err)
	}
	if written.ResourceVersion != host.ResourceVersion {
		c.superseded = host
	}
	return nil
}

// letGo ends the drains that were begun under other settings, since nothing would finish them.
func (c *Controller) letGo(ctx context.Context, hosts []*v1alpha1.VMHost) error {
	for _, host := range hosts {
		if leavingOf(host).stage == draining {
			if err := c.record(ctx, host, leaving{}); err != nil {
				return err
			}
		}
	}
	return nil
}
