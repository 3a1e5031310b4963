package clusternet

import (
	"crypto/sha256"
	"fmt"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// peerSet is the pods that one peer of a policy means. Policies that mean the same share it.
type peerSet struct {
	// namespace is the only one to look in. When it is empty, namespaces selects them.
	namespace  string
	namespaces labels.Selector
	pods       labels.Selector
	// block narrows the pods by address.
	block *addressBlock
	// port, when it has a name, makes each member an address with that port.
	port namedPort
}

func newPeerSet(policyNamespace string, peer networkingv1.NetworkPolicyPeer, port namedPort) peerSet {
	set := peerSet{namespaces: labels.Everything(), pods: labels.Everything(), port: port}
	if peer.PodSelector != nil {
		set.pods = selectorOf(peer.PodSelector)
	}
	switch {
	case peer.IPBlock != nil:
		// An IPv6 block stays invalid, and so holds no address.
		block, _ := blockOf(peer.IPBlock)
		set.block = &block
	case peer.NamespaceSelector != nil:
		set.namespaces = selectorOf(peer.NamespaceSelector)
	default:
		set.namespace = policyNamespace
	}
	return set
}

// name is the same on every leader, so a pod's rules outlast a failover.
func (s peerSet) name() string {
	text := func(selector labels.Selector) string {
		_, selectable := selector.Requirements()
		return fmt.Sprintf("%q %t", selector.String(), selectable)
	}
	block := ""
	if s.block != nil {
		block = fmt.Sprint(s.block.prefix.String(), s.block.exceptions())
	}
	sum := sha256.Sum256(fmt.Appendf(nil, "%q %s %s %q %q %d", s.namespace, text(s.namespaces), text(s.pods), block, s.port.Name, s.port.Protocol))
	return fmt.Sprintf("%x", sum[:12])
}

func (s peerSet) members(namespaces []*corev1.Namespace, podsIn func(namespace string) []*corev1.Pod) []*hostv1.Endpoint {
	var pods []*corev1.Pod
	if s.namespace != "" {
		pods = podsIn(s.namespace)
	} else {
		for _, namespace := range namespaces {
			if s.namespaces.Matches(labels.Set(namespace.Labels)) {
				pods = append(pods, podsIn(namespace.Name)...)
			}
		}
	}
	var members []*hostv1.Endpoint
	for _, pod := range pods {
		address, ok := addressOf(pod)
		if !ok || !s.pods.Matches(labels.Set(pod.Labels)) || s.block != nil && !s.block.contains(address) {
			continue
		}
		if s.port.Name == "" {
			members = append(members, &hostv1.Endpoint{Address: address.String()})
			continue
		}
		for _, number := range s.port.on(pod) {
			members = append(members, &hostv1.Endpoint{Address: address.String(), Protocol: s.port.Protocol, Port: number})
		}
	}
	return sortedEndpoints(members)
}

// addressOf returns the address that is the pod's alone. A finished pod's may be another's by now.
func addressOf(pod *corev1.Pod) (netip.Addr, bool) {
	if pod.Spec.HostNetwork || pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed {
		return netip.Addr{}, false
	}
	for _, candidate := range pod.Status.PodIPs {
		if address, ok := ipv4(candidate.IP); ok {
			return address, true
		}
	}
	return ipv4(pod.Status.PodIP)
}

// selectorOf matches nothing for a selector that the API server should not have accepted.
func selectorOf(selector *metav1.LabelSelector) labels.Selector {
	parsed, err := metav1.LabelSelectorAsSelector(selector)
	if err != nil {
		return labels.Nothing()
	}
	return parsed
}

type addressBlock struct {
	prefix netip.Prefix
	except []netip.Prefix
}

// blockOf fails for a block with any part that is not IPv4: without that part it might admit more.
func blockOf(block *networkingv1.IPBlock) (addressBlock, bool) {
	prefix, ok := ipv4Prefix(block.CIDR)
	parsed := addressBlock{prefix: prefix}
	for _, text := range block.Except {
		except, valid := ipv4Prefix(text)
		parsed.except, ok = append(parsed.except, except), ok && valid
	}
	if !ok {
		return addressBlock{}, false
	}
	return parsed, true
}

func (b addressBlock) contains(address netip.Addr) bool {
	return b.prefix.Contains(address) && !anyContains(b.except, address)
}

func (b addressBlock) exceptions() []string { return texts(b.except) }

func (b addressBlock) message() *podv1.PolicyRule_Block {
	return &podv1.PolicyRule_Block{Prefix: b.prefix.String(), Except: b.exceptions()}
}

func anyContains(prefixes []netip.Prefix, address netip.Addr) bool {
	return slices.ContainsFunc(prefixes, func(prefix netip.Prefix) bool { return prefix.Contains(address) })
}

func texts[T fmt.Stringer](values []T) (all []string) {
	for _, value := range values {
		all = append(all, value.String())
	}
	return all
}
