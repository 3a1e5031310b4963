package clusternodes

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/podcache"
	"github.com/vmpool/vmpool/scheduler"
)

// annotationLeaving marks a VMHost whose hostd the controller has sent away, so that the next
// leader knows to delete it.
const annotationLeaving = "vmpool.io/leaving"

// Standing is what a cluster node means for the host on it.
type Standing struct {
	// Topology has the node's zone and region labels.
	Topology map[string]string
	Cordoned bool
	// Drain is why the host must be emptied. It is empty when it need not be.
	Drain string
	// Reserved is what the guard pod withholds from the kubelet. Unreserved is why that is nothing.
	Reserved   scheduler.Resources
	Unreserved string
}

// site is one node with the host and the guards on it. Any of them may be nil.
type site struct {
	pool, name      string
	guards          GuardSettings
	node            *corev1.Node
	host            *v1alpha1.VMHost
	guard, tripwire *corev1.Pod
	hasBudget       bool
}

func (s site) labelled(key string) bool { return s.node != nil && s.node.Labels[key] == s.pool }

func (s site) markedLeaving() bool {
	return s.host != nil && s.host.Annotations[annotationLeaving] != ""
}

// leaving is true from when the operator takes the label away until the VMHost is deleted.
func (s site) leaving() bool {
	return !s.labelled(api.LabelHostOf) && (s.labelled(api.LabelHostdOf) || s.markedLeaving())
}

func (s site) standing() Standing {
	if s.node == nil {
		return Standing{Unreserved: fmt.Sprintf("the cluster has no node %s", s.name)}
	}
	standing := Standing{Cordoned: s.node.Spec.Unschedulable}
	switch {
	case s.leaving():
		standing.Drain = "its node has lost the label " + api.LabelHostOf
	case standing.Cordoned && (s.tripwire == nil || s.tripwire.DeletionTimestamp != nil):
		// A cordon alone moves nothing. An eviction shows that `kubectl drain` is at work.
		standing.Drain = "its node is being drained"
	}

	switch {
	case s.guard != nil && s.guard.DeletionTimestamp == nil && s.guard.Status.Phase == corev1.PodRunning:
		standing.Reserved = requestsOf(s.guard)
	case s.guards.Image == "":
		standing.Unreserved = "the controller has no --guard-image"
	case s.guard == nil || s.guard.DeletionTimestamp != nil:
		standing.Unreserved = "it has no guard pod"
	default:
		standing.Unreserved = fmt.Sprintf("the guard pod %s/%s is not running%s", s.guard.Namespace, s.guard.Name, whyNotRunning(s.guard))
	}
	return standing
}

func whyNotRunning(pod *corev1.Pod) string {
	for _, condition := range pod.Status.Conditions {
		if condition.Type == corev1.PodScheduled && condition.Status == corev1.ConditionFalse {
			return ": " + condition.Message
		}
	}
	for _, container := range pod.Status.ContainerStatuses {
		if waiting := container.State.Waiting; waiting != nil && waiting.Message != "" {
			return ": " + waiting.Message
		}
	}
	return ""
}

type action string

const (
	admitHostd     action = "admitHostd"
	dismissHostd   action = "dismissHostd"
	markLeaving    action = "markLeaving"
	unmarkLeaving  action = "unmarkLeaving"
	deleteHost     action = "deleteHost"
	createBudget   action = "createBudget"
	deleteBudget   action = "deleteBudget"
	createGuard    action = "createGuard"
	deleteGuard    action = "deleteGuard"
	upgradeGuard   action = "upgradeGuard"
	createTripwire action = "createTripwire"
	deleteTripwire action = "deleteTripwire"
	// upgradeTripwire and upgradeGuard change the image in place, which keeps the pod.
	upgradeTripwire action = "upgradeTripwire"
)

// plan lists what to do next, in order. Each action changes what is watched, which brings the next.
func (s site) plan(known ledger.Host) []action {
	return append(s.planMembership(known), s.planGuards(known)...)
}

// drained needs both words: the condition for those who wait on it, and the ledger, since the
// condition may be left from an earlier drain.
func (s site) drained(known ledger.Host) bool {
	// The last reports of a host that has died stay in the ledger.
	empty := known.VMs == 0 || known.Lease.Dead && known.Link == ledger.Unreachable
	return (s.host.Spec.Drain || s.standing().Drain != "") && known.Cordoned && known.Placed == 0 && empty &&
		meta.IsStatusConditionTrue(s.host.Status.Conditions, v1alpha1.HostDrained)
}

func (s site) planMembership(known ledger.Host) []action {
	switch {
	case s.node == nil:
		// The machine has left the cluster, as after an autoscaler's drain. A host that has never
		// answered is only starting, and is left to say that it names no node.
		if s.host != nil && len(s.host.Status.Offered) > 0 && known.Link == ledger.Unreachable && known.Placed == 0 {
			return []action{deleteHost}
		}
	case s.labelled(api.LabelHostOf):
		// A pool's own Node is no machine. Another pool's hostd has to leave first.
		if s.node.Labels[api.LabelHostdOf] == "" && s.node.Labels[api.LabelPool] == "" {
			return []action{admitHostd}
		}
		if s.markedLeaving() {
			return []action{unmarkLeaving}
		}
	case s.labelled(api.LabelHostdOf):
		if s.host == nil {
			return []action{dismissHostd}
		}
		if s.drained(known) && !s.markedLeaving() {
			return []action{markLeaving}
		}
		if s.drained(known) {
			return []action{dismissHostd}
		}
	case s.markedLeaving() && known.Link == ledger.Unreachable && s.drained(known):
		// Only now that hostd has stopped, since one that starts would join again.
		return []action{deleteHost}
	}
	return nil
}

func (s site) planGuards(known ledger.Host) (actions []action) {
	add := func(when bool, next action) {
		if when {
			actions = append(actions, next)
		}
	}
	if s.host == nil || s.node == nil {
		add(present(s.guard), deleteGuard)
		add(present(s.tripwire), deleteTripwire)
		add(s.hasBudget, deleteBudget)
		return actions
	}
	if s.guards.Image == "" {
		return nil
	}

	// On a cordoned node its absence is the signal, so it is left as it is.
	if !s.node.Spec.Unschedulable {
		add(s.tripwire == nil, createTripwire)
		add(s.spent(s.tripwire), deleteTripwire)
		add(s.outdated(s.tripwire), upgradeTripwire)
	}

	switch {
	case s.drained(known):
		// This lets `kubectl drain` return, and gives the memory back to the kubelet.
		add(present(s.guard), deleteGuard)
		add(s.hasBudget, deleteBudget)
	case known.Info != nil:
		// A running guard stays while there are VMs, since one of another size might not fit.
		replaceable := known.Placed == 0 && known.VMs == 0 || s.standing().Reserved == scheduler.Resources{}
		resized := present(s.guard) && requestsOf(s.guard) != setAside(known) && replaceable
		add(!s.hasBudget, createBudget)
		add(s.guard == nil, createGuard)
		// During a drain the guard's going would be taken for the drain's end.
		add(s.spent(s.guard) || resized && s.standing().Drain == "", deleteGuard)
		add(s.outdated(s.guard) && !resized, upgradeGuard)
	}
	return actions
}

func present(pod *corev1.Pod) bool { return pod != nil && pod.DeletionTimestamp == nil }

// spent reports whether a pod has ended, or belongs to an earlier host of this name.
func (s site) spent(pod *corev1.Pod) bool {
	return present(pod) && (podcache.Ended(pod) || !metav1.IsControlledBy(pod, s.host))
}

func (s site) outdated(pod *corev1.Pod) bool {
	// By the annotation, since an admission webhook may have rewritten the image itself.
	return present(pod) && !s.spent(pod) && pod.Annotations[annotationImage] != s.guards.Image
}

func setAside(known ledger.Host) scheduler.Resources {
	amount := known.Info.GetSetAside()
	return scheduler.Resources{MilliCPU: amount.GetMilliCpu(), MemoryBytes: amount.GetMemoryBytes()}
}

func requestsOf(pod *corev1.Pod) scheduler.Resources {
	for _, container := range pod.Spec.Containers {
		if requests := container.Resources.Requests; container.Name == containerName {
			return scheduler.Resources{MilliCPU: requests.Cpu().MilliValue(), MemoryBytes: requests.Memory().Value()}
		}
	}
	return scheduler.Resources{}
}
