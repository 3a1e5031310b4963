package plugin

import (
	"context"
	"fmt"
	"net"
	"strconv"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/plugin/act"
	"github.com/vmpool/vmpool/internal/plugin/cluster"
	"github.com/vmpool/vmpool/internal/plugin/output"
	"github.com/vmpool/vmpool/internal/plugin/show"
)

const forceHelp = "Evict the pods that cannot be moved now, also those that nothing will replace. Disruption budgets still hold"

func (a *app) cordon() *cobra.Command {
	return a.onHost(&cobra.Command{
		Use:     "cordon HOST",
		Short:   "Keep new pods off a host",
		Example: `  kubectl vmpool cordon host-2`,
	}, time.Minute, func(ctx context.Context, actor act.Actor, host *v1alpha1.VMHost) (output.Report, error) {
		return actor.Cordon(ctx, host)
	})
}

func (a *app) uncordon() *cobra.Command {
	return a.onHost(&cobra.Command{
		Use:     "uncordon HOST",
		Short:   "Let a host take pods again, after a cordon or a drain",
		Example: `  kubectl vmpool uncordon host-2`,
	}, time.Minute, func(ctx context.Context, actor act.Actor, host *v1alpha1.VMHost) (output.Report, error) {
		return actor.Uncordon(ctx, host)
	})
}

func (a *app) drain() *cobra.Command {
	command := &cobra.Command{
		Use:   "drain HOST",
		Short: "Move a host's pods away while they run, and wait until it is empty",
		Example: `  kubectl vmpool drain host-2 --dry-run
  kubectl vmpool drain host-2 --timeout 30m`,
	}
	force := command.Flags().Bool("force", false, forceHelp)
	dryRun := command.Flags().Bool("dry-run", false, "Only estimate what would become of each pod")
	return a.onHost(command, 0, func(ctx context.Context, actor act.Actor, host *v1alpha1.VMHost) (output.Report, error) {
		if *dryRun {
			return show.PlanDrain(ctx, actor.Client, host, *force)
		}
		return actor.Drain(ctx, host, *force)
	})
}

func (a *app) move() *cobra.Command {
	return a.onPod(&cobra.Command{
		Use: "move POD [HOST]", Args: names(1, 2), ValidArgsFunction: a.completeArguments(a.podNames, a.hostNames),
		Short: "Move a pod to another host while it runs",
		Example: `  kubectl vmpool move web-0          # to the host that the pool picks
  kubectl vmpool move web-0 host-3`,
	}, func(ctx context.Context, actor act.Actor, pod *corev1.Pod, to string) (output.Report, error) {
		return actor.Move(ctx, pod, to)
	})
}

func (a *app) remove() *cobra.Command {
	command := &cobra.Command{
		Use:   "remove HOST",
		Short: "Drain a host, and take it out of its pool",
		Example: `  kubectl vmpool remove host-2
  kubectl vmpool remove host-2 --dead   # only if the machine is off for certain`,
	}
	force := command.Flags().Bool("force", false, forceHelp)
	dead := command.Flags().Bool("dead", false, "Declare that the machine is off, which fails its pods. If it is only cut off, they may run beside their replacements")
	return a.onHost(command, 0, func(ctx context.Context, actor act.Actor, host *v1alpha1.VMHost) (output.Report, error) {
		return actor.Remove(ctx, host, *force, *dead)
	})
}

func (a *app) joinCommand() *cobra.Command {
	command := &cobra.Command{
		Use: "join-command", Args: names(0, 0),
		Short: "Print the command, with the secret token, that makes a machine outside the cluster a host",
		Example: `  kubectl vmpool join-command | ssh root@MACHINE sh
  kubectl vmpool join-command --address pool.example.com:7444`,
	}
	addresses := command.Flags().StringSlice("address", nil, "Where the machine reaches the controllers, as HOST:PORT. By default the join Service")
	command.RunE = a.reporting(func(ctx context.Context, c *cluster.Client, _ []string) (output.Report, error) {
		for _, address := range *addresses {
			host, port, _ := net.SplitHostPort(address)
			if _, err := strconv.ParseUint(port, 10, 16); err != nil || host == "" {
				return nil, fmt.Errorf("--address %q is not HOST:PORT", address)
			}
		}
		pool, err := c.Pool(ctx, a.pool)
		if err != nil {
			return nil, err
		}
		return show.JoinCommand(ctx, c, pool, *addresses)
	})
	return command
}

func (a *app) uninstallCheck() *cobra.Command {
	return &cobra.Command{
		Use: "uninstall-check", Args: names(0, 0),
		Short: "List the pods and data that uninstalling a pool would affect",
		Example: `  kubectl vmpool uninstall-check
  kubectl vmpool uninstall-check --pool gpu -o json`,
		RunE: a.reporting(func(ctx context.Context, c *cluster.Client, _ []string) (output.Report, error) {
			pool, err := c.Pool(ctx, a.pool)
			if err != nil {
				return nil, err
			}
			return show.CheckUninstall(ctx, c, pool)
		}),
	}
}
