// Package vmsnapshots is the typed client and informer of the VMSnapshot resource.
package vmsnapshots

import (
	"context"
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/gentype"
	"k8s.io/client-go/rest"

	"github.com/vmpool/vmpool/api/v1alpha1"
)

// Resource names VMSnapshots in API paths and errors.
var Resource = v1alpha1.GroupVersion.WithResource("vmsnapshots")

// Client reaches the VMSnapshots of every namespace.
type Client interface {
	In(namespace string) Namespaced
}

// Namespaced reads and writes VMSnapshots, with the methods of client-go's generated clients.
type Namespaced interface {
	Create(ctx context.Context, snapshot *v1alpha1.VMSnapshot, opts metav1.CreateOptions) (*v1alpha1.VMSnapshot, error)
	Update(ctx context.Context, snapshot *v1alpha1.VMSnapshot, opts metav1.UpdateOptions) (*v1alpha1.VMSnapshot, error)
	UpdateStatus(ctx context.Context, snapshot *v1alpha1.VMSnapshot, opts metav1.UpdateOptions) (*v1alpha1.VMSnapshot, error)
	Delete(ctx context.Context, name string, opts metav1.DeleteOptions) error
	Get(ctx context.Context, name string, opts metav1.GetOptions) (*v1alpha1.VMSnapshot, error)
	List(ctx context.Context, opts metav1.ListOptions) (*v1alpha1.VMSnapshotList, error)
	Watch(ctx context.Context, opts metav1.ListOptions) (watch.Interface, error)
}

type client struct {
	rest       rest.Interface
	parameters runtime.ParameterCodec
}

// NewClient returns a client for the API server that config names.
func NewClient(config *rest.Config) (Client, error) {
	scheme := runtime.NewScheme()
	if err := v1alpha1.AddToScheme(scheme); err != nil {
		return nil, err
	}
	config = rest.CopyConfig(config)
	config.GroupVersion, config.APIPath = &v1alpha1.GroupVersion, "/apis"
	// Custom resources are not served as protobuf.
	config.ContentType, config.AcceptContentTypes = runtime.ContentTypeJSON, runtime.ContentTypeJSON
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	restClient, err := rest.RESTClientFor(config)
	if err != nil {
		return nil, fmt.Errorf("making the VMSnapshot client: %w", err)
	}
	return client{rest: restClient, parameters: runtime.NewParameterCodec(scheme)}, nil
}

func (c client) In(namespace string) Namespaced {
	return gentype.NewClientWithList(Resource.Resource, c.rest, c.parameters, namespace,
		func() *v1alpha1.VMSnapshot { return &v1alpha1.VMSnapshot{} },
		func() *v1alpha1.VMSnapshotList { return &v1alpha1.VMSnapshotList{} },
	)
}
