package devcluster

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/vmpool/vmpool/internal/devcluster/supervisor"
)

// A Program is something that faults can strike.
type Program string

// The programs.
const (
	ProgramController Program = "controller"
	ProgramHostd      Program = "hostd"
	ProgramKeeper     Program = "keeper"
	// ProgramQEMU is a pod's VM, and not one that waits for a pod or makes a template.
	ProgramQEMU      Program = "qemu"
	ProgramAPIServer Program = "apiserver"
)

// Programs lists them all.
var Programs = []Program{ProgramController, ProgramHostd, ProgramKeeper, ProgramQEMU, ProgramAPIServer}

// serviceOf has the supervisor's names for the programs that it starts.
var serviceOf = map[Program]string{ProgramController: "pool", ProgramHostd: "hostd", ProgramAPIServer: "kube-apiserver"}

func (p Program) check() error {
	if !slices.Contains(Programs, p) {
		return fmt.Errorf("there is no program %q; give one of %v", p, Programs)
	}
	return nil
}

// A Process is a run of a program.
type Process struct {
	Machine string
	Program Program
	// PID is unique in the cluster, and not the number that the machine sees.
	PID int
	// Pod is set for QEMU.
	Pod types.UID
	// Stopped says that it has had SIGSTOP, as a VM that its keeper pauses.
	Stopped bool
}

// Processes returns the runs of a program on some machines, or with none named, on all.
func (c *Cluster) Processes(ctx context.Context, program Program, machines ...string) ([]Process, error) {
	chosen, err := c.named(ctx, machines)
	if err := errors.Join(program.check(), err); err != nil {
		return nil, err
	}
	var found []Process
	var searched []string
	for _, machine := range chosen {
		if run, isService := machine.status.Runs[serviceOf[program]]; isService && run.PID != 0 {
			found = append(found, Process{Machine: machine.Name, Program: program, PID: run.PID})
		} else if !isService && machine.On {
			searched = append(searched, machine.Name)
		}
	}
	others, err := c.search(program, searched)
	found = append(found, others...)
	for i := range found {
		found[i].Stopped = c.isFrozen(process{pid: found[i].PID})
	}
	return found, err
}

// search finds the runs of a program that the supervisor did not start.
func (c *Cluster) search(program Program, machines []string) (found []Process, err error) {
	if len(machines) == 0 {
		return nil, nil
	}
	entries, err := os.ReadDir(c.supervisor.Proc())
	for _, entry := range entries {
		pid, notProcess := strconv.Atoi(entry.Name())
		if notProcess != nil {
			continue
		}
		running, pod := recognize(filepath.Join(c.supervisor.Proc(), entry.Name()))
		if running != program {
			continue
		}
		cgroups, _ := os.ReadFile(filepath.Join(c.supervisor.Proc(), entry.Name(), "cgroup"))
		_, inCluster, _ := strings.Cut(string(cgroups), "/"+filepath.Base(c.state.Cgroup[0].Path)+"/")
		inCluster, _, _ = strings.Cut(inCluster, "\n")
		if machine, _, _ := strings.Cut(inCluster, "/"); slices.Contains(machines, machine) {
			found = append(found, Process{Machine: machine, Program: program, PID: pid, Pod: pod})
		}
	}
	return found, err
}

// recognize tells a program by its directory under /proc.
func recognize(dir string) (Program, types.UID) {
	commandLine, _ := os.ReadFile(filepath.Join(dir, "cmdline")) // A process that has ended has none.
	args := strings.Split(strings.TrimSuffix(string(commandLine), "\x00"), "\x00")
	name, subcommand := filepath.Base(args[0]), ""
	if len(args) > 1 && !strings.HasPrefix(args[1], "-") {
		subcommand = args[1]
	}
	switch {
	case subcommand == "keeper":
		return ProgramKeeper, ""
	case name == "pool" && subcommand == "":
		return ProgramController, ""
	case name == "hostd" && subcommand == "":
		return ProgramHostd, ""
	}
	if vm, _ := VMAt(dir); vm.Pod != "" {
		return ProgramQEMU, vm.Pod
	}
	return "", ""
}

// Kill sends a process a signal that ends it, and does not wait. A service starts again a second after its end.
func (c *Cluster) Kill(ctx context.Context, p Process, signal syscall.Signal) error {
	return c.supervisor.Kill(ctx, p.PID, signal)
}

// Freeze stops a process in its tracks. A VM is not stopped by a signal, so its keeper neither thaws it nor is overruled.
func (c *Cluster) Freeze(ctx context.Context, p Process) (Fault, error) {
	return c.supervisor.Inject(ctx, supervisor.Fault{
		Summary: fmt.Sprintf("%s on %s is frozen", strings.TrimSpace(string(p.Program)+" "+string(p.Pod)), p.Machine),
		Freeze:  &supervisor.Freeze{PID: p.PID, Deep: p.Program == ProgramQEMU},
	})
}

// KeepDown kills a controller, hostd or the API server on some machines, or with none named, on all. It
// starts again when the fault is healed.
func (c *Cluster) KeepDown(ctx context.Context, program Program, machines ...string) (Fault, error) {
	return c.injectOutage(ctx, program, machines, 0, "is kept down")
}

// CrashLoop is KeepDown, but the program starts again after a second, and is killed when it has run for between
// half its lifetime and all of it.
func (c *Cluster) CrashLoop(ctx context.Context, program Program, lifetime time.Duration, machines ...string) (Fault, error) {
	if lifetime <= 0 {
		return 0, fmt.Errorf("the lifetime is %s; it must be positive", lifetime)
	}
	return c.injectOutage(ctx, program, machines, lifetime, "crashes within "+lifetime.String()+" of each start")
}

func (c *Cluster) injectOutage(ctx context.Context, program Program, machines []string, lifetime time.Duration, effect string) (Fault, error) {
	chosen, err := c.named(ctx, machines)
	if err := errors.Join(program.check(), err); err != nil {
		return 0, err
	}
	outage := supervisor.Outage{Service: serviceOf[program], Lifetime: lifetime}
	if outage.Service == "" {
		return 0, fmt.Errorf("hostd starts %s: kill it, and keep hostd down", program)
	}
	for _, machine := range chosen {
		if slices.ContainsFunc(machine.status.Services, func(s supervisor.Service) bool { return s.Name == outage.Service }) {
			outage.Machines = append(outage.Machines, machine.Name)
		} else if len(machines) > 0 {
			return 0, fmt.Errorf("%s does not run %s outside a pod", machine.Name, program)
		}
	}
	if len(outage.Machines) == 0 {
		return 0, fmt.Errorf("no machine runs %s outside a pod", program)
	}
	summary := fmt.Sprintf("%s on %s %s", program, strings.Join(outage.Machines, ","), effect)
	return c.supervisor.Inject(ctx, supervisor.Fault{Summary: summary, Outage: &outage})
}
