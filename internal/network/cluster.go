package network

import (
	"maps"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/network/nft"
)

// cluster is the Services and policy sets that the host knows. It is never changed in place.
type cluster struct {
	message  *hostv1.Cluster
	services map[string][]frontend
	sets     map[string][]endpoint
	// table is built on first use.
	table *nft.Table
}

// frontend is one address and port of a Service.
type frontend struct {
	endpoint
	backends []endpoint
	sticky   bool
}

func newCluster() *cluster {
	return &cluster{
		message:  &hostv1.Cluster{Services: map[string]*hostv1.Service{}, Sets: map[string]*hostv1.EndpointSet{}},
		services: map[string][]frontend{}, sets: map[string][]endpoint{},
	}
}

// with returns the cluster after a change.
func (c *cluster) with(change *hostv1.Cluster) (*cluster, error) {
	next := &cluster{
		message:  &hostv1.Cluster{Services: maps.Clone(c.message.Services), Sets: maps.Clone(c.message.Sets)},
		services: maps.Clone(c.services), sets: maps.Clone(c.sets),
	}
	if len(change.GetServices()) == 0 {
		next.table = c.table
	}
	var p parser
	for name, service := range change.GetServices() {
		next.message.Services[name], next.services[name] = service, p.service(service)
		if proto.Size(service) == 0 {
			delete(next.message.Services, name)
			delete(next.services, name)
		}
	}
	for name, set := range change.GetSets() {
		next.message.Sets[name], next.sets[name] = set, each(set.GetMembers(), p.endpoint)
		if proto.Size(set) == 0 {
			delete(next.message.Sets, name)
			delete(next.sets, name)
		}
	}
	return next, p.err
}

func (p *parser) service(service *hostv1.Service) (frontends []frontend) {
	for _, port := range service.GetPorts() {
		backends := each(port.GetBackends(), p.endpoint)
		for _, address := range service.GetAddresses() {
			front := endpoint{p.address(address), p.protocol(port.GetProtocol()), p.port(port.GetPort())}
			frontends = append(frontends, frontend{front, backends, service.GetClientAffinity()})
		}
	}
	return frontends
}

// frontends lists them in a fixed order. Of Services that claim one address and port, the first
// by name has it.
func (c *cluster) frontends() (all []frontend) {
	seen := map[endpoint]bool{}
	for _, name := range slices.Sorted(maps.Keys(c.services)) {
		for _, front := range c.services[name] {
			if !seen[front.endpoint] {
				seen[front.endpoint] = true
				all = append(all, front)
			}
		}
	}
	return all
}

// UpdateCluster applies and stores a change to the Services and policy sets. With replace, the
// change is all that there is.
func (n *Network) UpdateCluster(change *hostv1.Cluster, replace bool) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	base := n.cluster
	if replace {
		base = newCluster()
	}
	next, err := base.with(change)
	if err != nil {
		return err
	}
	n.cluster = next
	n.metrics.services.Set(float64(len(next.services)))
	// The kernel comes first: a full disk must not keep a policy from being enforced.
	if err := n.writeTables(); err != nil {
		return err
	}
	if stale := changedUDPFrontends(n.flowsMatch, next); len(stale) > 0 {
		if err := forgetConnections(func(flow *netlink.ConntrackFlow) bool { return isStale(flow, stale) }); err != nil {
			return err
		}
	}
	n.flowsMatch = next
	return n.store.write(clusterFile, &hostv1.StoredNetwork{Cluster: next.message})
}

// changedUDPFrontends maps each UDP frontend whose backends have changed to its new ones.
func changedUDPFrontends(previous, next *cluster) map[endpoint][]endpoint {
	udp := func(c *cluster) map[endpoint][]endpoint {
		backends := map[endpoint][]endpoint{}
		for _, front := range c.frontends() {
			if front.protocol == unix.IPPROTO_UDP {
				backends[front.endpoint] = front.backends
			}
		}
		return backends
	}
	before, after := udp(previous), udp(next)
	changed := map[endpoint][]endpoint{}
	for _, side := range []map[endpoint][]endpoint{before, after} {
		for front := range side {
			if !slices.Equal(before[front], after[front]) {
				changed[front] = after[front]
			}
		}
	}
	return changed
}

// isStale finds a UDP flow that goes to a backend that has left. UDP never notices by itself.
func isStale(flow *netlink.ConntrackFlow, changed map[endpoint][]endpoint) bool {
	backends, ok := changed[endpoint{addressOf(flow.Forward.DstIP), flow.Forward.Protocol, flow.Forward.DstPort}]
	return ok && !slices.ContainsFunc(backends, func(backend endpoint) bool {
		return backend.address == addressOf(flow.Reverse.SrcIP) && backend.port == flow.Reverse.SrcPort
	})
}
