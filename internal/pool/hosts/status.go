package hosts

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/clip"
	"github.com/vmpool/vmpool/internal/pool/clusternodes"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/membership"
)

// The reasons of the conditions, besides the ledger's obstacles.
const (
	reasonReady = "HostReady"
	reasonLeft  = "Left"

	reasonNotAsked    = "NotDraining"
	reasonDraining    = "Draining"
	reasonBlocked     = "EvictionBlocked"
	reasonNoRoom      = "WaitingForRoom"
	reasonNeedsForce  = "PodHasNoController"
	reasonUnmovable   = "PodNotMovable"
	reasonHandingOver = "HandingOverSnapshots"
	reasonVolumes     = "HandingOverVolumes"
	reasonUnconfirmed = "DrainUnconfirmed"
	reasonDrained     = "Drained"
)

const causeScaleIn = "the autoscaler is removing the host"

// maxMessage bounds what a host can put into a condition.
const maxMessage = 1024

var accelerators = map[hostv1.Accelerator]string{
	hostv1.Accelerator_ACCELERATOR_KVM:       "kvm",
	hostv1.Accelerator_ACCELERATOR_EMULATION: "emulation",
}

// observation is all that a host's status depends on, besides the VMHost.
type observation struct {
	known    ledger.Host
	standing clusternodes.Standing
	gossip   membership.Member
	blocked  hindrance
	// outdated is how many pods run on another build than the host's.
	outdated int
	// copiesLeft is how many snapshots a draining host has yet to hand over, and copyNeeded says why of one.
	copiesLeft int
	copyNeeded string
}

// statusOf keeps what it has no news of, so a new leader rewrites nothing that has not changed.
func statusOf(host *v1alpha1.VMHost, seen observation, now time.Time) v1alpha1.VMHostStatus {
	status := *host.Status.DeepCopy()
	status.PodBlock = ""
	if seen.known.Block.IsValid() {
		status.PodBlock = seen.known.Block.String()
	}
	if info := seen.known.Info; info != nil {
		status.Labels, status.Architecture, status.Version = info.GetLabels(), info.GetArchitecture(), info.GetVersion()
		status.Accelerator, status.GuestKernel = accelerators[info.GetAccelerator()], info.GetGuestKernel()
		status.Build = info.GetBuild().Text()
		status.CPUModel = info.GetPlatform().GetCpuModel()
	}
	// The autoscaler's wait is not the operator's, so it does not count towards giving up.
	if cause := drainCause(host, seen.standing); cause == "" || cause == causeScaleIn {
		status.DrainingSince = nil
	} else if status.DrainingSince == nil {
		status.DrainingSince = new(metav1.NewTime(now.Truncate(time.Second)))
	}
	if seen.known.Link == ledger.Known {
		status.Snapshots, status.OutdatedPods = int32(seen.known.Snapshots), int32(seen.outdated)
	}
	if capacity := seen.known.Capacity; capacity != nil {
		offered, used := capacity.GetOffered(), capacity.GetUsed()
		status.Offered, status.Used = resourceList(offered), resourceList(used)
		status.Summary.Pods = fmt.Sprintf("%d/%d", used.GetPods(), offered.GetPods())
		status.Summary.CPU = fmt.Sprintf("%g/%g", float64(used.GetMilliCpu())/1000, float64(offered.GetMilliCpu())/1000)
		status.Summary.Memory = fmt.Sprintf("%s/%s", shortBytes(used.GetMemoryBytes()), shortBytes(offered.GetMemoryBytes()))
	}

	for _, condition := range []*metav1.Condition{readyCondition(host, seen), drainedCondition(host, seen), leasedCondition(seen.known.Lease)} {
		if condition != nil {
			condition.ObservedGeneration, condition.LastTransitionTime = host.Generation, metav1.NewTime(now.Truncate(time.Second))
			condition.Message = clip.Text(condition.Message, maxMessage)
			meta.SetStatusCondition(&status.Conditions, *condition)
		}
	}

	states := []string{"NotReady"}
	if meta.IsStatusConditionTrue(status.Conditions, v1alpha1.HostReady) {
		states[0] = "Ready"
	}
	switch {
	case meta.IsStatusConditionTrue(status.Conditions, v1alpha1.HostDrained):
		states = append(states, "Drained")
	case drainCause(host, seen.standing) != "":
		states = append(states, "Draining")
	case seen.known.Cordoned:
		states = append(states, "Cordoned")
	}
	status.Summary.State = strings.Join(states, ",")
	return status
}

// readyCondition is nil in the moments of a new session in which nothing is known either way.
func readyCondition(host *v1alpha1.VMHost, seen observation) *metav1.Condition {
	if seen.known.Obstacle == ledger.NotReserved && drainCause(host, seen.standing) != "" {
		// A drain gives the reservation up on purpose.
		seen.known.Obstacle = ""
	}
	condition := &metav1.Condition{Type: v1alpha1.HostReady, Status: metav1.ConditionFalse, Reason: string(seen.known.Obstacle)}
	switch seen.known.Obstacle {
	case "":
		condition.Status, condition.Reason, condition.Message = metav1.ConditionTrue, reasonReady, "The host can start VMs"
		if seen.known.Info.GetAccelerator() == hostv1.Accelerator_ACCELERATOR_EMULATION {
			condition.Message += ", under emulation, which is no security boundary"
		}
	case ledger.NoContact:
		condition.Message = "The leader cannot reach hostd, whose VMs may well be running: " + seen.known.Detail
		if seen.known.Lease.GivenUp {
			condition.Message = "The leader cannot reach hostd: " + seen.known.Detail
		} else if seen.gossip.State == membership.Left {
			condition.Reason, condition.Message = reasonLeft, "hostd was stopped, which leaves its VMs running"
		}
	case ledger.CannotRunVMs, ledger.NoLease:
		condition.Message = seen.known.Detail
	case ledger.RoutesFailed:
		condition.Message = "The host has not taken the pool's routes: " + seen.known.Detail
	case ledger.NotReserved:
		condition.Message = "What the host sets aside for VMs is not reserved from its node's kubelet: " +
			cmp.Or(seen.standing.Unreserved, "the guard pod is being replaced with one of the right size")
	default:
		return nil
	}
	return condition
}

// leasedCondition is nil while the last word on it stands.
func leasedCondition(lease ledger.Lease) *metav1.Condition {
	if lease.Reason == "" {
		return nil
	}
	condition := &metav1.Condition{Type: v1alpha1.HostLeased, Status: metav1.ConditionFalse, Reason: lease.Reason, Message: lease.Message}
	if lease.Renewed {
		condition.Status = metav1.ConditionTrue
	}
	return condition
}

// drainCause says who wants the host empty. Nothing here writes spec.drain, which is the
// operator's alone, so the end of one cause never undoes another.
func drainCause(host *v1alpha1.VMHost, standing clusternodes.Standing) string {
	switch {
	case host.Spec.Drain:
		return "spec.drain is set"
	case standing.Drain == "" && host.Annotations[api.AnnotationScaleIn] != "":
		return causeScaleIn
	}
	return standing.Drain
}

// drainedCondition is nil when the last word on it stands.
func drainedCondition(host *v1alpha1.VMHost, seen observation) *metav1.Condition {
	unmet := func(reason, format string, args ...any) *metav1.Condition {
		return &metav1.Condition{Type: v1alpha1.HostDrained, Status: metav1.ConditionFalse, Reason: reason, Message: fmt.Sprintf(format, args...)}
	}
	cause, known := drainCause(host, seen.standing), seen.known
	switch {
	case cause == "":
		return unmet(reasonNotAsked, "The host is not being drained")
	case !known.Cordoned:
		// The ledger has yet to hear of the drain, and may be placing a pod here right now.
		return nil
	case known.Placed > 0 && seen.blocked.reason != "":
		return unmet(seen.blocked.reason, "Draining, since %s. Pods left: %d. %s", cause, known.Placed, seen.blocked.message)
	case known.Placed > 0 && known.Link == ledger.Unreachable:
		return unmet(reasonUnconfirmed, "Draining, since %s, but the host does not answer. Pods left: %d. If it is off, set spec.dead", cause, known.Placed)
	case known.Placed > 0:
		return unmet(reasonDraining, "Draining, since %s. Pods left: %d", cause, known.Placed)
	case known.Link == ledger.Known && known.VMs > 0:
		return unmet(reasonDraining, "Draining, since %s. VMs left that have just moved away, or that no pod claims: %d", cause, known.VMs)
	case (known.Link == ledger.Known || known.Lease.Dead) && known.Volumes > 0:
		return unmet(reasonVolumes, "Draining, since %s. Volumes left to hand over: %d, such as %s", cause, known.Volumes, known.VolumeNeeded)
	case (known.Link == ledger.Known || known.Lease.Dead) && seen.copiesLeft > 0:
		return unmet(reasonHandingOver, "Draining, since %s. Snapshots left to hand over: %d, such as %s", cause, seen.copiesLeft, seen.copyNeeded)
	case known.Link == ledger.Known:
		return &metav1.Condition{Type: v1alpha1.HostDrained, Status: metav1.ConditionTrue, Reason: reasonDrained, Message: "The host runs no VM, and no snapshot or volume depends on it"}
	case known.Lease.Dead:
		return &metav1.Condition{Type: v1alpha1.HostDrained, Status: metav1.ConditionTrue, Reason: reasonDrained, Message: "The host is declared dead, and no pod is placed on it"}
	case known.Link == ledger.Awaited || meta.IsStatusConditionTrue(host.Status.Conditions, v1alpha1.HostDrained) && known.Volumes == 0:
		return nil
	}
	return unmet(reasonUnconfirmed, "No pod is placed on the host, but it does not answer to confirm that it runs no VM. If it is off, set spec.dead or delete this VMHost")
}

// urgent reports whether more has changed than figures and wording.
func urgent(before, after *v1alpha1.VMHostStatus) bool {
	sameTurn := func(a, b metav1.Condition) bool {
		return a.Type == b.Type && a.Reason == b.Reason && a.ObservedGeneration == b.ObservedGeneration
	}
	return before.Build != after.Build || before.PodBlock != after.PodBlock || before.Summary.State != after.Summary.State || !before.DrainingSince.Equal(after.DrainingSince) ||
		len(after.PendingDrops) > len(before.PendingDrops) || !slices.EqualFunc(before.Conditions, after.Conditions, sameTurn)
}

func resourceList(amount *podv1.Resources) corev1.ResourceList {
	return corev1.ResourceList{
		corev1.ResourceCPU:              *resource.NewMilliQuantity(amount.GetMilliCpu(), resource.DecimalSI),
		corev1.ResourceMemory:           *resource.NewQuantity(amount.GetMemoryBytes(), resource.BinarySI),
		corev1.ResourceEphemeralStorage: *resource.NewQuantity(amount.GetDiskBytes(), resource.BinarySI),
		corev1.ResourcePods:             *resource.NewQuantity(amount.GetPods(), resource.DecimalSI),
	}
}

func shortBytes(bytes int64) string {
	const mib, gib = 1 << 20, 1 << 30
	if bytes < gib {
		return fmt.Sprintf("%dMi", bytes/mib)
	}
	return strings.TrimSuffix(fmt.Sprintf("%.1f", float64(bytes)/gib), ".0") + "Gi"
}
