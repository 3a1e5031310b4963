// Package vmhosts is the typed client and informer of the VMHost resource.
package vmhosts

import (
	"context"
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/gentype"
	"k8s.io/client-go/rest"

	"github.com/vmpool/vmpool/api/v1alpha1"
)

// Resource names VMHosts in API paths and errors.
var Resource = v1alpha1.GroupVersion.WithResource("vmhosts")

// Client reads and writes VMHosts, with the methods of client-go's generated clients.
type Client interface {
	Create(ctx context.Context, host *v1alpha1.VMHost, opts metav1.CreateOptions) (*v1alpha1.VMHost, error)
	Update(ctx context.Context, host *v1alpha1.VMHost, opts metav1.UpdateOptions) (*v1alpha1.VMHost, error)
	UpdateStatus(ctx context.Context, host *v1alpha1.VMHost, opts metav1.UpdateOptions) (*v1alpha1.VMHost, error)
	Delete(ctx context.Context, name string, opts metav1.DeleteOptions) error
	Get(ctx context.Context, name string, opts metav1.GetOptions) (*v1alpha1.VMHost, error)
	List(ctx context.Context, opts metav1.ListOptions) (*v1alpha1.VMHostList, error)
	Watch(ctx context.Context, opts metav1.ListOptions) (watch.Interface, error)
	Patch(ctx context.Context, name string, kind types.PatchType, patch []byte, opts metav1.PatchOptions, subresources ...string) (*v1alpha1.VMHost, error)
}

// NewClient returns a client for the API server that config names.
func NewClient(config *rest.Config) (Client, error) {
	scheme := runtime.NewScheme()
	if err := v1alpha1.AddToScheme(scheme); err != nil {
		return nil, err
	}
	config = rest.CopyConfig(config)
	config.GroupVersion = &v1alpha1.GroupVersion
	config.APIPath = "/apis"
	// Custom resources are not served as protobuf.
	config.ContentType = runtime.ContentTypeJSON
	config.AcceptContentTypes = runtime.ContentTypeJSON
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	client, err := rest.RESTClientFor(config)
	if err != nil {
		return nil, fmt.Errorf("making the VMHost client: %w", err)
	}
	return gentype.NewClientWithList(Resource.Resource, client, runtime.NewParameterCodec(scheme), "",
		func() *v1alpha1.VMHost { return &v1alpha1.VMHost{} },
		func() *v1alpha1.VMHostList { return &v1alpha1.VMHostList{} },
	), nil
}
