package devcluster

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"syscall"

	"github.com/vmpool/vmpool/internal/devcluster/supervisor"
)

// SetControllerArgs starts a pool's controllers again with args after those that `up` gave them,
// and returns when one of them leads. With no args they are as they were at first.
func (c *Cluster) SetControllerArgs(ctx context.Context, pool string, args ...string) error {
	if c.state.Options.Helm {
		return errors.New("the chart runs this cluster's controllers: use helm upgrade")
	}
	pool, err := c.checkPool(pool)
	if err != nil {
		return err
	}
	if _, err := c.awaitLeader(ctx, pool); err != nil {
		return err
	}
	machines, err := c.Machines(ctx, RoleController)
	if err != nil {
		return err
	}
	machines = slices.DeleteFunc(machines, func(machine Machine) bool { return machine.Pool != pool })
	// All are down before any comes back, so none leads with the old arguments.
	for _, machine := range machines {
		service := c.controllerService(pool, machine.Address, args)
		err = errors.Join(err, c.supervisor.ReplaceService(ctx, machine.Name, service), c.supervisor.Stop(ctx, machine.Name, service.Name, syscall.SIGTERM))
	}
	oldHolder, _ := c.leaseHolder(ctx, pool) // Mostly there is none, since a leader resigns as it stops.
	for _, machine := range machines {
		err = errors.Join(err, c.supervisor.Release(context.WithoutCancel(ctx), machine.Name, "pool"))
	}
	if err != nil {
		return err
	}
	return c.await(ctx, "the controllers of pool "+pool, func(ctx context.Context) error {
		holder, err := c.leaseHolder(ctx, pool)
		if err == nil && holder == oldHolder {
			return errors.New("the old leader's Lease has not run out")
		}
		for _, machine := range machines {
			_, notReady := c.Get(ctx, ControlPlane, "http://"+netip.AddrPortFrom(machine.Address, controllerMetricsPort).String()+"/readyz")
			err = errors.Join(err, notReady)
		}
		return err
	})
}

func (c *Cluster) controllerService(pool string, address netip.Addr, extra []string) supervisor.Service {
	options := c.state.Options
	var registry []string
	if options.SnapshotRegistry {
		registry = c.SnapshotRegistryArgs()
	}
	service := c.service("pool", slices.Concat([]string{
		"--pool=" + pool, "--namespace=" + Namespace, "--kubeconfig=" + c.controllerKubeconfig(pool), "--address=" + address.String(),
		"--pod-range=" + options.PodRange(pool).String(),
		"--serving-csr", "--approve-serving-csr",
	}, registry, options.ControllerArgs, extra)...)
	service.Env = append(service.Env, c.failpointEnv())
	return service
}
