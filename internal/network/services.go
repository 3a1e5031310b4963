package network

import (
	"fmt"

	"github.com/vmpool/vmpool/internal/network/nft"
)

const serviceTableName = "vmpool-services"

// serviceTable translates Service addresses for VMs, ahead of any kube-proxy. It has one chain for
// each number of backends, not for each Service, so a packet costs two lookups at any size.
func (c *cluster) serviceTable() *nft.Table {
	if c.table != nil {
		return c.table
	}
	indexed := func(index nft.Field) []nft.Field {
		return []nft.Field{nft.Destination, nft.Protocol, nft.DestinationPort, index}
	}
	services := nft.Set{Name: "services", Key: destination, Jumps: true}
	backends := nft.Set{Name: "backends", Key: indexed(nft.Random(1)), Value: []nft.Field{nft.Destination, nft.DestinationPort}}
	empty := nft.Set{Name: "empty", Key: destination}
	unserved := nft.Do(nft.From(taps), nft.Not(nft.Established()), nft.In(empty.Name, destination...))
	chains := []nft.Chain{
		{Name: "refuse", Hook: nft.Filter(nft.Prerouting, nft.DestinationNAT-10), Rules: []nft.Rule{
			nft.Do(unserved, nft.Reset()),
			nft.Do(unserved, nft.Reject()),
		}},
		{Name: "translate", Hook: nft.NAT(nft.Prerouting, nft.DestinationNAT-10), Rules: []nft.Rule{
			nft.Do(nft.From(taps), nft.JumpBy(services.Name, destination...)),
		}},
	}

	made := map[string]bool{}
	for _, front := range c.frontends() {
		count := len(front.backends)
		if count == 0 {
			empty.Elements = append(empty.Elements, nft.Element{Key: front.tuple()})
			continue
		}
		chain, pick := fmt.Sprintf("any-of-%d", count), nft.Random(count)
		if front.sticky {
			chain, pick = fmt.Sprintf("same-of-%d", count), nft.SourceHash(count)
		}
		if !made[chain] {
			made[chain] = true
			chains = append(chains, nft.Chain{Name: chain, Rules: []nft.Rule{nft.RedirectBy(backends.Name, indexed(pick)...)}})
		}
		services.Elements = append(services.Elements, nft.Element{Key: front.tuple(), Jump: chain})
		for i, backend := range front.backends {
			backends.Elements = append(backends.Elements, nft.Element{
				Key: front.tuple() + nft.Index(i), Value: nft.Address(backend.address) + nft.Port(backend.port),
			})
		}
	}
	c.table = &nft.Table{Name: serviceTableName, Sets: []nft.Set{services, backends, empty}, Chains: chains}
	return c.table
}
