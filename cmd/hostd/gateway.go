package main

import (
	"log/slog"

	"github.com/spf13/cobra"

	"github.com/vmpool/vmpool/internal/host/config"
	"github.com/vmpool/vmpool/internal/host/daemon"
	"github.com/vmpool/vmpool/internal/network"
)

func newGatewayCommand(settings *config.Settings, logger func() *slog.Logger) *cobra.Command {
	var credentialsDir string
	command := &cobra.Command{
		Use:   "gateway",
		Short: "Route the pool's range for a cluster node that runs no VMs",
		Long: `Route the pool's range for a cluster node that runs no VMs. The routes stay when it stops.

It uses --pool, --node-name, --address, --controllers (their gateway port), --state-dir and
--log-level. It serves health and metrics only if --metrics-port is given.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return daemon.RunGateway(cmd.Context(), settings, credentialsDir, logger())
		},
	}
	command.Flags().StringVar(&credentialsDir, "credentials-dir", "/etc/vmpool/gateway", "the files of the Secret vmpool-POOL-gateway")
	command.AddCommand(&cobra.Command{
		Use:   "cleanup",
		Short: "Remove the gateway's device, routes and rules",
		Args:  cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			return network.Teardown(network.Config{StateDir: settings.StateDir, GatewayOnly: true})
		},
	})
	return command
}
