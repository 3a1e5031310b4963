package network

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/internal/network/conntrack"
)

// openingSeconds is the kernel's own timeout for a flow that has had no answer.
const openingSeconds = 30

// segment is a view of a recorded frame that holds a whole TCP or UDP packet.
type segment struct {
	ip, transport []byte
	protocol      uint8
	// offloaded is set if the checksum covers only the addresses, and is left for a device to finish.
	offloaded bool
}

func parseSegment(frame []byte) (s segment, ok bool) {
	const ipBytes, udpBytes, tcpBytes, fragmented, needsChecksum = 20, 8, 20, 0x3fff, 1
	if len(frame) < packetStart+ipBytes || binary.BigEndian.Uint16(frame[packetStart-2:]) != unix.ETH_P_IP {
		return s, false
	}
	s.ip, s.offloaded = frame[packetStart:], frame[0]&needsChecksum != 0
	s.protocol, s.transport = s.ip[9], s.ip[min(len(s.ip), 4*int(s.ip[0]&0xf)):]
	return s, binary.BigEndian.Uint16(s.ip[6:])&fragmented == 0 &&
		(s.protocol == unix.IPPROTO_TCP && len(s.transport) >= tcpBytes || s.protocol == unix.IPPROTO_UDP && len(s.transport) >= udpBytes)
}

func (s segment) tuple() conntrack.Tuple {
	return conntrack.Tuple{
		Source:      netip.AddrPortFrom(addressOf(s.ip[12:16]), binary.BigEndian.Uint16(s.transport)),
		Destination: netip.AddrPortFrom(addressOf(s.ip[16:20]), binary.BigEndian.Uint16(s.transport[2:])),
	}
}

func (s segment) setSource(source netip.AddrPort) {
	const all = 0xffff
	address := overwrite(s.ip[12:16], source.Addr().AsSlice())
	port := overwrite(s.transport[:2], binary.BigEndian.AppendUint16(nil, source.Port()))
	// A finished checksum is the complement of its sum (RFC 1624).
	adjust := func(field []byte, complement uint16, change uint32) {
		sum := uint32(binary.BigEndian.Uint16(field)^complement) + change
		binary.BigEndian.PutUint16(field, uint16((sum+all-1)%all+1)^complement)
	}
	adjust(s.ip[10:], all, address)
	checksum := s.transport[6:]
	if s.protocol == unix.IPPROTO_TCP {
		checksum = s.transport[16:]
	}
	switch {
	case s.offloaded:
		adjust(checksum, 0, address)
	case s.protocol == unix.IPPROTO_TCP || binary.BigEndian.Uint16(checksum) != 0: // UDP may have none
		adjust(checksum, all, address+port)
	}
}

// overwrite returns what the change adds to a one's complement sum.
func overwrite(field, value []byte) (change uint32) {
	for i := 0; i < len(field); i += 2 {
		change += uint32(^binary.BigEndian.Uint16(field[i:])) + uint32(binary.BigEndian.Uint16(value[i:]))
	}
	copy(field, value)
	return change
}

// translateReplies makes frames from a Service's backend come from the Service, in place, and
// returns those. The kernel lets them through as they are while a translation changes hosts.
func translateReplies(frames [][]byte, translations []conntrack.Flow) (translated [][]byte) {
	type key struct {
		protocol uint8
		reply    conntrack.Tuple
	}
	services := make(map[key]netip.AddrPort, len(translations))
	for _, flow := range translations {
		services[key{flow.Protocol, flow.Reply}] = flow.Original.Destination
	}
	for _, frame := range frames {
		if s, ok := parseSegment(frame); ok {
			if service, ok := services[key{s.protocol, s.tuple()}]; ok {
				s.setSource(service)
				translated = append(translated, frame)
			}
		}
	}
	return translated
}

// openedBy returns the flow that a frame to a pod begins, if it is a SYN or a UDP datagram.
func openedBy(frame []byte, pod netip.Addr) (conntrack.Flow, bool) {
	const tcpFlags, syn, ack = 13, 0x02, 0x10
	s, ok := parseSegment(frame)
	if !ok || s.tuple().Destination.Addr() != pod {
		return conntrack.Flow{}, false
	}
	flow := conntrack.Flow{Protocol: s.protocol, Original: s.tuple(), Reply: s.tuple().Reverse(), TimeoutSeconds: openingSeconds}
	if s.protocol == unix.IPPROTO_TCP {
		flow.State = conntrack.SynSent
	}
	return flow, s.protocol == unix.IPPROTO_UDP || s.transport[tcpFlags]&(syn|ack) == syn
}
