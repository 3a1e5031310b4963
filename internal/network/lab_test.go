//go:build integration

package network

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netns"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

const inLab = "VMPOOL_NETWORK_LAB"

// TestMain moves the whole process into a network namespace of its own, so that nothing here can
// touch the machine's routes or reach beyond the test's own hosts.
func TestMain(m *testing.M) {
	if os.Getenv(inLab) != "" {
		os.Exit(m.Run())
	}
	child := exec.Command("/proc/self/exe", os.Args[1:]...)
	child.Env, child.Stdout, child.Stderr = append(os.Environ(), inLab+"=1"), os.Stdout, os.Stderr
	child.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
	if err := child.Run(); err != nil {
		fmt.Println("the tests, which need root, failed:", err)
		os.Exit(1)
	}
}

// space is a network namespace.
type space struct {
	t      *testing.T
	handle netns.NsHandle
}

func newSpace(t *testing.T) *space {
	s := &space{t: t}
	onOwnThread(func() { s.handle, _ = netns.New() })
	require.True(t, s.handle.IsOpen())
	t.Cleanup(func() { _ = s.handle.Close() })
	s.ip("link set lo up")
	return s
}

// onOwnThread runs work on a thread that ends with it.
func onOwnThread(work func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread()
		work()
	}()
	<-done
}

func (s *space) try(work func() error) (err error) {
	onOwnThread(func() {
		if err = netns.Set(s.handle); err == nil {
			err = work()
		}
	})
	return err
}

func (s *space) do(work func() error) {
	s.t.Helper()
	require.NoError(s.t, s.try(work))
}

func (s *space) run(input string, command ...string) string {
	s.t.Helper()
	var output []byte
	err := s.try(func() (err error) {
		process := exec.Command(command[0], command[1:]...)
		process.Stdin = strings.NewReader(input)
		output, err = process.CombinedOutput()
		return err
	})
	require.NoError(s.t, err, "%s %s: %s", command, input, output)
	return string(output)
}

func (s *space) ip(lines ...string) string {
	s.t.Helper()
	return s.run(strings.Join(lines, "\n")+"\n", "ip", "-batch", "-")
}

func (s *space) path() string { return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), int(s.handle)) }

// serve answers TCP and UDP on a port with its name and the address that it sees the client at.
func (s *space) serve(name string, port int) {
	var listener net.Listener
	var packets net.PacketConn
	s.do(func() (err error) {
		var packetErr error
		listener, err = net.Listen("tcp4", fmt.Sprintf(":%d", port))
		packets, packetErr = net.ListenPacket("udp4", fmt.Sprintf(":%d", port))
		return errors.Join(err, packetErr)
	})
	s.t.Cleanup(func() { _, _ = listener.Close(), packets.Close() })
	answer := func(client net.Addr) []byte {
		return []byte(name + " sees " + netip.MustParseAddrPort(client.String()).Addr().String())
	}
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() {
				defer conn.Close()
				_, _ = conn.Write(answer(conn.RemoteAddr()))
				_, _ = io.Copy(io.Discard, conn)
			}()
		}
	}()
	go func() {
		for _, client, err := packets.ReadFrom(make([]byte, 64)); err == nil; _, client, err = packets.ReadFrom(make([]byte, 64)) {
			_, _ = packets.WriteTo(answer(client), client)
		}
	}()
}

func (s *space) dial(protocol, target string, patience time.Duration) (net.Conn, error) {
	var conn net.Conn
	err := s.try(func() (err error) {
		conn, err = net.DialTimeout(protocol+"4", target, patience)
		return err
	})
	return conn, err
}

func exchange(conn net.Conn, patience time.Duration) (string, error) {
	_ = conn.SetDeadline(time.Now().Add(patience))
	if _, err := conn.Write([]byte("?")); err != nil {
		return "", err
	}
	answer := make([]byte, 64)
	size, err := conn.Read(answer)
	return string(answer[:size]), err
}

func (s *space) ask(protocol, target string, patience time.Duration) (string, error) {
	conn, err := s.dial(protocol, target, patience)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	return exchange(conn, patience)
}

// reaches checks the answer over both protocols.
func (s *space) reaches(target, want string) {
	s.t.Helper()
	for _, protocol := range []string{"tcp", "udp"} {
		got, err := s.ask(protocol, target, 20*time.Second)
		require.NoError(s.t, err, "%s %s", protocol, target)
		require.Equal(s.t, want, got, "%s %s", protocol, target)
	}
}

// isCutFrom can only wait a while for an answer, so tests pair it with a case that does answer.
func (s *space) isCutFrom(target string) {
	s.t.Helper()
	for _, protocol := range []string{"tcp", "udp"} {
		got, err := s.ask(protocol, target, 200*time.Millisecond)
		require.Error(s.t, err, "%s %s answered %q", protocol, target, got)
	}
}

// lab is machines on one switch, 192.0.2.0/24.
type lab struct {
	t     *testing.T
	hub   *space
	ports int
}

func newLab(t *testing.T) *lab {
	l := &lab{t: t, hub: newSpace(t)}
	l.hub.ip("link add hub type bridge", "link set hub up")
	return l
}

type machine struct {
	*space
	address string
	config  Config
	network *Network
}

func (l *lab) attach(s *space, address string) *machine {
	l.ports++
	port := fmt.Sprintf("port%d", l.ports)
	l.hub.ip("link add "+port+" type veth peer name eth0 netns "+s.path(), "link set "+port+" master hub up")
	s.ip("addr add "+address+"/24 dev eth0", "link set eth0 up", "route add default via 192.0.2.254")
	return &machine{space: s, address: address, config: Config{
		Address: netip.MustParseAddr(address), StateDir: l.t.TempDir(), Logger: slog.New(slog.DiscardHandler),
	}}
}

func (l *lab) machine(address string) *machine { return l.attach(newSpace(l.t), address) }

// ownMachine is the process's own namespace, the only one in which Run can work.
func (l *lab) ownMachine(address string) *machine {
	handle, err := netns.Get()
	require.NoError(l.t, err)
	m := l.attach(&space{l.t, handle}, address)
	l.t.Cleanup(func() {
		m.teardown()
		m.ip("link del eth0")
		_ = handle.Close()
	})
	return m
}

func (m *machine) open(routes *hostv1.Routes) *machine {
	m.t.Helper()
	m.do(func() (err error) {
		if m.network, err = Open(m.config); err != nil || routes == nil {
			return err
		}
		return m.network.SetRoutes(routes)
	})
	return m
}

func (m *machine) teardown() {
	m.t.Helper()
	m.do(func() error { return Teardown(m.config) })
}

// vm is a namespace behind a plugged tap, with a copier in the place of QEMU.
func (m *machine) vm(address string, policy *podv1.NetworkPolicy) *space {
	m.t.Helper()
	guest, inner := newGuest(m.t, address)
	outer := m.tap((*Network).Plug, address, policy)
	go copyFrames(inner, outer)
	go copyFrames(outer, inner)
	return guest
}

func (m *machine) tap(plug func(*Network, netip.Addr, *podv1.NetworkPolicy) (*os.File, error), address string, policy *podv1.NetworkPolicy) *os.File {
	m.t.Helper()
	var tap *os.File
	m.do(func() (err error) {
		tap, err = plug(m.network, netip.MustParseAddr(address), policy)
		return err
	})
	return pollable(m.t, tap)
}

// newGuest returns a namespace that is set up as a VM is, and the far end of its device.
func newGuest(t *testing.T, address string) (guest *space, inner *os.File) {
	guest = newSpace(t)
	guest.do(func() (err error) {
		inner, err = openTap("eth0")
		return err
	})
	guest.ip("link set eth0 address "+GuestMAC+" mtu 1450 up", "addr add "+address+"/32 dev eth0", "route add default via "+Gateway+" dev eth0 onlink",
		"neigh add "+Gateway+" lladdr "+GatewayMAC+" dev eth0")
	guest.serve(address, 80)
	return guest, pollable(t, inner)
}

func copyFrames(to, from *os.File) {
	frame := make([]byte, 1<<17)
	for size, err := from.Read(frame); err == nil; size, err = from.Read(frame) {
		_, _ = to.Write(frame[:size])
	}
}

func pollable(t *testing.T, file *os.File) *os.File {
	defer file.Close()
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	fd, err := syscall.Dup(int(file.Fd()))
	require.NoError(t, err)
	syscall.CloseOnExec(fd)
	require.NoError(t, syscall.SetNonblock(fd, true))
	copied := os.NewFile(uintptr(fd), file.Name())
	t.Cleanup(func() { _ = copied.Close() })
	return copied
}

// pod is an ordinary pod on a node whose CNI masquerades and whose kube-proxy drops invalid packets.
func (m *machine) pod(address string) *space {
	pod := newSpace(m.t)
	m.ip("link add cni type veth peer name eth0 netns "+pod.path(), "addr add 169.254.1.1/32 dev cni scope link", "link set cni up", "route add "+address+" dev cni")
	pod.ip("addr add "+address+"/32 dev eth0", "link set eth0 up", "route add default via 169.254.1.1 dev eth0 onlink")
	m.run(`table ip cni {
		chain out { type nat hook postrouting priority srcnat; ip saddr `+address+` masquerade; }
		chain through { type filter hook forward priority filter; ct state invalid drop; }
	}`, "nft", "-f", "-")
	pod.serve(address, 80)
	return pod
}

func hostPeer(address string, prefixes ...string) *hostv1.Routes_Peer {
	return &hostv1.Routes_Peer{Name: address, Address: address, Prefixes: prefixes}
}

func gatewayPeer(address string, pods ...string) *hostv1.Routes_Peer {
	return &hostv1.Routes_Peer{Name: address, Address: address, ClusterPrefixes: pods, Relays: true, GatewayOnly: true}
}

func twoHosts(more ...*hostv1.Routes_Peer) *hostv1.Routes {
	return &hostv1.Routes{PodRange: "10.208.0.0/16", Vni: 7, Port: 8473, Peers: append(more,
		hostPeer("192.0.2.1", "10.208.1.0/24"), hostPeer("192.0.2.2", "10.208.2.0/24"))}
}

func bothProtocols[T any](build func(podv1.Protocol) T) []T {
	return []T{build(podv1.Protocol_PROTOCOL_TCP), build(podv1.Protocol_PROTOCOL_UDP)}
}

func service(address string, backends ...string) *hostv1.Service {
	return &hostv1.Service{Addresses: []string{address}, Ports: bothProtocols(func(protocol podv1.Protocol) *hostv1.Service_Port {
		return &hostv1.Service_Port{Protocol: protocol, Port: 8080, Backends: each(backends, func(backend string) *hostv1.Endpoint {
			return &hostv1.Endpoint{Address: backend, Port: 80}
		})}
	})}
}

func (m *machine) update(change *hostv1.Cluster) {
	m.t.Helper()
	m.do(func() error { return m.network.UpdateCluster(change, false) })
}
