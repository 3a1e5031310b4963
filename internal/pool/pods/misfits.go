package pods

import (
	"errors"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/kubelet/podstatus"
	"github.com/vmpool/vmpool/scheduler"
)

// computeStatus gives a pod that no host can take each host's reason, and takes those from any other.
func (p *pass) computeStatus(seen podstatus.Observation) corev1.PodStatus {
	if seen.Reason == reasonNoHost {
		if need, misfit := p.waitlist.misfit(p.pod.UID); misfit != nil {
			seen.Conditions = append(seen.Conditions, placement.NewMisfits(need, misfit.Reasons).Condition())
		}
	}
	status := podstatus.Compute(p.pod, seen, p.now)
	if seen.Reason != reasonNoHost {
		status.Conditions = slices.DeleteFunc(status.Conditions, func(c corev1.PodCondition) bool { return c.Type == api.ConditionHostFits })
	}
	return status
}

// misfit returns what a listed pod needs, and why no host takes it.
func (w *waitlist) misfit(uid types.UID) (scheduler.Resources, *scheduler.Unschedulable) {
	w.mu.Lock()
	defer w.mu.Unlock()
	listed := w.waiters[uid]
	if listed == nil {
		return scheduler.Resources{}, nil
	}
	misfit, _ := errors.AsType[*scheduler.Unschedulable](listed.line.reason)
	return listed.Request.Resources, misfit
}

// sameReason also tells hosts that have swapped their reasons, which leaves the message as it was.
func sameReason(a, b error) bool {
	first, aIsMisfit := errors.AsType[*scheduler.Unschedulable](a)
	second, bIsMisfit := errors.AsType[*scheduler.Unschedulable](b)
	if aIsMisfit && bIsMisfit {
		return maps.Equal(first.Reasons, second.Reasons)
	}
	return a.Error() == b.Error()
}
