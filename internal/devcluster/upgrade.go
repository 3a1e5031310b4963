package devcluster

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"syscall"

	"github.com/vmpool/vmpool/internal/devcluster/supervisor"
)

// UpgradeHost stops a host's hostd as a package upgrade would, and returns when another program is
// ready in its place. That must lie in the checkout, the cache or the cluster's directory, and
// brings the bundle that is installed beside it.
func (c *Cluster) UpgradeHost(ctx context.Context, name, hostd string) error {
	host, err := c.find(ctx, RoleHost, name)
	if err != nil {
		return err
	}
	i := slices.IndexFunc(host.status.Services, func(service supervisor.Service) bool { return service.Name == "hostd" })
	if i < 0 {
		return fmt.Errorf("the chart runs the hostd of %s: use helm upgrade", name)
	}
	running, err := serviceProcess(host, "hostd")
	if err != nil {
		return err
	}
	service := host.status.Services[i]
	service.Args = append([]string{hostd}, service.Args[1:]...)
	if err := c.stop(ctx, running, syscall.SIGTERM, func() error { return c.supervisor.ReplaceService(ctx, name, service) }); err != nil {
		return err
	}
	return c.awaitHost(ctx, name)
}

// AddUpgradedHost is AddOutsideHost with another hostd, as for UpgradeHost.
func (c *Cluster) AddUpgradedHost(ctx context.Context, pool, hostd string) (string, error) {
	upgraded, planned := *c, *c.state
	planned.Programs = maps.Clone(planned.Programs)
	planned.Programs["hostd"], upgraded.state = hostd, &planned
	return upgraded.AddOutsideHost(ctx, pool)
}
