package network

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"slices"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/network/nft"
)

// ErrInvalid marks a description that no machine could apply.
var ErrInvalid = errors.New("invalid network description")

// topology is a Routes message that has been checked.
type topology struct {
	podRange netip.Prefix
	vni      uint32
	port     uint16
	self     peer
	// others leaves this machine out.
	others      []peer
	otherRanges []netip.Prefix
	otherHosts  []netip.Addr
	allowed     []endpoint
}

type peer struct {
	address         netip.Addr
	prefixes        []netip.Prefix
	clusterPrefixes []netip.Prefix
	relays          bool
	gatewayOnly     bool
}

type endpoint struct {
	address  netip.Addr
	protocol uint8
	port     uint16
}

func (e endpoint) tuple() nft.Tuple {
	return nft.Address(e.address) + nft.ProtocolNumber(e.protocol) + nft.Port(e.port)
}

// vmRanges are those of every pool in the cluster.
func (t *topology) vmRanges() []netip.Prefix {
	return append([]netip.Prefix{t.podRange}, t.otherRanges...)
}

// trustedSources are the ranges whose replies find their way back here without translation.
func (t *topology) trustedSources() []netip.Prefix {
	return append(t.vmRanges(), t.self.clusterPrefixes...)
}

func (t *topology) hasPeer(address netip.Addr) bool {
	return slices.ContainsFunc(t.others, func(member peer) bool { return member.address == address })
}

func (t *topology) addresses(include func(peer) bool) (addresses []netip.Addr) {
	for _, member := range append([]peer{t.self}, t.others...) {
		if include(member) {
			addresses = append(addresses, member.address)
		}
	}
	return addresses
}

func parseTopology(routes *hostv1.Routes, own netip.Addr) (*topology, error) {
	var p parser
	t := &topology{
		podRange:    p.prefix(routes.GetPodRange()),
		vni:         routes.GetVni(),
		port:        p.port(routes.GetPort()),
		self:        peer{address: own},
		otherRanges: each(routes.GetOtherRanges(), p.prefix),
		otherHosts:  each(routes.GetOtherHosts(), p.address),
		allowed:     each(routes.GetAllowedEndpoints(), p.endpoint),
	}
	if t.vni == 0 || t.vni >= 1<<24 {
		p.fail("VNI %d is not between 1 and %d", t.vni, 1<<24-1)
	}
	for _, message := range routes.GetPeers() {
		member := peer{
			address:         p.address(message.GetAddress()),
			prefixes:        each(message.GetPrefixes(), p.prefix),
			clusterPrefixes: each(message.GetClusterPrefixes(), p.prefix),
			relays:          message.GetRelays(),
			gatewayOnly:     message.GetGatewayOnly(),
		}
		for _, prefix := range member.prefixes {
			if p.err == nil && (prefix.Bits() < t.podRange.Bits() || !t.podRange.Contains(prefix.Addr())) {
				p.fail("%s of %s lies outside the pool's range %s", prefix, message.GetName(), t.podRange)
			}
		}
		if member.address == own {
			t.self = member
		} else {
			t.others = append(t.others, member)
		}
	}
	slices.SortStableFunc(t.others, func(a, b peer) int { return a.address.Compare(b.address) })
	return t, p.err
}

// parser turns the text of messages into values, and keeps the first error.
type parser struct{ err error }

func (p *parser) fail(format string, args ...any) {
	p.err = cmp.Or(p.err, fmt.Errorf("%w: %s", ErrInvalid, fmt.Sprintf(format, args...)))
}

func (p *parser) address(text string) netip.Addr {
	address, err := netip.ParseAddr(text)
	if err != nil || !address.Is4() {
		p.fail("%q is not an IPv4 address", text)
	}
	return address
}

func (p *parser) prefix(text string) netip.Prefix {
	prefix, err := netip.ParsePrefix(text)
	if err != nil || !prefix.Addr().Is4() {
		p.fail("%q is not an IPv4 prefix", text)
	}
	return prefix.Masked()
}

func (p *parser) port(number uint32) uint16 {
	if number > math.MaxUint16 {
		p.fail("%d is not a port", number)
	}
	return uint16(number)
}

func (p *parser) protocol(protocol podv1.Protocol) uint8 {
	if _, known := podv1.Protocol_name[int32(protocol)]; !known {
		p.fail("protocol %d is unknown", protocol)
	}
	return uint8(protocol)
}

func (p *parser) endpoint(message *hostv1.Endpoint) endpoint {
	return endpoint{p.address(message.GetAddress()), p.protocol(message.GetProtocol()), p.port(message.GetPort())}
}

func each[In, Out any](inputs []In, convert func(In) Out) (outputs []Out) {
	for _, input := range inputs {
		outputs = append(outputs, convert(input))
	}
	return outputs
}

// elements makes the content of a set, in a fixed order and without repeats.
func elements[T any](values []T, tuple func(T) nft.Tuple) []nft.Element {
	keys := each(values, tuple)
	slices.Sort(keys)
	return each(slices.Compact(keys), func(key nft.Tuple) nft.Element { return nft.Element{Key: key} })
}
