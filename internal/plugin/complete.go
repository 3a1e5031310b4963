package plugin

import (
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/internal/plugin/cluster"
	"github.com/vmpool/vmpool/internal/plugin/output"
)

// completionTimeout keeps a cluster that does not answer from hanging the shell.
const completionTimeout = 5 * time.Second

// A lister returns the names that an argument can have.
type lister func(context.Context, *cluster.Client) ([]string, error)

func (a *app) complete(list lister) cobra.CompletionFunc {
	return func(command *cobra.Command, _ []string, prefix string) ([]cobra.Completion, cobra.ShellCompDirective) {
		ctx, cancel := context.WithTimeout(command.Context(), completionTimeout)
		defer cancel()
		var found []string
		if c, err := a.connect(); err == nil {
			found, _ = list(ctx, c) // A shell has no place for an error.
		}
		return slices.DeleteFunc(found, func(name string) bool { return !strings.HasPrefix(name, prefix) || output.Clean(name) != name }), cobra.ShellCompDirectiveNoFileComp
	}
}

// completeArguments takes a lister for each position.
func (a *app) completeArguments(lists ...lister) cobra.CompletionFunc {
	return func(command *cobra.Command, args []string, prefix string) ([]cobra.Completion, cobra.ShellCompDirective) {
		if len(args) >= len(lists) {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		return a.complete(lists[len(args)])(command, args, prefix)
	}
}

func (a *app) completeFlags(root *cobra.Command) {
	for name, complete := range map[string]cobra.CompletionFunc{
		"output":     cobra.FixedCompletions(output.Formats, cobra.ShellCompDirectiveNoFileComp),
		"kubeconfig": cobra.FixedCompletions(nil, cobra.ShellCompDirectiveDefault),
		"pool":       a.complete(poolNames),
		"namespace":  a.complete(namespaceNames),
		"context": func(*cobra.Command, []string, string) ([]cobra.Completion, cobra.ShellCompDirective) {
			raw, _ := a.kubeconfig.ToRawKubeConfigLoader().RawConfig()
			return slices.Sorted(maps.Keys(raw.Contexts)), cobra.ShellCompDirectiveNoFileComp
		},
	} {
		cobra.CheckErr(root.RegisterFlagCompletionFunc(name, complete))
	}
}

func poolNames(ctx context.Context, c *cluster.Client) (names []string, _ error) {
	pools, err := c.Pools(ctx, "")
	for _, pool := range pools {
		names = append(names, pool.Name)
	}
	return names, err
}

func namespaceNames(ctx context.Context, c *cluster.Client) (names []string, _ error) {
	list, err := c.Kube.CoreV1().Namespaces().List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	for _, namespace := range list.Items {
		names = append(names, namespace.Name)
	}
	return names, nil
}

func (a *app) hostNames(ctx context.Context, c *cluster.Client) (names []string, _ error) {
	hosts, err := c.Hosts(ctx, a.pool)
	for _, host := range hosts {
		names = append(names, host.Name)
	}
	return names, err
}

func (a *app) podNames(ctx context.Context, c *cluster.Client) (names []string, _ error) {
	namespace, err := a.namespace()
	if err != nil {
		return nil, err
	}
	pods, err := c.PodsIn(ctx, namespace, a.pool)
	for _, pod := range pods {
		names = append(names, pod.Name)
	}
	return names, err
}
