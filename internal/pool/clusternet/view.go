// Package clusternet works out what a pool's hosts must know of the cluster's network: its nodes,
// its other pools, its Services and its NetworkPolicies.
package clusternet

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	"github.com/vmpool/vmpool/api"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/api/v1alpha1"
)

const (
	apiServerService = "default/kubernetes"
	dnsService       = "kube-system/kube-dns"
	// setLinger keeps a set that no policy names any more, until every pod has its new rules.
	setLinger = time.Minute
	// Between rounds the view rests this long, or longer in proportion to the last round's work.
	shortestRest = 20 * time.Millisecond
	restPerWork  = 4
)

// View follows the cluster on every replica, so that a new leader has it at once.
type View struct {
	settings Settings
	factory  informers.SharedInformerFactory

	services, slices, policies, namespaces, nodes, hosts cache.SharedIndexInformer
	// ownPods are bound to the pool's Node, and otherPods to any other.
	ownPods, otherPods cache.SharedIndexInformer
	handlersSynced     []cache.InformerSynced

	wake  chan struct{}
	ready chan struct{}
	// wanted belongs to Run.
	wanted map[string]lingeringSet

	mu           sync.Mutex
	stale        staleParts
	snapshot     *Snapshot
	surroundings *Surroundings
	// resurveyed is closed when surroundings is replaced.
	resurveyed chan struct{}
}

type staleParts struct {
	services     map[string]bool
	sets         bool
	surroundings bool
}

type lingeringSet struct {
	peerSet
	lastNamed time.Time
}

// New returns a view to Run. The caller runs hosts, which must hold the VMHosts of every pool, and
// ownPods, which must hold the pods of the pool's Node with an index by namespace.
func New(kube kubernetes.Interface, hosts, ownPods cache.SharedIndexInformer, settings Settings) (*View, error) {
	factory := informers.NewSharedInformerFactoryWithOptions(kube, 0, informers.WithTransform(trim))
	core := factory.Core().V1()
	v := &View{
		settings: settings, factory: factory, hosts: hosts, ownPods: ownPods,
		services: core.Services().Informer(), namespaces: core.Namespaces().Informer(),
		otherPods: podsElsewhere(factory, api.NodeName(settings.Pool)), nodes: core.Nodes().Informer(),
		slices:   factory.Discovery().V1().EndpointSlices().Informer(),
		policies: factory.Networking().V1().NetworkPolicies().Informer(),
		wake:     make(chan struct{}, 1), ready: make(chan struct{}), wanted: map[string]lingeringSet{},
		stale:    staleParts{services: map[string]bool{}, sets: true, surroundings: true},
		snapshot: &Snapshot{replaced: make(chan struct{})}, surroundings: &Surroundings{}, resurveyed: make(chan struct{}),
	}
	errs := []error{v.slices.AddIndexers(cache.Indexers{byService: serviceOfSlice, byUnreadyPod: unreadyPodsOfSlice})}
	add := func(registration cache.ResourceEventHandlerRegistration, err error) {
		if errs = append(errs, err); err == nil {
			v.handlersSynced = append(v.handlersSynced, registration.HasSynced)
		}
	}
	add(onChange(v.services, func(s *corev1.Service) { v.mark(s.Namespace+"/"+s.Name, false, false) }))
	add(onChange(v.slices, func(s *discoveryv1.EndpointSlice) { v.mark(serviceKey(s), false, serviceKey(s) == apiServerService) }))
	add(onChange(v.policies, func(*networkingv1.NetworkPolicy) { v.mark("", true, false) }))
	add(onChange(v.namespaces, func(*corev1.Namespace) { v.mark("", true, false) }))
	add(onChange(v.otherPods, func(p *corev1.Pod) { v.markPod(p, true) }))
	add(onChange(v.ownPods, func(p *corev1.Pod) { v.markPod(p, false); v.markServicesOf(p) }))
	add(onChange(v.nodes, func(*corev1.Node) { v.mark("", false, true) }))
	add(onSpecChange(v.hosts, func() { v.mark("", false, true) }))
	return v, errors.Join(errs...)
}

// markPod passes over a pod without an address, which is in no set and on no route.
func (v *View) markPod(pod *corev1.Pod, surroundings bool) {
	if _, ok := addressOf(pod); ok {
		v.mark("", true, surroundings)
	}
}

func (v *View) mark(service string, sets, surroundings bool) {
	v.mu.Lock()
	if service != "" {
		v.stale.services[service] = true
	}
	v.stale.sets, v.stale.surroundings = v.stale.sets || sets, v.stale.surroundings || surroundings
	v.mu.Unlock()
	select {
	case v.wake <- struct{}{}:
	default:
	}
}

// Run keeps the view current until ctx ends. It fails when the pool's range or VNI is another's.
func (v *View) Run(ctx context.Context) error {
	ctx, stop := context.WithCancel(ctx)
	defer v.factory.Shutdown()
	defer stop()
	v.factory.Start(ctx.Done())
	if !cache.WaitForCacheSync(ctx.Done(), v.handlersSynced...) {
		return nil
	}
	announce := sync.OnceFunc(func() { close(v.ready) })
	for {
		start := time.Now()
		if err := v.refresh(start); err != nil {
			return err
		}
		announce()
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(max(shortestRest, restPerWork*time.Since(start))):
		}
		select {
		case <-ctx.Done():
			return nil
		case <-v.wake:
		}
	}
}

// Ready is closed once the view is complete. Until then it would call every pod unrestricted.
func (v *View) Ready() <-chan struct{} { return v.ready }

func (v *View) refresh(now time.Time) error {
	v.mu.Lock()
	stale, before := v.stale, v.snapshot
	v.stale = staleParts{services: map[string]bool{}}
	v.mu.Unlock()

	if stale.surroundings {
		if err := v.resurvey(); err != nil {
			return err
		}
	}
	serviceUpdates := make(map[string]*hostv1.Service, len(stale.services))
	for key := range stale.services {
		serviceUpdates[key] = v.service(key)
	}
	var setUpdates map[string]*hostv1.EndpointSet
	if stale.sets {
		setUpdates = v.sets(now)
	}
	services, servicesChanged := updated(before.services, serviceUpdates)
	sets, setsChanged := updated(before.sets, setUpdates)
	if servicesChanged || setsChanged {
		v.mu.Lock()
		v.snapshot = &Snapshot{services: services, sets: sets, replaced: make(chan struct{})}
		v.mu.Unlock()
		close(before.replaced)
	}
	return nil
}

func (v *View) service(key string) *hostv1.Service {
	object, exists, _ := v.services.GetStore().GetByKey(key)
	if !exists {
		return nil
	}
	return describeService(object.(*corev1.Service), v.endpointsOf(key), api.NodeName(v.settings.Pool))
}

// sets returns the members of every set in use, and nil for each that is empty or no longer is.
func (v *View) sets(now time.Time) map[string]*hostv1.EndpointSet {
	named := map[string]bool{}
	for _, policy := range typed[*networkingv1.NetworkPolicy](v.policies.GetStore().List()) {
		for _, set := range setsOf(policy) {
			name := set.name()
			named[name], v.wanted[name] = true, lingeringSet{peerSet: set}
		}
	}
	namespaces := typed[*corev1.Namespace](v.namespaces.GetStore().List())
	podsIn := func(namespace string) []*corev1.Pod {
		return append(indexed[*corev1.Pod](v.ownPods, cache.NamespaceIndex, namespace), indexed[*corev1.Pod](v.otherPods, cache.NamespaceIndex, namespace)...)
	}
	sets := map[string]*hostv1.EndpointSet{}
	for name, set := range maps.Clone(v.wanted) {
		if !named[name] && set.lastNamed.IsZero() {
			set.lastNamed = now
			v.wanted[name] = set
		}
		if sets[name] = nil; !named[name] && now.Sub(set.lastNamed) > setLinger {
			delete(v.wanted, name)
		} else if members := set.members(namespaces, podsIn); len(members) > 0 {
			sets[name] = &hostv1.EndpointSet{Members: members}
		}
	}
	return sets
}

func (v *View) resurvey() error {
	nodes := typed[*corev1.Node](v.nodes.GetStore().List())
	if err := conflict(v.settings, nodes); err != nil {
		return err
	}
	next := survey(v.settings, nodes, typed[*v1alpha1.VMHost](v.hosts.GetStore().List()), func(node string) []*corev1.Pod {
		return indexed[*corev1.Pod](v.otherPods, byNode, node)
	})
	allowed := slices.Clone(v.settings.AllowedEndpoints)
	for _, port := range v.service(apiServerService).GetPorts() {
		allowed = append(allowed, port.GetBackends()...)
	}
	for _, message := range sortedEndpoints(allowed) {
		next.allowed = append(next.allowed, allowedEndpoint{message.GetAddress(), message.GetProtocol(), message.GetPort()})
	}

	v.mu.Lock()
	defer v.mu.Unlock()
	if !reflect.DeepEqual(next, v.surroundings) {
		close(v.resurveyed)
		v.surroundings, v.resurveyed = next, make(chan struct{})
	}
	return nil
}

// Snapshot returns the newest Services and policy sets.
func (v *View) Snapshot() *Snapshot {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.snapshot
}

// Surroundings returns the newest, and a channel that is closed when there is a newer one.
func (v *View) Surroundings() (*Surroundings, <-chan struct{}) {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.surroundings, v.resurveyed
}

// Node returns a node's name, labels and addresses.
func (v *View) Node(name string) (*corev1.Node, bool) {
	object, _, _ := v.nodes.GetStore().GetByKey(name)
	node, ok := object.(*corev1.Node)
	return node, ok && !isPoolNode(node)
}

// UsualDNS returns the address of the Service under which nearly every cluster has its DNS.
func (v *View) UsualDNS() []netip.Addr {
	if addresses := v.Snapshot().services[dnsService].GetAddresses(); len(addresses) > 0 {
		return []netip.Addr{netip.MustParseAddr(addresses[0])}
	}
	return nil
}

// PolicyOf returns the rules for a pod of the pool, or nil when no NetworkPolicy selects it.
func (v *View) PolicyOf(pod *corev1.Pod) *podv1.NetworkPolicy {
	return compilePolicy(pod, indexed[*networkingv1.NetworkPolicy](v.policies, cache.NamespaceIndex, pod.Namespace))
}

// OnPolicyChange calls changed with the namespace of each NetworkPolicy that changes, until stop.
func (v *View) OnPolicyChange(changed func(namespace string)) (stop func(), err error) {
	registration, err := onChange(v.policies, func(policy *networkingv1.NetworkPolicy) { changed(policy.Namespace) })
	if err != nil {
		return nil, err
	}
	return func() { _ = v.policies.RemoveEventHandler(registration) }, nil
}
