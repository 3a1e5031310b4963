// Package uninstall removes what a pool has made beside its Helm release: its VMs, its Node, guard
// pods and node labels. Keys, join tokens, VMSnapshots and the hosts' stored data stay.
package uninstall

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/pool/vmhosts"
	"github.com/vmpool/vmpool/internal/pool/vmsnapshots"
)

// stepTimeout bounds each step, so that even a run in which hosts and nodes are dead ends within
// the five minutes that Helm waits.
const (
	stepTimeout = 40 * time.Second
	pollPeriod  = 250 * time.Millisecond
)

// Config names the pool to remove.
type Config struct {
	Kube      kubernetes.Interface
	Hosts     vmhosts.Client
	Snapshots vmsnapshots.Client
	Pool      string
	Namespace string
	// PodGrace is how long the pool's pods get to stop before their VMs are ended.
	PodGrace time.Duration
	Logger   *slog.Logger
}

type uninstaller struct {
	Config
	// name is that of the Node, the Deployment and both Leases.
	name string
}

// Run takes every step, whatever became of those before it. What it could not do is logged,
// left as an event in the namespace, and returned. Running it again is harmless.
func Run(ctx context.Context, config Config) error {
	u := &uninstaller{Config: config, name: api.NodeName(config.Pool)}
	var failures []error
	for _, step := range []struct {
		what    string
		timeout time.Duration
		do      func(context.Context) error
	}{
		{"stop the pool's pods", config.PodGrace, u.stopPods},
		// From here on nothing makes again what the later steps remove.
		{"stop the controllers", stepTimeout, u.stopControllers},
		{"remove the Node and its pods", stepTimeout, u.removeNode},
		{"let go of pods and VMSnapshots", stepTimeout / 2, u.removeFinalizers},
		{"end the remaining VMs", stepTimeout, u.endVMs},
		{"clean the nodes", 2 * stepTimeout, u.cleanNodes},
		{"release the hosts", stepTimeout, u.releaseHosts},
	} {
		u.Logger.Info("uninstalling", "step", step.what)
		bounded, cancel := context.WithTimeout(ctx, step.timeout)
		err := step.do(bounded)
		cancel()
		if err != nil {
			err = fmt.Errorf("could not %s: %w", step.what, err)
			u.report(ctx, err)
			failures = append(failures, err)
		}
	}
	return errors.Join(failures...)
}

// report leaves an event, since Helm deletes this process's pod and its log with it.
func (u *uninstaller) report(ctx context.Context, failure error) {
	u.Logger.Warn("the uninstall is incomplete", "error", failure)
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	now := metav1.Now()
	_, err := u.Kube.CoreV1().Events(u.Namespace).Create(ctx, &corev1.Event{
		ObjectMeta:     metav1.ObjectMeta{Name: fmt.Sprintf("%s-uninstall.%x", u.name, now.UnixNano())},
		InvolvedObject: corev1.ObjectReference{APIVersion: "batch/v1", Kind: "Job", Namespace: u.Namespace, Name: u.name + "-uninstall"},
		Source:         corev1.EventSource{Component: u.name},
		Type:           corev1.EventTypeWarning,
		Reason:         "UninstallIncomplete",
		Message:        fmt.Sprintf("%.1000s", failure),
		FirstTimestamp: now,
		LastTimestamp:  now,
		Count:          1,
	}, metav1.CreateOptions{})
	if err != nil {
		u.Logger.Warn("cannot record the event", "error", err)
	}
}
