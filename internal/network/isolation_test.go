//go:build integration

package network

import (
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// arrivals sends a datagram from each namespace in turn, and returns what the listener got up to
// and including the last one, which must get through.
func arrivals(t *testing.T, listener *space, target string, senders ...func() *space) (got []string) {
	var packets net.PacketConn
	listener.do(func() (err error) {
		packets, err = net.ListenPacket("udp4", target)
		return err
	})
	defer packets.Close()
	for i, sender := range senders {
		conn, err := sender().dial("udp", target, time.Second)
		require.NoError(t, err)
		_, err = conn.Write([]byte{byte(i)})
		require.NoError(t, err)
		_, _ = exchange(conn, 100*time.Millisecond)
		require.NoError(t, conn.Close())
	}
	require.NoError(t, packets.SetDeadline(time.Now().Add(20*time.Second)))
	for buffer := []byte{255}; int(buffer[0]) != len(senders)-1; {
		_, from, err := packets.ReadFrom(buffer)
		require.NoError(t, err)
		got = append(got, netip.MustParseAddrPort(from.String()).Addr().String())
	}
	return got
}

func TestGuestCannotForgeItsIdentity(t *testing.T) {
	one := newLab(t).machine("192.0.2.1").open(twoHosts())
	a, b := one.vm("10.208.1.1", nil), one.vm("10.208.1.2", nil)
	one.vm("10.208.1.3", nil)
	after := func(lines ...string) func() *space {
		return func() *space {
			a.ip(append(lines, "neigh replace "+Gateway+" lladdr "+GatewayMAC+" dev eth0")...)
			return a
		}
	}
	route := "route replace default via " + Gateway + " dev eth0 onlink src "
	require.Equal(t, []string{"10.208.1.1"}, arrivals(t, b, "10.208.1.2:99",
		after("addr add 10.208.1.3/32 dev eth0", route+"10.208.1.3"),
		after("addr add 192.0.2.77/32 dev eth0", route+"192.0.2.77"),
		after(route+"10.208.1.1", "link set eth0 address 02:00:00:00:00:09"),
		after("link set eth0 address "+GuestMAC),
	))
}

func TestGuestCannotReachHostsOrBlockedRanges(t *testing.T) {
	l := newLab(t)
	routes := twoHosts(gatewayPeer("192.0.2.3"))
	routes.OtherHosts = []string{"192.0.2.4"}
	routes.Peers[2].ClusterPrefixes = []string{"10.244.2.0/24"}
	routes.AllowedEndpoints = append(
		bothProtocols(func(p podv1.Protocol) *hostv1.Endpoint {
			return &hostv1.Endpoint{Address: "192.0.2.1", Protocol: p, Port: 6443}
		}),
		bothProtocols(func(p podv1.Protocol) *hostv1.Endpoint {
			return &hostv1.Endpoint{Address: "192.0.2.2", Protocol: p, Port: 6443}
		})...)
	one, two, node, other := l.machine("192.0.2.1"), l.machine("192.0.2.2"), l.machine("192.0.2.3"), l.machine("192.0.2.4")
	standIn := l.machine("192.0.2.200")
	one.config.BlockedRanges = []netip.Prefix{netip.MustParsePrefix("192.0.2.192/28")}
	node.config.GatewayOnly = true
	for _, m := range []*machine{one, two, node} {
		m.open(routes).serve("api", 6443)
	}
	for _, m := range []*machine{one, two, node, other, standIn} {
		m.serve("machine", 80)
	}
	node.ip("addr add 192.0.2.33/24 dev eth0")
	// As kube-proxy would, for a Service whose backend is on a host's network.
	node.run(`table ip proxy {
		chain in { type nat hook prerouting priority dstnat; tcp dport 30080 dnat to 192.0.2.2:80; tcp dport 30443 dnat to 192.0.2.2:6443; }
		chain out { type nat hook postrouting priority srcnat; ct status dnat masquerade; }
	}`, "nft", "-f", "-")
	two.ip("addr add 10.244.2.1/32 dev lo")
	one.update(&hostv1.Cluster{Services: map[string]*hostv1.Service{
		"n/host": service("10.96.0.1", "192.0.2.2"), "n/blocked": service("10.96.0.2", "192.0.2.200"),
	}})
	a := one.vm("10.208.1.1", nil)

	a.reaches("192.0.2.1:6443", "api sees 10.208.1.1")
	a.reaches("192.0.2.2:6443", "api sees 10.208.1.1")
	a.reaches("192.0.2.3:80", "machine sees 10.208.1.1")
	for _, target := range []string{
		"192.0.2.1:80", Gateway + ":80", "192.0.2.2:80", "10.244.2.1:80", "192.0.2.4:80", "192.0.2.200:80", "10.96.0.1:8080", "10.96.0.2:8080",
	} {
		a.isCutFrom(target)
	}
	answer, err := a.ask("tcp", "192.0.2.3:30443", 20*time.Second)
	require.NoError(t, err)
	require.Equal(t, "api sees 192.0.2.3", answer)
	a.isCutFrom("192.0.2.3:30080")
	for _, target := range []string{"192.0.2.3:8472", "192.0.2.33:4789"} {
		require.Equal(t, []string{"192.0.2.2"}, arrivals(t, node.space, target,
			func() *space { return a }, func() *space { return two.space }))
	}
	one.reaches("192.0.2.200:80", "machine sees 192.0.2.1")
}

func TestOverlayAdmitsOnlyMembers(t *testing.T) {
	l := newLab(t)
	routes := twoHosts(gatewayPeer("192.0.2.3", "10.244.3.0/24"))
	one, two, node := l.machine("192.0.2.1").open(routes), l.machine("192.0.2.2").open(routes), l.machine("192.0.2.3")
	node.config.GatewayOnly = true
	pod := node.open(routes).pod("10.244.3.5")
	a, b := one.vm("10.208.1.1", nil), two.vm("10.208.2.1", nil)

	// Each builds a tunnel of its own to a second address of the first host, and sends from an address of the pool.
	one.ip("addr add 192.0.2.11/24 dev eth0")
	const remote = "192.0.2.11"
	tunnel := func(s *space) func() *space {
		return func() *space {
			s.ip("link add own type vxlan id 7 remote "+remote+" dstport 8473", "link set own up", "addr add 10.208.2.66/32 dev own",
				"route add 10.208.1.1 dev own src 10.208.2.66",
				"neigh add 10.208.1.1 dev own lladdr "+overlayMAC(one.config.Address).String())
			return s
		}
	}
	require.Equal(t, []string{"192.0.2.2"}, arrivals(t, a, "10.208.1.1:99",
		tunnel(l.machine("192.0.2.66").space), tunnel(pod), tunnel(b), func() *space { return two.space }))

	// The same tunnel does work from a member.
	member := l.machine("192.0.2.67")
	one.open(twoHosts(gatewayPeer(member.address)))
	require.Equal(t, []string{"10.208.2.66"}, arrivals(t, a, "10.208.1.1:98", tunnel(member.space)))
}

func TestPolicy(t *testing.T) {
	l := newLab(t)
	one, two := l.machine("192.0.2.1").open(twoHosts()), l.machine("192.0.2.2").open(twoHosts())
	ports := func(first, last uint32) []*podv1.PortRange {
		return bothProtocols(func(p podv1.Protocol) *podv1.PortRange {
			return &podv1.PortRange{Protocol: p, First: first, Last: last}
		})
	}
	guarded := one.vm("10.208.1.1", &podv1.NetworkPolicy{
		Ingress: &podv1.Allowance{Rules: []*podv1.PolicyRule{
			{Peer: &podv1.PolicyRule_AddressSet{AddressSet: "friends"}, Ports: ports(70, 80)},
		}},
		Egress: &podv1.Allowance{Rules: []*podv1.PolicyRule{
			{Peer: &podv1.PolicyRule_Block_{Block: &podv1.PolicyRule_Block{Prefix: "10.208.2.0/24", Except: []string{"10.208.2.2/32"}}}},
			{Peer: &podv1.PolicyRule_EndpointSet{EndpointSet: "named"}},
		}},
	})
	guarded.serve("guarded", 81)
	near, friend, stranger := one.vm("10.208.1.2", nil), two.vm("10.208.2.1", nil), two.vm("10.208.2.2", nil)
	near.serve("near", 81)
	friend.isCutFrom("10.208.1.1:80")
	one.update(&hostv1.Cluster{
		Sets: map[string]*hostv1.EndpointSet{
			"friends": {Members: []*hostv1.Endpoint{{Address: "10.208.2.1"}}},
			"named": {Members: bothProtocols(func(p podv1.Protocol) *hostv1.Endpoint {
				return &hostv1.Endpoint{Address: "10.208.1.2", Protocol: p, Port: 81}
			})},
		},
		Services: map[string]*hostv1.Service{
			"n/friend": service("10.96.0.1", "10.208.2.1"), "n/stranger": service("10.96.0.2", "10.208.2.2"), "n/self": service("10.96.0.3", "10.208.1.1"),
		},
	})
	check := func() {
		friend.reaches("10.208.1.1:80", "10.208.1.1 sees 10.208.2.1")
		one.reaches("10.208.1.1:81", "guarded sees 192.0.2.1")
		guarded.reaches("10.96.0.1:8080", "10.208.2.1 sees 10.208.1.1")
		guarded.reaches("10.96.0.3:8080", "10.208.1.1 sees "+Gateway)
		guarded.reaches("10.208.1.2:81", "near sees 10.208.1.1")
		friend.isCutFrom("10.208.1.1:81")
		stranger.isCutFrom("10.208.1.1:80")
		near.isCutFrom("10.208.1.1:80")
		guarded.isCutFrom("10.96.0.2:8080")
		guarded.isCutFrom("10.208.1.2:80")
	}
	check()
	one.open(nil)
	check()

	address := netip.MustParseAddr("10.208.1.1")
	require.NoError(t, os.WriteFile(filepath.Join(one.config.StateDir, "network", policyFile(address)), []byte("torn"), 0o600))
	one.open(nil)
	friend.isCutFrom("10.208.1.1:80")

	// A real policy that denies all replaces the stand-in on disk too.
	one.do(func() error {
		return one.network.SetPolicy(address, &podv1.NetworkPolicy{Ingress: &podv1.Allowance{}, Egress: &podv1.Allowance{}})
	})
	require.False(t, one.open(nil).network.policies[address].standIn)

	one.do(func() error { return one.network.SetPolicy(address, nil) })
	one.open(nil)
	stranger.reaches("10.208.1.1:81", "guarded sees 10.208.2.2")
}

func TestBandwidthCapDropsTheExcess(t *testing.T) {
	one := newLab(t).machine("192.0.2.1")
	one.config.BandwidthBitsPerSecond = 80_000
	a := one.open(twoHosts()).vm("10.208.1.1", nil)
	one.vm("10.208.1.2", nil)
	one.vm("10.208.1.3", nil)
	a.reaches("10.208.1.2:80", "10.208.1.2 sees 10.208.1.1")
	conn, err := a.dial("udp", "10.208.1.2:80", time.Second)
	require.NoError(t, err)
	defer conn.Close()
	for range 400 {
		_, _ = conn.Write(make([]byte, 1400))
	}
	require.Eventually(t, func() bool {
		return dropped.MatchString(one.run("", "nft", "list", "chain", "ip", guardTableName, "bandwidth"))
	}, time.Minute, 50*time.Millisecond)
	one.vm("10.208.1.4", nil).reaches("10.208.1.3:80", "10.208.1.3 sees 10.208.1.4")
}

var dropped = regexp.MustCompile(`@sent .* counter packets [1-9]`)
