// Package conntrack reads and writes the kernel's tracked TCP and UDP connections, with their
// address translations, which the netlink package cannot set.
package conntrack

import (
	"encoding/binary"
	"net/netip"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// Tuple is one direction of a flow, as its packets arrive.
type Tuple struct{ Source, Destination netip.AddrPort }

// Reverse is the other direction of a flow that is not translated.
func (t Tuple) Reverse() Tuple { return Tuple{t.Destination, t.Source} }

// State is a TCP connection's, and zero for UDP.
type State uint8

// Some of enum tcp_conntrack.
const (
	SynSent     State = 1
	SynReceived State = 2
	Established State = 3
	TimeWait    State = 7
	Closed      State = 8
	// LastState is the highest that a connection can have.
	LastState State = 9
)

// Flow is one entry.
type Flow struct {
	Protocol        uint8
	Original, Reply Tuple
	Answered        bool
	TimeoutSeconds  uint32
	State           State
}

// Redirected reports whether the destination is translated.
func (f Flow) Redirected() bool { return f.Reply.Source != f.Original.Destination }

// Translated reports whether either end is.
func (f Flow) Translated() bool { return f.Reply != f.Original.Reverse() }

// Plain is the flow as a machine sees it that comes after the translation.
func (f Flow) Plain() Flow {
	f.Original = f.Reply.Reverse()
	return f
}

// From linux/netfilter/nfnetlink_conntrack.h, nf_conntrack_common.h and nf_conntrack_tcp.h.
const (
	attrOriginal, attrReply, attrStatus, attrProtocolInfo = 1, 2, 3, 4
	attrSourceNAT, attrTimeout, attrDestinationNAT        = 6, 7, 13
	attrZone, attrFilter                                  = 18, 25

	tupleAddresses, tupleProtocol                      = 1, 2
	addressSource, addressDestination                  = 1, 2
	protocolNumber, portSource, portDestination        = 1, 2, 3
	natFirstAddress, natLastAddress, natPorts          = 1, 2, 3
	natFirstPort, natLastPort                          = 1, 2
	infoTCP, tcpState, tcpFlagsOriginal, tcpFlagsReply = 1, 1, 4, 5

	statusAnswered, statusAssured, statusConfirmed = 1 << 1, 1 << 2, 1 << 3
	tcpLiberal                                     = 1 << 3
)

func newEncoder() *netlink.AttributeEncoder {
	e := netlink.NewAttributeEncoder()
	e.ByteOrder = binary.BigEndian
	return e
}

func nest(e *netlink.AttributeEncoder, kind uint16, fill func(*netlink.AttributeEncoder)) {
	e.Nested(kind, func(e *netlink.AttributeEncoder) error {
		fill(e)
		return nil
	})
}

func encodeTuple(e *netlink.AttributeEncoder, kind uint16, protocol uint8, t Tuple) {
	nest(e, kind, func(e *netlink.AttributeEncoder) {
		nest(e, tupleAddresses, func(e *netlink.AttributeEncoder) {
			e.Bytes(addressSource, t.Source.Addr().AsSlice())
			e.Bytes(addressDestination, t.Destination.Addr().AsSlice())
		})
		nest(e, tupleProtocol, func(e *netlink.AttributeEncoder) {
			e.Uint8(protocolNumber, protocol)
			e.Uint16(portSource, t.Source.Port())
			e.Uint16(portDestination, t.Destination.Port())
		})
	})
}

// encodeProgress makes the kernel take any sequence number, since it has not seen the windows.
func (f Flow) encodeProgress(e *netlink.AttributeEncoder) {
	e.Uint32(attrTimeout, f.TimeoutSeconds)
	if f.Protocol != unix.IPPROTO_TCP {
		return
	}
	nest(e, attrProtocolInfo, func(e *netlink.AttributeEncoder) {
		nest(e, infoTCP, func(e *netlink.AttributeEncoder) {
			e.Uint8(tcpState, uint8(f.State))
			e.Bytes(tcpFlagsOriginal, []byte{tcpLiberal, tcpLiberal})
			e.Bytes(tcpFlagsReply, []byte{tcpLiberal, tcpLiberal})
		})
	})
}

// encodeNew gives the reply untranslated: the kernel derives the real one.
func (f Flow) encodeNew(e *netlink.AttributeEncoder) {
	encodeTuple(e, attrOriginal, f.Protocol, f.Original)
	encodeTuple(e, attrReply, f.Protocol, f.Original.Reverse())
	status := uint32(statusConfirmed)
	if f.Answered {
		status |= statusAnswered | statusAssured
	}
	e.Uint32(attrStatus, status)
	f.encodeProgress(e)
	// Both ends, or the kernel would settle a clash by changing the other one's port.
	if f.Translated() {
		encodeTranslation(e, attrDestinationNAT, f.Reply.Source)
		encodeTranslation(e, attrSourceNAT, f.Reply.Destination)
	}
}

func encodeTranslation(e *netlink.AttributeEncoder, kind uint16, to netip.AddrPort) {
	nest(e, kind, func(e *netlink.AttributeEncoder) {
		e.Bytes(natFirstAddress, to.Addr().AsSlice())
		e.Bytes(natLastAddress, to.Addr().AsSlice())
		if to.Port() != 0 {
			nest(e, natPorts, func(e *netlink.AttributeEncoder) {
				e.Uint16(natFirstPort, to.Port())
				e.Uint16(natLastPort, to.Port())
			})
		}
	})
}

// attributes indexes one level of a message from the kernel.
type attributes map[uint16][]byte

func parseAttributes(data []byte) attributes {
	parsed, _ := netlink.UnmarshalAttributes(data) // what is missing shows in decodeFlow
	index := make(attributes, len(parsed))
	for _, attribute := range parsed {
		index[attribute.Type&^(netlink.Nested|netlink.NetByteOrder)] = attribute.Data
	}
	return index
}

func (a attributes) nested(kind uint16) attributes { return parseAttributes(a[kind]) }

func (a attributes) number(kind uint16) (value uint32) {
	for _, b := range a[kind] {
		value = value<<8 | uint32(b)
	}
	return value
}

func decodeTuple(a attributes) (protocol uint8, t Tuple) {
	addresses, ports := a.nested(tupleAddresses), a.nested(tupleProtocol)
	end := func(address, port uint16) netip.AddrPort {
		parsed, _ := netip.AddrFromSlice(addresses[address])
		return netip.AddrPortFrom(parsed, uint16(ports.number(port)))
	}
	return uint8(ports.number(protocolNumber)), Tuple{end(addressSource, portSource), end(addressDestination, portDestination)}
}

// decodeFlow passes over other protocols, and zones that other programs keep.
func decodeFlow(data []byte) (f Flow, ok bool) {
	a := parseAttributes(data[min(len(data), len(header)):])
	f.Protocol, f.Original = decodeTuple(a.nested(attrOriginal))
	_, f.Reply = decodeTuple(a.nested(attrReply))
	f.Answered, f.TimeoutSeconds = a.number(attrStatus)&statusAnswered != 0, a.number(attrTimeout)
	f.State = State(a.nested(attrProtocolInfo).nested(infoTCP).number(tcpState))
	return f, (f.Protocol == unix.IPPROTO_TCP || f.Protocol == unix.IPPROTO_UDP) && a.number(attrZone) == 0 &&
		f.Original.Source.Addr().Is4() && f.Reply.Source.Addr().Is4()
}
