package vmsnapshots

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"
	"k8s.io/utils/lru"

	"github.com/vmpool/vmpool/api/v1alpha1"
)

const (
	byPod         = "pod"
	deletionsKept = 100_000
)

// Informer caches the VMSnapshots of all pools, since a new one does not say whose it is. Standbys
// run it too, and so remember deletions. What it returns is shared and must not be changed.
type Informer struct {
	cache.SharedIndexInformer
	deleted *lru.Cache
}

// NewInformer returns an informer that the caller must run.
func NewInformer(client Client) (*Informer, error) {
	all := client.In(metav1.NamespaceAll)
	source := &cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, opts metav1.ListOptions) (runtime.Object, error) {
			return all.List(ctx, opts)
		},
		WatchFuncWithContext: all.Watch,
	}
	unsaved := func(object any) ([]string, error) {
		if snapshot := object.(*v1alpha1.VMSnapshot); snapshot.Status.Manifest == "" && snapshot.Spec.PodName != "" {
			return []string{cache.NewObjectName(snapshot.Namespace, snapshot.Spec.PodName).String()}, nil
		}
		return nil, nil
	}
	i := &Informer{deleted: lru.New(deletionsKept)}
	i.SharedIndexInformer = cache.NewSharedIndexInformer(
		cache.ToListWatcherWithWatchListSemantics(source, client), &v1alpha1.VMSnapshot{}, 0, cache.Indexers{byPod: unsaved})
	_, err := i.OnChange(func(*v1alpha1.VMSnapshot, bool) {})
	return i, err
}

// Get returns nil when there is no such VMSnapshot.
func (i *Informer) Get(namespace, name string) *v1alpha1.VMSnapshot {
	object, _, _ := i.GetStore().GetByKey(cache.NewObjectName(namespace, name).String()) // The in-memory store never fails.
	snapshot, _ := object.(*v1alpha1.VMSnapshot)
	return snapshot
}

// List returns all VMSnapshots in no particular order.
func (i *Informer) List() []*v1alpha1.VMSnapshot { return typed(i.GetStore().List()) }

// WaitingFor returns the VMSnapshots that have yet to save the pod of that name.
func (i *Informer) WaitingFor(namespace, pod string) []*v1alpha1.VMSnapshot {
	objects, _ := i.GetIndexer().ByIndex(byPod, cache.NewObjectName(namespace, pod).String()) // It fails only for an unknown index.
	return typed(objects)
}

// SawDeleted reports whether this replica saw the VMSnapshot's deletion.
func (i *Informer) SawDeleted(uid types.UID) bool {
	_, saw := i.deleted.Get(uid)
	return saw
}

// OnChange calls changed for each VMSnapshot that exists, and then for each change, until stop is called.
func (i *Informer) OnChange(changed func(snapshot *v1alpha1.VMSnapshot, deleted bool)) (stop func(), err error) {
	deleted := func(object any) {
		if tombstone, ok := object.(cache.DeletedFinalStateUnknown); ok {
			object = tombstone.Obj
		}
		if snapshot, ok := object.(*v1alpha1.VMSnapshot); ok {
			i.deleted.Add(snapshot.UID, nil)
			changed(snapshot, true)
		}
	}
	registration, err := i.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc:    func(object any) { changed(object.(*v1alpha1.VMSnapshot), false) },
		DeleteFunc: deleted,
		UpdateFunc: func(old, current any) {
			before, after := old.(*v1alpha1.VMSnapshot), current.(*v1alpha1.VMSnapshot)
			// After a gap in the watch, one that was deleted and re-created looks like an update.
			if before.UID != after.UID {
				deleted(before)
			}
			changed(after, false)
		},
	})
	if err != nil {
		return nil, err
	}
	return func() { _ = i.RemoveEventHandler(registration) }, nil
}

func typed(objects []any) []*v1alpha1.VMSnapshot {
	snapshots := make([]*v1alpha1.VMSnapshot, len(objects))
	for i, object := range objects {
		snapshots[i] = object.(*v1alpha1.VMSnapshot)
	}
	return snapshots
}
