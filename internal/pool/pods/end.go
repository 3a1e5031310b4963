package pods

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/kubelet/podstatus"
)

// Why the pool has failed a pod.
const (
	reasonVMLost      = "VMLost"
	reasonHostRemoved = "HostRemoved"
	reasonHostLost    = "HostLost"
	reasonHostDead    = "HostDead"
)

// finish writes the outcome of a pod whose VM is gone.
func (p *pass) finish(ctx context.Context) error {
	outcome := p.report.GetStatus()
	if !ended(outcome) {
		outcome = podstatus.Ended(reasonVMLost, "The VM has ended without saying how")
		outcome.Containers = p.report.GetStatus().GetContainers()
	}
	return p.write(ctx, p.status(podstatus.Observation{Status: outcome, HostIP: p.hostIP}))
}

// endWithoutVM fails a pod, once its host has promised that no late order will start it.
func (p *pass) endWithoutVM(ctx context.Context, outcome *podv1.Status, conditions ...corev1.PodCondition) error {
	if p.placed.Placed() {
		if err := p.remove(); err != nil {
			return err
		}
	} else if recorded, _ := placement.Of(p.pod); recorded.Placed() {
		conditions = append(conditions, placement.Unplaced(p.placed.Generation, reasonEnded, "The pod ended before a host took it"))
	} else if hasRun(p.pod) && !p.sleep.Stage.Saved() {
		if gone, err := p.removeEverywhere(); !gone {
			return err
		}
	}
	return p.fail(ctx, outcome, conditions...)
}

func (p *pass) fail(ctx context.Context, outcome *podv1.Status, conditions ...corev1.PodCondition) error {
	if err := p.write(ctx, p.status(podstatus.Observation{Status: outcome, Conditions: conditions})); err != nil {
		return err
	}
	if outcome.GetReason() != "" {
		p.metrics.failed.WithLabelValues(outcome.GetReason()).Inc()
		p.Recorder.Event(p.pod, corev1.EventTypeWarning, outcome.GetReason(), outcome.GetMessage())
	}
	return nil
}

func (p *pass) failLost(ctx context.Context, why string) error {
	outcome := podstatus.Ended(reasonVMLost, "The pod's VM is lost: "+why)
	return p.endWithoutVM(ctx, outcome, disruption(outcome))
}

// confirmRemoved asks the API server, since the last leader may have placed the pod on a host that
// our cache has yet to show.
func (p *pass) confirmRemoved(ctx context.Context, name string) error {
	host, err := p.Hosts.Get(ctx, name, metav1.GetOptions{})
	if err == nil && host.Spec.Pool == p.Pool {
		return fmt.Errorf("host %s is not in the cache yet", host.Name)
	} else if err != nil && !apierrors.IsNotFound(err) {
		return err
	}
	return nil
}

// disruption tells a Job's failure policy that the pod was not at fault.
func disruption(outcome *podv1.Status) corev1.PodCondition {
	return corev1.PodCondition{Type: corev1.DisruptionTarget, Status: corev1.ConditionTrue, Reason: outcome.GetReason(), Message: outcome.GetMessage()}
}

func (p *pass) remove() error {
	return p.Orders.RemovePod(p.placed.Host, p.pod.UID, p.placed.Generation)
}

// retire leaves the pod's logs on its host until the object is gone.
func (p *pass) retire(ctx context.Context) error {
	p.waitlist.remove(p.pod.UID)
	p.Ledger.Release(p.pod.UID)
	p.resolver.Forget(p.pod.UID)
	// With no grace period left, only finalizers keep the object.
	if p.pod.DeletionTimestamp == nil || ptr.Deref(p.pod.DeletionGracePeriodSeconds, 0) == 0 {
		return nil
	}
	err := p.Client.CoreV1().Pods(p.pod.Namespace).Delete(ctx, p.pod.Name, metav1.DeleteOptions{
		GracePeriodSeconds: new(int64(0)),
		Preconditions:      metav1.NewUIDPreconditions(string(p.pod.UID)),
	})
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}
