package devcluster

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	corev1 "k8s.io/api/core/v1"
)

// A process is a running controller or hostd, which something will start again when it ends.
type process struct {
	machine string
	// service is the supervisor's name for it, and empty if it is a pod's.
	service string
	pid     int
}

func serviceProcess(machine Machine, service string) (process, error) {
	pid := machine.status.Runs[service].PID
	if pid == 0 {
		return process{}, fmt.Errorf("%s is not running on %s", service, machine.Name)
	}
	return process{machine: machine.Name, service: service, pid: pid}, nil
}

// podProcess finds the first process of a pod's first container.
func (c *Cluster) podProcess(pod *corev1.Pod) (process, error) {
	if statuses := pod.Status.ContainerStatuses; len(statuses) > 0 && statuses[0].State.Running != nil {
		_, container, _ := strings.Cut(statuses[0].ContainerID, "://")
		inContainer := func(pid string) bool {
			cgroups, _ := os.ReadFile(filepath.Join(c.supervisor.Proc(), pid, "cgroup"))
			return strings.Contains(string(cgroups), container)
		}
		entries, err := os.ReadDir(c.supervisor.Proc())
		if err != nil {
			return process{}, err
		}
		for _, entry := range entries {
			pid, err := strconv.Atoi(entry.Name())
			if err == nil && inContainer(entry.Name()) && !inContainer(c.statusOf(pid, "PPid")) {
				return process{machine: pod.Spec.NodeName, pid: pid}, nil
			}
		}
	}
	return process{}, fmt.Errorf("the container of pod %s is not running", pod.Name)
}

// statusOf returns a field of a process's status, and nothing if the process is gone.
func (c *Cluster) statusOf(pid int, field string) string {
	status, _ := os.ReadFile(filepath.Join(c.supervisor.Proc(), strconv.Itoa(pid), "status"))
	for line := range strings.Lines(string(status)) {
		if value, ok := strings.CutPrefix(line, field+":"); ok {
			return strings.TrimSpace(value)
		}
	}
	return ""
}

func (c *Cluster) isFrozen(p process) bool { return strings.HasPrefix(c.statusOf(p.pid, "State"), "T") }

// stop signals a process and waits for its end. Its successor starts only after meanwhile, if not nil, has returned.
func (c *Cluster) stop(ctx context.Context, p process, signal syscall.Signal, meanwhile func() error) (err error) {
	always := context.WithoutCancel(ctx)
	if p.service != "" {
		defer func() { err = errors.Join(err, c.supervisor.Release(always, p.machine, p.service)) }()
		if err := c.supervisor.Stop(ctx, p.machine, p.service, signal); err != nil || meanwhile == nil {
			return err
		}
		return meanwhile()
	}
	if meanwhile != nil {
		// Only a paused kubelet leaves an ended container alone.
		node, findErr := c.Machine(ctx, p.machine)
		if findErr != nil {
			return findErr
		}
		kubelet := node.status.Runs["kubelet"].PID
		defer func() { err = errors.Join(err, c.supervisor.Signal(always, kubelet, syscall.SIGCONT)) }()
		if err := c.supervisor.Signal(ctx, kubelet, syscall.SIGSTOP); err != nil {
			return err
		}
	}
	if err := c.supervisor.Signal(ctx, p.pid, signal); err != nil {
		return err
	}
	_ = c.supervisor.Signal(ctx, p.pid, syscall.SIGCONT) // in case it is frozen; it may be gone already
	err = c.await(ctx, "the process to end", func(context.Context) error {
		if state := c.statusOf(p.pid, "State"); state != "" {
			return fmt.Errorf("its state is %s", state)
		}
		return nil
	})
	if err != nil || meanwhile == nil {
		return err
	}
	return meanwhile()
}
