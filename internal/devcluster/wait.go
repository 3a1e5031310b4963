package devcluster

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/devcluster/supervisor"
)

const (
	waitLimit    = 8 * time.Minute
	pollInterval = 250 * time.Millisecond
	// crashLimit is how often a service may end during one wait before we give up on it.
	crashLimit = 4
)

// await returns once check succeeds. It gives up early if a service keeps ending.
func (c *Cluster) await(ctx context.Context, what string, check func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, waitLimit)
	defer cancel()
	failuresBefore := map[string]int{}
	for remind := time.Now().Add(20 * time.Second); ; {
		attempt, cancel := context.WithTimeout(ctx, 20*time.Second)
		notYet := check(attempt)
		cancel()
		if notYet == nil {
			return nil
		}
		if err := c.checkForCrashes(context.WithoutCancel(ctx), failuresBefore); err != nil {
			return fmt.Errorf("wait for %s: %w", what, err)
		}
		if time.Now().After(remind) {
			c.say("  still waiting for %s: %v", what, firstLine(notYet))
			remind = time.Now().Add(20 * time.Second)
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("wait for %s: %w", what, errors.Join(context.Cause(ctx), notYet))
		case <-time.After(pollInterval):
		}
	}
}

func firstLine(err error) string {
	line, _, _ := strings.Cut(err.Error(), "\n")
	return line
}

func (c *Cluster) checkForCrashes(ctx context.Context, before map[string]int) error {
	machines, err := c.supervisor.List(ctx)
	if err != nil {
		return fmt.Errorf("the supervisor is gone: %w", err)
	}
	for _, machine := range machines {
		for service, run := range machine.Runs {
			log := supervisor.LogPath(string(c.Dir), machine.Name, service)
			if _, seen := before[log]; !seen {
				before[log] = run.Failures
			}
			if run.Failures-before[log] >= crashLimit {
				return fmt.Errorf("%s on %s keeps ending; the end of %s is:\n%s", service, machine.Name, log, Tail(log, 15))
			}
		}
	}
	return nil
}

// Tail returns a file's last lines, or why it can't.
func Tail(path string, lines int) string {
	content, err := os.ReadFile(path)
	if err != nil {
		return err.Error()
	}
	all := strings.Split(strings.TrimSpace(string(content)), "\n")
	return strings.Join(all[max(0, len(all)-lines):], "\n")
}

// nodeTakesPods says why the scheduler would not yet send a pod to a node.
func (c *Cluster) nodeTakesPods(ctx context.Context, name string) (*corev1.Node, error) {
	node, err := c.Kube.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	for _, taint := range node.Spec.Taints {
		if taint.Key == corev1.TaintNodeNotReady || taint.Key == corev1.TaintNodeUnreachable {
			return nil, fmt.Errorf("node %s has the taint %s", name, taint.Key)
		}
	}
	for _, condition := range node.Status.Conditions {
		if condition.Type == corev1.NodeReady && condition.Status == corev1.ConditionTrue {
			return node, nil
		}
	}
	return nil, fmt.Errorf("node %s is not ready", name)
}

func (c *Cluster) hostIsReady(ctx context.Context, name string) error {
	host, err := c.VMHosts.Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	ready := meta.FindStatusCondition(host.Status.Conditions, v1alpha1.HostReady)
	if ready == nil {
		return fmt.Errorf("the leader has not yet reported on %s", name)
	}
	if ready.Status != metav1.ConditionTrue {
		return fmt.Errorf("%s is not ready: %s", name, ready.Message)
	}
	if host.Status.Accelerator == "emulation" {
		noteThatKVMFails()
	}
	return nil
}
