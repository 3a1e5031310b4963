// Package api holds the names that vmpool uses in Kubernetes objects. Its subpackages hold the
// custom resources and the protobuf messages.
package api

// DefaultPool is the name of a pool that was given none.
const DefaultPool = "default"

// Labels.
const (
	// LabelPool names the pool on its Node and VMHosts. On a namespace it sends every pod there.
	LabelPool = "vmpool.io/pool"
	// LabelHostOf, set by an operator, makes a cluster node a host of the named pool.
	LabelHostOf = "vmpool.io/host-of"
	// LabelHostdOf is the controller's copy of LabelHostOf, which hostd's DaemonSet selects.
	// It stays until the host is drained.
	LabelHostdOf = "vmpool.io/hostd-of"
	// LabelGuardOf names the pool on the pods and disruption budgets that guard its cluster nodes.
	LabelGuardOf = "vmpool.io/guard-of"
)

// The taint of a pool's Node. Its effect is NoSchedule.
const (
	TaintKey   = "virtual-kubelet.io/provider"
	TaintValue = "vmpool"
)

// Pod annotations.
const (
	// AnnotationHost is the host that runs or ran the pod. The pool writes it and never reads it.
	AnnotationHost = "vmpool.io/host"
	// AnnotationBuild is the QEMU, kernel and agent that the pod runs or sleeps on, in the words of a
	// VMHost's status.build. The pool writes it and never reads it.
	AnnotationBuild = "vmpool.io/build"
	// AnnotationHostSelector is a label selector that the pod's host must match.
	AnnotationHostSelector = "vmpool.io/host-selector"
	// AnnotationHostRules holds the required pod affinity and topology spread that the webhook has
	// moved out of the pod's spec, since they are about hosts and kube-scheduler sees only the Node.
	AnnotationHostRules = "vmpool.io/host-rules"
	// AnnotationHibernate, when "true", saves the pod and frees its VM. "false", or none, wakes it.
	AnnotationHibernate = "vmpool.io/hibernate"
	// AnnotationRestoreFrom names the VMSnapshot that a new pod starts from.
	AnnotationRestoreFrom = "vmpool.io/restore-from"
	// AnnotationSnapshotOnDelete names the VMSnapshot to make of the pod before it is removed.
	AnnotationSnapshotOnDelete = "vmpool.io/snapshot-on-delete"
)

// Annotations of a pod that is a full VM.
const (
	// AnnotationBoot, when "disk", boots the pod's image as a machine. The default is "containers".
	AnnotationBoot = "vmpool.io/boot"
	// AnnotationFirmware is "bios", the default, or "uefi".
	AnnotationFirmware = "vmpool.io/firmware"
	// AnnotationOSProfile picks the devices and the clock: "linux", the default, or "windows".
	AnnotationOSProfile = "vmpool.io/os-profile"
	// AnnotationSSHUser names the image's default user, for an exec to log in as instead of root.
	AnnotationSSHUser = "vmpool.io/ssh-user"
)

// CloudInitVolume names the volume whose files a full VM gets as its NoCloud data.
const CloudInitVolume = "cloud-init"

// AnnotationScaleIn marks a VMHost that the autoscaler is removing, and drains it without evicting.
const AnnotationScaleIn = "vmpool.io/scale-in"

// FinalizerSnapshot keeps a pod with AnnotationSnapshotOnDelete until it is saved, also when it is
// deleted without a grace period.
const FinalizerSnapshot = "vmpool.io/snapshot-on-delete"

// ConditionPlaced is the pod condition that records the pod's host and placement generation, or
// why it has none.
const ConditionPlaced = "vmpool.io/Placed"

// ConditionHibernated is the pod condition that is true while the pod exists only as a snapshot.
const ConditionHibernated = "vmpool.io/Hibernated"

// ConditionMoving is the pod condition that is true while the pod is being moved to another host.
const ConditionMoving = "vmpool.io/Moving"

// NodeName returns the name of a pool's Node, which is also that of its RuntimeClass and StorageClass.
func NodeName(pool string) string { return "vmpool-" + pool }

// Annotations that a pool writes on its Node, for the other pools to read.
const (
	AnnotationPodRange   = "vmpool.io/pod-range"
	AnnotationOverlayVNI = "vmpool.io/overlay-vni"
)

// AnnotationLargestPod, on a pool's Node, gives the limits of the largest pod that a host has room for.
const AnnotationLargestPod = "vmpool.io/largest-pod"

// LabelGateway returns the label that the controller puts on each node that routes a pool's range.
func LabelGateway(pool string) string { return "gateway.vmpool.io/" + pool }
