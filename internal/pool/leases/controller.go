package leases

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"

	"github.com/vmpool/vmpool/api"
	keeperv1 "github.com/vmpool/vmpool/api/keeper/v1"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/ctxtime"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/vmhosts"
	"github.com/vmpool/vmpool/internal/pool/work"
)

const (
	workers    = 8
	apiTimeout = 10 * time.Second
	// roundInterval is how often all hosts are looked at for what only time changes.
	roundInterval = 500 * time.Millisecond
)

// Keepers has the connections to the hosts' keepers.
type Keepers interface {
	// Keeper returns a client that accepts only the key with that fingerprint.
	Keeper(host string) (client keeperv1.KeeperClient, keyFingerprint string, err error)
	// RedialKeeper drops a connection that has gone quiet.
	RedialKeeper(host string)
}

// Config sets up the controller of one term.
type Config struct {
	Settings
	Pool       string
	Epoch      uint64
	Hosts      vmhosts.Client
	Informer   *vmhosts.Informer
	Keepers    Keepers
	Ledger     *ledger.Ledger
	Recorder   record.EventRecorder
	Logger     *slog.Logger
	Registerer prometheus.Registerer
}

// Controller lasts for one term.
type Controller struct {
	Config
	queue   work.Queue[string]
	running sync.WaitGroup
	metrics metrics

	// mu is never held across I/O, and comes before the ledger's lock.
	mu    sync.Mutex
	book  *Book
	hosts map[string]*followed
	// stale has the hosts whose VMHost must be read before the next step.
	stale map[string]bool
	// visiting has the witnesses to which a call is under way.
	visiting map[Peer]bool
}

// followed is a host that is in the book.
type followed struct {
	// object is what the book has entered, or differs from that in nothing that the book reads.
	object *v1alpha1.VMHost
	// answer is raised when an ask may have become grantable.
	answer work.Signal
	// stop ends the sessions with the keeper. It is nil until they have begun.
	stop context.CancelFunc
	// steadyReason is that of the standing last published, if only news can change it.
	steadyReason string
}

// New reads every lease into the ledger. It must come before any pod is reconciled, or a pod could be
// started on a host that is given up.
func New(ctx context.Context, config Config) (*Controller, error) {
	book := NewBook(config.Settings, time.Now())
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	list, err := config.Hosts.List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, fmt.Errorf("read the hosts' leases: %w", err)
	}
	c := &Controller{
		Config: config, queue: work.NewQueue[string](), metrics: newMetrics(config.Registerer),
		book: book, hosts: map[string]*followed{}, stale: map[string]bool{}, visiting: map[Peer]bool{},
	}
	for i := range list.Items {
		c.enter(list.Items[i].Name, &list.Items[i])
	}
	c.Ledger.Listen(ledger.Listener{Host: c.queue.Add})
	return c, nil
}

// Run keeps the leases until ctx ends.
func (c *Controller) Run(ctx context.Context) error {
	defer c.queue.ShutDown()
	stop, err := c.Informer.OnChange(c.hostChanged)
	if err != nil {
		return err
	}
	defer stop()
	c.running.Go(func() { c.queue.Run(ctx, workers, c.Logger.With("loop", "leases"), c.reconcile) })
	for sight := c.round(ctx, Sight{}); ctxtime.Sleep(ctx, roundInterval); {
		sight = c.round(ctx, sight)
	}
	c.running.Wait()
	return nil
}

// hostChanged takes the cache as a hint, since it may be behind what the book has.
func (c *Controller) hostChanged(name string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	cached, member := c.Informer.Get(name)
	if f := c.hosts[name]; f != nil && member && cached.UID == f.object.UID && cached.Spec.SameButForMoves(f.object.Spec) &&
		equality.Semantic.DeepEqual(cached.Status.Lease, f.object.Status.Lease) {
		// Its version spares the next write a conflict with the other writer of the status.
		f.object = cached
		return
	}
	c.stale[name] = true
	c.queue.Add(name)
}

// enter brings the book and the ledger in line with what the API server has just said. Nil means
// that it has no such VMHost.
func (c *Controller) enter(name string, host *v1alpha1.VMHost) {
	c.mu.Lock()
	defer c.mu.Unlock()
	f, now := c.hosts[name], time.Now()
	if host == nil || host.Spec.Pool != c.Pool {
		if f != nil && f.stop != nil {
			f.stop()
		}
		delete(c.hosts, name)
		c.book.Remove(name)
		c.Ledger.SetLease(name, ledger.Lease{})
		return
	}
	if f == nil {
		f = &followed{answer: work.NewSignal()}
		c.hosts[name] = f
	}
	f.object = host
	c.book.Enter(host, now)
	c.publish(name, now)
	f.answer.Raise()
}

// publish tells the book of hostd, and the ledger of the lease.
func (c *Controller) publish(name string, now time.Time) ledger.Lease {
	known := c.Ledger.Host(name)
	const zone = corev1.LabelTopologyZone
	c.book.Observe(name, Hostd{
		Answers: known.Link == ledger.Known, Empty: known.Empty(),
		Zone: cmp.Or(known.Labels[zone], known.Info.GetLabels()[zone], c.hosts[name].object.Status.Labels[zone]),
	})
	standing := c.book.Standing(name, now)
	c.Ledger.SetLease(name, standing)
	if c.hosts[name].steadyReason = ""; c.book.Steady(name, now) {
		c.hosts[name].steadyReason = standing.Reason
	}
	return standing
}

// round does what no API call may hold up: it notices silence, and calls on witnesses.
func (c *Controller) round(ctx context.Context, before Sight) Sight {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := time.Now()
	sight := c.book.Survey(now)
	census := map[string]int{}
	for name := range c.book.Hosts() {
		reason := c.hosts[name].steadyReason
		if reason == "" || !c.book.Steady(name, now) {
			reason = c.publish(name, now).Reason
		}
		census[reason]++
		if c.stale[name] || c.hosts[name].stop == nil || c.book.Next(name, now) != nil {
			c.queue.Add(name)
		}
	}
	for witness, errand := range c.book.Errands(now) {
		if !c.visiting[witness] {
			c.visiting[witness] = true
			c.running.Go(func() { c.visit(ctx, witness, errand) })
		}
	}
	c.metrics.show(census, sight)
	if sight.Blind() != before.Blind() {
		c.announceSight(sight)
	}
	return sight
}

func (c *Controller) announceSight(sight Sight) {
	// As a kubelet does, so that `kubectl describe node` finds the event.
	node := &corev1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: api.NodeName(c.Pool), UID: types.UID(api.NodeName(c.Pool))}
	if sight.Blind() {
		c.Logger.Warn("Lost sight of most hosts, so no pods are given up", "unheard", sight.Unheard, "hosts", sight.Hosts)
		c.Recorder.Eventf(node, corev1.EventTypeWarning, ReasonLeaderBlind, "The leader has lost sight of %d of %d hosts, and gives up no pods", sight.Unheard, sight.Hosts)
		return
	}
	c.Logger.Info("Most hosts are in sight again")
	c.Recorder.Event(node, corev1.EventTypeNormal, "LeaderSighted", "The leader no longer misses most hosts")
}

// reconcile takes one step. Only it reads and writes a VMHost, so the book hears of each in order.
func (c *Controller) reconcile(ctx context.Context, name string) (err error) {
	c.mu.Lock()
	stale := c.stale[name]
	delete(c.stale, name)
	c.mu.Unlock()
	if stale {
		err = c.read(ctx, name)
	}
	if err == nil {
		if before, next := c.decide(ctx, name); next != nil {
			err = c.write(ctx, before, next)
		}
	}
	if err != nil {
		// A write may have landed all the same.
		c.mu.Lock()
		defer c.mu.Unlock()
		c.stale[name] = true
	}
	return err
}

func (c *Controller) read(ctx context.Context, name string) error {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	host, err := c.Hosts.Get(ctx, name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		host = nil
	} else if err != nil {
		return err
	}
	c.enter(name, host)
	return nil
}

// decide returns the next lease together with the VMHost on which its write is conditional.
func (c *Controller) decide(term context.Context, name string) (*v1alpha1.VMHost, *v1alpha1.HostLease) {
	c.mu.Lock()
	defer c.mu.Unlock()
	f, now := c.hosts[name], time.Now()
	if f == nil {
		return nil, nil
	}
	if f.stop == nil {
		var following context.Context
		following, f.stop = context.WithCancel(term)
		c.running.Go(func() { c.follow(following, name, f.answer) })
	}
	c.publish(name, now)
	return f.object, c.book.Next(name, now)
}

func (c *Controller) write(ctx context.Context, before *v1alpha1.VMHost, next *v1alpha1.HostLease) error {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	host := before.DeepCopy()
	host.Status.Lease = next
	host, err := c.Hosts.UpdateStatus(ctx, host, metav1.UpdateOptions{})
	if err != nil {
		return err
	}
	if host.Status.Lease == nil {
		return fmt.Errorf("the API server has dropped status.lease of host %s: apply this version's VMHost definition", host.Name)
	}
	c.enter(host.Name, host)
	c.queue.Add(host.Name)
	c.metrics.writes.WithLabelValues(string(next.State)).Inc()
	if last := before.Status.Lease; last == nil || last.State != next.State {
		c.Logger.Info("A host's lease has changed", "host", host.Name, "state", next.State)
	}
	return nil
}
