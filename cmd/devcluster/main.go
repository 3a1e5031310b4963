// Command devcluster runs whole pools on one machine, for trying, tests and benchmarks.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/internal/version"
)

func main() {
	devcluster.Main()
	err := run()
	if exit, ok := errors.AsType[exitCode](err); ok {
		os.Exit(int(exit))
	}
	if errors.Is(err, devcluster.ErrNotRunning) {
		err = fmt.Errorf("%w: start it with `devcluster up`", err)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "devcluster:", err)
		os.Exit(1)
	}
}

// exitCode is that of a command that has already said what went wrong.
type exitCode int

func (e exitCode) Error() string { return fmt.Sprintf("exit code %d", int(e)) }

// app is where this program and its cluster are.
type app struct {
	executable, checkout string
	dir                  devcluster.Dir
}

func run() (err error) {
	var a app
	if a.executable, err = os.Executable(); err != nil {
		return err
	}
	a.checkout = filepath.Dir(filepath.Dir(a.executable))
	if a.dir, err = devcluster.FindDir(a.checkout); err != nil {
		return err
	}
	root := &cobra.Command{
		Use:     "devcluster",
		Short:   "Run whole vmpool pools on this machine",
		Long:    "Run whole vmpool pools on this machine.\n\nThe cluster's state is in $VMPOOL_DEV_DIR, or else .dev in the checkout. Each directory is a cluster of its own.",
		Version: version.Version, SilenceUsage: true, SilenceErrors: true,
	}
	root.AddCommand(a.up(), a.down(), a.env(), a.status(), a.exec(), a.host(), a.leader(), a.fault(), a.failpoint(), a.autoscale(), a.machine(), a.masquerade())
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	return root.ExecuteContext(ctx)
}

// becomeRoot returns at once for root. For others it runs the same command line under sudo in place of this process.
func (a app) becomeRoot() error {
	if os.Geteuid() == 0 {
		return nil
	}
	sudo, err := exec.LookPath("sudo")
	if err != nil {
		return errors.New("making namespaces takes root, and there is no sudo on PATH: run this as root")
	}
	args := []string{"sudo", "--prompt=devcluster needs root for its namespaces; password for %u: ", "env", "VMPOOL_DEV_DIR=" + string(a.dir)}
	for _, variable := range os.Environ() {
		name, _, _ := strings.Cut(variable, "=")
		switch strings.ToUpper(name) {
		case "PATH", "HTTPS_PROXY", "NO_PROXY":
			args = append(args, variable)
		}
	}
	return syscall.Exec(sudo, append(append(args, a.executable), os.Args[1:]...), os.Environ())
}

// onCluster makes a command's RunE from a function that needs the running cluster.
func (a app) onCluster(f func(cmd *cobra.Command, cluster *devcluster.Cluster, args []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		if err := a.dir.CheckUp(); err != nil {
			return err
		}
		if err := a.becomeRoot(); err != nil {
			return err
		}
		cluster, err := devcluster.Open(a.dir, cmd.ErrOrStderr())
		if err != nil {
			return err
		}
		defer cluster.Close()
		return f(cmd, cluster, args)
	}
}

// group makes a command that only holds others, and fails on a name that is none of them.
func group(name, short string, commands ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{Use: name, Short: short, Args: cobra.NoArgs, RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() }}
	cmd.AddCommand(commands...)
	return cmd
}

// printName prints the name of what a command made or acted on, if it succeeded.
func printName(cmd *cobra.Command, name string, err error) error {
	if err == nil {
		fmt.Fprintln(cmd.OutOrStdout(), name)
	}
	return err
}
