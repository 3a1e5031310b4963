package vmhosts

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	"github.com/vmpool/vmpool/api/v1alpha1"
)

// Informer caches the VMHosts of one pool. What it returns is shared and must not be changed.
//
// It goes by spec.pool, which cannot change, and not by the pool label, whose removal would look
// like the host's.
type Informer struct {
	cache.SharedIndexInformer
	pool string
}

// NewInformer returns an informer that the caller must run.
func NewInformer(client Client, pool string) *Informer {
	source := &cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, opts metav1.ListOptions) (runtime.Object, error) {
			return client.List(ctx, opts)
		},
		WatchFuncWithContext: func(ctx context.Context, opts metav1.ListOptions) (watch.Interface, error) {
			return client.Watch(ctx, opts)
		},
	}
	informer := cache.NewSharedIndexInformer(
		cache.ToListWatcherWithWatchListSemantics(source, client), &v1alpha1.VMHost{}, 0, cache.Indexers{})
	return &Informer{SharedIndexInformer: informer, pool: pool}
}

// Get returns the pool's host of that name.
func (i *Informer) Get(name string) (*v1alpha1.VMHost, bool) {
	object, _, _ := i.GetStore().GetByKey(name) // The in-memory store never fails.
	return i.ours(object)
}

// List returns the pool's hosts in no particular order.
func (i *Informer) List() []*v1alpha1.VMHost {
	var hosts []*v1alpha1.VMHost
	for _, object := range i.GetStore().List() {
		if host, ok := i.ours(object); ok {
			hosts = append(hosts, host)
		}
	}
	return hosts
}

// OnChange calls changed for each host of the pool that exists, and then for each that is added,
// updated or deleted; Get tells which. The calls come one at a time until stop is called.
func (i *Informer) OnChange(changed func(name string)) (stop func(), err error) {
	notify := func(object any) {
		if tombstone, ok := object.(cache.DeletedFinalStateUnknown); ok {
			object = tombstone.Obj
		}
		if host, ok := i.ours(object); ok {
			changed(host.Name)
		}
	}
	registration, err := i.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc:    notify,
		DeleteFunc: notify,
		UpdateFunc: func(before, after any) {
			// After a gap in the watch, the name may have passed to a host of another pool.
			if _, ok := i.ours(after); !ok {
				after = before
			}
			notify(after)
		},
	})
	if err != nil {
		return nil, err
	}
	return func() { _ = i.RemoveEventHandler(registration) }, nil
}

func (i *Informer) ours(object any) (*v1alpha1.VMHost, bool) {
	host, ok := object.(*v1alpha1.VMHost)
	if !ok || host.Spec.Pool != i.pool {
		return nil, false
	}
	return host, true
}
