package network

import (
	"net/netip"
	"os"
	"path/filepath"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/testing/protocmp"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/network/conntrack"
)

// What testdata/v1 holds.
var (
	v1Address  = netip.MustParseAddr("10.208.0.5")
	v1Endpoint = &hostv1.Endpoint{Address: "10.208.1.7", Protocol: podv1.Protocol_PROTOCOL_TCP, Port: 8080}
	v1Routes   = &hostv1.Routes{
		PodRange: "10.208.0.0/14", Vni: 86, Port: 4789, OtherRanges: []string{"10.212.0.0/14"}, OtherHosts: []string{"192.0.2.9"}, AllowedEndpoints: []*hostv1.Endpoint{v1Endpoint},
		Peers: []*hostv1.Routes_Peer{
			{Name: "a", Address: "192.0.2.1", Prefixes: []string{"10.208.0.0/24"}},
			{Name: "node", Address: "192.0.2.2", Relays: true, ClusterPrefixes: []string{"10.244.0.0/24"}, GatewayOnly: true},
		},
	}
	v1Cluster = &hostv1.Cluster{
		Services: map[string]*hostv1.Service{"team/web": {
			Addresses: []string{"10.96.0.20"}, ClientAffinity: true,
			Ports: []*hostv1.Service_Port{{Protocol: podv1.Protocol_PROTOCOL_TCP, Port: 80, Backends: []*hostv1.Endpoint{v1Endpoint}}},
		}},
		Sets: map[string]*hostv1.EndpointSet{"friends": {Members: []*hostv1.Endpoint{{Address: "10.208.1.7"}}}},
	}
	v1Policy = &podv1.NetworkPolicy{Egress: &podv1.Allowance{}, Ingress: &podv1.Allowance{Rules: []*podv1.PolicyRule{{
		Peer: &podv1.PolicyRule_AddressSet{AddressSet: "friends"}, Ports: []*podv1.PortRange{{Protocol: podv1.Protocol_PROTOCOL_TCP, First: 80, Last: 81}},
	}}}}
	v1Flows = []conntrack.Flow{{
		Protocol: 6, Answered: true, TimeoutSeconds: 300, State: 3,
		Original: conntrack.Tuple{Source: netip.MustParseAddrPort("10.208.0.5:40000"), Destination: netip.MustParseAddrPort("10.96.0.20:80")},
		Reply:    conntrack.Tuple{Source: netip.MustParseAddrPort("10.208.1.7:8080"), Destination: netip.MustParseAddrPort("10.208.0.5:40000")},
	}}
	v1Files = map[string]*hostv1.StoredNetwork{
		routesFile:            {FormatVersion: 1, Routes: v1Routes},
		clusterFile:           {FormatVersion: 1, Cluster: v1Cluster},
		policyFile(v1Address): {FormatVersion: 1, Policy: v1Policy},
	}
)

func TestStoredStateOfVersion1OpensWhole(t *testing.T) {
	s := newStore("testdata/v1")
	for name, want := range v1Files {
		got, err := s.read(name)
		require.NoError(t, err)
		assert.Empty(t, cmp.Diff(want, got, protocmp.Transform()), name)
	}
	_, err := parseTopology(v1Routes, netip.MustParseAddr("192.0.2.1"))
	assert.NoError(t, err)
	_, err = parsePolicy(v1Policy)
	assert.NoError(t, err)
	flows, err := s.translations(v1Address)
	require.NoError(t, err)
	assert.Equal(t, v1Flows, flows)
}

func TestWhatRunningVMsKnowOfTheNetworkStays(t *testing.T) {
	assert.Equal(t, []string{"169.254.86.1", "02:76:6d:00:00:01", "02:76:6d:00:00:02", "vmp0ad00005"}, []string{Gateway, GatewayMAC, GuestMAC, tapName(v1Address)})
}

func TestNewerStoredStateIsRefused(t *testing.T) {
	s := store{t.TempDir()}
	for _, name := range []string{routesFile, translationsFile(v1Address)} {
		require.NoError(t, os.WriteFile(filepath.Join(s.dir, name), []byte{1 << 3, storeFormat + 1}, 0o600))
	}
	n := &Network{store: s, config: Config{GatewayOnly: true}}
	assert.ErrorIs(t, n.restore(), errNewerFormat)
	_, err := s.translations(v1Address)
	assert.ErrorIs(t, err, errNewerFormat)
}
