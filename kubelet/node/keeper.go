// Package node keeps the one Node through which Kubernetes sees a pool.
package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	vknode "github.com/virtual-kubelet/virtual-kubelet/node"
	"golang.org/x/time/rate"
	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation/field"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	"github.com/vmpool/vmpool/api"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// publishTimeout keeps a request that hangs from stopping the heartbeats for long.
const publishTimeout = 15 * time.Second

// Config describes a pool's Node.
type Config struct {
	Client kubernetes.Interface
	Pool   string
	// Address and Port are where this replica serves the kubelet API.
	Address netip.Addr
	Port    int
	// Architecture is as in GOARCH, and defaults to this program's.
	Architecture string
	ProviderID   string
	// Version is vmpool's own.
	Version             string
	Labels, Annotations map[string]string
	Logger              *slog.Logger
}

// Keeper publishes the Node and its heartbeats, and repairs or re-creates it.
type Keeper struct {
	config Config
	// stale holds a token when the Node must be published again.
	stale chan struct{}
	// published is the Node that was last written, if any.
	published atomic.Pointer[corev1.Node]

	mu              sync.Mutex
	capacity        *podv1.Resources
	asleep, waiting *podv1.Resources
	// largest is the value of api.AnnotationLargestPod, or empty before it is known.
	largest string
}

// New checks the configuration and returns a Keeper that does nothing until Run.
func New(config Config) (*Keeper, error) {
	config.Architecture = cmp.Or(config.Architecture, runtime.GOARCH)
	config.Logger = cmp.Or(config.Logger, slog.Default())
	if !config.Address.IsValid() || config.Address.IsUnspecified() {
		return nil, errors.New("the Node needs an address at which the API server can reach this controller")
	}
	problems := metavalidation.ValidateLabels(config.Labels, field.NewPath("labels"))
	problems = append(problems, metavalidation.ValidateLabels(ownLabels(config), field.NewPath("labels"))...)
	problems = append(problems, apivalidation.ValidateAnnotations(config.Annotations, field.NewPath("annotations"))...)
	for _, key := range []string{api.LabelPool, corev1.LabelOSStable, corev1.LabelArchStable} {
		if _, set := config.Labels[key]; set {
			problems = append(problems, field.Forbidden(field.NewPath("labels").Key(key), "the pool sets this label itself"))
		}
	}
	if err := problems.ToAggregate(); err != nil {
		return nil, fmt.Errorf("invalid Node: %w", err)
	}
	return &Keeper{config: config, stale: make(chan struct{}, 1)}, nil
}

// Labels returns the labels that the Keeper gives the Node.
func (k *Keeper) Labels() map[string]string {
	return labels.Merge(ownLabels(k.config), k.config.Labels)
}

// SetCapacity sets what the pool's hosts offer together. Until the first call, an existing Node
// keeps the capacity that it has. It never blocks.
func (k *Keeper) SetCapacity(offered *podv1.Resources) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if worthWriting(k.capacity, offered) {
		k.capacity = cmp.Or(proto.CloneOf(offered), &podv1.Resources{})
		k.markStale()
	}
}

// SetAsleep sets what sleeping pods request together. kube-scheduler counts that against the Node
// although no host does, so the Node grows by as much. It never blocks.
func (k *Keeper) SetAsleep(requested *podv1.Resources) { k.setUnhosted(&k.asleep, requested) }

// SetWaiting is as SetAsleep, for the pods that are bound to the Node and wait for a host.
func (k *Keeper) SetWaiting(requested *podv1.Resources) { k.setUnhosted(&k.waiting, requested) }

// SetLargestPod sets the limits of the largest pod that fits now, or nil if none does. Until the
// first call, an existing Node keeps what it shows. It never blocks.
func (k *Keeper) SetLargestPod(limits corev1.ResourceList) {
	text := "none"
	if limits != nil {
		text = fmt.Sprintf("cpu=%s,memory=%s,ephemeral-storage=%s", limits.Cpu(), limits.Memory(), limits.StorageEphemeral())
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	if text != k.largest {
		k.largest = text
		k.markStale()
	}
}

func (k *Keeper) setUnhosted(sum **podv1.Resources, requested *podv1.Resources) {
	k.mu.Lock()
	defer k.mu.Unlock()
	// No change is too small: it may be all that a waiting pod lacks.
	if !proto.Equal(cmp.Or(*sum, &podv1.Resources{}), requested) {
		*sum = proto.CloneOf(requested)
		k.markStale()
	}
}

func (k *Keeper) markStale() {
	select {
	case k.stale <- struct{}{}:
	default:
	}
}

// Run keeps the Node until ctx ends, and leaves it in place for the next leader.
func (k *Keeper) Run(ctx context.Context) {
	var watching sync.WaitGroup
	defer watching.Wait()
	watching.Go(func() { k.watch(ctx) })

	limiter := rate.NewLimiter(rate.Every(time.Second), 5)
	for limiter.Wait(ctx) == nil {
		if err := k.publishUntilStale(ctx); err != nil && ctx.Err() == nil {
			k.config.Logger.Warn("Cannot publish the Node; trying again", "node", api.NodeName(k.config.Pool), "error", err)
		}
	}
}

// publishUntilStale runs one NodeController for one version of the Node. Starting a controller
// is its only way to write that reports failure, creates a missing Node and cannot block forever.
func (k *Keeper) publishUntilStale(ctx context.Context) error {
	select {
	case <-k.stale:
	default:
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	timeout := time.AfterFunc(publishTimeout, cancel)
	defer timeout.Stop()

	node, err := k.prepare(ctx)
	if err != nil {
		return err
	}
	k.published.Store(node.DeepCopy())
	controller, err := vknode.NewNodeController(vknode.NaiveNodeProvider{}, node, k.config.Client.CoreV1().Nodes(),
		vknode.WithNodeEnableLeaseV1(k.config.Client.CoordinationV1().Leases(corev1.NamespaceNodeLease), vknode.DefaultLeaseDuration))
	if err != nil {
		return err
	}
	go func() {
		select {
		case <-controller.Ready():
			timeout.Stop()
		case <-ctx.Done():
			return
		}
		select {
		case <-k.stale:
			cancel()
		case <-ctx.Done():
		}
	}()
	return controller.Run(ctx)
}

// prepare returns the Node to publish, after repairing the spec, which NodeController leaves alone.
func (k *Keeper) prepare(ctx context.Context) (*corev1.Node, error) {
	server, err := k.config.Client.Discovery().ServerVersionWithContext(ctx)
	if err != nil {
		return nil, fmt.Errorf("ask the API server for its version: %w", err)
	}
	version, err := kubeletVersion(server.GitVersion, k.config.Version)
	if err != nil {
		return nil, err
	}
	k.mu.Lock()
	offered, capacity, largest := k.capacity, resourceList(k.capacity, k.asleep, k.waiting), k.largest
	k.mu.Unlock()

	existing, err := k.config.Client.CoreV1().Nodes().Get(ctx, api.NodeName(k.config.Pool), metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		k.config.Logger.Info("Creating the Node", "node", api.NodeName(k.config.Pool))
		return withLargest(desired(k.config, version, capacity, nil), largest), nil
	} else if err != nil {
		return nil, err
	}
	if offered == nil && len(existing.Status.Capacity) > 0 {
		capacity = existing.Status.Capacity
	}
	largest = cmp.Or(largest, existing.Annotations[api.AnnotationLargestPod])
	return withLargest(desired(k.config, version, capacity, existing), largest), k.repairSpec(ctx, existing)
}

func (k *Keeper) repairSpec(ctx context.Context, existing *corev1.Node) error {
	node := existing.DeepCopy()
	if !hasTaint(node) {
		node.Spec.Taints = append(node.Spec.Taints, taint)
	}
	// The API server lets a provider ID be set once.
	node.Spec.ProviderID = cmp.Or(node.Spec.ProviderID, k.config.ProviderID)
	if hasTaint(existing) && node.Spec.ProviderID == existing.Spec.ProviderID {
		return nil
	}
	_, err := k.config.Client.CoreV1().Nodes().Update(ctx, node, metav1.UpdateOptions{})
	return err
}

// watch notices a deleted Node at once, well before its pods are collected as garbage.
func (k *Keeper) watch(ctx context.Context) {
	name := api.NodeName(k.config.Pool)
	informer := coreinformers.NewFilteredNodeInformer(k.config.Client, 0, nil, func(options *metav1.ListOptions) {
		options.FieldSelector = fields.OneTermEqualSelector(metav1.ObjectNameField, name).String()
	})
	check := func(item any) {
		node, published := item.(*corev1.Node), k.published.Load()
		if node.Name == name && published != nil && !intact(node, published) {
			k.markStale()
		}
	}
	_, err := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc:    check,
		UpdateFunc: func(_, item any) { check(item) },
		DeleteFunc: func(any) { k.markStale() },
	})
	if err != nil {
		k.config.Logger.Error("Cannot watch the Node", "error", err)
		return
	}
	informer.RunWithContext(ctx)
}
