package network

import (
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/internal/network/nft"
)

const guardTableName = "vmpool-guard"

var (
	taps        = nft.Prefixed(tapPrefix)
	anyOverlay  = nft.Prefixed(overlayPrefix)
	destination = []nft.Field{nft.Destination, nft.Protocol, nft.DestinationPort}
	// tunnelPorts carry VXLAN and Geneve for the common CNIs, which believe the source inside.
	tunnelPorts = []uint16{4789, 8472, 6081}
)

// guardTable holds what a VM may send and reach, and how its source leaves the host.
// The topology is nil until the leader has first spoken.
func guardTable(config *Config, t *topology) *nft.Table {
	reach, known := reachRules(config.BlockedRanges, t), t != nil
	if !known {
		t = &topology{self: peer{address: config.Address}}
	}
	table := &nft.Table{
		Name: guardTableName,
		Sets: []nft.Set{
			hostSet(t), allowedSet(t),
			{Name: "self", Key: []nft.Field{nft.Source, nft.Destination}, Expiry: 10 * time.Second},
		},
		Chains: []nft.Chain{
			{Name: "identity", Hook: nft.Filter(nft.Prerouting, nft.BeforeTracking), Rules: []nft.Rule{
				nft.Do(nft.From(taps), nft.Not(nft.SourceMAC(mustMAC(GuestMAC))), nft.Drop()),
				nft.Do(nft.From(taps), nft.ForgedSource(), nft.Drop()),
			}},
			// After translation, so that a Service is no way round.
			{Name: "reach", Hook: nft.Filter(nft.Prerouting, nft.DestinationNAT+10), Rules: reach},
		},
	}
	if known {
		table.Chains = append(table.Chains,
			nft.Chain{Name: "host", Hook: nft.Filter(nft.Input, nft.Filtering), Rules: hostRules(t)},
			nft.Chain{Name: "source", Hook: nft.NAT(nft.Postrouting, nft.SourceNAT-20), Rules: sourceRules(t)})
	}
	if rate := uint64(config.BandwidthBitsPerSecond / 8); rate > 0 {
		table.Sets = append(table.Sets,
			nft.Set{Name: "sent", Key: []nft.Field{nft.Source}, Expiry: time.Minute},
			nft.Set{Name: "received", Key: []nft.Field{nft.Destination}, Expiry: time.Minute})
		table.Chains = append(table.Chains, nft.Chain{Name: "bandwidth", Hook: nft.Filter(nft.Forward, nft.Filtering+10), Rules: []nft.Rule{
			nft.Do(nft.From(taps), nft.Faster("sent", nft.Source, rate), nft.Drop()),
			nft.Do(nft.To(taps), nft.Faster("received", nft.Destination, rate), nft.Drop()),
		}})
	}
	return table
}

func hostSet(t *topology) nft.Set {
	hosts := append(t.addresses(func(p peer) bool { return !p.gatewayOnly }), t.otherHosts...)
	return nft.Set{Name: "hosts", Key: []nft.Field{nft.Destination}, Elements: elements(hosts, nft.Address)}
}

func allowedSet(t *topology) nft.Set {
	return nft.Set{Name: "allowed", Key: destination, Elements: elements(t.allowed, endpoint.tuple)}
}

func reachRules(blocked []netip.Prefix, t *topology) []nft.Rule {
	rules := []nft.Rule{
		nft.Do(nft.Not(nft.From(taps)), nft.Accept()),
		nft.Do(nft.Established(), nft.Accept()),
		nft.Do(nft.Invalid(), nft.Drop()),
	}
	if t == nil {
		return append(rules, nft.Drop())
	}
	rules = append(rules,
		// A rule cannot compare two fields, so this set is how sourceRules knows source = destination.
		nft.Remember("self", nft.Source, nft.Source),
		nft.Do(nft.In("allowed", destination...), nft.Accept()))
	for _, prefix := range blocked {
		rules = append(rules, nft.Do(nft.Within(nft.Destination, prefix), nft.Reject()))
	}
	rules = append(rules,
		nft.Do(nft.Not(nft.Routable()), nft.Reject()),
		nft.Do(nft.In("hosts", nft.Destination), nft.Reject()))
	for _, prefix := range t.vmRanges() {
		rules = append(rules, nft.Do(nft.Within(nft.Destination, prefix), nft.Accept()))
	}
	// Any other address may be one of a node's, which must not be made to unwrap a forged packet.
	for _, port := range append([]uint16{t.port}, tunnelPorts...) {
		rules = append(rules, nft.Do(nft.Ports(unix.IPPROTO_UDP, port, port), nft.Reject()))
	}
	for _, protocol := range []uint8{unix.IPPROTO_TCP, unix.IPPROTO_UDP, unix.IPPROTO_SCTP, unix.IPPROTO_ICMP} {
		rules = append(rules, nft.Do(nft.IsProtocol(protocol), nft.Accept()))
	}
	return append(rules, nft.Reject())
}

// hostRules keep other hosts' VMs from this host's addresses, of which they know only one.
func hostRules(t *topology) []nft.Rule {
	rules := []nft.Rule{
		nft.Do(nft.Established(), nft.Accept()),
		nft.Do(nft.In("allowed", destination...), nft.Accept()),
	}
	for _, prefix := range t.vmRanges() {
		rules = append(rules, nft.Do(nft.Within(nft.Source, prefix), nft.Reject()))
	}
	return rules
}

// sourceRules keep a VM's address inside the cluster, and masquerade it outside.
func sourceRules(t *topology) []nft.Rule {
	rules := []nft.Rule{
		// A guest would drop a packet from its own address.
		nft.Do(nft.From(taps), nft.In("self", nft.Source, nft.Destination), nft.SetSource(netip.MustParseAddr(Gateway))),
		nft.Do(nft.From(taps), nft.To(anyOverlay), nft.KeepSource()),
	}
	for _, prefix := range t.trustedSources() {
		rules = append(rules,
			nft.Do(nft.From(taps), nft.Within(nft.Destination, prefix), nft.KeepSource()),
			nft.Do(nft.To(taps), nft.Within(nft.Source, prefix), nft.KeepSource()))
	}
	return append(rules,
		nft.Do(nft.From(taps), nft.Masquerade()),
		// kube-proxy would masquerade a NodePort's client, and the kernel ends such a connection when
		// its device changes, as it does in a move.
		nft.Do(nft.To(taps), nft.Redirected(), nft.SetSource(t.self.address)))
}

// noIPv6Table holds even where a machine-wide setting turns IPv6 back on for the taps.
func noIPv6Table() *nft.Table {
	return &nft.Table{Name: guardTableName, IPv6: true, Chains: []nft.Chain{
		{Name: "identity", Hook: nft.Filter(nft.Prerouting, nft.BeforeTracking), Rules: []nft.Rule{nft.Do(nft.From(taps), nft.Drop())}},
	}}
}

func overlayTableName(vni uint32) string { return "vmpool-" + overlayName(vni) }

// overlayTable is on hosts and gateways alike. It admits only members to the overlay, and sees to
// it that replies come back the way that their connection went.
func overlayTable(t *topology) *nft.Table {
	overlay := nft.Named(overlayName(t.vni))
	overlayPort := nft.Ports(unix.IPPROTO_UDP, t.port, t.port)
	fromStranger := nft.Not(nft.In("members", nft.Source))

	source := []nft.Rule{
		// A VM has called a NodePort here, so the reply has to pass this node to be translated back.
		nft.Do(nft.From(anyOverlay), nft.Redirected(), nft.To(overlay), nft.SetSource(t.self.address)),
		nft.Do(nft.From(anyOverlay), nft.Redirected(), nft.Accept()),
		nft.Do(nft.From(overlay), nft.KeepSource()),
		nft.Do(nft.Not(nft.To(overlay)), nft.Accept()),
	}
	for _, prefix := range t.trustedSources() {
		source = append(source, nft.Do(nft.Within(nft.Source, prefix), nft.KeepSource()))
	}
	source = append(source, nft.SetSource(t.self.address))

	return &nft.Table{
		Name: overlayTableName(t.vni),
		Sets: []nft.Set{
			hostSet(t), allowedSet(t),
			{Name: "members", Key: []nft.Field{nft.Source}, Elements: elements(t.addresses(func(peer) bool { return true }), nft.Address)},
		},
		Chains: []nft.Chain{
			// Only one direction of such a connection passes here, which kube-proxy would drop as invalid.
			{Name: "transit", Hook: nft.Filter(nft.Prerouting, nft.BeforeTracking), Rules: []nft.Rule{
				nft.Do(nft.From(overlay), nft.Toward(anyOverlay), nft.Untrack()),
			}},
			{Name: "admit", Hook: nft.Filter(nft.Input, nft.Filtering), Rules: []nft.Rule{
				nft.Do(overlayPort, nft.VNI(t.vni), fromStranger, nft.Drop()),
			}},
			{Name: "relay", Hook: nft.Filter(nft.Forward, nft.Filtering), Rules: []nft.Rule{
				// Masquerading would give a pod's packet a member's address.
				nft.Do(overlayPort, nft.VNI(t.vni), nft.Not(nft.Within(nft.Destination, t.podRange)), fromStranger, nft.Drop()),
				// A NodePort here must not lead a VM to a host, which would see only this node.
				nft.Do(nft.From(overlay), nft.Redirected(), nft.Not(nft.Established()),
					nft.In("hosts", nft.Destination), nft.Not(nft.In("allowed", destination...)), nft.Reject()),
			}},
			{Name: "source", Hook: nft.NAT(nft.Postrouting, nft.SourceNAT-10), Rules: source},
		},
	}
}
