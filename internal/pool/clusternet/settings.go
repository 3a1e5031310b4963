package clusternet

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/api"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// Settings is one pool's place in the cluster's network.
type Settings struct {
	Pool     string
	PodRange netip.Prefix
	VNI      uint32
	// Gateways is false when the cluster's other nodes do not route the pool's range.
	Gateways bool
	// AllowedEndpoints are open to VMs although they are on a host or in a blocked range.
	AllowedEndpoints []*hostv1.Endpoint
}

// DefaultVNI is the first three bytes of the range, so pools with different ranges differ in it too.
func DefaultVNI(podRange netip.Prefix) uint32 {
	return binary.BigEndian.Uint32(podRange.Masked().Addr().AsSlice()) >> 8
}

// NodeAnnotations is what the pool's Node tells the other pools.
func (s Settings) NodeAnnotations() map[string]string {
	return map[string]string{
		api.AnnotationPodRange:   s.PodRange.String(),
		api.AnnotationOverlayVNI: strconv.FormatUint(uint64(s.VNI), 10),
	}
}

// ParseEndpoint reads "192.0.2.1:53/udp". Without a protocol it is TCP.
func ParseEndpoint(text string) (*hostv1.Endpoint, error) {
	target, name, _ := strings.Cut(strings.TrimSpace(text), "/")
	parsed, err := netip.ParseAddrPort(target)
	protocol := protocolOf(corev1.Protocol(strings.ToUpper(name)))
	if err != nil || !parsed.Addr().Is4() || protocol == podv1.Protocol_PROTOCOL_UNSPECIFIED {
		return nil, fmt.Errorf("%q is not an endpoint: write an IPv4 address, a port and tcp, udp or sctp, as in 192.0.2.1:53/udp", text)
	}
	return &hostv1.Endpoint{Address: parsed.Addr().String(), Port: uint32(parsed.Port()), Protocol: protocol}, nil
}

func protocolOf(protocol corev1.Protocol) podv1.Protocol {
	switch protocol {
	case "", corev1.ProtocolTCP:
		return podv1.Protocol_PROTOCOL_TCP
	case corev1.ProtocolUDP:
		return podv1.Protocol_PROTOCOL_UDP
	case corev1.ProtocolSCTP:
		return podv1.Protocol_PROTOCOL_SCTP
	}
	return podv1.Protocol_PROTOCOL_UNSPECIFIED
}

// ipv4 reads an address. The overlay carries no IPv6, so those are left out everywhere.
func ipv4(text string) (netip.Addr, bool) {
	address, err := netip.ParseAddr(text)
	return address, err == nil && address.Is4()
}

func ipv4Prefix(text string) (netip.Prefix, bool) {
	prefix, err := netip.ParsePrefix(text)
	return prefix.Masked(), err == nil && prefix.Addr().Is4()
}
