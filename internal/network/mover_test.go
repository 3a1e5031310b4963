//go:build integration

package network

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/stretchr/testify/require"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// mover is a VM that can be paused, and go on behind another machine's tap.
type mover struct {
	*space
	address    netip.Addr
	policy     *podv1.NetworkPolicy
	host       *machine
	inner, tap *os.File
	copiers    sync.WaitGroup
}

func (m *machine) mover(address string, policy *podv1.NetworkPolicy) *mover {
	v := &mover{address: netip.MustParseAddr(address), policy: policy, host: m}
	v.space, v.inner = newGuest(m.t, address)
	v.tap = m.tap((*Network).Plug, address, policy)
	v.resume()
	return v
}

func (v *mover) setDeadline(deadline time.Time) {
	require.NoError(v.t, errors.Join(v.inner.SetReadDeadline(deadline), v.tap.SetReadDeadline(deadline)))
}

func (v *mover) resume() {
	v.setDeadline(time.Time{})
	inner, tap := v.inner, v.tap
	v.copiers.Go(func() { copyFrames(inner, tap) })
	v.copiers.Go(func() { copyFrames(tap, inner) })
}

func (v *mover) pause() {
	v.setDeadline(time.Unix(0, 1))
	v.copiers.Wait()
}

// handOver does a move up to its commit point, and calls between after each step of the pause.
// It returns the target's tap.
func (v *mover) handOver(target *machine, between func()) *os.File {
	v.t.Helper()
	tap := target.tap((*Network).Standby, v.address.String(), v.policy)
	target.restart()
	var departure *Departure
	var connections *hostv1.Connections
	var frames *hostv1.Frames
	v.host.do(func() (err error) {
		departure, err = v.host.network.Depart(v.address, target.config.Address)
		return err
	})
	defer departure.Close()
	v.pause()
	between()
	v.host.do(func() (err error) {
		connections, err = departure.Connections()
		return err
	})
	between()
	target.do(func() error { return target.network.Attract(v.address, connections) })
	between()
	v.host.do(func() (err error) {
		frames, err = departure.Divert()
		return err
	})
	between()
	target.do(func() error { return target.network.Deliver(v.address, frames) })
	return tap
}

// moveTo leaves the source forwarding, and returns it.
func (v *mover) moveTo(target *machine, between func()) (source *machine) {
	v.t.Helper()
	tap := v.handOver(target, between)
	v.host.restart()
	require.NoError(v.t, v.tap.Close())
	source, v.host, v.tap = v.host, target, tap
	v.resume()
	return source
}

// restart is a new hostd's first round of repairs.
func (m *machine) restart() {
	m.t.Helper()
	m.open(nil).do(func() error {
		_, err := m.network.repairRoutes()
		return err
	})
}

// talk is a TCP connection or a UDP flow, one end of which is in a VM that moves.
type talk struct {
	name      string
	near, far net.Conn
	// unread is what far has sent, one byte a packet.
	unread []byte
}

// talks is all that a test keeps open.
type talks struct {
	all  []*talk
	port int
}

// open connects a client to a new port of a server's over both protocols. target gets that port,
// and returns what the client dials.
func (ts *talks) open(name string, client, server *space, clientMoves bool, target func(port int) string) {
	t := client.t
	t.Helper()
	ts.port++
	port := 2000 + ts.port
	var listener net.Listener
	var packets *net.UDPConn
	server.do(func() (err error) {
		var packetErr error
		listener, err = net.Listen("tcp4", fmt.Sprintf(":%d", port))
		packets, packetErr = net.ListenUDP("udp4", &net.UDPAddr{Port: port})
		return errors.Join(err, packetErr)
	})
	defer listener.Close()
	dialled := target(port)
	for _, protocol := range []string{"tcp", "udp"} {
		calling, err := client.dial(protocol, dialled, 20*time.Second)
		require.NoError(t, err, name)
		var called net.Conn
		if protocol == "tcp" {
			called, err = listener.Accept()
		} else {
			called, err = acceptFlow(server, packets, calling)
		}
		require.NoError(t, err, name)
		t.Cleanup(func() { _, _ = calling.Close(), called.Close() })
		if !clientMoves {
			calling, called = called, calling
		}
		ts.all = append(ts.all, &talk{name: name + " over " + protocol, near: calling, far: called})
	}
}

// acceptFlow returns a socket that takes only what comes from the address of the first datagram.
func acceptFlow(server *space, packets *net.UDPConn, calling net.Conn) (called net.Conn, err error) {
	_, _ = calling.Write([]byte{0})
	_ = packets.SetReadDeadline(time.Now().Add(20 * time.Second))
	_, client, err := packets.ReadFromUDP(make([]byte, 1))
	if err := errors.Join(err, packets.Close()); err != nil {
		return nil, err
	}
	return called, server.try(func() (err error) {
		called, err = net.DialUDP("udp4", packets.LocalAddr().(*net.UDPAddr), client)
		return err
	})
}

// poke sends a packet towards the VM on each.
func (ts *talks) poke() {
	for _, c := range ts.all {
		c.unread = append(c.unread, byte(len(c.unread)))
		_, _ = c.far.Write(c.unread[len(c.unread)-1:]) // a failure shows in check
	}
}

// check wants all that was sent, in any order, and an answer to get through.
func (ts *talks) check(t require.TestingT, when string) {
	ts.poke()
	for _, c := range ts.all {
		deadline := time.Now().Add(10 * time.Second)
		require.NoError(t, errors.Join(c.near.SetDeadline(deadline), c.far.SetDeadline(deadline)))
		got := make([]byte, len(c.unread))
		count, err := io.ReadFull(c.near, got)
		require.NoError(t, err, "%s, %s: got %v of %v", when, c.name, got[:count], c.unread)
		slices.Sort(got)
		require.Equal(t, c.unread, got, "%s, %s", when, c.name)
		c.unread = nil
		_, _ = c.near.Write([]byte{0})
		_, err = io.ReadFull(c.far, got[:1])
		require.NoError(t, err, "%s, the answer of %s", when, c.name)
	}
}

func at(address string) func(int) string {
	return func(port int) string { return fmt.Sprintf("%s:%d", address, port) }
}

// viaService makes a Service on one host alone, so that on any other only a translation that was
// handed over reaches the backend.
func viaService(host *machine, backend string) func(int) string {
	return func(port int) string {
		front := service(fmt.Sprintf("10.96.0.%d", port-2000), backend)
		for _, servicePort := range front.Ports {
			servicePort.Backends[0].Port = uint32(port)
		}
		host.update(&hostv1.Cluster{Services: map[string]*hostv1.Service{fmt.Sprint(port): front}})
		return front.Addresses[0] + ":8080"
	}
}

// viaNodePort does what kube-proxy would on a node.
func viaNodePort(node *machine, backend string) func(int) string {
	return func(port int) string {
		node.run(strings.NewReplacer("PORT", fmt.Sprint(port), "BACKEND", backend).Replace(`table ip proxyPORT {
			chain in { type nat hook prerouting priority dstnat; meta l4proto { tcp, udp } th dport 3PORT dnat to BACKEND:PORT; }
			chain out { type nat hook postrouting priority srcnat; ip daddr BACKEND meta l4proto { tcp, udp } th dport PORT masquerade; }
			chain through { type filter hook forward priority filter; ct state invalid drop; }
		}`), "nft", "-f", "-")
		return fmt.Sprintf("%s:3%d", node.address, port)
	}
}
