package supervisor

import (
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const (
	// bridgeName is the hub's link, to which every other machine is wired.
	bridgeName = "switch"
	nicName    = "eth0"
)

// links calls f with a netlink handle in the machine's network namespace.
func (m *machine) links(f func(*netlink.Handle) error) error {
	namespace, err := m.box.Handle().Network()
	if err != nil {
		return err
	}
	defer namespace.Close()
	handle, err := netlink.NewHandleAt(namespace, unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	defer handle.Close()
	if err := f(handle); err != nil {
		return fmt.Errorf("set up the network of %s: %w", m.Name, err)
	}
	return nil
}

// port is the name of the machine's link at the hub.
func (m *machine) port() string { return fmt.Sprintf("port%x", m.Address.Addr().AsSlice()) }

// mac stays the same over restarts, so that neighbours' caches stay true.
func (m *machine) mac() net.HardwareAddr {
	return append(net.HardwareAddr{0x02, 0xdc}, m.Address.Addr().AsSlice()...)
}

func (m *machine) becomeHub() error {
	return m.links(func(h *netlink.Handle) error {
		if err := h.LinkAdd(&netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: bridgeName, HardwareAddr: m.mac(), TxQLen: -1}}); err != nil {
			return err
		}
		if err := m.bringUp(h, bridgeName); err != nil || !m.OutOfBand.IsValid() {
			return err
		}
		loopback, err := h.LinkByName("lo")
		if err != nil {
			return err
		}
		return h.AddrAdd(loopback, &netlink.Addr{IPNet: ipNet(netip.PrefixFrom(m.OutOfBand, m.OutOfBand.BitLen()))})
	})
}

func (m *machine) wireTo(hub *machine) error {
	namespace, err := m.box.Handle().Network()
	if err != nil {
		return err
	}
	defer namespace.Close()
	err = hub.links(func(h *netlink.Handle) error {
		bridge, err := h.LinkByName(bridgeName)
		if err != nil {
			return err
		}
		veth := netlink.NewVeth(netlink.LinkAttrs{Name: m.port(), Flags: net.FlagUp, TxQLen: -1, MasterIndex: bridge.Attrs().Index})
		veth.PeerName, veth.PeerHardwareAddr, veth.PeerNamespace = nicName, m.mac(), netlink.NsFd(namespace)
		return h.LinkAdd(veth)
	})
	if err != nil {
		return err
	}
	return m.links(func(h *netlink.Handle) error {
		if err := m.bringUp(h, nicName); err != nil {
			return err
		}
		return h.RouteAdd(&netlink.Route{Gw: hub.Address.Addr().AsSlice()})
	})
}

func (m *machine) bringUp(h *netlink.Handle, name string) error {
	loopback, err := h.LinkByName("lo")
	if err != nil {
		return err
	}
	link, err := h.LinkByName(name)
	if err != nil {
		return err
	}
	return errors.Join(h.LinkSetUp(loopback), h.AddrAdd(link, &netlink.Addr{IPNet: ipNet(m.Address)}), h.LinkSetUp(link))
}

// unplug takes the machine's port out of the bridge, which the machine does not notice.
func (m *machine) unplug(hub *machine) error { return m.onPort(hub, (*netlink.Handle).LinkSetNoMaster) }

// unwire removes the machine's link now: its namespace takes it along only after a while.
func (m *machine) unwire(hub *machine) error { return m.onPort(hub, (*netlink.Handle).LinkDel) }

// onPort changes the machine's link at the hub, if it has one.
func (m *machine) onPort(hub *machine, change func(*netlink.Handle, netlink.Link) error) error {
	return hub.links(func(h *netlink.Handle) error {
		port, err := h.LinkByName(m.port())
		if err == nil {
			err = change(h, port)
		}
		if errors.As(err, &netlink.LinkNotFoundError{}) || errors.Is(err, unix.ENODEV) {
			return nil
		}
		return err
	})
}

func (m *machine) routeTo(other *machine) error {
	if m == other || m.box == nil || !other.Serves.IsValid() {
		return nil
	}
	return m.links(func(h *netlink.Handle) error {
		return h.RouteReplace(&netlink.Route{Dst: ipNet(other.Serves), Gw: other.Address.Addr().AsSlice()})
	})
}

func ipNet(prefix netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: prefix.Addr().AsSlice(), Mask: net.CIDRMask(prefix.Bits(), prefix.Addr().BitLen())}
}
