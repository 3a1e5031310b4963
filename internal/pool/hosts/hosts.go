// Package hosts is the leader's care of the VMHosts: it enters them in the ledger, writes their
// status, drains them, and adds up the Node's capacity.
package hosts

import (
	"context"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/time/rate"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/record"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/pool/clusternodes"
	"github.com/vmpool/vmpool/internal/pool/leases"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/moves"
	"github.com/vmpool/vmpool/internal/pool/podcache"
	"github.com/vmpool/vmpool/internal/pool/vmhosts"
	"github.com/vmpool/vmpool/internal/pool/work"
	"github.com/vmpool/vmpool/membership"
	"github.com/vmpool/vmpool/scheduler"
)

const (
	workers      = 8
	writeTimeout = 15 * time.Second
	// gather lets the changes of one moment go into one look at the status.
	gather = 50 * time.Millisecond
)

// Sessions starts and stops the talk with hosts.
type Sessions interface {
	Follow(host string)
	Unfollow(host string)
}

// Nodes knows the cluster nodes that are hosts.
type Nodes interface {
	Standing(*v1alpha1.VMHost) clusternodes.Standing
	OnChange(func(node string)) (stop func(), err error)
}

// Config sets up the keeper of one term.
type Config struct {
	Client   kubernetes.Interface
	Hosts    vmhosts.Client
	Informer *vmhosts.Informer
	Nodes    Nodes
	Pods     *podcache.Cache
	Ledger   *ledger.Ledger
	Sessions Sessions
	Moves    *moves.Board
	// Request says what a pod needs of a host.
	Request func(*corev1.Pod) (scheduler.Request, error)
	// GiveUpAfter is how long a drain waits before it evicts what it cannot move. Zero means for ever.
	GiveUpAfter time.Duration
	// Autoscaled is true if the pool adds hosts by itself.
	Autoscaled bool
	// Handover says how many of a draining host's snapshots are still needed there, and why one is.
	Handover func(host string) (left int, why string)
	// PendingDrops brings a host's list of them up to date.
	PendingDrops func(host string, listed []string) []string
	// InBurst reports whether pods are being placed in a burst.
	InBurst func() bool
	// Gossip says what gossip believes of a host.
	Gossip func(host string) (membership.Member, bool)
	// SetCapacity is given the Node's capacity whenever it may have changed.
	SetCapacity func(*podv1.Resources)
	Recorder    record.EventRecorder
	Logger      *slog.Logger
	Registerer  prometheus.Registerer
}

// Keeper lasts for one term.
type Keeper struct {
	Config
	statuses work.Queue[string]
	drains   work.Queue[string]
	resized  work.Signal
	metrics  metrics
	// figures has the hosts that wait for a turn to write a change that is not urgent.
	figures     work.Queue[string]
	figuresPace *rate.Limiter

	// entering orders the updates of the ledger, which come from several informers.
	entering sync.Mutex

	mu    sync.Mutex
	notes map[string]notes
}

// notes is what this term remembers of a host.
type notes struct {
	writtenAt time.Time
	// figuresAllowed is set while it is the host's turn, and figuresQueued while it waits for that.
	figuresQueued, figuresAllowed bool
	// blocked is what held up the last round of a drain, and asked the pods that it asked to move.
	blocked hindrance
	asked   []types.UID
	// requested has the pods that were asked to move for spec.moves.
	requested []types.UID
}

// New enters every host in the ledger, so it must come before any pod is reconciled.
func New(config Config) *Keeper {
	k := &Keeper{
		Config: config, statuses: work.NewQueue[string](), drains: work.NewQueue[string](),
		figures: work.NewQueue[string](), figuresPace: newFiguresPace(), resized: work.NewSignal(), notes: map[string]notes{},
	}
	k.metrics = newMetrics(config.Registerer, config.Ledger, config.Moves)
	k.Ledger.Listen(ledger.Listener{Host: k.Recheck})
	k.Moves.OnChange(func(_ types.UID, from string) { k.drains.AddAfter(from, gather) })
	specs := map[string]ledger.HostSpec{}
	for _, host := range k.Informer.List() {
		specs[host.Name] = k.specOf(host)
	}
	k.Ledger.SetHosts(specs)
	k.SetCapacity(k.capacity())
	return k
}

// Recheck has a host's status looked at soon. It does not block.
func (k *Keeper) Recheck(name string) {
	k.statuses.AddAfter(name, gather)
	k.resized.Raise()
}

// Run follows the hosts until ctx ends.
func (k *Keeper) Run(ctx context.Context) error {
	defer k.statuses.ShutDown()
	defer k.drains.ShutDown()
	defer k.figures.ShutDown()
	for _, follow := range []func(func(string)) (func(), error){k.Informer.OnChange, k.Nodes.OnChange} {
		stop, err := follow(k.enter)
		if err != nil {
			return err
		}
		defer stop()
	}
	// One may have been deleted since New.
	for _, host := range k.Ledger.Hosts() {
		k.enter(host.Name)
	}
	var running sync.WaitGroup
	running.Go(func() { k.statuses.Run(ctx, workers, k.Logger.With("loop", "hosts"), k.writeStatus) })
	running.Go(func() { k.drains.Run(ctx, workers, k.Logger.With("loop", "drains"), k.drain) })
	running.Go(func() { k.figures.Run(ctx, 1, k.Logger.With("loop", "figures"), k.allowFigures) })
	running.Go(func() { k.keepCapacity(ctx) })
	running.Wait()
	return nil
}

// enter brings the ledger in line with a VMHost. It does no I/O, so a cordon takes effect at once.
func (k *Keeper) enter(name string) {
	k.entering.Lock()
	defer k.entering.Unlock()
	host, member := k.Informer.Get(name)
	if !member {
		k.Sessions.Unfollow(name)
		k.Ledger.RemoveHost(name)
		return
	}
	k.Ledger.SetHosts(map[string]ledger.HostSpec{name: k.specOf(host)})
	k.Sessions.Follow(name)
}

func (k *Keeper) specOf(host *v1alpha1.VMHost) ledger.HostSpec {
	standing := k.Nodes.Standing(host)
	spec := ledger.HostSpec{
		Cordoned:   host.Spec.Unschedulable || standing.Cordoned || drainCause(host, standing) != "",
		Draining:   drainCause(host, standing) != "",
		Port:       uint16(host.Spec.Enrolment.APIPort),
		SharesNode: host.Spec.Enrolment.NodeName != "",
		Reserved:   standing.Reserved,
		Labels:     labels.Merge(standing.Topology, host.Labels),
	}
	// What does not parse stays invalid: the host is then unreachable, or gets a new block.
	spec.Address, _ = netip.ParseAddr(host.Spec.Enrolment.Address)
	spec.Block, _ = netip.ParsePrefix(host.Status.PodBlock)
	return spec
}

func (k *Keeper) note(name string, change func(*notes)) notes {
	k.mu.Lock()
	defer k.mu.Unlock()
	current := k.notes[name]
	change(&current)
	k.notes[name] = current
	return current
}

func (k *Keeper) writeStatus(ctx context.Context, name string) error {
	host, member := k.Informer.Get(name)
	if !member {
		k.mu.Lock()
		defer k.mu.Unlock()
		// Its requests for moves lapse with its pods.
		delete(k.notes, name)
		return nil
	}
	k.askForMoves(host)
	noted := k.note(name, func(*notes) {})
	seen := observation{known: k.Ledger.Host(name), standing: k.Nodes.Standing(host), blocked: noted.blocked}
	seen.gossip, _ = k.Gossip(name)
	seen.outdated = k.Ledger.Outdated(name)
	if seen.known.Link == ledger.Absent {
		return nil
	}
	if draining := drainCause(host, seen.standing) != ""; draining && seen.known.Placed > 0 {
		k.drains.AddAfter(name, drainGather(noted.blocked))
	} else if !draining && len(noted.asked) > 0 {
		k.drains.Add(name)
	}

	if seen.known.Draining && seen.known.Snapshots > 0 {
		// It depends on other hosts too, so no change of this one tells when it is over.
		seen.copiesLeft, seen.copyNeeded = k.Handover(name)
		k.statuses.AddAfter(name, handoverPoll(seen.copiesLeft))
	}

	// The copy shares all but its status with the cache.
	next := new(*host)
	next.Status = statusOf(host, seen, time.Now())
	// A host that a new leader is still dialling will most likely answer before the write lands.
	if seen.known.Link != ledger.Awaited {
		next.Status.PendingDrops = k.PendingDrops(name, host.Status.PendingDrops)
	}
	if noted.figuresAllowed {
		k.note(name, func(n *notes) { n.figuresQueued, n.figuresAllowed = false, false })
	}
	if equality.Semantic.DeepEqual(host.Status, next.Status) {
		return nil
	}
	if !noted.figuresAllowed && !urgent(&host.Status, &next.Status) {
		if !noted.figuresQueued {
			k.note(name, func(n *notes) { n.figuresQueued = true })
			k.figures.AddAfter(name, figuresInterval-time.Since(noted.writtenAt))
		}
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	if _, err := k.Hosts.UpdateStatus(ctx, next.DeepCopy(), metav1.UpdateOptions{}); apierrors.IsNotFound(err) {
		return nil
	} else if err != nil {
		return err
	}
	k.note(name, func(n *notes) { n.writtenAt = time.Now() })
	k.announce(host, next)
	return nil
}

// announce records an event for each condition that has taken a new turn.
func (k *Keeper) announce(before, after *v1alpha1.VMHost) {
	for _, condition := range after.Status.Conditions {
		old := meta.FindStatusCondition(before.Status.Conditions, condition.Type)
		if old != nil && old.Reason == condition.Reason || old == nil && condition.Reason == reasonNotAsked {
			continue
		}
		kind := corev1.EventTypeNormal
		if condition.Type != v1alpha1.HostDrained && condition.Status != metav1.ConditionTrue || slices.Contains(hindrances, condition.Reason) ||
			condition.Reason == leases.ReasonVouched || condition.Reason == leases.ReasonWitnessesUnreachable {
			kind = corev1.EventTypeWarning
		}
		k.Recorder.Event(after, kind, condition.Reason, condition.Message)
		k.Logger.Info("A host's condition has changed", "host", after.Name, "condition", condition.Type, "reason", condition.Reason, "message", condition.Message)
	}
}
