package clusternet

import (
	"cmp"
	"math"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// countRules is how many rules a policy can come to: one for each pair of a peer and a port.
func countRules(spec *networkingv1.NetworkPolicySpec) (count int) {
	add := func(peers []networkingv1.NetworkPolicyPeer, ports []networkingv1.NetworkPolicyPort) {
		matches := len(peers)
		for _, peer := range peers {
			if peer.IPBlock != nil {
				matches += len(peer.IPBlock.Except)
			}
		}
		count += max(matches, 1) * max(len(ports), 1)
	}
	for _, rule := range spec.Ingress {
		add(rule.From, rule.Ports)
	}
	for _, rule := range spec.Egress {
		add(rule.To, rule.Ports)
	}
	return count
}

// compilePolicy unites the policies of a pod's namespace that select it. It is nil when none does.
func compilePolicy(pod *corev1.Pod, policies []*networkingv1.NetworkPolicy) *podv1.NetworkPolicy {
	policies = slices.SortedFunc(slices.Values(policies), func(a, b *networkingv1.NetworkPolicy) int { return cmp.Compare(a.Name, b.Name) })
	compiled, left := &podv1.NetworkPolicy{}, podv1.MaxPolicyRules
	for _, policy := range policies {
		if !selectorOf(&policy.Spec.PodSelector).Matches(labels.Set(pod.Labels)) {
			continue
		}
		if count := countRules(&policy.Spec); count <= left {
			left -= count
		} else {
			compiled.TooLarge = append(compiled.TooLarge, policy.Name)
			policy = &networkingv1.NetworkPolicy{Spec: networkingv1.NetworkPolicySpec{PolicyTypes: policy.Spec.PolicyTypes}}
		}
		compiler := policyCompiler{namespace: policy.Namespace}
		if slices.Contains(policy.Spec.PolicyTypes, networkingv1.PolicyTypeIngress) {
			compiled.Ingress = &podv1.Allowance{Rules: append(compiled.GetIngress().GetRules(), compiler.ingress(policy, pod)...)}
		}
		if slices.Contains(policy.Spec.PolicyTypes, networkingv1.PolicyTypeEgress) {
			compiled.Egress = &podv1.Allowance{Rules: append(compiled.GetEgress().GetRules(), compiler.egress(policy)...)}
		}
	}
	if compiled.Ingress == nil && compiled.Egress == nil {
		return nil
	}
	return compiled
}

// setsOf lists the sets that any pod's rules from this policy can name.
func setsOf(policy *networkingv1.NetworkPolicy) []peerSet {
	if countRules(&policy.Spec) > podv1.MaxPolicyRules {
		return nil
	}
	compiler := policyCompiler{namespace: policy.Namespace}
	for _, rule := range policy.Spec.Ingress {
		compiler.rules(rule.From, nil)
	}
	compiler.egress(policy)
	return compiler.sets
}

type policyCompiler struct {
	namespace string
	// sets collects those that the rules so far have named.
	sets []peerSet
}

func (c *policyCompiler) ingress(policy *networkingv1.NetworkPolicy, pod *corev1.Pod) (rules []*podv1.PolicyRule) {
	for _, rule := range policy.Spec.Ingress {
		ports, named := splitPorts(rule.Ports)
		for _, name := range named {
			for _, number := range name.on(pod) {
				ports = append(ports, &podv1.PortRange{Protocol: name.Protocol, First: number, Last: number})
			}
		}
		// No ports left means that the pod has none of those names, not that all ports are open.
		if len(ports) > 0 || len(rule.Ports) == 0 {
			rules = append(rules, c.rules(rule.From, ports)...)
		}
	}
	return rules
}

func (c *policyCompiler) egress(policy *networkingv1.NetworkPolicy) (rules []*podv1.PolicyRule) {
	for _, rule := range policy.Spec.Egress {
		ports, named := splitPorts(rule.Ports)
		if len(ports) > 0 || len(rule.Ports) == 0 {
			rules = append(rules, c.rules(rule.To, ports)...)
		}
		peers := rule.To
		if len(peers) == 0 {
			peers = []networkingv1.NetworkPolicyPeer{{IPBlock: &networkingv1.IPBlock{CIDR: "0.0.0.0/0"}}}
		}
		// Each destination gives a name its own number.
		for _, name := range named {
			for _, peer := range peers {
				rules = append(rules, &podv1.PolicyRule{Peer: &podv1.PolicyRule_EndpointSet{EndpointSet: c.use(peer, name)}})
			}
		}
	}
	return rules
}

func (c *policyCompiler) rules(peers []networkingv1.NetworkPolicyPeer, ports []*podv1.PortRange) (rules []*podv1.PolicyRule) {
	if len(peers) == 0 {
		return []*podv1.PolicyRule{{Ports: ports}}
	}
	for _, peer := range peers {
		if peer.IPBlock == nil {
			rules = append(rules, &podv1.PolicyRule{Peer: &podv1.PolicyRule_AddressSet{AddressSet: c.use(peer, namedPort{})}, Ports: ports})
		} else if block, ok := blockOf(peer.IPBlock); ok {
			rules = append(rules, &podv1.PolicyRule{Peer: &podv1.PolicyRule_Block_{Block: block.message()}, Ports: ports})
		}
	}
	return rules
}

func (c *policyCompiler) use(peer networkingv1.NetworkPolicyPeer, port namedPort) string {
	set := newPeerSet(c.namespace, peer, port)
	c.sets = append(c.sets, set)
	return set.name()
}

// namedPort is a port that each pod numbers for itself.
type namedPort struct {
	Name     string
	Protocol podv1.Protocol
}

func (n namedPort) on(pod *corev1.Pod) (numbers []uint32) {
	for _, port := range portsOf(pod) {
		if port.Name == n.Name && protocolOf(port.Protocol) == n.Protocol {
			numbers = append(numbers, uint32(port.ContainerPort))
		}
	}
	return numbers
}

func portsOf(pod *corev1.Pod) (ports []corev1.ContainerPort) {
	for _, containers := range [][]corev1.Container{pod.Spec.Containers, pod.Spec.InitContainers} {
		for i := range containers {
			ports = append(ports, containers[i].Ports...)
		}
	}
	return ports
}

func splitPorts(ports []networkingv1.NetworkPolicyPort) (ranges []*podv1.PortRange, named []namedPort) {
	for _, port := range ports {
		protocol := protocolOf(ptr.Deref(port.Protocol, ""))
		switch {
		case port.Port == nil:
			ranges = append(ranges, &podv1.PortRange{Protocol: protocol, Last: math.MaxUint16})
		case port.Port.Type == intstr.String:
			named = append(named, namedPort{port.Port.StrVal, protocol})
		default:
			ranges = append(ranges, &podv1.PortRange{Protocol: protocol, First: uint32(port.Port.IntVal), Last: uint32(ptr.Deref(port.EndPort, port.Port.IntVal))})
		}
	}
	return ranges, named
}
