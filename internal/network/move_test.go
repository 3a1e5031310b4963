//go:build integration

package network

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/network/conntrack"
)

const moving = "10.208.1.9"

// movingLab has three hosts, a node, and a VM on the first host with connections of every kind.
type movingLab struct {
	talks
	hosts         []*machine
	node, outside *machine
	vm            *mover
	neighbours    []*space
}

func (l *movingLab) routes(movingOn *machine) *hostv1.Routes {
	routes := twoHosts(hostPeer("192.0.2.3", "10.208.3.0/24"), gatewayPeer("192.0.2.4", "10.244.4.0/24"))
	for _, peer := range routes.Peers {
		if movingOn != nil && peer.Address == movingOn.address {
			peer.Prefixes = append(peer.Prefixes, moving+"/32")
		}
	}
	return routes
}

func newMovingLab(t *testing.T) *movingLab {
	lab, l := newLab(t), &movingLab{}
	for i := 1; i <= 3; i++ {
		l.hosts = append(l.hosts, lab.machine(fmt.Sprintf("192.0.2.%d", i)).open(l.routes(nil)))
	}
	l.node, l.outside = lab.machine("192.0.2.4"), lab.machine("192.0.2.254")
	l.node.config.GatewayOnly = true
	pod := l.node.open(l.routes(nil)).pod("10.244.4.5")
	l.vm = l.hosts[0].mover(moving, nil)
	for i, host := range l.hosts {
		address := fmt.Sprintf("10.208.%d.1", i+1)
		other := host.vm(address, nil)
		l.neighbours = append(l.neighbours, other)
		l.open("to "+address, l.vm.space, other, true, at(address))
		l.open("by a Service to "+address, l.vm.space, other, true, viaService(l.hosts[0], address))
		l.open("from "+address, other, l.vm.space, false, at(moving))
		l.open("by a Service from "+address, other, l.vm.space, false, viaService(host, moving))
		l.open("from the host "+host.address, host.space, l.vm.space, false, at(moving))
	}
	l.open("by a Service to a pod", l.vm.space, pod, true, viaService(l.hosts[0], "10.244.4.5"))
	l.open("from a pod", pod, l.vm.space, false, at(moving))
	l.open("by a node's NodePort", l.outside.space, l.vm.space, false, viaNodePort(l.node, moving))
	l.open("by its host's NodePort", l.outside.space, l.vm.space, false, viaNodePort(l.hosts[0], moving))
	l.check(t, "at first")

	// From here on no connection could be opened again, or picked up in mid-stream.
	l.vm.policy = &podv1.NetworkPolicy{Ingress: &podv1.Allowance{}, Egress: &podv1.Allowance{}}
	l.hosts[0].do(func() error { return l.hosts[0].network.SetPolicy(l.vm.address, l.vm.policy) })
	return l
}

// pokeAndWait returns once the packets have left their VMs. One that came in the very instant of a
// swap would be taken for a new connection, which the policy refuses.
func (l *movingLab) pokeAndWait() {
	l.poke()
	for i, neighbour := range l.neighbours {
		_, err := neighbour.ask("udp", fmt.Sprintf("10.208.%d.1:80", (i+1)%3+1), 20*time.Second)
		require.NoError(neighbour.t, err)
	}
}

// settle changes the routes, one machine after another, and ends the source's forwarding.
func (l *movingLab) settle(source *machine, check func(when string)) {
	for _, m := range append([]*machine{l.node}, l.hosts...) {
		m.do(func() error { return m.network.SetRoutes(l.routes(l.vm.host)) })
		check("with new routes on " + m.address)
	}
	source.do(func() error { return source.network.Release(l.vm.address) })
}

func (m *machine) flowsOf(address netip.Addr) (flows []conntrack.Flow) {
	m.do(func() error {
		table, err := conntrack.Open()
		if err == nil {
			defer table.Close()
			flows, err = table.Of(address)
		}
		return err
	})
	return flows
}

func TestTenMovesLoseNoPacket(t *testing.T) {
	l := newMovingLab(t)
	for i, to := range []int{1, 0, 1, 2, 0, 2, 1, 2, 0, 1} {
		check := func(when string) { l.check(t, fmt.Sprintf("move %d, %s", i+1, when)) }
		source := l.vm.moveTo(l.hosts[to], l.pokeAndWait)
		check("while the source forwards")
		l.settle(source, check)
		check("afterwards")
		require.Regexp(t, `^.* metric 1 .*\n$`, source.ip("route show "+moving), "only the leader's route is left")
	}
	l.neighbours[2].isCutFrom(moving + ":80")
	l.hosts[1].reaches(moving+":80", moving+" sees 192.0.2.2")
	require.Len(t, l.hosts[2].flowsOf(l.vm.address), 10+2, "its VM's and its own, and the two attempts")
	l.hosts[2].tap((*Network).Plug, moving, nil)
	require.Empty(t, l.hosts[2].flowsOf(l.vm.address), "the next pod with this address inherits none")
}

func TestServiceRepliesThatRaceWithAMoveArrive(t *testing.T) {
	lab := newLab(t)
	hosts := []*machine{lab.machine("192.0.2.1").open(twoHosts()), lab.machine("192.0.2.2").open(twoHosts())}
	vm := hosts[0].mover(moving, nil)
	var ts talks
	for i, host := range hosts {
		address := fmt.Sprintf("10.208.%d.1", i+1)
		ts.open(address, vm.space, host.vm(address, nil), true, viaService(hosts[0], address))
	}
	for move := range 4 {
		var racing sync.WaitGroup
		source := vm.moveTo(hosts[(move+1)%2], func() {
			racing.Wait()
			racing.Go(func() {
				for range 20 {
					ts.poke()
				}
			})
		})
		racing.Wait()
		ts.check(t, fmt.Sprint("move ", move+1))
		require.Contains(t, source.ip("route show "+moving), "via "+vm.host.address)
	}
}

func TestAbandonedMoveKeepsEveryConnection(t *testing.T) {
	l := newMovingLab(t)
	source, target := l.hosts[0], l.hosts[1]
	for range 2 {
		tap := l.vm.handOver(target, func() {})
		source.restart()
		require.NoError(t, tap.Close())
		for range 2 {
			source.do(func() error { return source.network.Undivert(l.vm.address) })
			target.do(func() error { return target.network.Release(l.vm.address) })
		}
		l.vm.resume()
		l.check(t, "after the move was abandoned")
	}
	l.settle(l.vm.moveTo(target, l.pokeAndWait), func(when string) { l.check(t, when) })
}

func TestConnectionsOpenedInThePauseAndThoseThatLeaveTheCluster(t *testing.T) {
	lab := newLab(t)
	one, two := lab.machine("192.0.2.1").open(twoHosts()), lab.machine("192.0.2.2").open(twoHosts())
	outside := lab.machine("192.0.2.254")
	outside.serve("outside", 80)
	// Its answers get out only as part of a connection.
	vm := one.mover(moving, &podv1.NetworkPolicy{Egress: &podv1.Allowance{Rules: []*podv1.PolicyRule{
		{Peer: &podv1.PolicyRule_Block_{Block: &podv1.PolicyRule_Block{Prefix: "192.0.2.254/32"}}},
	}}})
	client := one.vm("10.208.1.1", nil)
	var own talks
	own.open("to itself", vm.space, vm.space, true, viaService(one, moving))
	ask := func(protocol string) func() (string, error) {
		conn, err := vm.dial(protocol, "192.0.2.254:80", 20*time.Second)
		require.NoError(t, err)
		t.Cleanup(func() { conn.Close() })
		_, err = exchange(conn, 20*time.Second)
		require.NoError(t, err)
		return func() (string, error) { return exchange(conn, 20*time.Second) }
	}
	askTCP, askUDP := ask("tcp"), ask("udp")

	var answers []func() string
	vm.moveTo(two, func() {
		conn, err := client.dial("udp", moving+":80", time.Second)
		require.NoError(t, err)
		_, _ = conn.Write([]byte("?"))
		answers = append(answers, func() string {
			defer conn.Close()
			_ = conn.SetDeadline(time.Now().Add(10 * time.Second))
			answer := make([]byte, 64)
			size, _ := conn.Read(answer)
			return string(answer[:size])
		})
	})
	for step, answer := range answers {
		require.Equal(t, moving+" sees 10.208.1.1", answer(), step)
	}
	own.check(t, "after the move")
	answer, err := askUDP()
	require.NoError(t, err)
	require.Equal(t, "outside sees 192.0.2.2", answer)
	_, err = askTCP()
	require.ErrorContains(t, err, "connection reset")
}

func TestMoveTakesOnlyWhatIsThePods(t *testing.T) {
	one := newLab(t).machine("192.0.2.1").open(twoHosts())
	address := netip.MustParseAddr(moving)
	one.tap((*Network).Standby, moving, nil)
	stranger := conntrack.Tuple{Source: netip.MustParseAddrPort("10.208.1.1:1"), Destination: netip.MustParseAddrPort("10.208.1.2:2")}
	require.ErrorIs(t, one.try(func() error {
		return one.network.Attract(address, connectionsMessage([]conntrack.Flow{{Protocol: 17, Original: stranger, Reply: stranger.Reverse()}}))
	}), ErrInvalid)
	require.Empty(t, one.ip("route show "+moving))
	require.ErrorContains(t, one.try(func() error {
		_, err := one.network.Depart(address, netip.MustParseAddr("192.0.2.77"))
		return err
	}), "no route to the host 192.0.2.77")
}

func TestPodsFlowsAreFoundInALargeTable(t *testing.T) {
	one, address := newLab(t).machine("192.0.2.1").open(twoHosts()), traveller
	own := []conntrack.Flow{flowOf("pod:1 service:80 peer:2 pod:1"), flowOf("peer:1 service:80 pod:2 peer:1"), flowOf("pod:3 service:80 pod:2 gateway:3")}
	all := slices.Clone(own)
	for port := range 1500 {
		all = append(all, flowOf(fmt.Sprintf("peer:%d outside:2 outside:2 peer:%[1]d", 1000+port)))
	}
	one.do(func() error {
		table, err := conntrack.Open()
		if err != nil {
			return err
		}
		defer table.Close()
		for _, flow := range all {
			err = errors.Join(err, table.Add(flow))
		}
		return err
	})
	found := one.flowsOf(address)
	for i := range found {
		found[i].TimeoutSeconds = own[0].TimeoutSeconds
	}
	require.ElementsMatch(t, own, found)
}

func TestConnectionOpenedJustBeforeThePauseIsListed(t *testing.T) {
	lab := newLab(t)
	one, two := lab.machine("192.0.2.1").open(twoHosts()), lab.machine("192.0.2.2").open(twoHosts())
	vm := one.mover(moving, nil)
	two.vm("10.208.2.1", nil)
	for i, protocol := range []string{"tcp", "udp"} {
		var departure *Departure
		one.do(func() (err error) {
			departure, err = one.network.Depart(vm.address, two.config.Address)
			return err
		})
		t.Cleanup(departure.Close)
		require.True(t, departure.changes.isEmpty(), protocol)
		conn, err := vm.dial(protocol, "10.208.2.1:80", 20*time.Second)
		require.NoError(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		_, err = exchange(conn, 20*time.Second)
		require.NoError(t, err)
		connections, err := departure.Connections()
		require.NoError(t, err)
		require.Len(t, connections.Connections, i+1, protocol)
	}
}
