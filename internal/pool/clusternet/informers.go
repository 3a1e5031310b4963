package clusternet

import (
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/client-go/informers"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/api/v1alpha1"
)

// The indexes of the informers.
const (
	byNode       = "node"
	byService    = "service"
	byUnreadyPod = "unready-pod"
)

// podsElsewhere follows the pods that are bound to any node but one.
func podsElsewhere(factory informers.SharedInformerFactory, node string) cache.SharedIndexInformer {
	const field = "spec.nodeName"
	elsewhere := fields.AndSelectors(fields.OneTermNotEqualSelector(field, ""), fields.OneTermNotEqualSelector(field, node))
	return factory.InformerFor(&corev1.Pod{}, func(kube kubernetes.Interface, resync time.Duration) cache.SharedIndexInformer {
		return coreinformers.NewFilteredPodInformer(kube, metav1.NamespaceAll, resync,
			cache.Indexers{cache.NamespaceIndex: cache.MetaNamespaceIndexFunc, byNode: nodeOfPod},
			func(options *metav1.ListOptions) { options.FieldSelector = elsewhere.String() })
	})
}

func nodeOfPod(object any) ([]string, error) {
	return []string{object.(*corev1.Pod).Spec.NodeName}, nil
}

func serviceOfSlice(object any) ([]string, error) {
	return []string{serviceKey(object.(*discoveryv1.EndpointSlice))}, nil
}

func serviceKey(slice *discoveryv1.EndpointSlice) string {
	return slice.Namespace + "/" + slice.Labels[discoveryv1.LabelServiceName]
}

// trim keeps what the network needs of an object, since every pod of the other nodes is held.
func trim(object any) (any, error) {
	keep := func(m metav1.ObjectMeta) metav1.ObjectMeta {
		return metav1.ObjectMeta{Namespace: m.Namespace, Name: m.Name, Labels: m.Labels, ResourceVersion: m.ResourceVersion}
	}
	switch whole := object.(type) {
	case *corev1.Pod:
		return &corev1.Pod{
			ObjectMeta: keep(whole.ObjectMeta),
			Spec:       corev1.PodSpec{NodeName: whole.Spec.NodeName, HostNetwork: whole.Spec.HostNetwork, Containers: namedPortsOf(whole)},
			Status:     corev1.PodStatus{Phase: whole.Status.Phase, PodIP: whole.Status.PodIP, PodIPs: whole.Status.PodIPs},
		}, nil
	case *corev1.Node:
		node := &corev1.Node{
			ObjectMeta: keep(whole.ObjectMeta),
			Spec:       corev1.NodeSpec{PodCIDRs: whole.Spec.PodCIDRs},
			Status:     corev1.NodeStatus{Addresses: whole.Status.Addresses},
		}
		node.CreationTimestamp = whole.CreationTimestamp
		node.Annotations = map[string]string{
			api.AnnotationPodRange:   whole.Annotations[api.AnnotationPodRange],
			api.AnnotationOverlayVNI: whole.Annotations[api.AnnotationOverlayVNI],
		}
		return node, nil
	}
	if accessor, err := meta.Accessor(object); err == nil {
		accessor.SetManagedFields(nil)
		accessor.SetAnnotations(nil)
	}
	return object, nil
}

func namedPortsOf(pod *corev1.Pod) []corev1.Container {
	var named []corev1.ContainerPort
	for _, port := range portsOf(pod) {
		if port.Name != "" {
			named = append(named, port)
		}
	}
	if named == nil {
		return nil
	}
	return []corev1.Container{{Ports: named}}
}

// onChange calls changed with the object as it was and as it is, whichever exist.
func onChange[T any](informer cache.SharedIndexInformer, changed func(T)) (cache.ResourceEventHandlerRegistration, error) {
	notify := func(object any) {
		if tombstone, ok := object.(cache.DeletedFinalStateUnknown); ok {
			object = tombstone.Obj
		}
		if typed, ok := object.(T); ok {
			changed(typed)
		}
	}
	return informer.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc:    notify,
		UpdateFunc: func(before, after any) { notify(before); notify(after) },
		DeleteFunc: notify,
	})
}

// onSpecChange leaves out the writes of VMHosts' status, which come with every pod.
func onSpecChange(hosts cache.SharedIndexInformer, changed func()) (cache.ResourceEventHandlerRegistration, error) {
	return hosts.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc:    func(any) { changed() },
		DeleteFunc: func(any) { changed() },
		UpdateFunc: func(before, after any) {
			if !before.(*v1alpha1.VMHost).Spec.SameButForMoves(after.(*v1alpha1.VMHost).Spec) {
				changed()
			}
		},
	})
}

func typed[T any](objects []any) []T {
	all := make([]T, len(objects))
	for i, object := range objects {
		all[i] = object.(T)
	}
	return all
}

// indexed cannot fail for the indexes above.
func indexed[T any](informer cache.SharedIndexInformer, index, key string) []T {
	objects, _ := informer.GetIndexer().ByIndex(index, key)
	return typed[T](objects)
}
