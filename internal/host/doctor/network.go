package doctor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"time"

	"github.com/google/nftables"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/internal/host/config"
	"github.com/vmpool/vmpool/internal/host/keeper"
	"github.com/vmpool/vmpool/internal/host/records"
	"github.com/vmpool/vmpool/internal/pki"
)

const dialTimeout = 5 * time.Second

// checkKernelNetwork tries what hostd needs in a network namespace of its own.
func checkKernelNetwork(context.Context, *config.Settings) finding {
	found := make(chan finding)
	go func() {
		// The thread is never unlocked, so it ends with the goroutine, and the namespace with it.
		runtime.LockOSThread()
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			found <- fail(fmt.Errorf("make a network namespace: %w", err), "run hostd as root; in a container, run privileged")
			return
		}
		found <- tryKernelNetwork()
	}()
	return <-found
}

func tryKernelNetwork() finding {
	tun, err := os.OpenFile("/dev/net/tun", os.O_RDWR, 0)
	if err != nil {
		return fail(err, "run `modprobe tun`")
	}
	_ = tun.Close()
	if err := netlink.LinkAdd(&netlink.Vxlan{LinkAttrs: netlink.LinkAttrs{Name: "doctor"}, VxlanId: 1}); err != nil {
		return fail(fmt.Errorf("make a VXLAN device: %w", err), "run `modprobe vxlan`")
	}
	conn, err := nftables.New()
	if err == nil {
		table := conn.AddTable(&nftables.Table{Name: "doctor", Family: nftables.TableFamilyIPv4})
		conn.AddChain(&nftables.Chain{
			Name: "doctor", Table: table, Type: nftables.ChainTypeNAT,
			Hooknum: nftables.ChainHookPostrouting, Priority: nftables.ChainPriorityNATSource,
		})
		err = conn.Flush()
	}
	if err != nil {
		return fail(fmt.Errorf("make an nftables NAT chain: %w", err), "run `modprobe -a nf_tables nft_chain_nat`")
	}
	return pass("tun, VXLAN and nftables work")
}

func checkPorts(ctx context.Context, s *config.Settings) finding {
	address, err := s.OwnAddress(ctx)
	if err != nil {
		return fail(err, "set address to this machine's address on the pool's network")
	}
	if records.InUse(s.StateDir) {
		return pass("%s; hostd is running, so its ports were not tried", address)
	}
	type portUse struct {
		setting string
		port    uint16
		udp     bool
	}
	uses := []portUse{{"api-port", s.APIPort, false}, {"gossip-port", s.GossipPort, false}, {"gossip-port", s.GossipPort, true}, {"metrics-port", s.MetricsPort, false}}
	if !keeper.Running(s.StateDir) {
		uses = append(uses, portUse{"keeper-port", s.KeeperPort, false})
	}
	for _, use := range uses {
		switch err := tryPort(netip.AddrPortFrom(address, use.port), use.udp); {
		case errors.Is(err, unix.EADDRNOTAVAIL):
			return fail(fmt.Errorf("%s is not an address of this machine", address), "set address to one that `ip -4 address` lists")
		case err != nil:
			return fail(err, "stop what listens there, or change "+use.setting)
		}
	}
	return pass("%d, %d, %d and %d can be used on %s", s.APIPort, s.KeeperPort, s.GossipPort, s.MetricsPort, address)
}

func checkKeeper(_ context.Context, s *config.Settings) finding {
	state, err := keeper.Describe(s.StateDir)
	if err != nil {
		return warn(err.Error(), "see that hostd runs, and that keeper-port is open to the controllers and the other hosts")
	}
	return pass("%s", state)
}

func tryPort(address netip.AddrPort, udp bool) error {
	if udp {
		conn, err := net.ListenPacket("udp", address.String())
		if err != nil {
			return err
		}
		return conn.Close()
	}
	listener, err := net.Listen("tcp", address.String())
	if err != nil {
		return err
	}
	return listener.Close()
}

func checkControllers(ctx context.Context, s *config.Settings) finding {
	if len(s.Controllers) == 0 {
		return fail(errors.New("none is set"), "set controllers to the host:port of the pool's enrolment service")
	}
	var problems []error
	for _, controller := range s.Controllers {
		conn, err := (&net.Dialer{Timeout: dialTimeout}).DialContext(ctx, "tcp", controller)
		if err != nil {
			problems = append(problems, err)
			continue
		}
		_ = conn.Close()
	}
	const remedy = "check that the pool's controllers run, and that no firewall is between them and this machine"
	switch len(problems) {
	case 0:
		return pass("reached %s", strings.Join(s.Controllers, ", "))
	case len(s.Controllers):
		return fail(errors.Join(problems...), remedy)
	default:
		return warn(errors.Join(problems...).Error(), remedy)
	}
}

func checkJoining(_ context.Context, s *config.Settings) finding {
	if _, err := os.Stat(filepath.Join(s.StateDir, "identity", "credentials.json")); err == nil {
		return pass("the host has joined its pool")
	}
	secret := fmt.Sprintf("the Secret vmpool-%s-join in the controller's namespace", s.Pool)
	token, err := s.JoinToken()
	if err == nil && token == "" {
		err = fmt.Errorf("%s is empty", s.JoinTokenFile)
	}
	if err != nil {
		return fail(err, "save the key `token` of "+secret+" to a file, and set join-token-file")
	}
	if _, err := pki.ParseFingerprint(s.CAFingerprint); err != nil {
		return fail(err, "set ca-fingerprint to the key `ca-fingerprint` of "+secret)
	}
	return pass("has a token and a fingerprint to join with")
}

func checkResolver(_ context.Context, s *config.Settings) finding {
	const remedy = "set resolv-conf to a file that names an IPv4 server which is not on loopback"
	resolver, err := s.Resolver()
	if err != nil {
		return warn(err.Error(), remedy)
	}
	if len(resolver.Nameservers) == 0 {
		return warn("pods with dnsPolicy Default would have no name server", remedy)
	}
	return pass("%s", strings.Join(resolver.Nameservers, ", "))
}
