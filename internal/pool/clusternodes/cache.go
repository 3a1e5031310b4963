// Package clusternodes looks after hosts that are also nodes of the cluster. It lets hostd onto a
// labelled node and off it again only once it is drained, keeps the node's kubelet from selling the
// VMs' memory, and makes `kubectl drain` wait for the VMs.
package clusternodes

import (
	"context"
	"sync"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	coreinformers "k8s.io/client-go/informers/core/v1"
	policyinformers "k8s.io/client-go/informers/policy/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/api/v1alpha1"
)

// Cache holds the cluster's nodes and the pool's guards. Standbys keep it warm too.
type Cache struct {
	pool, namespace      string
	guards               GuardSettings
	nodes, pods, budgets cache.SharedIndexInformer
}

// NewCache returns a cache that the caller must run.
func NewCache(client kubernetes.Interface, pool, namespace string, guards GuardSettings) (*Cache, error) {
	ours := func(options *metav1.ListOptions) { options.LabelSelector = labels.Set{api.LabelGuardOf: pool}.String() }
	c := &Cache{
		pool: pool, namespace: namespace, guards: guards,
		nodes:   coreinformers.NewNodeInformer(client, 0, nil),
		pods:    coreinformers.NewFilteredPodInformer(client, namespace, 0, nil, ours),
		budgets: policyinformers.NewFilteredPodDisruptionBudgetInformer(client, namespace, 0, nil, ours),
	}
	return c, c.nodes.SetTransform(trimNode)
}

// trimNode keeps the little that is needed of each of perhaps thousands of nodes.
func trimNode(object any) (any, error) {
	node, ok := object.(*corev1.Node)
	if !ok {
		return object, nil
	}
	trimmed := &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: node.Name, UID: node.UID, ResourceVersion: node.ResourceVersion, Labels: map[string]string{}},
		Spec:       corev1.NodeSpec{Unschedulable: node.Spec.Unschedulable},
	}
	for _, key := range []string{api.LabelHostOf, api.LabelHostdOf, api.LabelPool, corev1.LabelTopologyZone, corev1.LabelTopologyRegion} {
		if value, ok := node.Labels[key]; ok {
			trimmed.Labels[key] = value
		}
	}
	return trimmed, nil
}

func (c *Cache) informers() []cache.SharedIndexInformer {
	return []cache.SharedIndexInformer{c.nodes, c.pods, c.budgets}
}

// RunWithContext fills the cache until ctx ends.
func (c *Cache) RunWithContext(ctx context.Context) {
	var running sync.WaitGroup
	for _, informer := range c.informers() {
		running.Go(func() { informer.RunWithContext(ctx) })
	}
	running.Wait()
}

// HasSynced reports whether the first lists are in.
func (c *Cache) HasSynced() bool {
	return c.nodes.HasSynced() && c.pods.HasSynced() && c.budgets.HasSynced()
}

// OnChange calls changed, perhaps from several goroutines, with the name of each node, and again
// whenever it or one of its guards changes, until stop is called.
func (c *Cache) OnChange(changed func(node string)) (stop func(), err error) {
	notify := func(object any) {
		if tombstone, ok := object.(cache.DeletedFinalStateUnknown); ok {
			object = tombstone.Obj
		}
		if node, ok := object.(*corev1.Node); ok {
			changed(node.Name)
		} else if guard, ok := object.(metav1.Object); ok {
			changed(guard.GetAnnotations()[annotationNode])
		}
	}
	var stops []func()
	stop = func() {
		for _, stopOne := range stops {
			stopOne()
		}
	}
	for _, informer := range c.informers() {
		registration, err := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{
			AddFunc: notify, DeleteFunc: notify, UpdateFunc: func(_, object any) { notify(object) },
		})
		if err != nil {
			stop()
			return nil, err
		}
		stops = append(stops, func() { _ = informer.RemoveEventHandler(registration) })
	}
	return stop, nil
}

// Standing is what its node means for a host. It is empty for a host that is no node.
func (c *Cache) Standing(host *v1alpha1.VMHost) Standing {
	if host.Spec.Enrolment.NodeName != host.Name {
		return Standing{}
	}
	site := c.site(host.Name, host)
	standing := site.standing()
	for _, key := range []string{corev1.LabelTopologyZone, corev1.LabelTopologyRegion} {
		if site.node != nil && site.node.Labels[key] != "" {
			standing.Topology = labels.Merge(standing.Topology, labels.Set{key: site.node.Labels[key]})
		}
	}
	return standing
}

// site gathers all that there is on one node. The host is nil when it has not joined.
func (c *Cache) site(name string, host *v1alpha1.VMHost) site {
	s := site{pool: c.pool, name: name, guards: c.guards, host: host}
	s.node = lookUp[*corev1.Node](c.nodes, name)
	s.guard = lookUp[*corev1.Pod](c.pods, c.namespace+"/"+guardRole.objectName(c.pool, name))
	s.tripwire = lookUp[*corev1.Pod](c.pods, c.namespace+"/"+tripwireRole.objectName(c.pool, name))
	s.hasBudget = lookUp[metav1.Object](c.budgets, c.namespace+"/"+guardRole.objectName(c.pool, name)) != nil
	return s
}

func lookUp[Object any](informer cache.SharedIndexInformer, key string) Object {
	found, _, _ := informer.GetStore().GetByKey(key) // The in-memory store never fails.
	object, _ := found.(Object)
	return object
}
