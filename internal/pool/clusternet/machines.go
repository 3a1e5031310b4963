package clusternet

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strconv"

	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/api"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/api/v1alpha1"
)

// Surroundings is the part of a pool's routes that comes from the rest of the cluster.
type Surroundings struct {
	nodes       []clusterNode
	otherRanges []string
	otherHosts  []string
	allowed     []allowedEndpoint
}

type allowedEndpoint struct {
	address  string
	protocol podv1.Protocol
	port     uint32
}

type clusterNode struct {
	name string
	// addresses starts with the node's end of the overlay.
	addresses []netip.Addr
	prefixes  []string
	gateway   bool
	relays    bool
	// host is the VMHost that runs on the node, if its label agrees.
	host string
}

// isPoolNode tells a pool's virtual Node from a machine.
func isPoolNode(node *corev1.Node) bool {
	pool, labelled := node.Labels[api.LabelPool]
	return labelled && node.Name == api.NodeName(pool)
}

// NodeAddresses lists a node's internal IPv4 addresses.
func NodeAddresses(node *corev1.Node) (addresses []netip.Addr) {
	for _, candidate := range node.Status.Addresses {
		if address, ok := ipv4(candidate.Address); ok && candidate.Type == corev1.NodeInternalIP {
			addresses = append(addresses, address)
		}
	}
	return addresses
}

func survey(settings Settings, nodes []*corev1.Node, hosts []*v1alpha1.VMHost, podsOn func(node string) []*corev1.Pod) *Surroundings {
	s := &Surroundings{}
	hostOn := map[string]string{}
	for _, host := range hosts {
		if host.Spec.Pool == settings.Pool {
			hostOn[host.Spec.Enrolment.NodeName] = max(host.Name, hostOn[host.Spec.Enrolment.NodeName])
		} else if address, ok := ipv4(host.Spec.Enrolment.Address); ok {
			s.otherHosts = append(s.otherHosts, address.String())
		}
	}
	var otherPools []string
	for _, node := range nodes {
		if other, ok := ipv4Prefix(node.Annotations[api.AnnotationPodRange]); ok && isPoolNode(node) && !other.Overlaps(settings.PodRange) {
			s.otherRanges, otherPools = append(s.otherRanges, other.String()), append(otherPools, node.Labels[api.LabelPool])
		}
	}
	for _, node := range nodes {
		addresses := NodeAddresses(node)
		if len(addresses) == 0 || isPoolNode(node) {
			continue
		}
		lacks := func(pool string) bool {
			return node.Labels[api.LabelGateway(pool)] == "" && node.Labels[api.LabelHostdOf] != pool
		}
		_, isGateway := node.Labels[api.LabelGateway(settings.Pool)]
		described := clusterNode{
			name: node.Name, addresses: addresses, gateway: isGateway && settings.Gateways, relays: !slices.ContainsFunc(otherPools, lacks),
			prefixes: prefixesOf(node, addresses, podsOn(node.Name), settings.PodRange),
		}
		// A host names its node itself, and must not draw another node's traffic by that.
		if node.Labels[api.LabelHostdOf] == settings.Pool {
			described.host = hostOn[node.Name]
		}
		s.nodes = append(s.nodes, described)
	}
	slices.SortFunc(s.nodes, func(a, b clusterNode) int { return cmp.Compare(a.name, b.name) })
	slices.Sort(s.otherRanges)
	slices.Sort(s.otherHosts)
	return s
}

// prefixesOf covers a node and its pods. A CNI with its own address plan ignores the node's
// podCIDR, so that counts only while it holds all the node's pods; otherwise each pod is listed.
func prefixesOf(node *corev1.Node, own []netip.Addr, pods []*corev1.Pod, poolRange netip.Prefix) []string {
	var assigned, single []netip.Prefix
	for _, text := range node.Spec.PodCIDRs {
		if prefix, ok := ipv4Prefix(text); ok && !prefix.Overlaps(poolRange) {
			assigned = append(assigned, prefix)
		}
	}
	inUse := true
	for _, pod := range pods {
		if address, ok := addressOf(pod); ok && !poolRange.Contains(address) {
			single = append(single, netip.PrefixFrom(address, 32))
			inUse = inUse && anyContains(assigned, address)
		}
	}
	prefixes := single
	if inUse {
		prefixes = assigned
	}
	for _, address := range own {
		prefixes = append(prefixes, netip.PrefixFrom(address, 32))
	}
	all := texts(prefixes)
	slices.Sort(all)
	return slices.Compact(all)
}

// Complete adds gateways, ordinary pods and other pools to routes that list the pool's hosts.
func (s *Surroundings) Complete(routes *hostv1.Routes) {
	routes.OtherRanges, routes.OtherHosts = s.otherRanges, s.otherHosts
	for _, allowed := range s.allowed {
		routes.AllowedEndpoints = append(routes.AllowedEndpoints, &hostv1.Endpoint{Address: allowed.address, Protocol: allowed.protocol, Port: allowed.port})
	}
	byName, byAddress := map[string]*hostv1.Routes_Peer{}, map[string]*hostv1.Routes_Peer{}
	for _, peer := range routes.Peers {
		byName[peer.Name], byAddress[peer.Address] = peer, peer
	}
	for _, node := range s.nodes {
		peer := byName[node.host]
		for _, address := range node.addresses {
			peer = cmp.Or(peer, byAddress[address.String()])
		}
		if peer == nil && node.gateway {
			peer = &hostv1.Routes_Peer{Name: node.name, Address: node.addresses[0].String(), GatewayOnly: true}
			routes.Peers = append(routes.Peers, peer)
		}
		if peer != nil {
			peer.Relays, peer.ClusterPrefixes = node.relays, node.prefixes
		}
	}
}

// conflict says why the pool cannot use its range or VNI. Of two pools that clash, the one whose
// Node is older stays.
func conflict(settings Settings, nodes []*corev1.Node) error {
	ownName := api.NodeName(settings.Pool)
	var own *corev1.Node
	if index := slices.IndexFunc(nodes, func(node *corev1.Node) bool { return node.Name == ownName }); index >= 0 {
		own = nodes[index]
	}
	// A pool whose settings have just been changed has no older claim to the new ones.
	established := own != nil
	for key, value := range settings.NodeAnnotations() {
		established = established && own.Annotations[key] == value
	}
	for _, node := range nodes {
		if node == own || established && cmp.Or(own.CreationTimestamp.Compare(node.CreationTimestamp.Time), cmp.Compare(own.Name, node.Name)) < 0 {
			continue
		}
		if !isPoolNode(node) {
			continue
		}
		pool := node.Labels[api.LabelPool]
		if other, ok := ipv4Prefix(node.Annotations[api.AnnotationPodRange]); ok && other.Overlaps(settings.PodRange) {
			return fmt.Errorf("the pod range %s overlaps %s of pool %q: give this pool another --pod-range", settings.PodRange, other, pool)
		}
		if node.Annotations[api.AnnotationOverlayVNI] == strconv.FormatUint(uint64(settings.VNI), 10) {
			return fmt.Errorf("pool %q already uses VNI %d: give this pool another --overlay-vni", pool, settings.VNI)
		}
	}
	return nil
}
