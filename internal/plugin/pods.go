package plugin

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/internal/plugin/act"
	"github.com/vmpool/vmpool/internal/plugin/output"
)

// maxForks catches a slip of the keyboard. A Deployment serves for more.
const maxForks = 1000

func (a *app) hibernate() *cobra.Command {
	return a.onPod(&cobra.Command{
		Use:     "hibernate POD",
		Short:   "Save a pod's memory and disk, and free its VM",
		Example: `  kubectl vmpool hibernate dev`,
	}, func(ctx context.Context, actor act.Actor, pod *corev1.Pod, _ string) (output.Report, error) {
		return actor.Hibernate(ctx, pod)
	})
}

func (a *app) wake() *cobra.Command {
	return a.onPod(&cobra.Command{
		Use:   "wake POD",
		Short: "Let a hibernated pod go on as it was",
		Example: `  kubectl vmpool wake dev
  kubectl vmpool wake dev --patience 10m   # wait for the autoscaler to add a host`,
	}, func(ctx context.Context, actor act.Actor, pod *corev1.Pod, _ string) (output.Report, error) {
		return actor.Wake(ctx, pod)
	})
}

func (a *app) snapshot() *cobra.Command {
	command := &cobra.Command{
		Use: "snapshot POD [NAME]", Args: names(1, 2),
		Short:   "Save a pod as a VMSnapshot, and let it run on",
		Example: `  kubectl vmpool snapshot sandbox warm --ttl 72h`,
	}
	ttl := command.Flags().String("ttl", "", "Delete the VMSnapshot after this long, such as 90m or 72h")
	return a.onPod(command, func(ctx context.Context, actor act.Actor, pod *corev1.Pod, name string) (output.Report, error) {
		return actor.Snapshot(ctx, pod, name, *ttl)
	})
}

func (a *app) fork() *cobra.Command {
	command := &cobra.Command{
		Use:   "fork POD",
		Short: "Start copies of a pod with its processes running",
		Example: `  kubectl vmpool fork sandbox --count 8
  kubectl vmpool fork web-0 --labels purpose=debug   # which no Service of the original selects`,
	}
	count := command.Flags().Int("count", 1, "How many forks to start")
	labels := command.Flags().StringToString("labels", nil, "The forks' labels, as KEY=VALUE. By default the pod's, less those of its controller")
	command.PreRunE = func(*cobra.Command, []string) error {
		if *count < 1 || *count > maxForks {
			return fmt.Errorf("--count must be from 1 to %d, and is %d", maxForks, *count)
		}
		return nil
	}
	return a.onPod(command, func(ctx context.Context, actor act.Actor, pod *corev1.Pod, _ string) (output.Report, error) {
		return actor.Fork(ctx, pod, *count, *labels)
	})
}
