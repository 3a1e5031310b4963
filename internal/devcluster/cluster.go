package devcluster

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/vmpool/vmpool/internal/devcluster/sandbox"
	"github.com/vmpool/vmpool/internal/devcluster/supervisor"
	"github.com/vmpool/vmpool/internal/pool/vmhosts"
)

// A Cluster is a connection to a running dev cluster.
type Cluster struct {
	Dir Dir
	// REST, Kube and VMHosts act as the administrator.
	REST    *rest.Config
	Kube    kubernetes.Interface
	VMHosts vmhosts.Client

	state      *state
	supervisor *supervisor.Client
	progress   io.Writer
}

// Open connects to the cluster in dir. Long operations tell progress what they are doing.
func Open(dir Dir, progress io.Writer) (*Cluster, error) {
	current, err := dir.load()
	if err != nil {
		return nil, err
	}
	c := &Cluster{Dir: dir, state: current, progress: progress}
	if c.supervisor, err = supervisor.Dial(string(dir)); err != nil {
		return nil, err
	}
	if err := c.connectToAPIServer(); err != nil {
		_ = c.Close()
		return nil, err
	}
	return c, nil
}

func (c *Cluster) connectToAPIServer() (err error) {
	if c.REST, err = clientcmd.BuildConfigFromFlags("", c.Dir.Kubeconfig()); err != nil {
		return err
	}
	c.REST.QPS, c.REST.WarningHandler = -1, rest.NoWarnings{}
	if c.Kube, err = kubernetes.NewForConfig(c.REST); err != nil {
		return err
	}
	c.VMHosts, err = vmhosts.NewClient(c.REST)
	return err
}

// Close ends the connection. The cluster goes on.
func (c *Cluster) Close() error { return c.supervisor.Close() }

// Options returns what the cluster was started with.
func (c *Cluster) Options() Options { return c.state.Options }

// PushAddress returns the loopback address at which Registry is served over plain HTTP.
func (c *Cluster) PushAddress() string { return c.state.Registry }

// Push stores an image under a reference that starts with "registry.test/".
func (c *Cluster) Push(ctx context.Context, reference string, image v1.Image) error {
	rest, ok := strings.CutPrefix(reference, Registry+"/")
	if !ok {
		return fmt.Errorf("image %q is not in %s", reference, Registry)
	}
	target, err := name.ParseReference(c.state.Registry+"/"+rest, name.Insecure)
	if err != nil {
		return err
	}
	return remote.Write(target, image, remote.WithContext(ctx))
}

// A Role is what a machine is for.
type Role string

// The roles.
const (
	RoleControlPlane Role = "control-plane"
	RoleController   Role = "controller"
	RoleHost         Role = "host"
	RoleNode         Role = "node"
	// RoleBare is a machine that runs nothing, on which packages can be installed.
	RoleBare Role = "machine"
)

// A Machine is one of the cluster's sandboxes.
type Machine struct {
	Name string
	Role Role
	// Pool is set for controllers and hosts.
	Pool    string
	Address netip.Addr
	On, Cut bool

	status supervisor.MachineStatus
}

func newMachine(name string, role Role, pool string, address netip.Prefix) supervisor.Machine {
	return supervisor.Machine{
		Name: name, Address: address, Tags: map[string]string{"role": string(role), "pool": pool},
		Files: map[string]string{
			"/etc/hostname":    name + "\n",
			"/etc/hosts":       hostsFile(name, address.Addr()),
			"/etc/resolv.conf": "nameserver " + hubAddress + "\nsearch machines.test\n",
			"/etc/machine-id":  fmt.Sprintf("%032x\n", address.Addr().AsSlice()),
		},
	}
}

func hostsFile(name string, address netip.Addr) string {
	return fmt.Sprintf("127.0.0.1 localhost\n%s %s\n%s %s\n", address, name, hubAddress, Registry)
}

// claim reserves the next name and address for a machine of a role.
func (s *state) claim(role Role, pool string) (supervisor.Machine, error) {
	address, err := s.nextAddress()
	if err != nil {
		return supervisor.Machine{}, err
	}
	s.Made[role]++
	return newMachine(fmt.Sprintf("%s-%d", role, s.Made[role]), role, pool, address), nil
}

func (s *state) nextAddress() (netip.Prefix, error) {
	used := s.Readdressed
	for _, count := range s.Made {
		used += count
	}
	if used >= maxMachines {
		return netip.Prefix{}, fmt.Errorf("the cluster has used all its %d machine addresses", maxMachines)
	}
	return machineAddress(used + 1), nil
}

// Machines returns the machines that have a role, or with no role, all.
func (c *Cluster) Machines(ctx context.Context, role Role) ([]Machine, error) {
	all, err := c.supervisor.List(ctx)
	var machines []Machine
	for _, status := range all {
		if own := Role(status.Tags["role"]); role == "" || role == own {
			machines = append(machines, Machine{
				Name: status.Name, Role: own, Pool: status.Tags["pool"], Address: status.Address.Addr(),
				On: status.PID != 0, Cut: status.Cut, status: status,
			})
		}
	}
	return machines, err
}

// Machine returns one machine.
func (c *Cluster) Machine(ctx context.Context, name string) (Machine, error) {
	return c.find(ctx, "", name)
}

func (c *Cluster) find(ctx context.Context, role Role, name string) (Machine, error) {
	machines, err := c.Machines(ctx, role)
	if err != nil {
		return Machine{}, err
	}
	return pick(machines, role, name)
}

func pick(machines []Machine, role Role, name string) (Machine, error) {
	var names []string
	for _, machine := range machines {
		if machine.Name == name {
			return machine, nil
		}
		names = append(names, machine.Name)
	}
	if role == "" {
		role = "machine"
	}
	return Machine{}, fmt.Errorf("there is no %s %q; the cluster has: %s", role, name, strings.Join(names, ", "))
}

func (c *Cluster) handle(ctx context.Context, name string) (sandbox.Handle, error) {
	machine, err := c.Machine(ctx, name)
	if err != nil {
		return "", err
	}
	return c.supervisor.Handle(machine.status)
}

// Path returns the name by which a file on a running machine is reached from outside.
func (c *Cluster) Path(ctx context.Context, machine, path string) (string, error) {
	handle, err := c.handle(ctx, machine)
	return handle.Path(path), err
}

// Dial connects to an IP address and port from a machine's network.
func (c *Cluster) Dial(ctx context.Context, machine, network, address string) (net.Conn, error) {
	handle, err := c.handle(ctx, machine)
	if err != nil {
		return nil, err
	}
	return dialFrom(ctx, handle, network, address)
}

// Get fetches a plain HTTP URL, whose host is an IP address, from a machine's network.
func (c *Cluster) Get(ctx context.Context, machine, url string) (string, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return "", err
	}
	transport := &http.Transport{DisableKeepAlives: true, DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
		return c.Dial(ctx, machine, network, address)
	}}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s answered %s: %s", url, response.Status, strings.TrimSpace(string(body)))
	}
	return string(body), err
}

// InNetwork calls f on a thread in a machine's network namespace. Sockets that f makes stay there.
func (c *Cluster) InNetwork(ctx context.Context, machine string, f func() error) error {
	handle, err := c.handle(ctx, machine)
	if err != nil {
		return err
	}
	return handle.InNetwork(f)
}

// Run runs a command on a machine, to its end. Setup, if not nil, may connect its input and output.
func (c *Cluster) Run(ctx context.Context, machine string, setup func(*exec.Cmd), args ...string) error {
	handle, err := c.handle(ctx, machine)
	if err != nil {
		return err
	}
	cmd := handle.Command(args...)
	cmd.Env = append(cmd.Environ(), c.baseEnv()...)
	if setup != nil {
		setup(cmd)
	}
	exited, err := handle.Start(cmd)
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { _ = cmd.Process.Kill() })()
	return <-exited
}

// baseEnv is the environment of every program on a machine.
func (c *Cluster) baseEnv() []string {
	path := "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
	if root := c.state.NodeFiles; root != "" {
		path = filepath.Join(root, "usr/bin") + ":" + filepath.Join(root, "usr/sbin") + ":" + path
	}
	return []string{"PATH=" + path, "HOME=/root"}
}

// proxyEnv sends a program's image pulls through the real machine.
var proxyEnv = []string{"HTTPS_PROXY=http://" + proxyAddress, "NO_PROXY=" + Registry + ",.svc,.cluster.local,10.0.0.0/8," + machineRange}

func (c *Cluster) service(name string, args ...string) supervisor.Service {
	return supervisor.Service{Name: name, Args: append([]string{c.state.Programs[name]}, args...), Env: c.baseEnv()}
}

func (c *Cluster) say(format string, args ...any) { fmt.Fprintf(c.progress, format+"\n", args...) }
