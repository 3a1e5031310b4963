// Package plugin is the command line of `kubectl vmpool`. Its subpackages do the work, and all of it
// goes through the Kubernetes API as the kubeconfig's user.
package plugin

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"
	"k8s.io/cli-runtime/pkg/genericiooptions"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/vmpool/vmpool/internal/plugin/cluster"
	"github.com/vmpool/vmpool/internal/plugin/output"
	"github.com/vmpool/vmpool/internal/version"
)

// Run runs one command line, and returns its exit code.
func Run(ctx context.Context, args []string, streams genericiooptions.IOStreams) int {
	root := newApp(streams).root()
	root.SetArgs(args)
	if err := root.ExecuteContext(ctx); err != nil {
		printError(streams.ErrOut, err)
		return 1
	}
	return 0
}

// printError indents further lines, so that one from the cluster cannot pass for a new message.
func printError(out io.Writer, err error) {
	prefix := "error: "
	for line := range strings.Lines(err.Error()) {
		fmt.Fprintln(out, strings.TrimRight(prefix+output.Clean(line), " "))
		prefix = "  "
	}
}

// app holds what every command shares.
type app struct {
	genericiooptions.IOStreams
	kubeconfig *genericclioptions.ConfigFlags
	pool       string
	format     output.Format
}

func newApp(streams genericiooptions.IOStreams) *app {
	return &app{IOStreams: streams, kubeconfig: genericclioptions.NewConfigFlags(true)}
}

func (a *app) root() *cobra.Command {
	root := &cobra.Command{
		Use:         "kubectl-vmpool",
		Annotations: map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl vmpool"},
		Short:       "Show and operate pools of microVM hosts",
		Example: `  kubectl vmpool status
  kubectl vmpool why web-0
  kubectl vmpool drain host-2`,
		Version:       version.Version,
		SilenceUsage:  true,
		SilenceErrors: true,
		// kubectl's own completion asks kubectl_complete-vmpool.
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true, DefaultShellCompDirective: new(cobra.ShellCompDirectiveNoFileComp)},
	}
	root.SetIn(a.In)
	root.SetOut(a.Out)
	root.SetErr(a.ErrOut)
	flags := root.PersistentFlags()
	a.kubeconfig.AddFlags(flags)
	flags.StringVar(&a.pool, "pool", "", "The pool. By default all, or the only one")
	flags.VarP(&a.format, "output", "o", "One of "+strings.Join(output.Formats, ", "))
	a.completeFlags(root)

	for _, group := range []struct {
		title    string
		commands []*cobra.Command
	}{
		{"Looking:", []*cobra.Command{a.status(), a.hosts(), a.pods(), a.top(), a.why()}},
		{"Hosts:", []*cobra.Command{a.cordon(), a.uncordon(), a.drain(), a.move(), a.remove(), a.joinCommand(), a.uninstallCheck()}},
		{"Pods:", []*cobra.Command{a.hibernate(), a.wake(), a.snapshot(), a.fork()}},
	} {
		root.AddGroup(&cobra.Group{ID: group.title, Title: group.title})
		for _, command := range group.commands {
			command.GroupID = group.title
			root.AddCommand(command)
		}
	}
	return root
}

func (a *app) connect() (*cluster.Client, error) {
	config, err := a.kubeconfig.ToRESTConfig()
	if err != nil {
		return nil, err
	}
	// Without a kubeconfig, client-go would try whatever listens on localhost:8080.
	if raw, err := a.kubeconfig.ToRawKubeConfigLoader().RawConfig(); err == nil && config.Host == clientcmd.ClusterDefaults.Server &&
		raw.CurrentContext+*a.kubeconfig.Context+*a.kubeconfig.ClusterName+*a.kubeconfig.APIServer == "" {
		return nil, errors.New("no cluster is configured: set KUBECONFIG, or give --kubeconfig or --context")
	}
	config.QPS, config.Burst = 50, 100
	config.UserAgent = "kubectl-vmpool/" + version.Version
	config.WarningHandler = rest.NewWarningWriter(cleanWriter{a.ErrOut}, rest.WarningWriterOptions{Deduplicate: true})
	return cluster.New(config)
}

// cleanWriter is given one line at a time.
type cleanWriter struct{ out io.Writer }

func (w cleanWriter) Write(line []byte) (int, error) {
	_, err := fmt.Fprintln(w.out, output.Clean(strings.TrimSuffix(string(line), "\n")))
	return len(line), err
}

func (a *app) namespace() (string, error) {
	namespace, _, err := a.kubeconfig.ToRawKubeConfigLoader().Namespace()
	return namespace, err
}

// A reporter is the body of a command.
type reporter func(ctx context.Context, c *cluster.Client, args []string) (output.Report, error)

// reporting connects, runs the body and prints its report.
func (a *app) reporting(body reporter) func(*cobra.Command, []string) error {
	return func(command *cobra.Command, args []string) error {
		c, err := a.connect()
		if err != nil {
			return err
		}
		report, err := body(command.Context(), c, args)
		if err != nil {
			return err
		}
		text, err := a.format.Render(report)
		if err == nil {
			_, err = a.Out.Write(text)
		}
		return err
	}
}
