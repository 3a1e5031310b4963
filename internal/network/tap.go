package network

import (
	"encoding/hex"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// tapPrefix starts the name of every tap. The VM's address follows, in hexadecimal.
const tapPrefix = "vmp"

func tapName(address netip.Addr) string { return tapPrefix + hex.EncodeToString(address.AsSlice()) }

func mustMAC(text string) net.HardwareAddr {
	mac, err := net.ParseMAC(text)
	if err != nil {
		panic(err)
	}
	return mac
}

// Plug makes the tap of a VM, routed and with the pod's policy already in force. The tap lasts
// as long as some process has the file open.
func (n *Network) Plug(address netip.Addr, policy *podv1.NetworkPolicy) (*os.File, error) {
	if err := forgetEarlierPod(address); err != nil {
		return nil, err
	}
	return n.plug(address, policy, "")
}

// makeWay puts a policy in force for an address, and frees the name of its tap. It needs n.mu.
func (n *Network) makeWay(address netip.Addr, policy *podv1.NetworkPolicy) error {
	if !address.Is4() {
		return fmt.Errorf("%w: the pod's address %s is not IPv4", ErrInvalid, address)
	}
	// A file of an earlier pod with this address must not come back to life with the tap.
	if _, known := n.policies[address]; !known {
		if err := n.store.remove(policyFile(address)); err != nil {
			return err
		}
	}
	if err := n.setPolicy(address, policy); err != nil {
		return err
	}
	return deleteLink(tapName(address))
}

func (n *Network) plug(address netip.Addr, policy *podv1.NetworkPolicy, alias string) (*os.File, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if err := n.makeWay(address, policy); err != nil {
		return nil, err
	}
	tap, err := openTap(tapName(address))
	if err != nil {
		return nil, fmt.Errorf("make tap %s: %w", tapName(address), err)
	}
	link, err := findTap(address)
	if err == nil && alias != "" {
		link.Attrs().Alias, err = alias, netlink.LinkSetAlias(link, alias)
	}
	if err == nil {
		err = n.configureTap(link, address)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("set up tap %s: %w", tapName(address), err), tap.Close())
	}
	return tap, nil
}

func findTap(address netip.Addr) (netlink.Link, error) {
	link, err := netlink.LinkByName(tapName(address))
	if err != nil {
		return nil, fmt.Errorf("find tap %s: %w", tapName(address), err)
	}
	return link, nil
}

func openTap(name string) (*os.File, error) {
	request, err := unix.NewIfreq(name)
	if err != nil {
		return nil, err
	}
	request.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI | unix.IFF_VNET_HDR | unix.IFF_TUN_EXCL)
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open /dev/net/tun: %w", err)
	}
	if err := unix.IoctlIfreq(fd, unix.TUNSETIFF, request); err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return os.NewFile(uintptr(fd), name), nil
}

func (n *Network) configureTap(link netlink.Link, address netip.Addr) error {
	settings := "ipv4/conf/" + link.Attrs().Name + "/"
	err := errors.Join(
		disableIPv6(link),
		setSysctl(settings+"forwarding", "1"),
		setSysctl(settings+"accept_source_route", "0"),
		// Answering any ARP would let a guest fill the neighbour table. With this only a full VM, whose
		// tap has an address, gets an answer, and only when it asks from its own.
		setSysctl(settings+"arp_ignore", "1"),
		setSysctl(settings+"arp_filter", "1"),
	)
	if err != nil {
		return err
	}
	if _, err := configureLink(link, mustMAC(GatewayMAC), n.mtu); err != nil {
		return err
	}
	err = netlink.NeighSet(&netlink.Neigh{LinkIndex: link.Attrs().Index, State: netlink.NUD_PERMANENT, IP: address.AsSlice(), HardwareAddr: mustMAC(GuestMAC)})
	if link.Attrs().Alias == unroutedAlias {
		return err
	}
	return errors.Join(err, n.routeToTap(link, address))
}

// routeToTap replaces any diversion.
func (n *Network) routeToTap(link netlink.Link, address netip.Addr) error {
	return netlink.RouteReplace(&netlink.Route{
		LinkIndex: link.Attrs().Index, Dst: ipNet(single(address)), Src: n.config.Address.AsSlice(),
		Scope: netlink.SCOPE_LINK, Protocol: routeProtocol,
	})
}

// Unplug removes all that the machine has for an address. Repeating it is harmless.
func (n *Network) Unplug(address netip.Addr) error {
	return errors.Join(n.detach(address), forgetConnections(func(flow *netlink.ConntrackFlow) bool {
		// The next pod with this address must not inherit them, and so pass its policy.
		return addressOf(flow.Forward.SrcIP) == address || addressOf(flow.Reverse.SrcIP) == address
	}))
}

// detach removes all but an address's connections.
func (n *Network) detach(address netip.Addr) error {
	// Deleting a device is slow, and other VMs need not wait for it.
	if err := deleteLink(tapName(address)); err != nil {
		return err
	}
	n.mu.Lock()
	err := n.setPolicy(address, nil)
	delete(n.policies, address)
	n.mu.Unlock()
	return errors.Join(err, n.store.remove(policyFile(address)), n.store.remove(translationsFile(address)), removeDiversion(address))
}

// Traffic returns the bytes that a VM has received and sent.
func (n *Network) Traffic(address netip.Addr) (received, sent uint64, err error) {
	link, err := findTap(address)
	if err != nil {
		return 0, 0, err
	}
	counters := link.Attrs().Statistics
	return counters.TxBytes, counters.RxBytes, nil
}

func listTaps() (map[netip.Addr]netlink.Link, error) {
	links, err := dump(netlink.LinkList)
	if err != nil {
		return nil, fmt.Errorf("list network devices: %w", err)
	}
	taps := map[netip.Addr]netlink.Link{}
	for _, link := range links {
		digits, ours := strings.CutPrefix(link.Attrs().Name, tapPrefix)
		if raw, err := hex.DecodeString(digits); ours && err == nil && len(raw) == net.IPv4len {
			taps[addressOf(raw)] = link
		}
	}
	return taps, nil
}

// syncTaps sets up again each tap that has lost its route or neighbour entry.
func (n *Network) syncTaps() (changes int, err error) {
	n.tapRoutes.Lock()
	defer n.tapRoutes.Unlock()
	taps, err := listTaps()
	if err != nil || len(taps) == 0 {
		return 0, err
	}
	routes, err := listRoutes()
	if err != nil {
		return 0, err
	}
	neighbours, err := dump(func() ([]netlink.Neigh, error) { return netlink.NeighList(0, netlink.FAMILY_V4) })
	if err != nil {
		return 0, fmt.Errorf("list neighbours: %w", err)
	}
	routed, pinned := map[int]bool{}, map[int]bool{}
	for _, route := range routes {
		routed[route.LinkIndex] = routed[route.LinkIndex] || route.Protocol == routeProtocol
	}
	for _, neighbour := range neighbours {
		pinned[neighbour.LinkIndex] = pinned[neighbour.LinkIndex] || neighbour.State == netlink.NUD_PERMANENT
	}
	for address, link := range taps {
		if index := link.Attrs().Index; (routed[index] || link.Attrs().Alias == unroutedAlias) && pinned[index] {
			continue
		}
		tapErr := n.configureTap(link, address)
		// A tap whose VM has just ended needed no repair.
		if still, _ := findLink(tapName(address)); still != nil {
			changes, err = changes+1, errors.Join(err, tapErr)
		}
	}
	return changes, err
}

func removeTaps() error {
	taps, err := listTaps()
	for address := range taps {
		err = errors.Join(err, deleteLink(tapName(address)))
	}
	return err
}

type flowFilter func(*netlink.ConntrackFlow) bool

func (f flowFilter) MatchConntrackFlow(flow *netlink.ConntrackFlow) bool { return f(flow) }

func forgetConnections(match flowFilter) error {
	_, err := netlink.ConntrackDeleteFilters(netlink.ConntrackTable, unix.AF_INET, match)
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("delete tracked connections: %w", err)
	}
	return nil
}
