package plugin

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/vmpool/vmpool/internal/plugin/cluster"
	"github.com/vmpool/vmpool/internal/plugin/output"
	"github.com/vmpool/vmpool/internal/plugin/show"
)

func (a *app) status() *cobra.Command {
	return &cobra.Command{
		Use: "status", Args: names(0, 0),
		Short: "Show each pool's leader, hosts, use, waiting pods and the largest pod that fits",
		Example: `  kubectl vmpool status
  kubectl vmpool status --pool gpu -o json`,
		RunE: a.reporting(func(ctx context.Context, c *cluster.Client, _ []string) (output.Report, error) {
			return show.Status(ctx, c, a.pool)
		}),
	}
}

func (a *app) hosts() *cobra.Command {
	return &cobra.Command{
		Use: "hosts", Args: names(0, 0),
		Short: "List the hosts, with what their VMs are charged of what they offer",
		Example: `  kubectl vmpool hosts
  kubectl vmpool hosts -o wide   # also disks, leases, and why a host is not ready`,
		RunE: a.reporting(func(ctx context.Context, c *cluster.Client, _ []string) (output.Report, error) {
			return show.Hosts(ctx, c, a.pool)
		}),
	}
}

// scopeFlags adds the flags that choose pods, and returns what reads them.
func (a *app) scopeFlags(command *cobra.Command) func() (show.Scope, error) {
	all := command.Flags().BoolP("all-namespaces", "A", false, "List the pods of all namespaces")
	host := command.Flags().String("host", "", "List only the pods on this host")
	cobra.CheckErr(command.RegisterFlagCompletionFunc("host", a.complete(a.hostNames)))
	return func() (scope show.Scope, err error) {
		if scope = (show.Scope{Pool: a.pool, Host: *host}); !*all {
			scope.Namespace, err = a.namespace()
		}
		return scope, err
	}
}

func (a *app) pods() *cobra.Command {
	command := &cobra.Command{
		Use: "pods", Args: names(0, 0),
		Short: "List pods by host, with what they use of their VMs",
		Example: `  kubectl vmpool pods
  kubectl vmpool pods -A --host host-2`,
	}
	readScope := a.scopeFlags(command)
	command.RunE = a.reporting(func(ctx context.Context, c *cluster.Client, _ []string) (output.Report, error) {
		scope, err := readScope()
		if err != nil {
			return nil, err
		}
		return show.Pods(ctx, c, scope)
	})
	return command
}

func (a *app) why() *cobra.Command {
	return &cobra.Command{
		Use: "why POD", Args: names(1, 1), ValidArgsFunction: a.completeArguments(a.podNames),
		Short:   "Say why a pod is not running: each host's reason, and what would make it fit",
		Example: `  kubectl vmpool why build-7 -n ci`,
		RunE: a.reporting(func(ctx context.Context, c *cluster.Client, args []string) (output.Report, error) {
			pod, err := a.findPod(ctx, c, args[0])
			if err != nil {
				return nil, err
			}
			return show.Why(ctx, c, pod)
		}),
	}
}
