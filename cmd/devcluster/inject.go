package main

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/vmpool/vmpool/internal/devcluster"
)

func (a app) fault() *cobra.Command {
	fault := group("fault", "Break the network and the programs, and heal them",
		a.partition(), a.keepDown(), a.heal(),
		a.onProcesses("kill", "Send SIGKILL once", func(cmd *cobra.Command, cluster *devcluster.Cluster, process devcluster.Process) error {
			return cluster.Kill(cmd.Context(), process, syscall.SIGKILL)
		}),
		a.onProcesses("freeze", "Stop a program in its tracks", func(cmd *cobra.Command, cluster *devcluster.Cluster, process devcluster.Process) error {
			fault, err := cluster.Freeze(cmd.Context(), process)
			return printFault(cmd, fault, err)
		}),
	)
	fault.Long = fmt.Sprintf("%s.\n\nA fault that lasts prints its number. PROGRAM is one of %v; with no MACHINE it is struck on all.", fault.Short, devcluster.Programs)
	return fault
}

func printFault(cmd *cobra.Command, fault devcluster.Fault, err error) error {
	return printName(cmd, fmt.Sprint(fault), err)
}

func (a app) partition() *cobra.Command {
	var partition devcluster.Partition
	cmd := &cobra.Command{
		Use: "partition MACHINE,... [MACHINE,...]", Short: "Drop the packets between some machines and others, by default all the rest", Args: cobra.RangeArgs(1, 2),
		RunE: a.onCluster(func(cmd *cobra.Command, cluster *devcluster.Cluster, args []string) error {
			if partition.From = strings.Split(args[0], ","); len(args) == 2 {
				partition.To = strings.Split(args[1], ",")
			}
			if partition.LossPercent == 0 {
				return fmt.Errorf("--loss is %d; give 1 to 100", partition.LossPercent)
			}
			fault, err := cluster.Partition(cmd.Context(), partition)
			return printFault(cmd, fault, err)
		}),
	}
	cmd.Flags().BoolVar(&partition.OneWay, "one-way", false, "drop only what the first machines send")
	cmd.Flags().IntVar(&partition.LossPercent, "loss", 100, "the percentage of packets to drop")
	return cmd
}

func (a app) keepDown() *cobra.Command {
	var lifetime time.Duration
	cmd := &cobra.Command{
		Use: "down PROGRAM [MACHINE...]", Short: "Kill a controller, hostd or the API server, and keep it down", Args: cobra.MinimumNArgs(1),
		RunE: a.onCluster(func(cmd *cobra.Command, cluster *devcluster.Cluster, args []string) error {
			if cmd.Flags().Changed("crash-after") {
				fault, err := cluster.CrashLoop(cmd.Context(), devcluster.Program(args[0]), lifetime, args[1:]...)
				return printFault(cmd, fault, err)
			}
			fault, err := cluster.KeepDown(cmd.Context(), devcluster.Program(args[0]), args[1:]...)
			return printFault(cmd, fault, err)
		}),
	}
	cmd.Flags().DurationVar(&lifetime, "crash-after", 0, "let it start again and again, and kill it each time within this long")
	return cmd
}

// onProcesses makes a command that acts on each run of a program.
func (a app) onProcesses(verb, short string, act func(*cobra.Command, *devcluster.Cluster, devcluster.Process) error) *cobra.Command {
	var pod string
	cmd := &cobra.Command{
		Use: verb + " PROGRAM [MACHINE...]", Short: short, Args: cobra.MinimumNArgs(1),
		RunE: a.onCluster(func(cmd *cobra.Command, cluster *devcluster.Cluster, args []string) error {
			processes, err := cluster.Processes(cmd.Context(), devcluster.Program(args[0]), args[1:]...)
			if err != nil {
				return err
			}
			processes = slices.DeleteFunc(processes, func(process devcluster.Process) bool { return pod != "" && string(process.Pod) != pod })
			if len(processes) == 0 {
				return fmt.Errorf("no such %s is running", args[0])
			}
			for _, process := range processes {
				if err := act(cmd, cluster, process); err != nil {
					return err
				}
			}
			return nil
		}),
	}
	cmd.Flags().StringVar(&pod, "pod-uid", "", "only the qemu of this pod")
	return cmd
}

func (a app) heal() *cobra.Command {
	return &cobra.Command{
		Use: "heal [NUMBER...]", Short: "End these faults, or else all faults, cuts and full disks",
		RunE: a.onCluster(func(cmd *cobra.Command, cluster *devcluster.Cluster, args []string) error {
			if len(args) == 0 {
				return cluster.HealAll(cmd.Context())
			}
			return healNumbered(cmd.Context(), cluster, args)
		}),
	}
}

func healNumbered(ctx context.Context, cluster *devcluster.Cluster, numbers []string) error {
	inForce, err := cluster.Faults(ctx)
	if err != nil {
		return err
	}
	var faults []devcluster.Fault
	for _, number := range numbers {
		i := slices.IndexFunc(inForce, func(fault devcluster.FaultStatus) bool { return strconv.FormatUint(uint64(fault.ID), 10) == number })
		if i < 0 {
			return fmt.Errorf("there is no fault %q: `devcluster status` lists them", number)
		}
		faults = append(faults, inForce[i].ID)
	}
	return cluster.Heal(ctx, faults...)
}
