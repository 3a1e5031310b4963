package plugin

import (
	"bytes"
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/vmpool/vmpool/internal/ctxtime"
	"github.com/vmpool/vmpool/internal/plugin/output"
	"github.com/vmpool/vmpool/internal/plugin/show"
)

const shortestInterval = 100 * time.Millisecond

func (a *app) top() *cobra.Command {
	command := &cobra.Command{
		Use: "top", Args: names(0, 0),
		Short: "Show the hosts and the busiest pods, live",
		Example: `  kubectl vmpool top -A
  kubectl vmpool top --interval 10s --iterations 6 -o json`,
	}
	readScope := a.scopeFlags(command)
	interval := command.Flags().Duration("interval", 2*time.Second, "The time between two frames")
	iterations := command.Flags().Uint("iterations", 0, "How many frames to show. 0 means until interrupted")
	command.RunE = func(command *cobra.Command, _ []string) error {
		if *interval < shortestInterval {
			return fmt.Errorf("--interval must be at least %s, and is %s", shortestInterval, *interval)
		}
		c, err := a.connect()
		if err != nil {
			return err
		}
		scope, err := readScope()
		if err != nil {
			return err
		}
		return a.showFrames(command.Context(), *interval, *iterations, func(ctx context.Context) (show.Frame, error) { return show.Top(ctx, c, scope) })
	}
	return command
}

func (a *app) showFrames(ctx context.Context, interval time.Duration, iterations uint, next func(context.Context) (show.Frame, error)) error {
	screen := output.NewScreen(a.Out, a.format)
	for shown := uint(1); ; shown++ {
		frame, err := next(ctx)
		var text []byte
		switch {
		case ctx.Err() != nil:
			return nil //nolint:nilerr // An interrupt is how top ends.
		case err == nil:
			if text, err = a.format.Render(frame); err != nil {
				return err
			}
		case shown == 1 || !screen.Redraws():
			return err
		default:
			// Someone who watches an outage wants to see its end too.
			var message bytes.Buffer
			printError(&message, err)
			text = message.Bytes()
		}
		if err := screen.Show(text); err != nil || shown == iterations {
			return err
		}
		ctxtime.Sleep(ctx, interval)
	}
}
