package devcluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"syscall"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/devcluster/supervisor"
)

const hostdMetricsPort = 9811

// warmVMs is fewer than hostd's default, since all hosts share one machine's processors.
const warmVMs = 1

// AddHost starts one more host, and returns its name when it is ready. With no pool named, hosts
// are dealt to the pools in turn.
func (c *Cluster) AddHost(ctx context.Context, pool string) (string, error) {
	return c.addHost(ctx, pool, c.startHost)
}

// AddOutsideHost is AddHost for a host that is no node, even with Helm, and whose hostd gets more arguments.
func (c *Cluster) AddOutsideHost(ctx context.Context, pool string, hostdArgs ...string) (string, error) {
	return c.addHost(ctx, pool, func(ctx context.Context, machine supervisor.Machine) error {
		return c.startOutsideHost(ctx, machine, hostdArgs)
	})
}

func (c *Cluster) addHost(ctx context.Context, pool string, start func(context.Context, supervisor.Machine) error) (string, error) {
	if _, err := c.checkPool(pool); err != nil {
		return "", err
	}
	var machine supervisor.Machine
	err := c.Dir.update(func(s *state) (err error) {
		if pool == "" {
			pool = s.Options.Pools[s.Made[RoleHost]%len(s.Options.Pools)]
		}
		machine, err = s.claim(RoleHost, pool)
		return err
	})
	if err != nil {
		return "", err
	}
	if err := start(ctx, machine); err != nil {
		return "", err
	}
	return machine.Name, c.awaitHost(ctx, machine.Name)
}

// AddNode starts one more stock kubelet node, which is no host until it is labelled, and returns its name.
func (c *Cluster) AddNode(ctx context.Context) (string, error) {
	if !c.state.Options.hasNodes() {
		return "", errors.New("nodes need a cluster that was started with --real-node or --helm")
	}
	machine, err := c.claim(RoleNode)
	if err != nil {
		return "", err
	}
	if err := c.addNode(ctx, machine, nil); err != nil {
		return "", err
	}
	if err := c.awaitNode(ctx, machine.Name); err != nil {
		return "", err
	}
	return machine.Name, c.startGateways(ctx, machine.Name)
}

// AddBareMachine starts a machine that runs nothing, and returns its name. It starts with the real
// machine's packages, and what is installed on it stays on its own disk.
func (c *Cluster) AddBareMachine(ctx context.Context) (string, error) {
	machine, err := c.claim(RoleBare)
	if err != nil {
		return "", err
	}
	machine.Overlays = []string{"/usr", "/var/lib"}
	return machine.Name, c.supervisor.Add(ctx, machine)
}

func (c *Cluster) claim(role Role) (machine supervisor.Machine, err error) {
	err = c.Dir.update(func(s *state) (err error) {
		machine, err = s.claim(role, "")
		return err
	})
	return machine, err
}

func (c *Cluster) startHost(ctx context.Context, machine supervisor.Machine) error {
	options, pool := c.state.Options, machine.Tags["pool"]
	c.say("Starting %s in pool %s", machine.Name, pool)
	if options.Helm {
		return c.addNode(ctx, machine, map[string]string{api.LabelHostOf: pool})
	}
	return c.startOutsideHost(ctx, machine, nil)
}

func (c *Cluster) startOutsideHost(ctx context.Context, machine supervisor.Machine, hostdArgs []string) error {
	options, pool := c.state.Options, machine.Tags["pool"]
	joining, err := c.Joining(ctx, pool)
	if err != nil {
		return err
	}
	hostdArgs = slices.Concat(options.HostdArgs, hostdArgs)
	if size := cmp.Or(machine.Tags["disk"], options.HostDisk); size != "" {
		reserve, err := giveDisk(&machine, size)
		if err != nil {
			return err
		}
		hostdArgs = slices.Insert(hostdArgs, 0, reserve)
	}
	const tokenFile, settingsFile = "/etc/vmpool/join-token", "/etc/vmpool/hostd.yaml"
	machine.Files[tokenFile] = joining.Token
	// These also hide the settings of a hostd that is installed on the real machine.
	machine.Files[settingsFile], machine.Files["/etc/vmpool/join.env"] = "pool: "+strconv.Quote(pool)+"\n", ""
	hostd := c.service("hostd", append([]string{
		"--name=" + machine.Name, "--address=" + machine.Address.Addr().String(),
		"--controllers=" + strings.Join(joining.Controllers, ","), "--join-token-file=" + tokenFile, "--ca-fingerprint=" + joining.CAFingerprint,
		"--cpu=" + options.HostCPU, "--memory=" + options.HostMemory, "--allow-emulation", "--registry-ca-file=" + c.Dir.CAFile(),
		"--warm-vms=" + strconv.Itoa(warmVMs),
	}, hostdArgs...)...)
	hostd.Env = append(append(hostd.Env, proxyEnv...), c.failpointEnv())
	machine.Services = []supervisor.Service{hostd}
	machine.HiddenDevices, machine.OwnBootID = uselessDevices(), true
	return c.supervisor.Add(ctx, machine)
}

// awaitHost waits until hostd and the leader both call the host ready.
func (c *Cluster) awaitHost(ctx context.Context, name string) error {
	return c.await(ctx, name, func(ctx context.Context) error {
		host, err := c.Machine(ctx, name)
		if err != nil || host.Cut {
			return err
		}
		if err := c.hostIsReady(ctx, name); err != nil {
			return err
		}
		if _, err := c.findHostd(ctx, host); err != nil {
			return err
		}
		_, err = c.Get(ctx, name, "http://"+netip.AddrPortFrom(host.Address, hostdMetricsPort).String()+"/readyz")
		return err
	})
}

// RestartHost kills a host's hostd alone, and returns when the next one is ready.
func (c *Cluster) RestartHost(ctx context.Context, name string) error {
	host, err := c.find(ctx, RoleHost, name)
	if err != nil {
		return err
	}
	if !host.On {
		return fmt.Errorf("%s is off: use `host start`", name)
	}
	hostd, err := c.findHostd(ctx, host)
	if err != nil {
		return err
	}
	if err := c.stop(ctx, hostd, syscall.SIGKILL, nil); err != nil {
		return err
	}
	return c.awaitHost(ctx, name)
}

func (c *Cluster) findHostd(ctx context.Context, host Machine) (process, error) {
	if !host.status.Serves.IsValid() {
		return serviceProcess(host, "hostd")
	}
	pods, err := c.Kube.CoreV1().Pods(Namespace).List(ctx, metav1.ListOptions{
		FieldSelector: "spec.nodeName=" + host.Name, LabelSelector: "app.kubernetes.io/component=hostd",
	})
	if err != nil {
		return process{}, err
	}
	for _, pod := range pods.Items {
		if pod.Status.Phase == corev1.PodRunning {
			return c.podProcess(&pod)
		}
	}
	return process{}, fmt.Errorf("no hostd pod runs on %s", host.Name)
}

// KillHost cuts a host's power: hostd and its VMs die, and the disk stays. A disk of the host's own
// loses the writes that were not synced.
func (c *Cluster) KillHost(ctx context.Context, name string) error {
	if _, err := c.find(ctx, RoleHost, name); err != nil {
		return err
	}
	return c.supervisor.PowerOff(ctx, name)
}

// StartHost turns a killed host on again, and returns when it is ready, or at once if it is cut off.
func (c *Cluster) StartHost(ctx context.Context, name string) error {
	if err := c.PowerOnHost(ctx, name); err != nil {
		return err
	}
	return c.awaitHost(ctx, name)
}

// PowerOnHost is StartHost without the wait.
func (c *Cluster) PowerOnHost(ctx context.Context, name string) error {
	if _, err := c.find(ctx, RoleHost, name); err != nil {
		return err
	}
	return c.supervisor.PowerOn(ctx, name)
}

// ReaddressHost gives a host that is off an address that no machine has had, and returns it.
func (c *Cluster) ReaddressHost(ctx context.Context, name string) (netip.Addr, error) {
	host, err := c.find(ctx, RoleHost, name)
	if err != nil {
		return netip.Addr{}, err
	}
	spec := host.status.Machine
	if spec.Serves.IsValid() {
		return netip.Addr{}, fmt.Errorf("%s is a node, whose address is fixed: make a host with `host add --outside`", name)
	}
	if host.On {
		return netip.Addr{}, fmt.Errorf("%s is on: use `host kill` first", name)
	}
	err = c.Dir.update(func(s *state) (err error) {
		spec.Address, err = s.nextAddress()
		s.Readdressed++
		return err
	})
	if err != nil {
		return netip.Addr{}, err
	}
	address := spec.Address.Addr()
	spec.Files["/etc/hosts"] = hostsFile(name, address)
	for _, service := range spec.Services {
		if i := slices.Index(service.Args, "--address="+host.Address.String()); i >= 0 {
			service.Args[i] = "--address=" + address.String()
		}
	}
	return address, c.supervisor.Replace(ctx, spec)
}

// CutHost drops all traffic to and from a host.
func (c *Cluster) CutHost(ctx context.Context, name string) error { return c.setCut(ctx, name, true) }

// HealHost undoes CutHost.
func (c *Cluster) HealHost(ctx context.Context, name string) error { return c.setCut(ctx, name, false) }

func (c *Cluster) setCut(ctx context.Context, name string, cut bool) error {
	if _, err := c.find(ctx, RoleHost, name); err != nil {
		return err
	}
	return c.supervisor.SetCut(ctx, name, cut)
}

// RemoveHost is KillHost, and the disk is gone too. As after a real loss, the VMHost stays.
func (c *Cluster) RemoveHost(ctx context.Context, name string) error {
	if _, err := c.find(ctx, RoleHost, name); err != nil {
		return err
	}
	return c.RemoveMachine(ctx, name)
}

// RemoveMachine destroys a host, an added node or a bare machine, and deletes its Node if it has one.
func (c *Cluster) RemoveMachine(ctx context.Context, name string) error {
	machine, err := c.Machine(ctx, name)
	if err != nil {
		return err
	}
	if machine.Role == RoleControlPlane || machine.Role == RoleController || name == RealNode {
		return fmt.Errorf("%s can go only with the whole cluster", name)
	}
	if err := c.supervisor.Remove(ctx, name); err != nil || !machine.status.Serves.IsValid() {
		return err
	}
	if err := c.Kube.CoreV1().Nodes().Delete(ctx, name, metav1.DeleteOptions{}); !apierrors.IsNotFound(err) {
		return err
	}
	return nil
}
