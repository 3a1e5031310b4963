package volumes

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
)

// Cache has the cluster's volumes and claims, since a pod may name any. What it holds is shared
// and must not be changed.
type Cache struct{ volumes, claims cache.SharedIndexInformer }

// StartCache returns a cache that is kept current until ctx ends.
func StartCache(ctx context.Context, client kubernetes.Interface) *Cache {
	c := &Cache{
		volumes: coreinformers.NewPersistentVolumeInformer(client, 0, nil),
		claims:  coreinformers.NewPersistentVolumeClaimInformer(client, metav1.NamespaceAll, 0, nil),
	}
	go c.volumes.RunWithContext(ctx)
	go c.claims.RunWithContext(ctx)
	return c
}

// Await returns once the cache has been filled. It looks often, since a new leader waits for it.
func (c *Cache) Await(ctx context.Context) error {
	return wait.PollUntilContextCancel(ctx, 2*time.Millisecond, true, func(context.Context) (bool, error) {
		return c.volumes.HasSynced() && c.claims.HasSynced(), nil
	})
}

// volume and claim return nil for one that is absent. The in-memory store never fails.
func (c *Cache) volume(name string) *corev1.PersistentVolume {
	object, _, _ := c.volumes.GetStore().GetByKey(name)
	volume, _ := object.(*corev1.PersistentVolume)
	return volume
}

func (c *Cache) claim(name cache.ObjectName) *corev1.PersistentVolumeClaim {
	object, _, _ := c.claims.GetStore().GetByKey(name.String())
	claim, _ := object.(*corev1.PersistentVolumeClaim)
	return claim
}

// onChange calls changed for each object that exists, and then for each change, until stop is called.
func onChange(informer cache.SharedIndexInformer, changed func(cache.ObjectName)) (stop func(), err error) {
	tell := func(object any) {
		if tombstone, ok := object.(cache.DeletedFinalStateUnknown); ok {
			object = tombstone.Obj
		}
		if named, err := meta.Accessor(object); err == nil {
			changed(cache.MetaObjectToName(named))
		}
	}
	registration, err := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc: tell, DeleteFunc: tell, UpdateFunc: func(_, current any) { tell(current) },
	})
	if err != nil {
		return nil, err
	}
	return func() { _ = informer.RemoveEventHandler(registration) }, nil
}
