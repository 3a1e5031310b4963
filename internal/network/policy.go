package network

import (
	"fmt"
	"maps"
	"net/netip"
	"reflect"
	"slices"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/network/nft"
)

const policyTableName = "vmpool-policy"

// policy is a pod's NetworkPolicy message, checked. A nil policy or direction restricts nothing.
type policy struct {
	ingress, egress *allowance
	// standIn makes it differ from every real policy, so that the next one is never taken for a repeat.
	standIn bool
}

type allowance struct{ rules []policyRule }

type policyRule struct {
	// The peer is block less except, or a set, or with neither anyone.
	block  netip.Prefix
	except []netip.Prefix
	set    setUse
	ports  []portRange
}

type setUse struct {
	name      string
	withPorts bool
}

type portRange struct {
	protocol    uint8
	first, last uint16
}

// denyAll holds a pod whose own policy could not be read or applied.
func denyAll() *policy { return &policy{ingress: &allowance{}, egress: &allowance{}, standIn: true} }

func parsePolicy(message *podv1.NetworkPolicy) (*policy, error) {
	if message.GetIngress() == nil && message.GetEgress() == nil {
		return nil, nil
	}
	var p parser
	parsed := &policy{ingress: p.allowance(message.GetIngress()), egress: p.allowance(message.GetEgress())}
	return parsed, p.err
}

func (p *parser) allowance(message *podv1.Allowance) *allowance {
	if message == nil {
		return nil
	}
	return &allowance{each(message.GetRules(), p.policyRule)}
}

func (p *parser) policyRule(message *podv1.PolicyRule) (rule policyRule) {
	switch peer := message.GetPeer().(type) {
	case *podv1.PolicyRule_Block_:
		rule.block, rule.except = p.prefix(peer.Block.GetPrefix()), each(peer.Block.GetExcept(), p.prefix)
	case *podv1.PolicyRule_AddressSet:
		rule.set = setUse{name: peer.AddressSet}
	case *podv1.PolicyRule_EndpointSet:
		rule.set = setUse{name: peer.EndpointSet, withPorts: true}
	}
	// Either would otherwise be read as "anyone".
	if len(message.ProtoReflect().GetUnknown()) > 0 {
		p.fail("a policy rule has a field that this hostd does not know")
	} else if message.GetPeer() != nil && !rule.block.IsValid() && rule.set.name == "" {
		p.fail("a policy rule names no set")
	}
	rule.ports = each(message.GetPorts(), func(ports *podv1.PortRange) portRange {
		return portRange{p.protocol(ports.GetProtocol()), p.port(ports.GetFirst()), p.port(ports.GetLast())}
	})
	return rule
}

// SetPolicy changes what a plugged VM may reach and be reached by. Open connections go on.
func (n *Network) SetPolicy(address netip.Addr, policy *podv1.NetworkPolicy) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.setPolicy(address, policy)
}

func (n *Network) setPolicy(address netip.Addr, message *podv1.NetworkPolicy) error {
	next, err := parsePolicy(message)
	if err != nil {
		return err
	}
	previous := n.policies[address]
	if reflect.DeepEqual(previous, next) {
		return nil
	}
	n.policies[address] = next
	if err = n.writeTables(); err == nil {
		if next == nil {
			err = n.store.remove(policyFile(address))
		} else {
			err = n.store.write(policyFile(address), &hostv1.StoredNetwork{Policy: message})
		}
	}
	if err != nil {
		n.policies[address] = denyAll()
		return err
	}
	maps.DeleteFunc(n.policies, func(_ netip.Addr, p *policy) bool { return p == nil })
	n.metrics.isolated.Set(float64(len(n.policies)))
	return nil
}

// policyTable gives each isolated pod a chain for each direction. Both see a connection after its
// Service address has been translated.
func policyTable(policies map[netip.Addr]*policy, c *cluster) *nft.Table {
	builder := policyBuilder{cluster: c, setNames: map[setUse]string{}}
	egress := nft.Set{Name: "egress", Key: []nft.Field{nft.Source}, Jumps: true}
	ingress := nft.Set{Name: "ingress", Key: []nft.Field{nft.Destination}, Jumps: true}
	for _, address := range slices.SortedFunc(maps.Keys(policies), netip.Addr.Compare) {
		if p := policies[address]; p != nil {
			builder.isolate(&egress, address, nft.Destination, p.egress)
			builder.isolate(&ingress, address, nft.Source, p.ingress)
		}
	}
	return &nft.Table{
		Name: policyTableName,
		Sets: append(builder.sets, egress, ingress),
		Chains: append(builder.chains,
			// Before routing, to cover the host's own allowed endpoints too.
			nft.Chain{Name: "from-pod", Hook: nft.Filter(nft.Prerouting, nft.DestinationNAT+20), Rules: []nft.Rule{
				nft.Do(nft.From(taps), nft.Not(nft.Established()), nft.JumpBy(egress.Name, nft.Source)),
			}},
			// The host's own packets do not pass this hook: a pod's node may always reach it.
			nft.Chain{Name: "to-pod", Hook: nft.Filter(nft.Forward, nft.Filtering), Rules: []nft.Rule{
				nft.Do(nft.To(taps), nft.Not(nft.Established()), nft.JumpBy(ingress.Name, nft.Destination)),
			}}),
	}
}

type policyBuilder struct {
	cluster  *cluster
	setNames map[setUse]string
	sets     []nft.Set
	chains   []nft.Chain
}

func (b *policyBuilder) isolate(direction *nft.Set, pod netip.Addr, peer nft.Field, allowed *allowance) {
	if allowed == nil {
		return
	}
	// A pod cannot be cut off from itself.
	rules := []nft.Rule{nft.Do(nft.Within(peer, single(pod)), nft.Return())}
	for _, rule := range allowed.rules {
		match := b.matchPeer(rule, peer)
		if len(rule.ports) == 0 {
			rules = append(rules, nft.Do(match, nft.Return()))
		}
		for _, ports := range rule.ports {
			rules = append(rules, nft.Do(match, nft.Ports(ports.protocol, ports.first, ports.last), nft.Return()))
		}
	}
	name := direction.Name + "-" + tapName(pod)
	b.chains = append(b.chains, nft.Chain{Name: name, Rules: append(rules, nft.Drop())})
	direction.Elements = append(direction.Elements, nft.Element{Key: nft.Address(pod), Jump: name})
}

func (b *policyBuilder) matchPeer(rule policyRule, peer nft.Field) nft.Rule {
	if rule.set.name == "" {
		var match nft.Rule
		if rule.block.IsValid() {
			match = nft.Within(peer, rule.block)
		}
		for _, except := range rule.except {
			match = nft.Do(match, nft.Not(nft.Within(peer, except)))
		}
		return match
	}

	key, tuple := []nft.Field{peer}, func(e endpoint) nft.Tuple { return nft.Address(e.address) }
	if rule.set.withPorts {
		key, tuple = append(key, nft.Protocol, nft.DestinationPort), endpoint.tuple
	}
	name, ok := b.setNames[rule.set]
	if !ok {
		name = fmt.Sprintf("peers-%d", len(b.sets))
		b.setNames[rule.set] = name
		b.sets = append(b.sets, nft.Set{Name: name, Key: key, Elements: elements(b.cluster.sets[rule.set.name], tuple)})
	}
	return nft.In(name, key...)
}
