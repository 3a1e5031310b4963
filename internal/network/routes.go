package network

import (
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const (
	// routeProtocol marks our routes, so that no other is ever touched.
	routeProtocol = 118
	// vmTable holds the routes that only VMs' packets take. It is also its rule's priority.
	vmTable = 8473
	// overlayMetric is above the taps', so that a local VM wins over a stale exception.
	overlayMetric = 1
)

// ErrOverlap marks a pool's range that this machine already routes elsewhere.
var ErrOverlap = errors.New("the pool's range is in use on this machine")

type routeKey struct {
	table  int
	prefix netip.Prefix
}

// wantedRoutes maps each destination to the peer that it is sent to.
func wantedRoutes(t *topology, uplink netip.Addr, hasVMs bool) map[routeKey]netip.Addr {
	routes := map[routeKey]netip.Addr{}
	for _, member := range t.others {
		for _, prefix := range member.prefixes {
			routes[routeKey{unix.RT_TABLE_MAIN, prefix}] = member.address
		}
		if !hasVMs {
			continue
		}
		// VMs answer nodes and their pods through the overlay, by which they were reached. The
		// underlay might drop a source that it does not know.
		routes[routeKey{vmTable, single(member.address)}] = member.address
		for _, prefix := range member.clusterPrefixes {
			routes[routeKey{vmTable, prefix}] = member.address
		}
	}
	if hasVMs && uplink.IsValid() {
		for _, prefix := range t.otherRanges {
			routes[routeKey{vmTable, prefix}] = uplink
		}
	}
	return routes
}

func listRoutes() ([]netlink.Route, error) {
	routes, err := dump(func() ([]netlink.Route, error) {
		return netlink.RouteListFiltered(netlink.FAMILY_V4, &netlink.Route{Table: unix.RT_TABLE_UNSPEC}, netlink.RT_FILTER_TABLE)
	})
	if err != nil {
		return nil, fmt.Errorf("list routes: %w", err)
	}
	return routes, nil
}

func backstopMetric(vni uint32) int { return overlayMetric + int(vni) }

// isBackstop finds the route that stops a pool's unassigned addresses from leaking to the default
// route. It has no device, so its metric says whose it is.
func isBackstop(route netlink.Route, vni uint32) bool {
	return route.Protocol == routeProtocol && route.Type == unix.RTN_UNREACHABLE && route.Priority == backstopMetric(vni)
}

func syncRoutes(link netlink.Link, t *topology, wanted map[routeKey]netip.Addr) (changes int, err error) {
	existing, err := listRoutes()
	if err != nil {
		return 0, err
	}
	index := link.Attrs().Index
	present := map[routeKey]netip.Addr{}
	var stale []netlink.Route
	hasBackstop := false
	for _, route := range existing {
		key := routeKey{route.Table, prefixOf(route.Dst)}
		switch {
		case isBackstop(route, t.vni) && key.prefix == t.podRange:
			hasBackstop = true
		case isBackstop(route, t.vni):
			stale = append(stale, route)
		case isDiversion(route):
			if route.LinkIndex == index && !t.hasPeer(addressOf(route.Gw)) {
				stale = append(stale, route)
			}
		case route.Protocol == routeProtocol && route.LinkIndex == index:
			if present[key] = addressOf(route.Gw); !wanted[key].IsValid() {
				stale = append(stale, route)
			}
		}
	}

	var errs []error
	apply := func(change func(*netlink.Route) error, route *netlink.Route) {
		changes++
		if err := change(route); err != nil {
			errs = append(errs, fmt.Errorf("route %s: %w", route.Dst, err))
		}
	}
	if !hasBackstop {
		apply(netlink.RouteReplace, &netlink.Route{Dst: ipNet(t.podRange), Type: unix.RTN_UNREACHABLE, Protocol: routeProtocol, Priority: backstopMetric(t.vni)})
	}
	for key, via := range wanted {
		if present[key] != via {
			apply(netlink.RouteReplace, &netlink.Route{
				Table: key.table, Dst: ipNet(key.prefix), Gw: via.AsSlice(), Src: t.self.address.AsSlice(),
				LinkIndex: index, Flags: int(netlink.FLAG_ONLINK), Protocol: routeProtocol, Priority: overlayMetric,
			})
		}
	}
	for _, route := range stale {
		apply(netlink.RouteDel, &route)
	}
	return changes, errors.Join(errs...)
}

func removeBackstop(vni uint32) error {
	routes, err := listRoutes()
	for _, route := range routes {
		if isBackstop(route, vni) {
			err = errors.Join(err, netlink.RouteDel(&route))
		}
	}
	return err
}

// checkOverlap refuses a range that would take traffic from a route that is not this pool's.
func checkOverlap(t *topology) error {
	routes, err := listRoutes()
	if err != nil {
		return err
	}
	for _, route := range routes {
		prefix := prefixOf(route.Dst)
		// VPNs split the default route into two halves.
		isDefault := prefix.Bits() <= 1
		// The leader has already compared the pools' ranges with each other.
		if route.Table == unix.RT_TABLE_MAIN && route.Protocol != routeProtocol && !isDefault && prefix.Overlaps(t.podRange) {
			return fmt.Errorf("%w: %s overlaps the route to %s; give the pool another range", ErrOverlap, t.podRange, prefix)
		}
	}
	return nil
}

// syncVMRule sends packets from the given range through vmTable. An invalid range removes the rule.
func syncVMRule(from netip.Prefix) (changes int, err error) {
	rules, err := dump(func() ([]netlink.Rule, error) {
		return netlink.RuleListFiltered(netlink.FAMILY_V4, &netlink.Rule{Table: vmTable}, netlink.RT_FILTER_TABLE)
	})
	if err != nil {
		return 0, fmt.Errorf("list routing rules: %w", err)
	}
	missing := from.IsValid()
	for _, rule := range rules {
		if prefixOf(rule.Src) == from {
			missing = false
		} else if rule.Protocol == routeProtocol {
			changes, err = changes+1, errors.Join(err, netlink.RuleDel(&rule))
		}
	}
	if missing {
		rule := netlink.NewRule()
		rule.Src, rule.Table, rule.Priority, rule.Protocol = ipNet(from), vmTable, vmTable, routeProtocol
		changes, err = changes+1, errors.Join(err, netlink.RuleAdd(rule))
	}
	if err != nil {
		return changes, fmt.Errorf("set the routing rule for VMs: %w", err)
	}
	return changes, nil
}

func removeVMRule() error {
	_, err := syncVMRule(netip.Prefix{})
	return err
}

func single(address netip.Addr) netip.Prefix { return netip.PrefixFrom(address, 32) }

func ipNet(prefix netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: prefix.Addr().AsSlice(), Mask: net.CIDRMask(prefix.Bits(), 32)}
}

func prefixOf(network *net.IPNet) netip.Prefix {
	if network == nil {
		return netip.PrefixFrom(netip.IPv4Unspecified(), 0)
	}
	bits, _ := network.Mask.Size()
	return netip.PrefixFrom(addressOf(network.IP), bits)
}
