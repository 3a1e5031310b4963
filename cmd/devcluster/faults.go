package main

import (
	"context"
	"errors"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vmpool/vmpool/internal/devcluster"
)

// onNamed makes a command that acts on one named machine.
func (a app) onNamed(verb, short string, act func(*devcluster.Cluster, context.Context, string) error) *cobra.Command {
	return &cobra.Command{
		Use: verb + " NAME", Short: short, Args: cobra.ExactArgs(1),
		RunE: a.onCluster(func(cmd *cobra.Command, cluster *devcluster.Cluster, args []string) error {
			return act(cluster, cmd.Context(), args[0])
		}),
	}
}

func (a app) host() *cobra.Command {
	var pool, disk string
	var outside bool
	var hostdArgs []string
	add := &cobra.Command{
		Use: "add", Short: "Start one more host, and print its name", Args: cobra.NoArgs,
		RunE: a.onCluster(func(cmd *cobra.Command, cluster *devcluster.Cluster, _ []string) error {
			if disk != "" {
				name, err := cluster.AddHostWithDisk(cmd.Context(), pool, disk, hostdArgs...)
				return printName(cmd, name, err)
			}
			if outside || len(hostdArgs) > 0 {
				name, err := cluster.AddOutsideHost(cmd.Context(), pool, hostdArgs...)
				return printName(cmd, name, err)
			}
			name, err := cluster.AddHost(cmd.Context(), pool)
			return printName(cmd, name, err)
		}),
	}
	add.Flags().StringVar(&pool, "pool", "", "the pool to join (default: the next in turn)")
	add.Flags().BoolVar(&outside, "outside", false, "make it no node of the cluster, even with --helm")
	add.Flags().StringArrayVar(&hostdArgs, "hostd-arg", nil, "one more argument for its hostd; implies --outside")
	add.Flags().StringVar(&disk, "disk", "", "give it a disk of this size, such as 2Gi, that can be filled; implies --outside")
	return group("host", "Add hosts, and make them fail", add, a.fill(), a.damage(), a.readdress(),
		a.onNamed("free", "Give back what fill took", (*devcluster.Cluster).FreeDisk),
		a.onNamed("restart", "Kill hostd alone and start it again", (*devcluster.Cluster).RestartHost),
		a.onNamed("kill", "Cut the power: hostd and its VMs die, the disk stays", (*devcluster.Cluster).KillHost),
		a.onNamed("start", "Turn a killed host on again", (*devcluster.Cluster).StartHost),
		a.onNamed("cut", "Drop all the host's network traffic", (*devcluster.Cluster).CutHost),
		a.onNamed("heal", "Let a cut host's traffic through again", (*devcluster.Cluster).HealHost),
		a.onNamed("remove", "As kill, and the disk is gone too", (*devcluster.Cluster).RemoveHost),
	)
}

func (a app) fill() *cobra.Command {
	var leave resource.QuantityValue
	fill := a.onNamed("fill", "Fill the disk of a host that has its own", func(cluster *devcluster.Cluster, ctx context.Context, name string) error {
		return cluster.FillDisk(ctx, name, leave.Value())
	})
	fill.Flags().Var(&leave, "leave", "how much stays free, such as 1Mi")
	return fill
}

func (a app) damage() *cobra.Command {
	var how string
	damage := &cobra.Command{
		Use: "damage NAME [FILE]", Short: "Spoil a file in the host's state directory, or list its records", Args: cobra.RangeArgs(1, 2),
		RunE: a.onCluster(func(cmd *cobra.Command, cluster *devcluster.Cluster, args []string) error {
			if len(args) == 2 {
				return cluster.DamageFile(cmd.Context(), args[0], args[1], devcluster.Damage(how))
			}
			records, err := cluster.Records(cmd.Context(), args[0])
			return printName(cmd, strings.Join(records, "\n"), err)
		}),
	}
	damage.Flags().StringVar(&how, "how", string(devcluster.DamageFlipped), "flipped (one bit), torn (in half) or emptied")
	return damage
}

func (a app) readdress() *cobra.Command {
	return &cobra.Command{
		Use: "readdress NAME", Short: "Give a killed host a new address, and print it", Args: cobra.ExactArgs(1),
		RunE: a.onCluster(func(cmd *cobra.Command, cluster *devcluster.Cluster, args []string) error {
			address, err := cluster.ReaddressHost(cmd.Context(), args[0])
			return printName(cmd, address.String(), err)
		}),
	}
}

func (a app) machine() *cobra.Command {
	var node bool
	add := &cobra.Command{
		Use: "add", Short: "Start a machine that runs nothing, and print its name", Args: cobra.NoArgs,
		RunE: a.onCluster(func(cmd *cobra.Command, cluster *devcluster.Cluster, _ []string) error {
			add := cluster.AddBareMachine
			if node {
				add = cluster.AddNode
			}
			name, err := add(cmd.Context())
			return printName(cmd, name, err)
		}),
	}
	add.Flags().BoolVar(&node, "node", false, "run a stock kubelet on it")
	return group("machine", "Add machines that are not yet hosts", add,
		a.onNamed("remove", "Destroy a machine and its disk", (*devcluster.Cluster).RemoveMachine),
	)
}

func (a app) leader() *cobra.Command {
	var pool string
	command := func(verb, short string, act func(context.Context, *devcluster.Cluster) (string, error)) *cobra.Command {
		return &cobra.Command{
			Use: verb, Short: short, Args: cobra.NoArgs,
			RunE: a.onCluster(func(cmd *cobra.Command, cluster *devcluster.Cluster, _ []string) error {
				name, err := act(cmd.Context(), cluster)
				return printName(cmd, name, err)
			}),
		}
	}
	stopWith := func(signal syscall.Signal) func(context.Context, *devcluster.Cluster) (string, error) {
		return func(ctx context.Context, cluster *devcluster.Cluster) (string, error) {
			return cluster.StopLeader(ctx, pool, signal)
		}
	}
	leader := group("leader", "Make a pool's leader fail, and print its name",
		command("stop", "Send SIGTERM; it comes back as a standby", stopWith(syscall.SIGTERM)),
		command("kill", "Send SIGKILL; it comes back as a standby", stopWith(syscall.SIGKILL)),
		command("freeze", "Send SIGSTOP", func(ctx context.Context, cluster *devcluster.Cluster) (string, error) {
			return cluster.FreezeLeader(ctx, pool)
		}),
		command("thaw", "Let frozen replicas go on", func(ctx context.Context, cluster *devcluster.Cluster) (string, error) {
			thawed, err := cluster.Thaw(ctx, pool)
			if err == nil && len(thawed) == 0 {
				err = errors.New("no replica is frozen")
			}
			return strings.Join(thawed, "\n"), err
		}),
	)
	leader.PersistentFlags().StringVar(&pool, "pool", "", "the pool (default: the first)")
	return leader
}

func (a app) failpoint() *cobra.Command {
	return group("failpoint", "Make hostd or a controller kill itself at a step of a move",
		&cobra.Command{
			Use: "arm STEP", Short: "Kill the next process that reaches the step", Args: cobra.ExactArgs(1),
			RunE: a.onCluster(func(_ *cobra.Command, cluster *devcluster.Cluster, args []string) error { return cluster.Arm(args[0]) }),
		},
		&cobra.Command{
			Use: "disarm", Short: "Undo arm for every step", Args: cobra.NoArgs,
			RunE: a.onCluster(func(_ *cobra.Command, cluster *devcluster.Cluster, _ []string) error { return cluster.Disarm() }),
		},
	)
}
