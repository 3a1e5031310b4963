package network

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"os"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"github.com/insomniacslk/dhcp/rfc1035label"
	"golang.org/x/sys/unix"
	"golang.org/x/time/rate"
)

const (
	ipHeaderBytes, udpHeaderBytes = 20, 8
	maxRequestBytes               = 1500
	// A guest that floods its host with requests only fills its own socket.
	requestsPerSecond, requestBurst = 5, 20
	// forever is a lease's time. A guest that never renews needs no hostd once it has booted.
	forever = math.MaxUint32 * time.Second
)

// GuestConfig is what DHCP tells a full VM beyond its address and its gateway.
type GuestConfig struct {
	Hostname    string
	Nameservers []netip.Addr
	Searches    []string
}

// dhcpRequests passes the IP packets, with no options, that are UDP for a DHCP server.
var dhcpRequests = []unix.SockFilter{
	{Code: unix.BPF_LD | unix.BPF_B | unix.BPF_ABS, K: 0}, // the version and the header's size
	{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: 0x45, Jf: 5},
	{Code: unix.BPF_LD | unix.BPF_B | unix.BPF_ABS, K: 9}, // the protocol
	{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: unix.IPPROTO_UDP, Jf: 3},
	{Code: unix.BPF_LD | unix.BPF_H | unix.BPF_ABS, K: ipHeaderBytes + 2}, // the destination port
	{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: dhcpv4.ServerPort, Jf: 1},
	{Code: unix.BPF_RET | unix.BPF_K, K: maxRequestBytes},
	{Code: unix.BPF_RET | unix.BPF_K},
}

// ServeGuest answers the ARP and DHCP of a plugged VM that has no agent, until ctx ends or its tap
// fails. It reads the tap itself, so the guards need no gap for a guest without an address.
func (n *Network) ServeGuest(ctx context.Context, address netip.Addr, config func() GuestConfig, answered func()) error {
	link, err := findTap(address)
	if err != nil {
		return err
	}
	if err := answerARP(link); err != nil {
		return err
	}
	guest := &unix.SockaddrLinklayer{Ifindex: link.Attrs().Index, Protocol: networkOrder(unix.ETH_P_IP), Halen: 6}
	copy(guest.Addr[:], mustMAC(GuestMAC))
	socket, err := openDHCPSocket(guest)
	if err != nil {
		return err
	}
	defer socket.Close()
	defer context.AfterFunc(ctx, func() { socket.Close() })()
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	packet := make([]byte, maxRequestBytes)
	for pace := rate.NewLimiter(requestsPerSecond, requestBurst); pace.Wait(ctx) == nil; {
		size, err := socket.Read(packet)
		if err != nil {
			return errors.Join(context.Cause(ctx), err)
		}
		if reply := answerDHCP(packet[:size], address, link.Attrs().MTU, config()); reply != nil {
			// A client that gets no answer asks again.
			_ = raw.Control(func(fd uintptr) { _ = unix.Sendto(int(fd), reply, 0, guest) })
			answered()
		}
	}
	return context.Cause(ctx)
}

func networkOrder(value uint16) uint16 {
	return binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, value))
}

func openDHCPSocket(tap *unix.SockaddrLinklayer) (*os.File, error) {
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, os.NewSyscallError("open a packet socket", err)
	}
	program := &unix.SockFprog{Len: uint16(len(dhcpRequests)), Filter: &dhcpRequests[0]}
	if err := errors.Join(unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, program), unix.Bind(fd, tap)); err != nil {
		unix.Close(fd)
		return nil, fmt.Errorf("set up a packet socket: %w", err)
	}
	return os.NewFile(uintptr(fd), "dhcp"), nil
}

// answerDHCP returns the IP packet that answers one, or nil.
func answerDHCP(packet []byte, address netip.Addr, mtu int, config GuestConfig) []byte {
	if len(packet) < ipHeaderBytes+udpHeaderBytes {
		return nil
	}
	request, err := dhcpv4.FromBytes(packet[ipHeaderBytes+udpHeaderBytes:])
	if err != nil || request.OpCode != dhcpv4.OpcodeBootRequest {
		return nil
	}
	own, gateway := net.IP(address.AsSlice()), net.ParseIP(Gateway).To4()
	asked := request.RequestedIPAddress()
	if asked == nil {
		asked = request.ClientIPAddr
	}
	var parts []dhcpv4.Modifier
	switch kind := request.MessageType(); {
	case kind == dhcpv4.MessageTypeDiscover:
		parts = append(lease(own, gateway, mtu, config), dhcpv4.WithMessageType(dhcpv4.MessageTypeOffer))
	case kind == dhcpv4.MessageTypeRequest && asked.Equal(own):
		parts = append(lease(own, gateway, mtu, config), dhcpv4.WithMessageType(dhcpv4.MessageTypeAck))
	case kind == dhcpv4.MessageTypeRequest:
		// The image remembers a lease from where it was made.
		parts = append(parts, dhcpv4.WithMessageType(dhcpv4.MessageTypeNak))
	default:
		return nil
	}
	reply, err := dhcpv4.NewReplyFromRequest(request, append(parts, dhcpv4.WithOption(dhcpv4.OptServerIdentifier(gateway)))...)
	if err != nil {
		return nil
	}
	return broadcast(gateway, reply.ToBytes())
}

func lease(own, gateway net.IP, mtu int, config GuestConfig) []dhcpv4.Modifier {
	alone := net.CIDRMask(32, 32)
	parts := []dhcpv4.Modifier{dhcpv4.WithYourIP(own)}
	add := func(option dhcpv4.Option) { parts = append(parts, dhcpv4.WithOption(option)) }
	add(dhcpv4.OptSubnetMask(alone))
	add(dhcpv4.OptRouter(gateway))
	// The gateway is outside the guest's subnet, which some clients accept only this way.
	add(dhcpv4.OptClasslessStaticRoute(
		&dhcpv4.Route{Dest: &net.IPNet{IP: gateway, Mask: alone}, Router: net.IPv4zero},
		&dhcpv4.Route{Dest: &net.IPNet{IP: net.IPv4zero, Mask: net.CIDRMask(0, 32)}, Router: gateway}))
	add(dhcpv4.OptIPAddressLeaseTime(forever))
	add(dhcpv4.OptGeneric(dhcpv4.OptionInterfaceMTU, binary.BigEndian.AppendUint16(nil, uint16(mtu))))
	if config.Hostname != "" {
		add(dhcpv4.OptHostName(config.Hostname))
	}
	var servers []net.IP
	for _, server := range config.Nameservers {
		if server.Is4() {
			servers = append(servers, server.AsSlice())
		}
	}
	if len(servers) > 0 {
		add(dhcpv4.OptDNS(servers...))
	}
	if searches := fittingSearches(config.Searches); len(searches) > 0 {
		add(dhcpv4.OptDomainSearch(&rfc1035label.Labels{Labels: searches}))
		// Older Windows reads only this one.
		add(dhcpv4.OptDomainName(searches[0]))
	}
	return parts
}

// fittingSearches returns the first domains, as many as one option holds.
func fittingSearches(searches []string) []string {
	room := math.MaxUint8
	for i, domain := range searches {
		if room -= len(domain) + 2; room < 0 {
			return searches[:i]
		}
	}
	return searches
}

// broadcast wraps a server's message, without the UDP checksum that IPv4 does not need.
func broadcast(from net.IP, message []byte) []byte {
	packet := make([]byte, ipHeaderBytes+udpHeaderBytes, ipHeaderBytes+udpHeaderBytes+len(message))
	put := func(at, value int) { binary.BigEndian.PutUint16(packet[at:], uint16(value)) }
	packet[0], packet[8], packet[9] = 0x45, 64, unix.IPPROTO_UDP
	put(2, len(packet)+len(message))
	copy(packet[12:], from)
	copy(packet[16:], net.IPv4bcast.To4())
	sum := 0
	for at := 0; at < ipHeaderBytes; at += 2 {
		sum += int(binary.BigEndian.Uint16(packet[at:]))
	}
	sum = sum>>16 + sum&0xffff
	put(10, ^(sum + sum>>16))
	put(ipHeaderBytes, dhcpv4.ServerPort)
	put(ipHeaderBytes+2, dhcpv4.ClientPort)
	put(ipHeaderBytes+4, udpHeaderBytes+len(message))
	return append(packet, message...)
}
