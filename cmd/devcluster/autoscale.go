package main

import (
	"github.com/spf13/cobra"

	"github.com/vmpool/vmpool/internal/devcluster"
)

func (a app) autoscale() *cobra.Command {
	var pool string
	var controllerArgs []string
	on := &cobra.Command{
		Use: "on", Short: "Make a MachineDeployment of hosts, and have the pool drive it", Args: cobra.NoArgs,
		RunE: a.onCluster(func(cmd *cobra.Command, cluster *devcluster.Cluster, _ []string) error {
			return cluster.Autoscale(cmd.Context(), pool, controllerArgs...)
		}),
	}
	on.Flags().StringArrayVar(&controllerArgs, "controller-arg", nil, "one more argument for the pool's controllers, such as --autoscale-max-hosts=5")
	autoscale := group("autoscale", "Let a pool add and remove its own hosts", on, &cobra.Command{
		Use: "off", Short: "Stop driving it, and leave the hosts as they are", Args: cobra.NoArgs,
		RunE: a.onCluster(func(cmd *cobra.Command, cluster *devcluster.Cluster, _ []string) error {
			return cluster.SetControllerArgs(cmd.Context(), pool)
		}),
	})
	autoscale.PersistentFlags().StringVar(&pool, "pool", "", "the pool (default: the first)")
	return autoscale
}
