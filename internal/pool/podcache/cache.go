// Package podcache holds the pods that are bound to the pool's Node. Standbys keep it warm too, and
// so remember what was deleted before they took over.
package podcache

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/apimachinery/pkg/util/wait"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	"k8s.io/utils/lru"

	"github.com/vmpool/vmpool/internal/pool/addresses"
	"github.com/vmpool/vmpool/internal/pool/placement"
)

const (
	byUID = "uid"
	// deletionsKept is five times the pods of the largest pool that is planned for.
	deletionsKept = 100_000
	catchUpPause  = 50 * time.Millisecond
)

// Freed is an address that a pod gave up by ending or being deleted.
type Freed struct {
	Address netip.Addr
	At      time.Time
}

// Cache is safe for concurrent use. The pods that it returns are shared and must not be changed.
type Cache struct {
	cache.SharedIndexInformer
	client  kubernetes.Interface
	bound   fields.Selector
	deleted *lru.Cache

	mu    sync.Mutex
	freed []Freed
}

// New returns a cache that the caller must run.
func New(client kubernetes.Interface, nodeName string) (*Cache, error) {
	c := &Cache{client: client, bound: fields.OneTermEqualSelector("spec.nodeName", nodeName), deleted: lru.New(deletionsKept)}
	c.SharedIndexInformer = coreinformers.NewFilteredPodInformer(client, metav1.NamespaceAll, 0,
		cache.Indexers{
			byUID:                func(object any) ([]string, error) { return []string{string(object.(*corev1.Pod).UID)}, nil },
			cache.NamespaceIndex: cache.MetaNamespaceIndexFunc,
		},
		func(options *metav1.ListOptions) { options.FieldSelector = c.bound.String() })
	err := c.SetTransform(func(object any) (any, error) {
		if pod, ok := object.(*corev1.Pod); ok {
			// A fake client hands out the object that it keeps.
			trimmed := *pod
			trimmed.ManagedFields = nil
			return &trimmed, nil
		}
		return object, nil
	})
	if err != nil {
		return nil, err
	}
	_, err = c.AddEventHandler(c.handler(func(types.UID) {}, c.noteFreed))
	return c, err
}

// OnChange calls changed for each pod that exists, and then for each change, until stop is called.
func (c *Cache) OnChange(changed func(types.UID)) (stop func(), err error) {
	registration, err := c.AddEventHandler(c.handler(changed, func(*corev1.Pod) {}))
	if err != nil {
		return nil, err
	}
	return func() { _ = c.RemoveEventHandler(registration) }, nil
}

// handler notes deletions itself, since handlers run in no order and changed may ask about them.
func (c *Cache) handler(changed func(types.UID), freed func(*corev1.Pod)) cache.ResourceEventHandler {
	deleted := func(object any) {
		if tombstone, ok := object.(cache.DeletedFinalStateUnknown); ok {
			object = tombstone.Obj
		}
		if pod, ok := object.(*corev1.Pod); ok {
			c.deleted.Add(pod.UID, nil)
			if !Ended(pod) {
				freed(pod)
			}
			changed(pod.UID)
		}
	}
	return cache.ResourceEventHandlerFuncs{
		AddFunc:    func(object any) { changed(object.(*corev1.Pod).UID) },
		DeleteFunc: deleted,
		UpdateFunc: func(old, current any) {
			before, after := old.(*corev1.Pod), current.(*corev1.Pod)
			// After a gap in the watch, a pod that was deleted and re-created looks like an update.
			if before.UID != after.UID {
				deleted(before)
			} else if Ended(after) && !Ended(before) {
				freed(after)
			}
			changed(after.UID)
		},
	}
}

func (c *Cache) noteFreed(pod *corev1.Pod) {
	address, err := netip.ParseAddr(pod.Status.PodIP)
	if err != nil {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for len(c.freed) > 0 && time.Since(c.freed[0].At) > addresses.Rest {
		c.freed = c.freed[1:]
	}
	c.freed = append(c.freed, Freed{Address: address, At: time.Now()})
}

// RecentlyFreed lists, oldest first, the addresses that may still have to rest.
func (c *Cache) RecentlyFreed() []Freed {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.freed)
}

// SawDeleted reports whether this replica saw the pod's deletion.
func (c *Cache) SawDeleted(uid types.UID) bool {
	_, saw := c.deleted.Get(uid)
	return saw
}

// ByUID returns nil when there is no such pod.
func (c *Cache) ByUID(uid types.UID) *corev1.Pod {
	found, _ := c.GetIndexer().ByIndex(byUID, string(uid)) // It fails only for an unknown index.
	if len(found) == 0 {
		return nil
	}
	return found[0].(*corev1.Pod)
}

// Pod looks a pod up by name.
func (c *Cache) Pod(namespace, name string) (*corev1.Pod, bool) {
	object, _, _ := c.GetStore().GetByKey(cache.NewObjectName(namespace, name).String()) // The in-memory store never fails.
	pod, ok := object.(*corev1.Pod)
	return pod, ok
}

// Pods returns all pods, in no particular order.
func (c *Cache) Pods() []*corev1.Pod {
	objects := c.GetStore().List()
	pods := make([]*corev1.Pod, len(objects))
	for i, object := range objects {
		pods[i] = object.(*corev1.Pod)
	}
	return pods
}

// CatchUp returns once the cache shows the placements that the last leader wrote. Only Pending pods
// are listed for it: any that has got further is in its host's inventory.
func (c *Cache) CatchUp(ctx context.Context) error {
	pending := fields.AndSelectors(c.bound, fields.OneTermEqualSelector("status.phase", string(corev1.PodPending)))
	return wait.PollUntilContextCancel(ctx, catchUpPause, true, func(ctx context.Context) (bool, error) {
		list, err := c.client.CoreV1().Pods(metav1.NamespaceAll).List(ctx, metav1.ListOptions{FieldSelector: pending.String()})
		if err != nil {
			return false, fmt.Errorf("list the pending pods: %w", err)
		}
		return !slices.ContainsFunc(list.Items, c.lacksPlacementOf), nil
	})
}

func (c *Cache) lacksPlacementOf(live corev1.Pod) bool {
	latest, _ := placement.Of(&live) // An unreadable record is no placement to wait for.
	if !latest.Placed() {
		return false
	}
	cached := c.ByUID(live.UID)
	if cached == nil {
		return true
	}
	known, _ := placement.Of(cached)
	return known.Generation < latest.Generation
}

// Ended reports whether the pod has succeeded or failed.
func Ended(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

// Newer reports whether a is a later version of the same pod than b.
func Newer(a, b *corev1.Pod) bool {
	order, err := resourceversion.CompareResourceVersion(a.ResourceVersion, b.ResourceVersion)
	return err == nil && order > 0
}
