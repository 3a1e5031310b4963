//go:build integration

package network

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
)

func TestVMsReachEachOtherNodesPodsAndTheOutside(t *testing.T) {
	l := newLab(t)
	routes := twoHosts(gatewayPeer("192.0.2.3", "10.244.3.0/24"))
	routes.Peers[2].Prefixes = append(routes.Peers[2].Prefixes, "10.208.1.99/32")
	one, two := l.machine("192.0.2.1").open(routes), l.machine("192.0.2.2").open(routes)
	node := l.machine("192.0.2.3")
	node.config.GatewayOnly = true
	node.open(routes).serve("node", 80)
	pod := node.pod("10.244.3.5")
	l.machine("192.0.2.254").serve("outside", 80)

	a := one.vm("10.208.1.1", nil)
	one.vm("10.208.1.2", nil)
	two.vm("10.208.2.1", nil)
	two.vm("10.208.1.99", nil)
	for _, target := range []string{"10.208.1.2", "10.208.2.1", "10.208.1.99", "10.244.3.5"} {
		a.reaches(target+":80", target+" sees 10.208.1.1")
	}
	a.reaches("192.0.2.3:80", "node sees 10.208.1.1")
	a.reaches("192.0.2.254:80", "outside sees 192.0.2.1")
	pod.reaches("10.208.1.1:80", "10.208.1.1 sees 10.244.3.5")
	for _, from := range []*machine{node, one, two} {
		from.reaches("10.208.1.1:80", "10.208.1.1 sees "+from.address)
	}
	require.EqualValues(t, 1450, one.network.MTU())

	one.do(func() error {
		received, sent, err := one.network.Traffic(netip.MustParseAddr("10.208.1.1"))
		if received == 0 || sent == 0 {
			return fmt.Errorf("counted %d and %d bytes: %w", received, sent, err)
		}
		return one.network.Unplug(netip.MustParseAddr("10.208.1.2"))
	})
	a.isCutFrom("10.208.1.2:80")

	for _, m := range []*machine{one, node} {
		m.teardown()
		left := m.ip("link", "rule", "route show table all") + m.run("", "nft", "list", "tables")
		require.NotRegexp(t, `vmp|vxp|10\.208\.|8473`, left)
	}
	require.Contains(t, node.run("", "nft", "list", "tables"), "cni")
}

func TestServices(t *testing.T) {
	l := newLab(t)
	one, two := l.machine("192.0.2.1").open(twoHosts()), l.machine("192.0.2.2").open(twoHosts())
	a := one.vm("10.208.1.1", nil)
	two.vm("10.208.2.1", nil)
	two.vm("10.208.2.2", nil)
	sticky := service("10.96.0.5", "10.208.2.1", "10.208.2.2")
	sticky.ClientAffinity = true
	services := map[string]*hostv1.Service{
		"n/one": service("10.96.0.1", "10.208.2.1"), "n/self": service("10.96.0.2", "10.208.1.1"),
		"n/none": service("10.96.0.3"), "n/both": service("10.96.0.4", "10.208.2.1", "10.208.2.2"), "n/sticky": sticky,
	}
	for i := range 3000 {
		services[fmt.Sprintf("many/%d", i)] = service(fmt.Sprintf("10.97.%d.%d", i/256, i%256), "10.208.2.2")
	}
	one.update(&hostv1.Cluster{Services: services})
	one.do(func() error {
		if repairs, err := one.network.repairRules(); repairs > 0 || err != nil {
			return fmt.Errorf("%d fresh tables looked damaged: %w", repairs, err)
		}
		return nil
	})
	require.Contains(t, one.run("", "nft", "list", "ruleset"), "any-of-2")

	a.reaches("10.96.0.1:8080", "10.208.2.1 sees 10.208.1.1")
	a.reaches("10.97.11.1:8080", "10.208.2.2 sees 10.208.1.1")
	a.reaches("10.96.0.2:8080", "10.208.1.1 sees "+Gateway)
	_, err := a.ask("tcp", "10.96.0.3:8080", 20*time.Second)
	require.ErrorContains(t, err, "connection refused")
	for target, want := range map[string]int{"10.96.0.4:8080": 2, "10.96.0.5:8080": 1} {
		answers := map[string]bool{}
		for range 40 {
			answer, err := a.ask("tcp", target, 20*time.Second)
			require.NoError(t, err)
			answers[answer] = true
		}
		require.Len(t, answers, want, target)
	}

	flow, err := a.dial("udp", "10.96.0.1:8080", time.Second)
	require.NoError(t, err)
	defer flow.Close()
	for _, backend := range []string{"10.208.2.1", "10.208.2.2"} {
		one.update(&hostv1.Cluster{Services: map[string]*hostv1.Service{"n/one": service("10.96.0.1", backend)}})
		answer, err := exchange(flow, 20*time.Second)
		require.NoError(t, err)
		require.Equal(t, backend+" sees 10.208.1.1", answer, "an open UDP flow follows its Service")
	}
	one.update(&hostv1.Cluster{Services: map[string]*hostv1.Service{"n/one": {}}})
	a.isCutFrom("10.96.0.1:8080")
}

func (m *machine) keepRunning() {
	ctx, stop := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { m.network.Run(ctx) })
	m.t.Cleanup(func() { stop(); running.Wait() })
}

func (s *space) comesToReach(target, want string) {
	s.t.Helper()
	require.Eventually(s.t, func() bool {
		got, _ := s.ask("tcp", target, 500*time.Millisecond)
		return got == want
	}, time.Minute, 20*time.Millisecond, target)
}

func TestFlushedStateIsRepaired(t *testing.T) {
	l := newLab(t)
	one, two := l.ownMachine("192.0.2.1").open(twoHosts()), l.machine("192.0.2.2").open(twoHosts())
	a := one.vm("10.208.1.1", nil)
	two.vm("10.208.2.1", nil)
	one.update(&hostv1.Cluster{Services: map[string]*hostv1.Service{"n/one": service("10.96.0.1", "10.208.2.1")}})
	// A restarted hostd has only its files to go by.
	one.open(nil).keepRunning()
	one.ip("route add 198.51.100.0/24 via 192.0.2.77")

	for _, damage := range [][]string{
		{"nft", "flush", "ruleset"},
		{"nft", "flush", "map", "ip", serviceTableName, "backends"},
		{"ip", "route", "flush", "proto", "118"},
		{"ip", "link", "del", "vxp7"},
	} {
		one.run("", damage...)
		a.comesToReach("10.96.0.1:8080", "10.208.2.1 sees 10.208.1.1")
	}
	require.Contains(t, one.ip("route"), "198.51.100.0/24")
	one.do(func() error {
		one.network.mu.Lock()
		defer one.network.mu.Unlock()
		if changes, err := one.network.repairRoutes(); changes > 0 || err != nil {
			return fmt.Errorf("%d changes to a sound network: %w", changes, err)
		}
		return nil
	})
}

func TestOutsideHostReachesAnotherPoolAndSurvivesAGateway(t *testing.T) {
	l := newLab(t)
	gateways := []*hostv1.Routes_Peer{gatewayPeer("192.0.2.3"), gatewayPeer("192.0.2.4")}
	pool := func(vni uint32, own, other string, host *hostv1.Routes_Peer) *hostv1.Routes {
		return &hostv1.Routes{PodRange: own, OtherRanges: []string{other}, Vni: vni, Port: 8473, Peers: append(gateways[:2:2], host)}
	}
	first := pool(7, "10.208.0.0/16", "10.209.0.0/16", hostPeer("192.0.2.1", "10.208.1.0/24"))
	second := pool(8, "10.209.0.0/16", "10.208.0.0/16", hostPeer("192.0.2.2", "10.209.2.0/24"))
	nodes := map[string]*machine{}
	for i, gateway := range gateways {
		node := l.machine(gateway.Address)
		node.config.GatewayOnly = true
		node.open(first).config.StateDir = t.TempDir()
		node.open(second).pod(fmt.Sprintf("10.244.%d.5", i))
		nodes[gateway.Address] = node
	}
	one, two := l.ownMachine("192.0.2.1").open(first), l.machine("192.0.2.2").open(second)
	a := one.vm("10.208.1.1", nil)
	two.vm("10.209.2.1", nil)

	// Replies take the other gateway, so each sees only one direction.
	lost := one.network.uplink
	two.do(func() error {
		two.network.uplink = lost
		two.network.leaveUplink(lost, nil)
		return ping("vxp8", two.config.Address, two.network.uplink, probeInterval)
	})
	a.reaches("10.209.2.1:80", "10.209.2.1 sees 10.208.1.1")

	one.keepRunning()
	nodes[lost.String()].ip("link del vxp7")
	a.comesToReach("10.209.2.1:80", "10.209.2.1 sees 10.208.1.1")
}

func TestMTUFollowsTheUnderlay(t *testing.T) {
	one := newLab(t).machine("192.0.2.1")
	one.ip("link set eth0 mtu 1400")
	one.open(twoHosts()).vm("10.208.1.1", nil)
	require.EqualValues(t, 1350, one.network.MTU())
	for _, device := range []string{"vxp7", tapName(netip.MustParseAddr("10.208.1.1"))} {
		require.Contains(t, one.ip("link show "+device), "mtu 1350")
	}
}

func TestRoutesApplyEvenIfTheyCannotBeStored(t *testing.T) {
	one := newLab(t).machine("192.0.2.1").open(nil)
	require.NoError(t, os.WriteFile(filepath.Join(one.config.StateDir, "network"), nil, 0o600))
	require.Error(t, one.try(func() error { return one.network.SetRoutes(twoHosts()) }))
	require.Contains(t, one.ip("route"), "10.208.2.0/24 via 192.0.2.2")
}

func TestBadRoutesChangeNothing(t *testing.T) {
	l := newLab(t)
	one := l.machine("192.0.2.1").open(twoHosts())
	one.ip("route add 10.50.3.0/24 via 192.0.2.9")
	for want, spoil := range map[string]func(*hostv1.Routes){
		"10.50.0.0/16 overlaps the route to 10.50.3.0/24": func(r *hostv1.Routes) { r.PodRange, r.Peers = "10.50.0.0/16", nil },
		"lies outside the pool's range":                   func(r *hostv1.Routes) { r.Peers[1].Prefixes = []string{"0.0.0.0/0"} },
		`"::1" is not an IPv4 address`:                    func(r *hostv1.Routes) { r.Peers[1].Address = "::1" },
		"VNI 0":                                           func(r *hostv1.Routes) { r.Vni = 0 },
	} {
		routes := twoHosts()
		spoil(routes)
		require.ErrorContains(t, one.try(func() error { return one.network.SetRoutes(routes) }), want)
	}
	require.NotContains(t, one.ip("route show table all"), "10.50.0.0")
	require.Contains(t, one.ip("route"), "10.208.2.0/24 via 192.0.2.2")

	newer, err := proto.Marshal(&hostv1.StoredNetwork{FormatVersion: storeFormat + 1})
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(filepath.Join(one.config.StateDir, "network", routesFile), newer, 0o600))
	require.ErrorContains(t, one.try(func() error { _, err := Open(one.config); return err }), "newer hostd")
}
