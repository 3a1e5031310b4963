// Package vmsnapshotstest has an in-memory VMSnapshot client for unit tests.
package vmsnapshotstest

import (
	"errors"
	"strconv"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/types"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/gentype"
	clienttesting "k8s.io/client-go/testing"

	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/pool/vmsnapshots"
)

// Client is a vmsnapshots.Client that, like the API server, gives out UIDs and versions, refuses a
// write that was made from an old version, and honours finalizers.
type Client struct {
	*clienttesting.Fake
	tracker clienttesting.ObjectTracker
	// version is guarded by the lock under which reactors run.
	version int
}

// NewClient returns a client that starts with the given snapshots.
func NewClient(snapshots ...*v1alpha1.VMSnapshot) *Client {
	scheme := runtime.NewScheme()
	utilruntime.Must(v1alpha1.AddToScheme(scheme))
	c := &Client{Fake: &clienttesting.Fake{}, tracker: clienttesting.NewObjectTracker(scheme, serializer.NewCodecFactory(scheme).UniversalDecoder())}
	for _, snapshot := range snapshots {
		utilruntime.Must(c.tracker.Add(snapshot))
	}
	c.AddReactor("create", "*", c.create)
	c.AddReactor("update", "*", c.update)
	c.AddReactor("delete", "*", c.delete)
	c.AddReactor("*", "*", clienttesting.ObjectReaction(c.tracker))
	c.AddWatchReactor("*", func(action clienttesting.Action) (bool, watch.Interface, error) {
		watcher, err := c.tracker.Watch(vmsnapshots.Resource, action.GetNamespace(), action.(clienttesting.WatchActionImpl).ListOptions)
		return true, watcher, err
	})
	return c
}

func (c *Client) stamp(snapshot *v1alpha1.VMSnapshot) *v1alpha1.VMSnapshot {
	c.version++
	snapshot = snapshot.DeepCopy()
	snapshot.ResourceVersion = strconv.Itoa(c.version)
	return snapshot
}

func (c *Client) create(action clienttesting.Action) (bool, runtime.Object, error) {
	snapshot := c.stamp(action.(clienttesting.CreateAction).GetObject().(*v1alpha1.VMSnapshot))
	snapshot.UID, snapshot.CreationTimestamp = types.UID("snapshot-"+snapshot.ResourceVersion), metav1.NewTime(time.Now().Truncate(time.Second))
	return true, snapshot, c.tracker.Create(vmsnapshots.Resource, snapshot, action.GetNamespace())
}

func (c *Client) update(action clienttesting.Action) (bool, runtime.Object, error) {
	sent := action.(clienttesting.UpdateAction).GetObject().(*v1alpha1.VMSnapshot)
	stored, err := c.tracker.Get(vmsnapshots.Resource, sent.Namespace, sent.Name)
	if err != nil {
		return true, nil, err
	}
	if stored.(*v1alpha1.VMSnapshot).ResourceVersion != sent.ResourceVersion {
		return true, nil, apierrors.NewConflict(vmsnapshots.Resource.GroupResource(), sent.Name, errors.New("the object has changed"))
	}
	return c.store(c.stamp(sent))
}

func (c *Client) delete(action clienttesting.Action) (bool, runtime.Object, error) {
	stored, err := c.tracker.Get(vmsnapshots.Resource, action.GetNamespace(), action.(clienttesting.DeleteAction).GetName())
	if err != nil {
		return true, nil, err
	}
	snapshot := c.stamp(stored.(*v1alpha1.VMSnapshot))
	snapshot.DeletionTimestamp = new(metav1.Now())
	return c.store(snapshot)
}

func (c *Client) store(snapshot *v1alpha1.VMSnapshot) (bool, runtime.Object, error) {
	if snapshot.DeletionTimestamp != nil && len(snapshot.Finalizers) == 0 {
		return true, snapshot, c.tracker.Delete(vmsnapshots.Resource, snapshot.Namespace, snapshot.Name)
	}
	return true, snapshot, c.tracker.Update(vmsnapshots.Resource, snapshot, snapshot.Namespace)
}

// In returns the client of one namespace, or of all.
func (c *Client) In(namespace string) vmsnapshots.Namespaced {
	return gentype.NewFakeClientWithList(c.Fake, namespace, vmsnapshots.Resource, v1alpha1.GroupVersion.WithKind("VMSnapshot"),
		func() *v1alpha1.VMSnapshot { return &v1alpha1.VMSnapshot{} },
		func() *v1alpha1.VMSnapshotList { return &v1alpha1.VMSnapshotList{} },
		func(to, from *v1alpha1.VMSnapshotList) { to.ListMeta = from.ListMeta },
		func(list *v1alpha1.VMSnapshotList) []*v1alpha1.VMSnapshot { return gentype.ToPointerSlice(list.Items) },
		func(list *v1alpha1.VMSnapshotList, items []*v1alpha1.VMSnapshot) {
			list.Items = gentype.FromPointerSlice(items)
		},
	)
}

// IsWatchListSemanticsUnSupported makes informers list and then watch.
func (*Client) IsWatchListSemanticsUnSupported() bool { return true }
