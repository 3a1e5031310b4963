// Command hostd runs the VMs of one host of a pool.
package main

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/vmpool/vmpool/internal/host/config"
	"github.com/vmpool/vmpool/internal/host/daemon"
	"github.com/vmpool/vmpool/internal/host/doctor"
	"github.com/vmpool/vmpool/internal/host/keeper"
	"github.com/vmpool/vmpool/internal/version"
)

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "hostd:", err)
		os.Exit(1)
	}
}

func run() error {
	// A keeper reads no settings, and handles signals in its own way.
	if len(os.Args) == 3 && os.Args[1] == keeper.Command {
		return keeper.Main(os.Args[2])
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	// A second signal ends hostd at once, which is safe at any point.
	context.AfterFunc(ctx, stop)
	return newCommand().ExecuteContext(ctx)
}

func newCommand() *cobra.Command {
	settings := config.New()
	logger := func() *slog.Logger {
		return slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: settings.LogLevel}))
	}
	root := &cobra.Command{
		Use:   "hostd",
		Short: "Run the VMs of one host of a pool",
		Long: `Run the VMs of one host of a pool. VMs keep running when hostd stops.

Each flag is also a key of the YAML file, and a variable: --state-dir is VMPOOL_STATE_DIR.
A flag overrides a variable, which overrides the file. Variables are also read from ` + config.JoinFile + ".",
		Version:           version.Version,
		Args:              cobra.NoArgs,
		SilenceUsage:      true,
		SilenceErrors:     true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
		PersistentPreRunE: func(*cobra.Command, []string) error {
			variables, err := config.WithJoinFile(config.JoinFile, os.LookupEnv)
			if err != nil {
				return err
			}
			return settings.Load(variables)
		},
		RunE: func(cmd *cobra.Command, _ []string) error { return daemon.Run(cmd.Context(), settings, logger()) },
	}
	root.Flags().SortFlags, root.PersistentFlags().SortFlags = false, false
	root.PersistentFlags().AddFlagSet(settings.Flags())
	root.AddCommand(&cobra.Command{
		Use:   "doctor",
		Short: "Check this machine and these settings, and say what to fix",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return doctor.Run(cmd.Context(), settings, cmd.OutOrStdout())
		},
	}, &cobra.Command{
		Use:   "cleanup",
		Short: "End all VMs and the keeper, and remove the pool's network, but keep keys, images and logs",
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return daemon.Cleanup(cmd.Context(), settings, logger()) },
	})
	root.AddCommand(newStopKeeperCommand(settings), newGatewayCommand(settings, logger))
	return root
}
