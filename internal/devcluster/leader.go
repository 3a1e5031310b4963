package devcluster

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"syscall"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api"
)

const controllerMetricsPort = 9810

// A Controller is a running replica of a pool's controller.
type Controller struct {
	// Name is that of its machine, or with Helm, its pod.
	Name    string
	Address netip.Addr
	Frozen  bool

	process process
}

// Controllers returns a pool's running replicas. With no pool named, it is the first.
func (c *Cluster) Controllers(ctx context.Context, pool string) ([]Controller, error) {
	pool, err := c.checkPool(pool)
	if err != nil {
		return nil, err
	}
	var controllers []Controller
	if c.state.Options.Helm {
		pods, err := c.Kube.CoreV1().Pods(Namespace).List(ctx, metav1.ListOptions{
			LabelSelector: "app.kubernetes.io/component=controller,app.kubernetes.io/instance=" + api.NodeName(pool),
		})
		if err != nil {
			return nil, err
		}
		for _, pod := range pods.Items {
			address, noAddress := netip.ParseAddr(pod.Status.PodIP)
			if running, err := c.podProcess(&pod); err == nil && noAddress == nil {
				controllers = append(controllers, Controller{pod.Name, address, c.isFrozen(running), running})
			}
		}
		return controllers, nil
	}
	machines, err := c.Machines(ctx, RoleController)
	for _, machine := range machines {
		if running, err := serviceProcess(machine, "pool"); err == nil && machine.Pool == pool {
			controllers = append(controllers, Controller{machine.Name, machine.Address, c.isFrozen(running), running})
		}
	}
	return controllers, err
}

// Leader returns the replica that holds a pool's Lease now.
func (c *Cluster) Leader(ctx context.Context, pool string) (Controller, error) {
	holder, err := c.leaseHolder(ctx, pool)
	if err != nil {
		return Controller{}, err
	}
	controllers, err := c.Controllers(ctx, pool)
	if err != nil {
		return Controller{}, err
	}
	for _, controller := range controllers {
		if strings.HasPrefix(holder, controller.Name+"_") {
			return controller, nil
		}
	}
	return Controller{}, fmt.Errorf("the Lease is held by %q, which is not running", holder)
}

func (c *Cluster) leaseHolder(ctx context.Context, pool string) (string, error) {
	pool, err := c.checkPool(pool)
	if err != nil {
		return "", err
	}
	lease, err := c.Kube.CoordinationV1().Leases(Namespace).Get(ctx, api.NodeName(pool), metav1.GetOptions{})
	if err != nil {
		return "", err
	}
	if lease.Spec.HolderIdentity == nil || *lease.Spec.HolderIdentity == "" {
		return "", errors.New("no replica holds the Lease")
	}
	return *lease.Spec.HolderIdentity, nil
}

func (c *Cluster) awaitLeader(ctx context.Context, pool string) (leader Controller, err error) {
	if _, err := c.checkPool(pool); err != nil {
		return Controller{}, err
	}
	err = c.await(ctx, "a leader", func(ctx context.Context) (err error) {
		leader, err = c.Leader(ctx, pool)
		return err
	})
	return leader, err
}

// StopLeader ends the leader with a signal. It returns the old leader's name once another replica
// leads and the old one is back as a standby. With no other replica awake, the old one leads again.
func (c *Cluster) StopLeader(ctx context.Context, pool string, signal syscall.Signal) (string, error) {
	old, err := c.awaitLeader(ctx, pool)
	if err != nil {
		return "", err
	}
	oldHolder, holderErr := c.leaseHolder(ctx, pool)
	replicas, err := c.Controllers(ctx, pool)
	if err := errors.Join(holderErr, err); err != nil {
		return "", err
	}
	awaitSuccessor := func() error {
		return c.await(ctx, "a new leader", func(ctx context.Context) error {
			holder, err := c.leaseHolder(ctx, pool)
			if err == nil && holder == oldHolder {
				return errors.New("the old leader's Lease has not run out")
			}
			return err
		})
	}
	var beforeRestart func() error
	if slices.ContainsFunc(replicas, func(other Controller) bool { return other.Name != old.Name && !other.Frozen }) {
		beforeRestart = awaitSuccessor
	}
	if err := c.stop(ctx, old.process, signal, beforeRestart); err != nil {
		return "", err
	}
	err = c.await(ctx, old.Name+" to come back", func(ctx context.Context) error {
		// A restarted container answers before its pod's status names it, which the next command needs.
		running, err := c.Controllers(ctx, pool)
		if err != nil {
			return err
		}
		if !slices.ContainsFunc(running, func(replica Controller) bool { return replica.Name == old.Name }) {
			return errors.New("it is not running")
		}
		_, err = c.Get(ctx, ControlPlane, "http://"+netip.AddrPortFrom(old.Address, controllerMetricsPort).String()+"/readyz")
		return err
	})
	if err != nil {
		return "", err
	}
	return old.Name, awaitSuccessor()
}

// FreezeLeader stops the leader in its tracks, as a long pause of its machine would, and returns its name.
func (c *Cluster) FreezeLeader(ctx context.Context, pool string) (string, error) {
	leader, err := c.awaitLeader(ctx, pool)
	if err != nil {
		return "", err
	}
	if err := c.supervisor.Signal(ctx, leader.process.pid, syscall.SIGSTOP); err != nil {
		return "", err
	}
	return leader.Name, c.await(ctx, leader.Name+" to freeze", func(context.Context) error {
		if !c.isFrozen(leader.process) {
			return errors.New("it still runs")
		}
		return nil
	})
}

// Thaw lets a pool's frozen replicas go on, and returns their names.
func (c *Cluster) Thaw(ctx context.Context, pool string) ([]string, error) {
	controllers, err := c.Controllers(ctx, pool)
	if err != nil {
		return nil, err
	}
	var thawed []string
	for _, controller := range controllers {
		if controller.Frozen {
			if err := c.supervisor.Signal(ctx, controller.process.pid, syscall.SIGCONT); err != nil {
				return thawed, err
			}
			thawed = append(thawed, controller.Name)
		}
	}
	return thawed, nil
}
