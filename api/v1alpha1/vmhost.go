package v1alpha1

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Conditions of a VMHost.
const (
	// HostReady is true while the leader is in touch with the host and it can start VMs.
	HostReady = "Ready"
	// HostDrained is true once a host that was asked to drain runs no VM, and other hosts hold
	// its snapshots.
	HostDrained = "Drained"
	// HostLeased is true while the host's lease is being renewed. Its reason says by whom, or how far
	// the pool has gone in giving the host up.
	HostLeased = "Leased"
)

// VMHost is one machine of a pool. It is made when the host joins; deleting it removes the host
// from the pool and ends the use of its certificate.
//
// +kubebuilder:object:root=true
// +kubebuilder:resource:scope=Cluster,shortName=vmh
// +kubebuilder:subresource:status
// +kubebuilder:printcolumn:name="Pool",type=string,JSONPath=`.spec.pool`
// +kubebuilder:printcolumn:name="Status",type=string,JSONPath=`.status.summary.state`
// +kubebuilder:printcolumn:name="Lease",type=string,JSONPath=`.status.conditions[?(@.type=="Leased")].reason`
// +kubebuilder:printcolumn:name="Pods",type=string,JSONPath=`.status.summary.pods`
// +kubebuilder:printcolumn:name="CPU",type=string,JSONPath=`.status.summary.cpu`
// +kubebuilder:printcolumn:name="Memory",type=string,JSONPath=`.status.summary.memory`
// +kubebuilder:printcolumn:name="Accelerator",type=string,JSONPath=`.status.accelerator`
// +kubebuilder:printcolumn:name="Age",type=date,JSONPath=`.metadata.creationTimestamp`
// +kubebuilder:printcolumn:name="Address",type=string,priority=1,JSONPath=`.spec.enrolment.address`
// +kubebuilder:printcolumn:name="Block",type=string,priority=1,JSONPath=`.status.podBlock`
// +kubebuilder:printcolumn:name="Snapshots",type=integer,priority=1,JSONPath=`.status.snapshots`
// +kubebuilder:printcolumn:name="Guest-Kernel",type=string,priority=1,JSONPath=`.status.guestKernel`
// +kubebuilder:printcolumn:name="Version",type=string,priority=1,JSONPath=`.status.version`
// +kubebuilder:printcolumn:name="Outdated",type=integer,priority=1,JSONPath=`.status.outdatedPods`
type VMHost struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	Spec   VMHostSpec   `json:"spec"`
	Status VMHostStatus `json:"status,omitempty"`
}

// VMHostSpec is who a host is and what an operator wants of it.
type VMHostSpec struct {
	// Pool is the pool that the host joined.
	// +kubebuilder:validation:XValidation:rule="self == oldSelf",message="a host cannot change its pool: remove it, then join it to the other"
	Pool string `json:"pool"`
	// Unschedulable stops new pods from being placed on the host.
	Unschedulable bool `json:"unschedulable,omitempty"`
	// Drain also empties the host, by moving its pods while they run.
	Drain bool `json:"drain,omitempty"`
	// ForceDrain has a drain evict each pod that cannot be moved now, also one that has no
	// controller. Disruption budgets still hold. It starts no drain.
	ForceDrain bool `json:"forceDrain,omitempty"`
	// Dead is the operator's word that the machine is off. Its pods are failed without waiting for
	// its lease, so a wrong word can run a pod beside its replacement.
	Dead bool `json:"dead,omitempty"`
	// Moves asks for single pods, by their UIDs, to be moved off the host. Whoever adds an entry
	// removes it, which calls the move off if it is not yet committed.
	// +kubebuilder:validation:MaxProperties=1000
	Moves map[string]MoveRequest `json:"moves,omitempty"`
	// Enrolment is written by the controller when the host joins or renews its certificate.
	Enrolment Enrolment `json:"enrolment"`
}

// Enrolment is a host's identity and where it listens.
type Enrolment struct {
	// KeyFingerprint is the SHA-256 of the only public key that may act as this host.
	KeyFingerprint string `json:"keyFingerprint"`
	// Address is the host's IP address.
	Address string `json:"address"`
	// APIPort is the TCP port of hostd's gRPC service.
	APIPort int32 `json:"apiPort"`
	// GossipPort is the TCP and UDP port on which the host gossips.
	GossipPort int32 `json:"gossipPort"`
	// KeeperPort is the TCP port of the process that holds the host's lease.
	KeeperPort int32 `json:"keeperPort"`
	// NodeName is the Kubernetes node that the host is, if it is one.
	NodeName string `json:"nodeName,omitempty"`
}

// VMHostStatus is what the leader knows of a host.
type VMHostStatus struct {
	// Conditions are Ready, Drained and Leased.
	// +listType=map
	// +listMapKey=type
	Conditions []metav1.Condition `json:"conditions,omitempty"`
	// Lease is what the host runs its VMs under. Every leader goes on from it.
	Lease *HostLease `json:"lease,omitempty"`
	// Offered is what the host offers to VMs.
	Offered corev1.ResourceList `json:"offered,omitempty"`
	// Used is what its VMs take, overhead included.
	Used corev1.ResourceList `json:"used,omitempty"`
	// DrainingSince is when the present drain began.
	DrainingSince *metav1.Time `json:"drainingSince,omitempty"`
	// Snapshots is how many snapshots the host holds a copy of.
	Snapshots int32 `json:"snapshots,omitempty"`
	// PendingDrops are the IDs of snapshots that were deleted while the host did not answer. It
	// drops its copies of them when it returns.
	// +listType=atomic
	PendingDrops []string `json:"pendingDrops,omitempty"`
	// CPUModel is the processor that new VMs see.
	CPUModel string `json:"cpuModel,omitempty"`
	// PodBlock is the part of the pool's address range that is routed to this host.
	PodBlock string `json:"podBlock,omitempty"`
	// Labels are those that hostd was started with.
	Labels map[string]string `json:"labels,omitempty"`
	// Architecture is the host's, as in kubernetes.io/arch.
	Architecture string `json:"architecture,omitempty"`
	// Accelerator is "kvm", or "emulation", which is no security boundary.
	Accelerator string `json:"accelerator,omitempty"`
	// GuestKernel is the kernel release that new VMs run.
	GuestKernel string `json:"guestKernel,omitempty"`
	// Build is the QEMU, kernel and agent that new VMs run on.
	Build string `json:"build,omitempty"`
	// OutdatedPods is how many of the host's pods run on another build.
	// +optional
	OutdatedPods int32 `json:"outdatedPods"`
	// Version is hostd's.
	Version string `json:"version,omitempty"`
	// Summary repeats the above as text for `kubectl get`.
	Summary VMHostSummary `json:"summary,omitempty"`
}

// VMHostSummary is text for people. Programs should read the other status fields.
type VMHostSummary struct {
	// State is such as "Ready" or "Ready,Cordoned".
	State string `json:"state,omitempty"`
	// Pods is used over offered, such as "3/110".
	Pods string `json:"pods,omitempty"`
	// CPU is used over offered.
	CPU string `json:"cpu,omitempty"`
	// Memory is used over offered.
	Memory string `json:"memory,omitempty"`
}

// VMHostList is a list of hosts.
//
// +kubebuilder:object:root=true
type VMHostList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`

	Items []VMHost `json:"items"`
}
