package system

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// The layout of the kernel's struct inet_diag_msg, which starts with a family and a state. The
// netlink package can destroy neither UDP sockets nor IPv6 ones that carry IPv4.
const (
	socketIDStart      = 4
	socketIDSize       = 48
	socketAddressStart = socketIDStart + 4
)

// ResetConnections makes every TCP connection and connected UDP socket of a local address fail
// with ECONNABORTED. It returns the ports, such as "80/TCP", that listen on that address alone.
func ResetConnections(address netip.Addr) (listeners []string, err error) {
	for protocol, name := range map[uint8]string{unix.IPPROTO_TCP: "TCP", unix.IPPROTO_UDP: "UDP"} {
		for _, family := range []uint8{unix.AF_INET, unix.AF_INET6} {
			sockets, err := askSockets(nl.SOCK_DIAG_BY_FAMILY, unix.NLM_F_DUMP, family, protocol, make([]byte, socketIDSize))
			if err != nil {
				return nil, fmt.Errorf("list the %s sockets: %w", name, err)
			}
			for _, socket := range sockets {
				local, ok := localEnd(socket)
				if !ok || local.Addr() != address {
					continue
				}
				// An unconnected UDP socket is "closed".
				if state := socket[1]; state == netlink.TCP_LISTEN || protocol == unix.IPPROTO_UDP && state == netlink.TCP_CLOSE {
					listeners = append(listeners, fmt.Sprintf("%d/%s", local.Port(), name))
					continue
				}
				_, err := askSockets(nl.SOCK_DESTROY, unix.NLM_F_ACK, family, protocol, socket[socketIDStart:][:socketIDSize])
				// These say that the connection has ended meanwhile.
				if err != nil && !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.ESTALE) && !errors.Is(err, unix.EOPNOTSUPP) {
					return nil, fmt.Errorf("reset a %s connection of %s: %w", name, local, err)
				}
			}
		}
	}
	slices.Sort(listeners)
	return slices.Compact(listeners), nil
}

// askSockets sends a struct inet_diag_req_v2.
func askSockets(command, flags int, family, protocol uint8, id []byte) ([][]byte, error) {
	const states = ^uint32(1 << netlink.TCP_TIME_WAIT)
	request := nl.NewNetlinkRequest(command, flags)
	request.AddRawData(append(binary.NativeEndian.AppendUint32([]byte{family, protocol, 0, 0}, states), id...))
	return request.Execute(unix.NETLINK_INET_DIAG, 0)
}

func localEnd(socket []byte) (netip.AddrPort, bool) {
	if len(socket) < socketIDStart+socketIDSize {
		return netip.AddrPort{}, false
	}
	size := 16
	if socket[0] == unix.AF_INET {
		size = 4
	}
	address, ok := netip.AddrFromSlice(socket[socketAddressStart:][:size])
	return netip.AddrPortFrom(address.Unmap(), binary.BigEndian.Uint16(socket[socketIDStart:])), ok
}
