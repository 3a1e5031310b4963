// Package v1alpha1 holds the custom resources of the vmpool.io group.
//
// +kubebuilder:object:generate=true
// +groupName=vmpool.io
package v1alpha1

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// GroupVersion is the API group and version of these resources.
var GroupVersion = schema.GroupVersion{Group: "vmpool.io", Version: "v1alpha1"}

// AddToScheme registers these resources with a scheme.
func AddToScheme(scheme *runtime.Scheme) error {
	scheme.AddKnownTypes(GroupVersion, &VMHost{}, &VMHostList{}, &VMSnapshot{}, &VMSnapshotList{})
	metav1.AddToGroupVersion(scheme, GroupVersion)
	return nil
}
