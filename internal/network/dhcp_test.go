package network

import (
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var leased = netip.MustParseAddr("10.208.0.5")

func dhcpPacket(t testing.TB, kind dhcpv4.MessageType, parts ...dhcpv4.Modifier) []byte {
	request, err := dhcpv4.New(append(parts, dhcpv4.WithMessageType(kind), dhcpv4.WithHwAddr(mustMAC(GuestMAC)))...)
	require.NoError(t, err)
	return append(make([]byte, ipHeaderBytes+udpHeaderBytes), request.ToBytes()...)
}

func dhcpAnswer(t *testing.T, packet []byte, config GuestConfig) *dhcpv4.DHCPv4 {
	answer := answerDHCP(packet, leased, 1450, config)
	if answer == nil {
		return nil
	}
	reply, err := dhcpv4.FromBytes(answer[ipHeaderBytes+udpHeaderBytes:])
	require.NoError(t, err)
	return reply
}

func TestAGuestIsLeasedItsOwnAddressAndNoOther(t *testing.T) {
	searches := slices.Repeat([]string{strings.Repeat("a", 55) + ".test"}, 32)
	offer := dhcpAnswer(t, dhcpPacket(t, dhcpv4.MessageTypeDiscover), GuestConfig{
		Hostname: "web", Searches: searches, Nameservers: []netip.Addr{netip.MustParseAddr("2001:db8::1"), netip.MustParseAddr("10.96.0.10")},
	})
	assert.Equal(t, dhcpv4.MessageTypeOffer, offer.MessageType())
	assert.Equal(t, "10.208.0.5 ffffffff "+Gateway+" web", strings.Join([]string{offer.YourIPAddr.String(), offer.SubnetMask().String(), offer.Router()[0].String(), offer.HostName()}, " "))
	assert.Equal(t, []net.IP{{10, 96, 0, 10}}, offer.DNS())
	assert.Equal(t, searches[:4], offer.DomainSearch().Labels)
	assert.Equal(t, []byte{0xff, 0xff, 0xff, 0xff}, offer.Options.Get(dhcpv4.OptionIPAddressLeaseTime))

	asking := func(address net.IP) dhcpv4.MessageType {
		return dhcpAnswer(t, dhcpPacket(t, dhcpv4.MessageTypeRequest, dhcpv4.WithOption(dhcpv4.OptRequestedIPAddress(address))), GuestConfig{}).MessageType()
	}
	assert.Equal(t, dhcpv4.MessageTypeAck, asking(leased.AsSlice()))
	assert.Equal(t, dhcpv4.MessageTypeNak, asking(leased.Next().AsSlice()))
	assert.Nil(t, dhcpAnswer(t, dhcpPacket(t, dhcpv4.MessageTypeRelease), GuestConfig{}))
}

func FuzzDHCP(f *testing.F) {
	f.Add(dhcpPacket(f, dhcpv4.MessageTypeDiscover))
	f.Add(dhcpPacket(f, dhcpv4.MessageTypeRequest, dhcpv4.WithClientIP(leased.AsSlice())))
	f.Fuzz(func(t *testing.T, packet []byte) {
		if reply := dhcpAnswer(t, packet, GuestConfig{}); reply != nil {
			require.Contains(t, []string{leased.String(), "0.0.0.0"}, reply.YourIPAddr.String())
		}
	})
}
