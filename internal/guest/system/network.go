package system

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"strings"

	"github.com/vishvananda/netlink"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
)

// Interface is the VM's only network device.
const Interface = "eth0"

// gatewayVariable may come from the kernel's command line, as "ADDRESS,MAC".
const gatewayVariable = "VMPOOL_GATEWAY"

type gateway struct{ address, mac string }

// nic is Interface as Boot found it, and the gateway that it was last given.
var nic struct {
	netlink.Link
	gateway gateway
}

func raiseLoopback() error {
	loopback, err := netlink.LinkByName("lo")
	if err != nil {
		return fmt.Errorf("find the loopback device: %w", err)
	}
	return netlink.LinkSetUp(loopback)
}

// raiseInterface does all that needs no address.
func raiseInterface() (err error) {
	if nic.Link, err = netlink.LinkByName(Interface); err != nil {
		return fmt.Errorf("find %s: %w", Interface, err)
	}
	// No host carries IPv6, so a link-local address would only cost every VM its announcements.
	if err := SetSysctl("net.ipv6.conf."+Interface+".disable_ipv6", "1"); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := netlink.LinkSetUp(nic.Link); err != nil {
		return fmt.Errorf("bring %s up: %w", Interface, err)
	}
	if address, mac, given := strings.Cut(os.Getenv(gatewayVariable), ","); given {
		return routeThrough(gateway{address, mac})
	}
	return nil
}

// ConfigureNetwork gives the VM its address and a default route. Calls must not overlap.
func ConfigureNetwork(prepare *guestv1.Prepare) error {
	address := net.ParseIP(prepare.Address).To4()
	if address == nil {
		return fmt.Errorf("%q is not an IPv4 address", prepare.Address)
	}
	if prepare.Mtu != 0 {
		if err := netlink.LinkSetMTU(nic.Link, int(prepare.Mtu)); err != nil {
			return fmt.Errorf("set the MTU to %d: %w", prepare.Mtu, err)
		}
	}
	if err := netlink.AddrReplace(nic.Link, hostAddress(address)); err != nil {
		return fmt.Errorf("set the address: %w", err)
	}
	if wanted := (gateway{prepare.Gateway, prepare.GatewayMac}); wanted != nic.gateway {
		return routeThrough(wanted)
	}
	return nil
}

// routeThrough fixes the gateway's MAC, so that the first packet waits for no ARP, here or on any
// host that the VM moves to.
func routeThrough(via gateway) error {
	address := net.ParseIP(via.address).To4()
	if address == nil {
		return fmt.Errorf("the gateway %q is not an IPv4 address", via.address)
	}
	mac, err := net.ParseMAC(via.mac)
	if err != nil {
		return fmt.Errorf("the gateway's MAC: %w", err)
	}
	index := nic.Attrs().Index
	if err := netlink.NeighSet(&netlink.Neigh{LinkIndex: index, State: netlink.NUD_PERMANENT, IP: address, HardwareAddr: mac}); err != nil {
		return fmt.Errorf("set the gateway's MAC: %w", err)
	}
	if err := netlink.RouteReplace(&netlink.Route{LinkIndex: index, Gw: address, Flags: int(netlink.FLAG_ONLINK)}); err != nil {
		return fmt.Errorf("set the default route: %w", err)
	}
	nic.gateway = via
	return nil
}
