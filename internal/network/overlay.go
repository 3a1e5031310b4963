package network

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/internal/network/nft"
)

const (
	// overlayPrefix starts the name of every pool's VXLAN device. Its VNI follows.
	overlayPrefix = "vxp"
	// vxlanOverhead is the outer IPv4, UDP and VXLAN headers, and the inner Ethernet one.
	vxlanOverhead = 50
)

func overlayName(vni uint32) string { return overlayPrefix + strconv.FormatUint(uint64(vni), 10) }

// overlayMAC is derived from the machine's address, so that no machine has to announce it.
func overlayMAC(address netip.Addr) net.HardwareAddr {
	return append(net.HardwareAddr{0x06, 0x76}, address.AsSlice()...)
}

// overlayMTU is what fits, wrapped, through the device that has the machine's address.
func overlayMTU(own netip.Addr) (int, error) {
	addresses, err := dump(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, netlink.FAMILY_V4) })
	if err != nil {
		return 0, fmt.Errorf("list the machine's addresses: %w", err)
	}
	for _, address := range addresses {
		if addressOf(address.IP) != own {
			continue
		}
		link, err := netlink.LinkByIndex(address.LinkIndex)
		if err != nil {
			return 0, fmt.Errorf("find the device of %s: %w", own, err)
		}
		// An address on the loopback device says nothing about the links that carry its traffic.
		if link.Attrs().Flags&net.FlagLoopback != 0 {
			return 1500 - vxlanOverhead, nil
		}
		return link.Attrs().MTU - vxlanOverhead, nil
	}
	return 0, fmt.Errorf("no device of this machine has the address %s", own)
}

// syncOverlay brings the VXLAN device and all that hangs on it in line with the topology.
func (n *Network) syncOverlay() (changes int, err error) {
	t := n.topology
	if t == nil {
		return 0, nil
	}
	link, created, err := ensureOverlayLink(t, n.mtu)
	if err != nil {
		return 0, fmt.Errorf("set up %s: %w", overlayName(t.vni), err)
	}
	if created {
		changes++
	}
	// Loose, because traffic between pools leaves by one overlay and returns by another.
	errs := []error{setSysctl("ipv4/ip_forward", "1"), setSysctl("ipv4/conf/"+link.Attrs().Name+"/rp_filter", "2"), disableIPv6(link)}
	n.uplink = keepUplink(t, n.uplink)
	routes := wantedRoutes(t, n.uplink, !n.config.GatewayOnly)
	n.metrics.routes.Set(float64(len(routes)))
	steps := []func() (int, error){
		func() (int, error) { return syncNeighbours(link, unix.AF_BRIDGE, t.others) },
		func() (int, error) { return syncNeighbours(link, unix.AF_INET, t.others) },
		func() (int, error) { return syncRoutes(link, t, routes) },
	}
	if !n.config.GatewayOnly {
		steps = append(steps, func() (int, error) { return syncVMRule(t.podRange) })
	}
	for _, step := range steps {
		count, err := step()
		changes, errs = changes+count, append(errs, err)
	}
	return changes, errors.Join(errs...)
}

func ensureOverlayLink(t *topology, mtu int) (link netlink.Link, changed bool, err error) {
	want := &netlink.Vxlan{
		LinkAttrs: netlink.LinkAttrs{Name: overlayName(t.vni), MTU: mtu, HardwareAddr: overlayMAC(t.self.address), TxQLen: -1},
		VxlanId:   int(t.vni), Port: int(t.port), SrcAddr: t.self.address.AsSlice(), UDPCSum: true,
	}
	link, err = findLink(want.Name)
	if err != nil {
		return nil, false, err
	}
	if have, ok := link.(*netlink.Vxlan); link != nil && (!ok || have.Port != want.Port || !have.SrcAddr.Equal(want.SrcAddr)) {
		if err := netlink.LinkDel(link); err != nil {
			return nil, false, err
		}
		link = nil
	}
	if link == nil {
		if err := netlink.LinkAdd(want); err != nil {
			return nil, false, fmt.Errorf("%w (does another device use VNI %d on UDP port %d?)", err, t.vni, t.port)
		}
		link = want
	}
	if changed, err = configureLink(link, want.HardwareAddr, mtu); err != nil {
		return nil, false, err
	}
	// On a device with no address at all, the kernel applies a loose rp_filter strictly.
	err = netlink.AddrAdd(link, &netlink.Addr{IPNet: ipNet(single(netip.MustParseAddr(Gateway))), Scope: unix.RT_SCOPE_LINK})
	if errors.Is(err, unix.EEXIST) {
		return link, changed, nil
	}
	return link, true, err
}

// configureLink sets what udev or an operator may have changed, and brings the device up.
func configureLink(link netlink.Link, mac net.HardwareAddr, mtu int) (changed bool, err error) {
	attrs := link.Attrs()
	if attrs.HardwareAddr.String() != mac.String() {
		changed, err = true, netlink.LinkSetHardwareAddr(link, mac)
	}
	if err == nil && attrs.MTU != mtu {
		changed, err = true, netlink.LinkSetMTU(link, mtu)
	}
	if err == nil && attrs.Flags&net.FlagUp == 0 {
		changed, err = true, netlink.LinkSetUp(link)
	}
	return changed, err
}

// syncNeighbours pins each peer's MAC (AF_INET) or its tunnel endpoint (AF_BRIDGE).
func syncNeighbours(link netlink.Link, family int, peers []peer) (changes int, err error) {
	index := link.Attrs().Index
	existing, err := dump(func() ([]netlink.Neigh, error) { return netlink.NeighList(index, family) })
	if err != nil {
		return 0, fmt.Errorf("list the overlay's neighbours: %w", err)
	}
	wanted := map[netip.Addr]bool{}
	for _, member := range peers {
		wanted[member.address] = true
	}
	var errs []error
	for _, entry := range existing {
		address := addressOf(entry.IP)
		if entry.State&netlink.NUD_PERMANENT == 0 {
			continue
		}
		if wanted[address] && entry.HardwareAddr.String() == overlayMAC(address).String() {
			delete(wanted, address)
			continue
		}
		changes, errs = changes+1, append(errs, netlink.NeighDel(&entry))
	}
	for address := range maps.Keys(wanted) {
		entry := &netlink.Neigh{LinkIndex: index, Family: family, State: netlink.NUD_PERMANENT, IP: address.AsSlice(), HardwareAddr: overlayMAC(address)}
		if family == unix.AF_BRIDGE {
			entry.Flags = netlink.NTF_SELF
		}
		changes, errs = changes+1, append(errs, netlink.NeighSet(entry))
	}
	if err := errors.Join(errs...); err != nil {
		return changes, fmt.Errorf("set the overlay's neighbours: %w", err)
	}
	return changes, nil
}

func removeOverlay(vni uint32) error {
	if err := errors.Join(deleteLink(overlayName(vni)), removeBackstop(vni)); err != nil {
		return err
	}
	return nft.Delete(overlayTableName(vni))
}

// findLink returns nil for a device that does not exist.
func findLink(name string) (netlink.Link, error) {
	link, err := netlink.LinkByName(name)
	if errors.As(err, &netlink.LinkNotFoundError{}) {
		return nil, nil
	}
	return link, err
}

func deleteLink(name string) error {
	link, err := findLink(name)
	if link != nil {
		err = netlink.LinkDel(link)
	}
	if err != nil && !errors.Is(err, unix.ENODEV) {
		return fmt.Errorf("delete %s: %w", name, err)
	}
	return nil
}

// dump lists again when the kernel says that a change interrupted the listing.
func dump[T any](list func() ([]T, error)) (items []T, err error) {
	for range 10 {
		if items, err = list(); !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	return items, err
}

// setSysctl writes only a value that differs: writing ip_forward resets other settings.
func setSysctl(name, value string) error {
	path := filepath.Join("/proc/sys/net", name)
	if current, err := os.ReadFile(path); err != nil || strings.TrimSpace(string(current)) == value {
		return err
	}
	return os.WriteFile(path, []byte(value), 0)
}

func disableIPv6(link netlink.Link) error {
	if err := setSysctl("ipv6/conf/"+link.Attrs().Name+"/disable_ipv6", "1"); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	return nil
}

func addressOf(ip net.IP) netip.Addr {
	address, _ := netip.AddrFromSlice(ip)
	return address.Unmap()
}
