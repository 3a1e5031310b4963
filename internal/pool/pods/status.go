package pods

import (
	"context"
	"errors"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vmpool/vmpool/api"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/kubelet/podstatus"
)

// observed is what the host says of a pod that has a VM.
func (p *pass) observed(conditions ...corev1.PodCondition) podstatus.Observation {
	state := p.report.GetVmState()
	seen := podstatus.Observation{
		VMRunning:   state == hostv1.VMState_VM_STATE_RUNNING,
		Unreachable: state == hostv1.VMState_VM_STATE_DOWN || p.report == nil,
		HostIP:      p.hostIP,
		Conditions:  conditions,
	}
	// An ended pod's address and room are free in everyone's eyes, so the VM must be gone first.
	if !ended(p.report.GetStatus()) {
		seen.Status = p.report.GetStatus()
	}
	return seen
}

func (p *pass) status(seen podstatus.Observation) corev1.PodStatus {
	seen.Asleep = p.sleep.Manifest != ""
	seen.Unreachable = seen.Unreachable || p.placed.Placed() && p.lease.Silent
	if condition, due := p.moveCondition(); due {
		seen.Conditions = append([]corev1.PodCondition{condition}, seen.Conditions...)
	}
	if p.notSaved != "" {
		seen.Reason, seen.Message = reasonNotSaved, p.notSaved
	}
	if ended(seen.Status) {
		if placement.HibernatedConditionOf(p.pod) != nil {
			seen.Conditions = append(seen.Conditions, placement.NotHibernated(placement.ReasonNotRunning, "The pod has ended"))
		}
	} else if condition, due := p.sleepCondition(); due {
		// One that the caller gives comes later, and so wins.
		seen.Conditions = append([]corev1.PodCondition{condition}, seen.Conditions...)
	}
	status := p.computeStatus(seen)
	if !p.placed.Placed() {
		// Those of a withdrawn placement may soon be another pod's, but a sleeping pod keeps its own.
		if !p.sleep.Stage.Saved() {
			status.PodIP, status.PodIPs = "", nil
		}
		status.HostIP, status.HostIPs = seen.HostIP, nil
		if seen.HostIP != "" {
			status.HostIPs = []corev1.HostIP{{IP: seen.HostIP}}
		}
	}
	return status
}

// write patches the fields that differ, if any do. It fails with a conflict if the pod has changed
// since it was read, so neither a stale cache nor a deposed leader can undo anything.
func (p *pass) write(ctx context.Context, status corev1.PodStatus) error {
	options := podstatus.PatchOptions{MatchResourceVersion: true}
	if p.placed.Placed() || p.pod.Annotations[api.AnnotationHost] != "" && !p.sleep.Stage.Saved() {
		options.Annotations = map[string]string{api.AnnotationHost: p.placed.Host}
	}
	if build := p.build().Text(); build != "" {
		if options.Annotations == nil {
			options.Annotations = map[string]string{}
		}
		options.Annotations[api.AnnotationBuild] = build
	}
	writing := p.memo.trace.Step("write status")
	written, err := p.patchStatus(ctx, p.pod, status, options)
	if err == nil && written == nil {
		// Nothing was sent, so the step is left out of the trace.
		return nil
	}
	writing.End(err)
	switch {
	case err == nil:
		p.metrics.statusWrites.WithLabelValues("ok").Inc()
	case apierrors.IsConflict(err) || apierrors.IsNotFound(err):
		p.metrics.statusWrites.WithLabelValues("conflict").Inc()
		return err
	default:
		p.metrics.statusWrites.WithLabelValues("error").Inc()
		return err
	}
	written.ManagedFields = nil
	p.pod, p.memo.written = written, written
	// The next step need not wait for the watch.
	p.queue.Add(written.UID)
	return nil
}

// statusPatcher returns the pod as it was written, or nil if it had that status already.
type statusPatcher func(context.Context, *corev1.Pod, corev1.PodStatus, podstatus.PatchOptions) (*corev1.Pod, error)

func (c Config) sendStatus(ctx context.Context, pod *corev1.Pod, status corev1.PodStatus, options podstatus.PatchOptions) (*corev1.Pod, error) {
	patch, err := podstatus.Patch(pod, status, options)
	if err != nil || patch == nil {
		return nil, err
	}
	return c.Client.CoreV1().Pods(pod.Namespace).Patch(ctx, pod.Name, types.StrategicMergePatchType, patch, metav1.PatchOptions{}, "status")
}

// build is what the pod runs or sleeps on. It is nil while no host says.
func (p *pass) build() *snapshotv1.Build {
	if p.sleep.Stage.Saved() {
		return p.copies.Origin.GetBuild()
	}
	return p.report.GetBuild()
}

// confirmCurrent is for an order that no write goes before, and that a stale record must not cause.
func (p *pass) confirmCurrent(ctx context.Context) error {
	live, err := p.Client.CoreV1().Pods(p.pod.Namespace).Get(ctx, p.pod.Name, metav1.GetOptions{})
	if err == nil && live.ResourceVersion != p.pod.ResourceVersion {
		return apierrors.NewConflict(corev1.Resource("pods"), p.pod.Name, errors.New("the cache is behind"))
	}
	return err
}

func isReady(status *corev1.PodStatus) bool {
	return slices.ContainsFunc(status.Conditions, func(condition corev1.PodCondition) bool {
		return condition.Type == corev1.PodReady && condition.Status == corev1.ConditionTrue
	})
}
