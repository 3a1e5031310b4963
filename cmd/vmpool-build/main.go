// Command vmpool-build makes what vmpool ships besides its own programs.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
)

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "vmpool-build:", err)
		os.Exit(1)
	}
}

func run() error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	root := &cobra.Command{
		Use:           "vmpool-build",
		Short:         "Build vmpool's VM bundle, images and packages",
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	root.AddCommand(bundleCommand(), imagesCommand(), distCommand(), installCommand())
	return root.ExecuteContext(ctx)
}
