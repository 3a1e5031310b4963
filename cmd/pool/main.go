// Command pool is the controller of one pool. Run two or more: they elect a leader.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
	"k8s.io/klog/v2"

	"github.com/vmpool/vmpool/internal/pool"
	"github.com/vmpool/vmpool/internal/version"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// A second signal ends the program at once.
	context.AfterFunc(ctx, stop)
	if err := rootCommand().ExecuteContext(ctx); err != nil {
		fmt.Fprintln(os.Stderr, "pool:", err)
		os.Exit(1)
	}
}

func rootCommand() *cobra.Command {
	var settings flags
	root := &cobra.Command{
		Use:               "pool",
		Short:             "Show a pool of hosts to Kubernetes as one Node, and run its pods in microVMs",
		Version:           version.Version,
		Args:              cobra.NoArgs,
		SilenceUsage:      true,
		SilenceErrors:     true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
		RunE: func(command *cobra.Command, _ []string) error {
			config, err := settings.resolve(command.ErrOrStderr())
			if err != nil {
				return err
			}
			klog.SetSlogLogger(config.Logger)
			tuneCollector()
			return pool.Run(command.Context(), config)
		},
	}
	settings.register(root.Flags())
	root.AddCommand(guardCommand(), connectCommand(), uninstallCommand())
	return root
}

func guardCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "guard",
		Short: "Wait for a signal, as the pods do that guard a host which is also a node",
		Args:  cobra.NoArgs,
		Run:   func(command *cobra.Command, _ []string) { <-command.Context().Done() },
	}
}
