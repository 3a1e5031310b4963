package nft

import (
	"encoding/binary"
	"net"
	"net/netip"
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// Rule is matches followed by actions. Its parts are rules themselves.
type Rule []expr.Any

// Do joins parts into one rule.
func Do(parts ...Rule) Rule { return slices.Concat(parts...) }

// Not inverts a single match.
func Not(match Rule) Rule {
	inverted := slices.Clone(match)
	switch last := match[len(match)-1].(type) {
	case *expr.Cmp:
		flipped := *last
		flipped.Op = expr.CmpOpEq + expr.CmpOpNeq - last.Op
		inverted[len(match)-1] = &flipped
	case *expr.Lookup:
		flipped := *last
		flipped.Invert = !last.Invert
		inverted[len(match)-1] = &flipped
	default:
		panic("nft: this match cannot be inverted")
	}
	return inverted
}

func equals(data []byte) expr.Any {
	return &expr.Cmp{Op: expr.CmpOpEq, Register: firstRegister, Data: data}
}

func native(value uint32) []byte { return binary.NativeEndian.AppendUint32(nil, value) }

func masked(mask []byte) expr.Any {
	return &expr.Bitwise{SourceRegister: firstRegister, DestRegister: firstRegister, Len: uint32(len(mask)), Mask: mask, Xor: make([]byte, len(mask))}
}

// Devices matches network devices by name.
type Devices string

// Named is the one device of this name.
func Named(name string) Devices { return Devices(name + "\x00") }

// Prefixed is every device whose name starts so.
func Prefixed(prefix string) Devices { return Devices(prefix) }

// From matches packets that came in by these devices.
func From(devices Devices) Rule {
	return Rule{&expr.Meta{Key: expr.MetaKeyIIFNAME, Register: firstRegister}, equals([]byte(devices))}
}

// To matches packets that are leaving by these devices.
func To(devices Devices) Rule {
	return Rule{&expr.Meta{Key: expr.MetaKeyOIFNAME, Register: firstRegister}, equals([]byte(devices))}
}

// Toward matches, before routing, packets that will leave by these devices.
func Toward(devices Devices) Rule {
	return Rule{&expr.Fib{Register: firstRegister, FlagDADDR: true, ResultOIFNAME: true}, equals([]byte(devices))}
}

// ForgedSource matches packets whose source is not routed to the device that they came by.
func ForgedSource() Rule {
	return Rule{&expr.Fib{Register: firstRegister, FlagSADDR: true, FlagIIF: true, ResultOIF: true}, equals(native(0))}
}

// Routable matches packets for one other machine: not this one, a broadcast or a multicast.
func Routable() Rule {
	return Rule{&expr.Fib{Register: firstRegister, FlagDADDR: true, ResultADDRTYPE: true}, equals(native(unix.RTN_UNICAST))}
}

// SourceMAC matches a frame's sender.
func SourceMAC(mac net.HardwareAddr) Rule {
	return Rule{&expr.Payload{DestRegister: firstRegister, Base: expr.PayloadBaseLLHeader, Offset: 6, Len: 6}, equals(mac)}
}

// Within matches an address field against a prefix.
func Within(field Field, prefix netip.Prefix) Rule {
	return append(field.load(firstRegister), masked(net.CIDRMask(prefix.Bits(), 32)), equals(prefix.Masked().Addr().AsSlice()))
}

// IsProtocol matches an IP protocol number.
func IsProtocol(number uint8) Rule {
	return append(Protocol.load(firstRegister), equals([]byte{number}))
}

// Ports matches a protocol and a range of destination ports.
func Ports(protocol uint8, first, last uint16) Rule {
	return Do(IsProtocol(protocol), DestinationPort.load(firstRegister), Rule{&expr.Range{
		Op: expr.CmpOpEq, Register: firstRegister,
		FromData: binary.BigEndian.AppendUint16(nil, first), ToData: binary.BigEndian.AppendUint16(nil, last),
	}})
}

// VNI matches the network identifier of a UDP packet that holds VXLAN.
func VNI(vni uint32) Rule {
	return Rule{
		&expr.Payload{DestRegister: firstRegister, Base: expr.PayloadBaseTransportHeader, Offset: 12, Len: 3},
		equals(binary.BigEndian.AppendUint32(nil, vni)[1:]),
	}
}

// In matches fields that are an element of the set.
func In(set string, fields ...Field) Rule {
	return append(load(fields), &expr.Lookup{SourceRegister: firstRegister, SetName: set})
}

func tracked(key expr.CtKey, bits uint32) Rule {
	return Not(Rule{&expr.Ct{Key: key, Register: firstRegister}, masked(native(bits)), equals(native(0))})
}

// Established matches the packets of a connection that has been let through, and its ICMP errors.
func Established() Rule {
	return tracked(expr.CtKeySTATE, expr.CtStateBitESTABLISHED|expr.CtStateBitRELATED)
}

// Invalid matches packets that fit no connection and start none.
func Invalid() Rule { return tracked(expr.CtKeySTATE, expr.CtStateBitINVALID) }

// Opening matches the first packet of a connection, for which the kernel is about to make an entry.
func Opening() Rule {
	const confirmed = 1 << 3 // IPS_CONFIRMED
	return Do(tracked(expr.CtKeySTATE, expr.CtStateBitNEW), Not(tracked(expr.CtKeySTATUS, confirmed)))
}

// Redirected matches connections whose destination was translated on this machine.
func Redirected() Rule {
	const destinationNAT = 1 << 5 // IPS_DST_NAT
	return tracked(expr.CtKeySTATUS, destinationNAT)
}

// Remember adds the fields to a set that has an expiry.
func Remember(set string, fields ...Field) Rule {
	return append(load(fields), &expr.Dynset{SrcRegKey: firstRegister, SetName: set, Operation: unix.NFT_DYNSET_OP_UPDATE})
}

// Faster matches once the packets that share a value of the field have passed the rate.
func Faster(set string, field Field, bytesPerSecond uint64) Rule {
	limit := &expr.Limit{Type: expr.LimitTypePktBytes, Rate: bytesPerSecond, Over: true, Unit: expr.LimitTimeSecond, Burst: 64 << 10}
	return append(field.load(firstRegister), &expr.Dynset{
		SrcRegKey: firstRegister, SetName: set, Operation: unix.NFT_DYNSET_OP_UPDATE, Exprs: []expr.Any{limit},
	})
}

// MoreConnections counts a packet's connection, and matches if more than limit that share its values
// of the fields are open.
func MoreConnections(set string, limit uint32, fields ...Field) Rule {
	return append(load(fields), &expr.Dynset{
		SrcRegKey: firstRegister, SetName: set, Operation: unix.NFT_DYNSET_OP_ADD,
		Exprs: []expr.Any{&expr.Connlimit{Count: limit, Flags: expr.NFT_CONNLIMIT_F_INV}},
	})
}

// Jump goes on in another chain.
func Jump(chain string) Rule { return Rule{&expr.Verdict{Kind: expr.VerdictJump, Chain: chain}} }

// Accept ends this chain's hook. Other chains on the hook still see the packet.
func Accept() Rule { return Rule{&expr.Verdict{Kind: expr.VerdictAccept}} }

// Return goes back to the chain that jumped here.
func Return() Rule { return Rule{&expr.Verdict{Kind: expr.VerdictReturn}} }

// Drop counts the packet and discards it.
func Drop() Rule { return Rule{&expr.Counter{}, &expr.Verdict{Kind: expr.VerdictDrop}} }

// Reject counts the packet, and tells its sender that the connection is refused.
func Reject() Rule {
	const portUnreachable = 3
	return Rule{&expr.Counter{}, &expr.Reject{Type: unix.NFT_REJECT_ICMP_UNREACH, Code: portUnreachable}}
}

// Reset refuses a TCP connection. Unlike Reject, it is not subject to the kernel's ICMP rate limit.
func Reset() Rule {
	return Do(IsProtocol(unix.IPPROTO_TCP), Rule{&expr.Counter{}, &expr.Reject{Type: unix.NFT_REJECT_TCP_RST}})
}

// Untrack hides the packet from connection tracking.
func Untrack() Rule { return Rule{&expr.Notrack{}} }

// JumpBy jumps to the chain that a map gives for the fields, if it gives one.
func JumpBy(set string, fields ...Field) Rule {
	return append(load(fields), &expr.Lookup{SourceRegister: firstRegister, SetName: set, IsDestRegSet: true, DestRegister: unix.NFT_REG_VERDICT})
}

// RedirectBy translates the destination to the address and port that a map gives for the fields.
func RedirectBy(set string, fields ...Field) Rule {
	return append(load(fields),
		&expr.Lookup{SourceRegister: firstRegister, SetName: set, IsDestRegSet: true, DestRegister: firstRegister},
		&expr.NAT{Type: expr.NATTypeDestNAT, Family: unix.NFPROTO_IPV4, RegAddrMin: firstRegister, RegProtoMin: firstRegister + 1})
}

func sourceNAT() expr.Any {
	return &expr.NAT{Type: expr.NATTypeSourceNAT, Family: unix.NFPROTO_IPV4, RegAddrMin: firstRegister}
}

// SetSource translates the source to an address.
func SetSource(address netip.Addr) Rule {
	return Rule{&expr.Immediate{Register: firstRegister, Data: address.AsSlice()}, sourceNAT()}
}

// KeepSource translates the source to itself, so that no later chain can masquerade it.
func KeepSource() Rule { return append(Source.load(firstRegister), sourceNAT()) }

// Masquerade translates the source to the outgoing device's address.
func Masquerade() Rule { return Rule{&expr.Masq{FullyRandom: true}} }
