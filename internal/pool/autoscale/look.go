package autoscale

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/internal/pool/podcache"
	"github.com/vmpool/vmpool/kubelet/podspec"
	"github.com/vmpool/vmpool/scheduler"
)

// lookAtHosts reports false while the ledger lacks one of the hosts.
func (c *Controller) lookAtHosts(objects []*v1alpha1.VMHost) ([]sighting, bool) {
	candidates := map[string]scheduler.Host{}
	for _, candidate := range c.Ledger.Candidates() {
		candidates[candidate.Name] = candidate
	}
	var hosts []sighting
	for _, object := range objects {
		candidate, entered := candidates[object.Name]
		if !entered {
			return nil, false
		}
		known, standing := c.Ledger.Host(object.Name), c.Nodes.Standing(object)
		h := sighting{
			object: object, Host: candidate, unreachable: known.Link == ledger.Unreachable, snapshots: known.Snapshots + known.Volumes,
			held:     object.Spec.Unschedulable || object.Spec.Drain || standing.Cordoned || standing.Drain != "",
			draining: known.Draining, empty: known.Link == ledger.Known && known.Placed == 0 && known.VMs == 0,
		}
		h.busy, h.givenUp, h.dead = h.Kept.For != nil, known.Lease.GivenUp, known.Lease.Dead
		// A dead host confirms nothing.
		h.empty = h.empty || h.dead && known.Placed == 0
		// The condition Drained says this too, but may be a moment behind.
		h.empty = h.empty && known.Volumes == 0
		h.Offered = scheduler.ResourcesOf(known.Capacity.GetOffered())
		// A node's reservation ends with its drain, and comes back if that is called off.
		h.Ready = h.Ready || known.Obstacle == ledger.NotReserved && known.Draining
		for _, uid := range c.Ledger.PodsOn(object.Name) {
			c.lookAtPod(&h, uid)
		}
		hosts = append(hosts, h)
	}
	return hosts, true
}

func (c *Controller) lookAtPod(h *sighting, uid types.UID) {
	pod := c.Pods.ByUID(uid)
	if pod == nil || podcache.Ended(pod) || pod.DeletionTimestamp != nil {
		return
	}
	request, err := c.Request(pod)
	// A pod that is being moved has its room on the target already.
	if move, _ := placement.MoveOf(pod); err != nil || move.UnderWay() {
		h.busy = true
		return
	}
	known := c.Ledger.Pod(uid, h.Name)
	request.Platform = known.Platform
	if charge := known.Reports[h.Name].GetCharge(); charge != nil {
		request.Resources = scheduler.ResourcesOf(charge)
	}
	h.tenants = append(h.tenants, tenant{pod, request})
}

// lookAtWaiting comes after lookAtHosts, so a pod that is placed in between is missed, never counted twice.
func (c *Controller) lookAtWaiting() []tenant {
	var waiting []tenant
	for _, waiter := range c.Waiting() {
		if pod := c.Pods.ByUID(waiter.UID); pod != nil && !c.MakingGap(waiter.UID) {
			// A pod that fails on every host would fit only a new one, again and again.
			waiter.Request.Exclude = nil
			waiting = append(waiting, tenant{pod, waiter.Request})
		}
	}
	for _, object := range c.unbound.GetStore().List() {
		pod := object.(*corev1.Pod)
		if !lacksRoomOnNode(pod, c.Pool) || c.Pods.ByUID(pod.UID) != nil {
			continue
		}
		if request, err := c.Request(pod); err == nil && podspec.Check(pod) == nil {
			waiting = append(waiting, tenant{pod, request})
		}
	}
	return waiting
}

// lacksRoomOnNode reports whether a pod asks for the pool, and kube-scheduler has found its Node too full.
// That tells of no one node, but it checks for room only on those that the pod selects and tolerates.
func lacksRoomOnNode(pod *corev1.Pod, pool string) bool {
	return pod.DeletionTimestamp == nil && asksFor(&pod.Spec, pool) && slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodScheduled && c.Reason == corev1.PodReasonUnschedulable &&
			slices.ContainsFunc(lacks, func(lack string) bool { return strings.Contains(c.Message, lack) })
	})
}

// lacks are kube-scheduler's words for what another host would bring.
var lacks = []string{"Insufficient cpu", "Insufficient memory", "Insufficient ephemeral-storage", "Too many pods"}

func asksFor(spec *corev1.PodSpec, pool string) bool {
	if selected, selects := spec.NodeSelector[api.LabelPool]; selects {
		return selected == pool
	}
	if spec.Affinity == nil || spec.Affinity.NodeAffinity == nil || spec.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution == nil {
		return false
	}
	return slices.ContainsFunc(spec.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms, func(term corev1.NodeSelectorTerm) bool {
		return slices.ContainsFunc(term.MatchExpressions, func(r corev1.NodeSelectorRequirement) bool {
			return r.Key == api.LabelPool && (r.Operator == corev1.NodeSelectorOpExists || r.Operator == corev1.NodeSelectorOpIn && slices.Contains(r.Values, pool))
		})
	})
}
