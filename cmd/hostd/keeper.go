package main

import (
	"github.com/spf13/cobra"

	"github.com/vmpool/vmpool/internal/host/config"
	"github.com/vmpool/vmpool/internal/host/daemon"
)

func newStopKeeperCommand(settings *config.Settings) *cobra.Command {
	return &cobra.Command{
		Use:   "stop-keeper",
		Short: "End the keeper of a stopped hostd, which pauses the VMs of a fenced host",
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return daemon.StopKeeper(cmd.Context(), settings) },
	}
}
