package devcluster

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/vmpool/vmpool/internal/devcluster/supervisor"
)

// A Fault names something that is wrong until it is healed, also through a loss of power. Faults may overlap:
// healing one leaves what the others do.
type Fault = supervisor.FaultID

// FaultStatus describes a fault in force.
type FaultStatus = supervisor.FaultStatus

// A Partition drops packets between two sets of machines, except those of OutOfBandAddress.
type Partition = supervisor.Partition

// Partition starts to drop packets.
func (c *Cluster) Partition(ctx context.Context, p Partition) (Fault, error) {
	if len(p.From) == 0 {
		return 0, errors.New("a partition needs a machine on its first side")
	}
	if p.LossPercent < 0 || p.LossPercent > 100 {
		return 0, fmt.Errorf("cannot lose %d%% of the packets", p.LossPercent)
	}
	if _, err := c.named(ctx, slices.Concat(p.From, p.To)); err != nil {
		return 0, err
	}
	for _, name := range p.From {
		if slices.Contains(p.To, name) {
			return 0, fmt.Errorf("%s is on both sides of the partition", name)
		}
	}
	return c.supervisor.Inject(ctx, supervisor.Fault{Summary: describePartition(p), Partition: &p})
}

func describePartition(p Partition) string {
	share, sides, others := "all packets", "between %s and %s", "the other machines"
	if p.LossPercent > 0 {
		share = fmt.Sprintf("%d%% of the packets", p.LossPercent)
	}
	if p.OneWay {
		sides = "from %s to %s"
	}
	if len(p.To) > 0 {
		others = strings.Join(p.To, ",")
	}
	return share + " " + fmt.Sprintf(sides, strings.Join(p.From, ","), others) + " are dropped"
}

// named returns the machines that have these names, or with none, all.
func (c *Cluster) named(ctx context.Context, names []string) ([]Machine, error) {
	machines, err := c.Machines(ctx, "")
	if err != nil || len(names) == 0 {
		return machines, err
	}
	for _, name := range names {
		if _, err := pick(machines, "", name); err != nil {
			return nil, err
		}
	}
	return slices.DeleteFunc(machines, func(machine Machine) bool { return !slices.Contains(names, machine.Name) }), nil
}

// Faults lists those in force, oldest first.
func (c *Cluster) Faults(ctx context.Context) ([]FaultStatus, error) { return c.supervisor.Faults(ctx) }

// Heal ends faults. One that has been healed already is no error.
func (c *Cluster) Heal(ctx context.Context, faults ...Fault) error {
	return c.supervisor.Heal(ctx, faults)
}

// HealAll ends every fault and cut, and frees the disks of the hosts that are on. It turns no machine on.
func (c *Cluster) HealAll(ctx context.Context) error {
	faults, faultsErr := c.Faults(ctx)
	hosts, hostsErr := c.Machines(ctx, RoleHost)
	err := errors.Join(faultsErr, hostsErr)
	for _, fault := range faults {
		err = errors.Join(err, c.Heal(ctx, fault.ID))
	}
	for _, host := range hosts {
		if host.Cut {
			err = errors.Join(err, c.HealHost(ctx, host.Name))
		}
		if host.On && host.status.Volatile != "" {
			err = errors.Join(err, c.FreeDisk(ctx, host.Name))
		}
	}
	return err
}
