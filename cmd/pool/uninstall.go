package main

import (
	"log/slog"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/pool/uninstall"
	"github.com/vmpool/vmpool/internal/pool/vmhosts"
	"github.com/vmpool/vmpool/internal/pool/vmsnapshots"
)

func uninstallCommand() *cobra.Command {
	var config uninstall.Config
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	command := &cobra.Command{
		Use:   "uninstall",
		Short: "End all of a pool's pods and VMs and remove its Node, as `helm uninstall` does",
		Args:  cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			kube, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, &clientcmd.ConfigOverrides{}).ClientConfig()
			if err != nil {
				return err
			}
			// A large pool's pods must all go within the time that Helm waits. Concurrency bounds the load.
			kube.QPS = -1
			if config.Kube, err = kubernetes.NewForConfig(kube); err != nil {
				return err
			}
			if config.Hosts, err = vmhosts.NewClient(kube); err != nil {
				return err
			}
			if config.Snapshots, err = vmsnapshots.NewClient(kube); err != nil {
				return err
			}
			config.Logger = slog.New(slog.NewTextHandler(command.ErrOrStderr(), nil))
			// Each failure has been reported. Passing it on would fail the hook and wedge the release.
			_ = uninstall.Run(command.Context(), config)
			return nil
		},
	}
	flags := command.Flags()
	flags.StringVar(&config.Pool, "pool", "", "name of the pool, such as "+api.DefaultPool+" (required)")
	flags.StringVar(&config.Namespace, "namespace", "", "namespace of its release (required)")
	flags.StringVar(&rules.ExplicitPath, "kubeconfig", "", "kubeconfig file (default: as kubectl, or the pod's service account)")
	flags.DurationVar(&config.PodGrace, "pod-grace", 30*time.Second, "how long pods get to stop before their VMs are ended")
	cobra.CheckErr(command.MarkFlagRequired("pool"))
	cobra.CheckErr(command.MarkFlagRequired("namespace"))
	return command
}
