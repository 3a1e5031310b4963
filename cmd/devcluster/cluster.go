package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/vmpool/vmpool/internal/devcluster"
)

func (a app) up() *cobra.Command {
	options := devcluster.DefaultOptions()
	cmd := &cobra.Command{
		Use: "up", Short: "Start the cluster, and return when pods can run", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := options.Validate(); err != nil {
				return err
			}
			if err := a.becomeRoot(); err != nil {
				return err
			}
			if err := devcluster.Up(cmd.Context(), a.dir, a.checkout, options, cmd.ErrOrStderr()); err != nil {
				return err
			}
			cmd.PrintErrf("Ready. For kubectl and helm: eval \"$(%s env)\"\n", os.Args[0])
			return nil
		},
	}
	flags := cmd.Flags()
	flags.IntVar(&options.Hosts, "hosts", options.Hosts, "number of hosts, dealt to the pools in turn")
	flags.IntVar(&options.Controllers, "controllers", options.Controllers, "number of controller replicas in each pool")
	flags.StringSliceVar(&options.Pools, "pools", options.Pools, "names of the pools")
	flags.StringVar(&options.HostMemory, "host-memory", options.HostMemory, "memory that each host offers to VMs")
	flags.StringVar(&options.HostCPU, "host-cpu", options.HostCPU, "CPUs that each host offers to VMs")
	flags.StringVar(&options.HostDisk, "host-disk", "", "give each host a disk of this size, such as 32Gi, that can be filled and loses unsynced writes with the power")
	flags.DurationVar(&options.NodeGracePeriod, "node-grace-period", 0, "how long Kubernetes lets a Node be silent (default 50s)")
	flags.BoolVar(&options.AuditLog, "audit-log", false, "record the controllers' writes to the API in logs/control-plane.audit.log")
	flags.BoolVar(&options.RealNode, "real-node", false, "also start a stock kubelet with containerd and runc, kube-proxy and CoreDNS")
	flags.BoolVar(&options.Helm, "helm", false, "make the hosts stock kubelet nodes, and install each pool with the chart")
	flags.BoolVar(&options.Masquerade, "masquerade", options.Masquerade, "hide ordinary pods behind their node's address outside the nodes' pod range")
	flags.BoolVar(&options.SnapshotRegistry, "snapshot-registry", false, "make every pool push its snapshots to the cluster's docker-registry, under one key")
	flags.StringArrayVar(&options.ControllerArgs, "controller-arg", nil, "one more argument for every controller; may be repeated")
	flags.StringArrayVar(&options.HostdArgs, "hostd-arg", nil, "one more argument for every hostd; may be repeated")
	return cmd
}

func (a app) down() *cobra.Command {
	return &cobra.Command{
		Use: "down", Short: "End the cluster, running or crashed, and delete all that it made", Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			if _, err := os.Stat(string(a.dir)); errors.Is(err, os.ErrNotExist) {
				return nil
			}
			if err := a.becomeRoot(); err != nil {
				return err
			}
			return devcluster.Down(a.dir)
		},
	}
}

func (a app) env() *cobra.Command {
	return &cobra.Command{
		Use: "env", Short: "Print export lines for KUBECONFIG and PATH (kubectl, kubectl vmpool, helm)", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := a.dir.CheckUp(); err != nil {
				return err
			}
			_, err := fmt.Fprintf(cmd.OutOrStdout(), "export KUBECONFIG=%s\nexport PATH=%s:\"$PATH\"\n", shellQuote(a.dir.Kubeconfig()), shellQuote(a.dir.Clients()))
			return err
		},
	}
}

func shellQuote(text string) string { return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'" }

func (a app) status() *cobra.Command {
	return &cobra.Command{
		Use: "status", Short: "List the cluster's machines, faults, leaders and addresses", Args: cobra.NoArgs,
		RunE: a.onCluster(func(cmd *cobra.Command, cluster *devcluster.Cluster, _ []string) error {
			machines, machinesErr := cluster.Machines(cmd.Context(), "")
			faults, faultsErr := cluster.Faults(cmd.Context())
			if err := errors.Join(machinesErr, faultsErr); err != nil {
				return err
			}
			table := tabwriter.NewWriter(cmd.OutOrStdout(), 0, 0, 3, ' ', 0)
			fmt.Fprintln(table, "MACHINE\tPOOL\tADDRESS\tSTATE")
			for _, machine := range machines {
				state := "off"
				if machine.On {
					state = "on"
				}
				if machine.Cut {
					state += ",cut"
				}
				fmt.Fprintf(table, "%s\t%s\t%s\t%s\n", machine.Name, machine.Pool, machine.Address, state)
			}
			fmt.Fprintln(table)
			for _, fault := range faults {
				fmt.Fprintf(table, "Fault %d:\t%s\n", fault.ID, fault.Summary)
			}
			// The API server may be frozen.
			ctx, cancel := context.WithTimeout(cmd.Context(), 10*time.Second)
			defer cancel()
			for _, pool := range cluster.Options().Pools {
				leader, err := cluster.Leader(ctx, pool)
				if err != nil {
					leader.Name = fmt.Sprintf("none (%v)", err)
				}
				fmt.Fprintf(table, "Leader of %s:\t%s\n", pool, leader.Name)
			}
			fmt.Fprintf(table, "API server:\t%s\n", cluster.REST.Host)
			fmt.Fprintf(table, "Push to %s at:\t%s\n", devcluster.Registry, cluster.PushAddress())
			fmt.Fprintf(table, "Logs:\t%s\n", a.dir.Logs())
			return table.Flush()
		}),
	}
}

func (a app) exec() *cobra.Command {
	cmd := &cobra.Command{
		Use: "exec MACHINE COMMAND [ARG...]", Short: "Run a command on one of the cluster's machines", Args: cobra.MinimumNArgs(2),
		RunE: a.onCluster(func(cmd *cobra.Command, cluster *devcluster.Cluster, args []string) error {
			machine, command := args[0], args[1:]
			if command[0] == "--" && len(command) > 1 {
				command = command[1:]
			}
			attach := func(run *exec.Cmd) { run.Stdin, run.Stdout, run.Stderr = os.Stdin, os.Stdout, os.Stderr }
			err := cluster.Run(cmd.Context(), machine, attach, command...)
			if exit, ok := errors.AsType[*exec.ExitError](err); ok {
				if status, ok := exit.Sys().(syscall.WaitStatus); ok && status.Signaled() {
					return exitCode(128 + int(status.Signal()))
				}
				return exitCode(exit.ExitCode())
			}
			return err
		}),
	}
	cmd.Flags().SetInterspersed(false)
	return cmd
}

func (a app) masquerade() *cobra.Command {
	return &cobra.Command{
		Use: "masquerade on|off", Short: "Change whether the nodes masquerade their ordinary pods",
		ValidArgs: []string{"on", "off"}, Args: cobra.MatchAll(cobra.ExactArgs(1), cobra.OnlyValidArgs),
		RunE: a.onCluster(func(cmd *cobra.Command, cluster *devcluster.Cluster, args []string) error {
			return cluster.SetMasquerade(cmd.Context(), args[0] == "on")
		}),
	}
}
