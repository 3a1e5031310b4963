package plugin

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/plugin/act"
	"github.com/vmpool/vmpool/internal/plugin/cluster"
	"github.com/vmpool/vmpool/internal/plugin/output"
)

// names checks for least to most names of objects. Like kubectl, it takes pod/NAME and vmhost/NAME too.
func names(least, most int) cobra.PositionalArgs {
	return func(command *cobra.Command, args []string) error {
		if len(args) < least || len(args) > most {
			return fmt.Errorf("got %s, but the usage is: %s", output.Count(len(args), "argument"), command.UseLine())
		}
		for i, arg := range args {
			for _, kind := range []string{"pod/", "vmhost/", "vmhost.vmpool.io/"} {
				args[i] = strings.TrimPrefix(args[i], kind)
			}
			if len(validation.IsDNS1123Subdomain(args[i])) > 0 {
				return fmt.Errorf("%q is no name: those have lower-case letters, digits, '-' and '.'", arg)
			}
		}
		return nil
	}
}

func (a *app) findPod(ctx context.Context, c *cluster.Client, name string) (*corev1.Pod, error) {
	namespace, err := a.namespace()
	if err != nil {
		return nil, err
	}
	return c.Pod(ctx, a.pool, namespace, name)
}

// onHost makes a command that changes the host that its argument names.
func (a *app) onHost(command *cobra.Command, timeout time.Duration, body func(context.Context, act.Actor, *v1alpha1.VMHost) (output.Report, error)) *cobra.Command {
	command.Args, command.ValidArgsFunction = names(1, 1), a.completeArguments(a.hostNames)
	command.Flags().DurationVar(&timeout, "timeout", timeout, "How long to wait. 0 means for ever")
	command.RunE = a.reporting(func(ctx context.Context, c *cluster.Client, args []string) (output.Report, error) {
		return within(ctx, timeout, func(ctx context.Context) (output.Report, error) {
			host, err := c.Host(ctx, a.pool, args[0])
			if err != nil {
				return nil, err
			}
			return body(ctx, act.Actor{Client: c, Progress: a.ErrOut}, host)
		})
	})
	return command
}

// onPod makes a command that changes the pod that its first argument names. body gets the second, if any.
func (a *app) onPod(command *cobra.Command, body func(_ context.Context, _ act.Actor, _ *corev1.Pod, second string) (output.Report, error)) *cobra.Command {
	if command.Args == nil {
		command.Args = names(1, 1)
	}
	if command.ValidArgsFunction == nil {
		command.ValidArgsFunction = a.completeArguments(a.podNames)
	}
	timeout := command.Flags().Duration("timeout", 10*time.Minute, "How long to wait. 0 means for ever")
	patience := command.Flags().Duration("patience", 3*time.Second, "How long the pool may report an obstacle, such as a lack of room, before the command fails")
	command.RunE = a.reporting(func(ctx context.Context, c *cluster.Client, args []string) (output.Report, error) {
		if *patience < 0 {
			return nil, fmt.Errorf("--patience must not be negative, and is %s", *patience)
		}
		return within(ctx, *timeout, func(ctx context.Context) (output.Report, error) {
			pod, err := a.findPod(ctx, c, args[0])
			if err != nil {
				return nil, err
			}
			return body(ctx, act.Actor{Client: c, Progress: a.ErrOut, Patience: *patience}, pod, strings.Join(args[1:], ""))
		})
	})
	return command
}

func within(ctx context.Context, timeout time.Duration, body func(context.Context) (output.Report, error)) (output.Report, error) {
	switch {
	case timeout < 0:
		return nil, fmt.Errorf("--timeout must not be negative, and is %s", timeout)
	case timeout == 0:
		return body(ctx)
	}
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("timed out after %s", timeout))
	defer cancel()
	return body(ctx)
}
