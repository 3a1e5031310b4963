package clusternet

import (
	"cmp"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/utils/ptr"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
)

// labelProxyName marks a Service that some proxy other than the usual one serves.
const labelProxyName = "service.kubernetes.io/service-proxy-name"

// describeService says how hosts translate a Service, as kube-proxy would on the node of this name.
// It returns nil for one that has no address to translate.
func describeService(service *corev1.Service, endpoints []*discoveryv1.EndpointSlice, nodeName string) *hostv1.Service {
	if _, foreign := service.Labels[labelProxyName]; foreign {
		return nil
	}
	candidates := slices.Concat(service.Spec.ClusterIPs, service.Spec.ExternalIPs)
	for _, ingress := range service.Status.LoadBalancer.Ingress {
		// A balancer that proxies, or that admits only some sources, must see the connection itself.
		if ptr.Deref(ingress.IPMode, corev1.LoadBalancerIPModeVIP) == corev1.LoadBalancerIPModeVIP && len(service.Spec.LoadBalancerSourceRanges) == 0 {
			candidates = append(candidates, ingress.IP)
		}
	}
	described := &hostv1.Service{ClientAffinity: service.Spec.SessionAffinity == corev1.ServiceAffinityClientIP}
	for _, candidate := range candidates {
		if address, ok := ipv4(candidate); ok {
			described.Addresses = append(described.Addresses, address.String())
		}
	}
	if len(described.Addresses) == 0 {
		return nil
	}
	if ptr.Deref(service.Spec.InternalTrafficPolicy, "") != corev1.ServiceInternalTrafficPolicyLocal {
		nodeName = ""
	}
	for _, port := range service.Spec.Ports {
		described.Ports = append(described.Ports, &hostv1.Service_Port{
			Protocol: protocolOf(port.Protocol), Port: uint32(port.Port), Backends: backends(port, endpoints, nodeName),
		})
	}
	return described
}

// backends lists a port's ready endpoints or, with none, those that still serve while they end.
func backends(port corev1.ServicePort, endpoints []*discoveryv1.EndpointSlice, onlyOnNode string) []*hostv1.Endpoint {
	var ready, ending []*hostv1.Endpoint
	for _, slice := range endpoints {
		index := slices.IndexFunc(slice.Ports, func(p discoveryv1.EndpointPort) bool {
			return ptr.Deref(p.Name, "") == port.Name && p.Port != nil && protocolOf(ptr.Deref(p.Protocol, "")) == protocolOf(port.Protocol)
		})
		if index < 0 {
			continue
		}
		for _, endpoint := range slice.Endpoints {
			if len(endpoint.Addresses) == 0 || onlyOnNode != "" && ptr.Deref(endpoint.NodeName, "") != onlyOnNode {
				continue
			}
			address, ok := ipv4(endpoint.Addresses[0])
			backend := &hostv1.Endpoint{Address: address.String(), Protocol: protocolOf(port.Protocol), Port: uint32(*slice.Ports[index].Port)}
			switch conditions := endpoint.Conditions; {
			case !ok:
			case ptr.Deref(conditions.Ready, true):
				ready = append(ready, backend)
			case ptr.Deref(conditions.Serving, true) && ptr.Deref(conditions.Terminating, false):
				ending = append(ending, backend)
			}
		}
	}
	if len(ready) == 0 {
		ready = ending
	}
	return sortedEndpoints(ready)
}

// sortedEndpoints gives equal lists one form, so that nothing unchanged is sent again.
func sortedEndpoints(endpoints []*hostv1.Endpoint) []*hostv1.Endpoint {
	compare := func(a, b *hostv1.Endpoint) int {
		return cmp.Or(cmp.Compare(a.Address, b.Address), cmp.Compare(a.Protocol, b.Protocol), cmp.Compare(a.Port, b.Port))
	}
	slices.SortFunc(endpoints, compare)
	return slices.CompactFunc(endpoints, func(a, b *hostv1.Endpoint) bool { return compare(a, b) == 0 })
}
