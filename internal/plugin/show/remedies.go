package show

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/api"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/plugin/cluster"
	"github.com/vmpool/vmpool/internal/plugin/output"
	"github.com/vmpool/vmpool/kubelet/podspec"
	"github.com/vmpool/vmpool/scheduler"
)

// misfit is a pod and a host that does not take it. host is nil if it cannot be read.
type misfit struct {
	pod   *corev1.Pod
	needs Needs
	name  string
	host  *v1alpha1.VMHost
}

// explain returns words that follow the host's name, and what would end that reason.
func (m misfit) explain(reason scheduler.Reason) (why, remedy string) {
	const samePlatform = "Only a host like the one that saved the pod can run it: add one, or make room on one."
	switch reason {
	case scheduler.NotReady:
		if why = "is not ready"; m.host != nil && !cluster.Ready(m.host) {
			why += ": " + cluster.HostCondition(m.host, v1alpha1.HostReady).Message
		}
		return why, "Mend it: " + output.Command("kubectl", "describe", "vmhost", m.name)
	case scheduler.Cordoned:
		return "is cordoned or being drained", "Open it: " + output.Plugin("uncordon", m.name)
	case scheduler.SelectorMismatch:
		return fmt.Sprintf("does not match the pod's host selector %q", m.pod.Annotations[api.AnnotationHostSelector]),
			fmt.Sprintf("Label the host with `%s`, or drop the selector: %s", output.Command("kubectl", "label", "vmhost", m.name, "KEY=VALUE"),
				output.Command("kubectl", "annotate", "pod", m.pod.Name, "-n", m.pod.Namespace, api.AnnotationHostSelector+"-"))
	case scheduler.WrongArchitecture:
		return "has another architecture than the pod needs", "Add a host of the pod's architecture."
	case scheduler.WrongAccelerator:
		return "differs from the pod's snapshot in whether it uses KVM", samePlatform
	case scheduler.WrongCPU:
		return "has another CPU model than the pod's snapshot", samePlatform
	case scheduler.WrongCounterRate:
		return "has a time stamp counter of another rate than the pod's snapshot", samePlatform
	case scheduler.NoTopologyLabel:
		return "lacks a label that the pod's rules use as a topology key", "Label it: " + output.Command("kubectl", "label", "vmhost", m.name, "KEY=VALUE")
	case scheduler.AffinityUnmet:
		return "is not near a pod that this one's affinity requires", "Start such a pod there, or make the affinity a preference."
	case scheduler.AntiAffinity:
		return "is near a pod that anti-affinity keeps this one from", "Move that pod away, or make the anti-affinity a preference."
	case scheduler.Skewed:
		return "has too many such pods for their topology spread", "Make room in the emptier domains, or raise maxSkew."
	case scheduler.KeptForAnother:
		return "keeps its free room for a pod that has waited longer", "Wait until that pod has started, or give this one a higher priority."
	case scheduler.Refused:
		return "has just refused the pod", "It is asked again soon. The cause is in: " + eventsOf(m.pod)
	case scheduler.TooManyPods:
		return "runs as many pods as it may", "End or hibernate one of them, or raise hostd's max-pods."
	case scheduler.NoMemory:
		return m.lacks("memory", output.Bytes, m.needs.MemoryBytes, func(r scheduler.Resources) int64 { return r.MemoryBytes })
	case scheduler.NoCPU:
		return m.lacks("CPU", output.Cores, m.needs.MilliCPU, func(r scheduler.Resources) int64 { return r.MilliCPU })
	case scheduler.NoDisk:
		return m.lacks("disk", output.Bytes, m.needs.DiskBytes, func(r scheduler.Resources) int64 { return r.DiskBytes })
	}
	return "has the reason " + string(reason), "A newer plugin can explain it."
}

func (m misfit) lacks(resource string, unit func(int64) string, need int64, part func(scheduler.Resources) int64) (why, remedy string) {
	why, remedy = "has too little free "+resource, "End or hibernate pods there, or lower this one's limits."
	if m.host == nil {
		return why, remedy
	}
	offered := cluster.Amounts(m.host.Status.Offered)
	free := offered.Sub(cluster.Amounts(m.host.Status.Used))
	switch {
	case need > part(offered):
		why, remedy = fmt.Sprintf("is too small: all its %s is %s", resource, unit(part(offered))), "Raise what it offers"
	case need > part(free):
		why = fmt.Sprintf("%s: %s of %s", why, unit(max(part(free), 0)), unit(part(offered)))
		remedy = fmt.Sprintf("Free %s more there", unit(need-part(free)))
	default:
		// The leader also counts the pods that are on their way there.
		return why, remedy
	}
	if limits := podspec.Largest(&podv1.Resources{MilliCpu: free.MilliCPU, MemoryBytes: free.MemoryBytes, DiskBytes: free.DiskBytes, Pods: free.Pods}); sizedByLimits(m.pod) && limits != nil {
		remedy += ", or keep the pod's limits within " + describeLimits(limits)
	}
	return why, remedy + "."
}

// sizedByLimits reports whether podspec.Largest holds for a pod. A snapshot fixes a size, a full VM has
// another overhead, and claims take disk that no limit covers.
func sizedByLimits(pod *corev1.Pod) bool {
	restored := pod.Status.Phase == corev1.PodRunning || pod.Annotations[api.AnnotationRestoreFrom] != ""
	return !restored && podspec.DiskBoot(pod) == nil && len(podspec.Claims(pod)) == 0
}

func eventsOf(pod *corev1.Pod) string {
	return output.Command("kubectl", "events", "--for", "pod/"+pod.Name, "-n", pod.Namespace)
}

// adviceOnStart is for a pod that has a host and is not Ready, where its status may not say why.
func adviceOnStart(pod *corev1.Pod, state cluster.State) string {
	switch {
	case state != cluster.NotReady && len(podspec.Claims(pod)) > 0:
		return "If it waits for a volume to be detached or copied, its events say so: " + eventsOf(pod)
	case state == cluster.NotReady && podspec.DiskBoot(pod) != nil:
		return "Its serial console shows how far it has booted: " + output.Command("kubectl", "logs", pod.Name, "-n", pod.Namespace)
	}
	return ""
}

// adviceOnHold is for a pod that more room would not help.
func adviceOnHold(pod *corev1.Pod) string {
	switch cluster.PodCondition(pod, api.ConditionPlaced).Reason {
	case "":
		return "See whether the pool has one: " + output.Plugin("status")
	case podspec.ReasonUnsupported, "RejectedByHost", "SnapshotMismatch", "InvalidAnnotation":
		return "No host would help. Change what the message names, and create the pod again."
	case "AddressRangeFull":
		return "End some pods. Hibernated ones keep their addresses."
	case "WaitingForSnapshot":
		return "It starts once its snapshot is ready on a host that answers."
	case "SnapshotLost":
		return "Bring back a host that held the snapshot, with its disk, or delete the pod."
	case "WaitingForClaim":
		return "It starts once its claim is bound. The claim's events say more: " + output.Command("kubectl", "describe", "pvc", "-n", pod.Namespace)
	case "VolumeInUse":
		return "A volume serves one pod at a time, running or hibernated. End the pod that has it, or give this one another claim."
	case "VolumeUnavailable", "VolumeLost":
		return "No other host would help. The volume's annotations say where its data is: " +
			output.Command("kubectl", "describe", "pv", "-l", api.LabelPool+"="+cluster.PoolOf(pod))
	}
	return "Its events say more: " + eventsOf(pod)
}
