package network

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// answerARP has the kernel tell a guest the gateway's MAC, and so also while no hostd runs.
func answerARP(link netlink.Link) error {
	err := netlink.AddrReplace(link, &netlink.Addr{IPNet: ipNet(single(netip.MustParseAddr(Gateway))), Scope: unix.RT_SCOPE_LINK})
	if err != nil {
		return fmt.Errorf("give tap %s the gateway's address: %w", link.Attrs().Name, err)
	}
	return nil
}

// DialGuest connects to a TCP port of the VM that has an address on this host, and never to anything else.
func (n *Network) DialGuest(ctx context.Context, address netip.Addr, port uint16) (net.Conn, error) {
	dialer := net.Dialer{
		LocalAddr: &net.TCPAddr{IP: n.config.Address.AsSlice()},
		Control: func(_, _ string, raw syscall.RawConn) error {
			var unbound error
			err := raw.Control(func(fd uintptr) { unbound = unix.BindToDevice(int(fd), tapName(address)) })
			return errors.Join(err, unbound)
		},
	}
	return dialer.DialContext(ctx, "tcp4", netip.AddrPortFrom(address, port).String())
}

// PingGuest pings the VM that has an address on this host.
func (n *Network) PingGuest(address netip.Addr, timeout time.Duration) error {
	return ping(tapName(address), n.config.Address, address, timeout)
}
