package clusternet

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/utils/ptr"

	"github.com/vmpool/vmpool/api"
)

// When the pool's Node has been silent, Kubernetes calls all its pods not ready and takes them out of their
// Services, although they run. Hosts keep the endpoints that they had meanwhile. The next leader must not
// empty them for the moments until it has restored each pod's readiness and the slices have followed.

const sliceController = "endpointslice-controller.k8s.io"

// serves reports whether the pool's last word on a pod was that it is ready. The pool gives a reason whenever
// it says otherwise, and the node controller gives none.
func serves(pod *corev1.Pod) bool {
	return pod.DeletionTimestamp == nil && slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Reason == ""
	})
}

// unreadyPod returns the key of the pod that Kubernetes holds out of a Service, if the endpoint is of one.
func unreadyPod(slice *discoveryv1.EndpointSlice, endpoint discoveryv1.Endpoint) (key string, ok bool) {
	if slice.Labels[discoveryv1.LabelManagedBy] != sliceController || endpoint.TargetRef == nil || ptr.Deref(endpoint.Conditions.Ready, true) {
		return "", false
	}
	return slice.Namespace + "/" + endpoint.TargetRef.Name, true
}

func unreadyPodsOfSlice(object any) (keys []string, _ error) {
	slice := object.(*discoveryv1.EndpointSlice)
	for _, endpoint := range slice.Endpoints {
		if key, ok := unreadyPod(slice, endpoint); ok {
			keys = append(keys, key)
		}
	}
	return keys, nil
}

// markServicesOf has the Services looked at again that count on a pod's own readiness.
func (v *View) markServicesOf(pod *corev1.Pod) {
	for _, slice := range indexed[*discoveryv1.EndpointSlice](v.slices, byUnreadyPod, pod.Namespace+"/"+pod.Name) {
		v.mark(serviceKey(slice), false, false)
	}
}

// endpointsOf returns a Service's slices, in which each of the pool's pods that serves is ready.
func (v *View) endpointsOf(service string) []*discoveryv1.EndpointSlice {
	all := indexed[*discoveryv1.EndpointSlice](v.slices, byService, service)
	for i, shared := range all {
		for j, endpoint := range shared.Endpoints {
			key, unready := unreadyPod(shared, endpoint)
			if !unready {
				continue
			}
			object, _, _ := v.ownPods.GetStore().GetByKey(key)
			pod, exists := object.(*corev1.Pod)
			if exists && pod.Spec.NodeName == api.NodeName(v.settings.Pool) && serves(pod) && slices.Contains(endpoint.Addresses, pod.Status.PodIP) {
				if all[i] == shared {
					all[i] = shared.DeepCopy()
				}
				all[i].Endpoints[j].Conditions.Ready = new(true)
			}
		}
	}
	return all
}
