// Package vmhoststest has an in-memory VMHost client for unit tests.
package vmhoststest

import (
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/gentype"
	clienttesting "k8s.io/client-go/testing"

	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/pool/vmhosts"
)

// Client is a vmhosts.Client that keeps its objects in memory and checks no preconditions.
type Client struct {
	*gentype.FakeClientWithList[*v1alpha1.VMHost, *v1alpha1.VMHostList]
}

// NewClient returns a client that starts with the given hosts.
func NewClient(hosts ...*v1alpha1.VMHost) *Client {
	scheme := runtime.NewScheme()
	utilruntime.Must(v1alpha1.AddToScheme(scheme))
	tracker := clienttesting.NewObjectTracker(scheme, serializer.NewCodecFactory(scheme).UniversalDecoder())
	for _, host := range hosts {
		utilruntime.Must(tracker.Add(host))
	}
	fake := &clienttesting.Fake{}
	fake.AddReactor("*", "*", clienttesting.ObjectReaction(tracker))
	fake.AddWatchReactor("*", func(action clienttesting.Action) (bool, watch.Interface, error) {
		watcher, err := tracker.Watch(vmhosts.Resource, "", action.(clienttesting.WatchActionImpl).ListOptions)
		return true, watcher, err
	})
	return &Client{gentype.NewFakeClientWithList(fake, "", vmhosts.Resource, v1alpha1.GroupVersion.WithKind("VMHost"),
		func() *v1alpha1.VMHost { return &v1alpha1.VMHost{} },
		func() *v1alpha1.VMHostList { return &v1alpha1.VMHostList{} },
		func(to, from *v1alpha1.VMHostList) { to.ListMeta = from.ListMeta },
		func(list *v1alpha1.VMHostList) []*v1alpha1.VMHost { return gentype.ToPointerSlice(list.Items) },
		func(list *v1alpha1.VMHostList, items []*v1alpha1.VMHost) {
			list.Items = gentype.FromPointerSlice(items)
		},
	)}
}

// IsWatchListSemanticsUnSupported makes informers list and then watch.
func (*Client) IsWatchListSemanticsUnSupported() bool { return true }
