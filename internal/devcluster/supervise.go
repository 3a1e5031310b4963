package devcluster

import (
	"context"
	"errors"
	"io"
	"log"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"os"
	"time"

	"github.com/google/go-containerregistry/pkg/registry"

	"github.com/vmpool/vmpool/internal/devcluster/proxy"
	"github.com/vmpool/vmpool/internal/devcluster/sandbox"
	"github.com/vmpool/vmpool/internal/devcluster/supervisor"
)

// supervisorName is the name under which Up runs the current program again.
const supervisorName = "devcluster-supervisor"

// Main takes the process over if this package started it, and otherwise returns at once. A program
// must call it first if it calls Up or Cluster.Run.
func Main() {
	sandbox.Main()
	if os.Args[0] == providerName {
		slog.Error("the machine provider has failed", "error", provide(context.Background(), Dir(os.Args[1])))
		os.Exit(1)
	}
	if os.Args[0] != supervisorName {
		return
	}
	dir := Dir(os.Args[1])
	err := supervisor.Serve(string(dir), func() (*supervisor.Supervisor, error) { return startHub(dir) })
	slog.Error("the supervisor has failed", "error", err)
	os.Exit(1)
}

// startHub makes the control plane's machine, and the servers that join it to the real one. The
// supervisor itself stays in the real machine's network.
func startHub(dir Dir) (*supervisor.Supervisor, error) {
	current, err := dir.load()
	if err != nil {
		return nil, err
	}
	hub := newMachine(ControlPlane, RoleControlPlane, "", machineAddress(1))
	// With no route beyond, forwarding makes a packet for the outside fail at once.
	hub.Sysctls = map[string]string{"ipv4/ip_forward": "1"}
	hub.OutOfBand = netip.MustParseAddr(OutOfBandAddress)
	machines, inside, err := supervisor.New(supervisor.Config{Dir: string(dir), Cgroup: current.Cgroup, Shared: current.Shared}, hub)
	if err != nil {
		return nil, err
	}

	var apiOutside, registryOutside, registryInside, proxyInside net.Listener
	listen := func(listener *net.Listener, address string) (err error) {
		*listener, err = net.Listen("tcp", address)
		return err
	}
	err = errors.Join(
		listen(&apiOutside, "127.0.0.1:0"), listen(&registryOutside, "127.0.0.1:0"), os.MkdirAll(dir.path(registryDir), 0o700),
		inside.InNetwork(func() error {
			return errors.Join(listen(&registryInside, registryAddress), listen(&proxyInside, proxyAddress))
		}),
	)
	if err != nil {
		return nil, err
	}
	images := registry.New(
		registry.WithBlobHandler(registry.NewDiskBlobHandler(dir.path(registryDir))), registry.Logger(log.New(io.Discard, "", 0)),
	)
	serve("API server's proxy", func() error {
		return proxy.Forward(apiOutside, func() (net.Conn, error) { return dialFrom(context.Background(), inside, "tcp", apiServerAddress) })
	})
	serve("registry", func() error { return newServer(images).Serve(registryOutside) })
	serve("registry", func() error {
		return newServer(images).ServeTLS(registryInside, dir.pair("registry").Cert(), dir.pair("registry").Key())
	})
	serve("HTTPS proxy", func() error {
		return newServer(proxy.Connect{Allow: proxy.OutsideHTTPS, Upstream: http.ProxyFromEnvironment}).Serve(proxyInside)
	})
	startProvider(dir)
	current.APIServer, current.Registry = apiOutside.Addr().String(), registryOutside.Addr().String()
	return machines, dir.save(current) // under the lock of the Up that waits for us
}

func newServer(handler http.Handler) *http.Server {
	return &http.Server{Handler: handler, ReadHeaderTimeout: time.Minute}
}

func serve(name string, run func() error) {
	go func() { slog.Error("a server has stopped", "server", name, "error", run()) }()
}

// dialFrom connects to an IP address and port from a sandbox's network.
func dialFrom(ctx context.Context, from sandbox.Handle, network, address string) (conn net.Conn, err error) {
	// A name would be resolved, and perhaps dialled, on other threads, in the real machine's network.
	if host, _, err := net.SplitHostPort(address); err != nil || net.ParseIP(host) == nil {
		return nil, &net.AddrError{Err: "not an IP address and port", Addr: address}
	}
	err = from.InNetwork(func() error {
		conn, err = new(net.Dialer).DialContext(ctx, network, address)
		return err
	})
	return conn, err
}
