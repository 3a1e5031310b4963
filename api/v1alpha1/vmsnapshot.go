package v1alpha1

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Conditions of a VMSnapshot.
const (
	// SnapshotReady turns true once enough hosts hold the snapshot, and stays so while any does.
	SnapshotReady = "Ready"
	// SnapshotPushed is true once the pool's registry has the snapshot. Without a registry it is absent.
	SnapshotPushed = "Pushed"
)

// FinalizerData keeps a deleted VMSnapshot until its copies are dropped and its artifact is deleted.
const FinalizerData = "vmpool.io/snapshot-data"

// VMSnapshot is a pod's memory, disk and logs at one moment. Pods of the same namespace start from
// it with the annotation vmpool.io/restore-from. It holds all of the pod's secrets.
//
// +kubebuilder:object:root=true
// +kubebuilder:resource:scope=Namespaced,shortName=vmsnap
// +kubebuilder:subresource:status
// +kubebuilder:printcolumn:name="Pod",type=string,JSONPath=`.status.podName`
// +kubebuilder:printcolumn:name="Ready",type=string,JSONPath=`.status.conditions[?(@.type=="Ready")].status`
// +kubebuilder:printcolumn:name="Reason",type=string,JSONPath=`.status.conditions[?(@.type=="Ready")].reason`
// +kubebuilder:printcolumn:name="Size",type=string,JSONPath=`.status.summary.size`
// +kubebuilder:printcolumn:name="Copies",type=string,JSONPath=`.status.summary.copies`
// +kubebuilder:printcolumn:name="Age",type=date,JSONPath=`.metadata.creationTimestamp`
// +kubebuilder:printcolumn:name="Pool",type=string,priority=1,JSONPath=`.status.pool`
// +kubebuilder:printcolumn:name="Expires",type=string,priority=1,JSONPath=`.status.expiresAt`
// +kubebuilder:printcolumn:name="Artifact",type=string,priority=1,JSONPath=`.status.artifact`
type VMSnapshot struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	Spec   VMSnapshotSpec   `json:"spec"`
	Status VMSnapshotStatus `json:"status,omitempty"`
}

// VMSnapshotSpec says what to save and how long to keep it. Only ttl and retainArtifact can change.
//
// +kubebuilder:validation:XValidation:rule="has(self.podName) != has(self.artifact)",message="set either podName, to save a pod, or artifact, to import a snapshot"
// +kubebuilder:validation:XValidation:rule="has(self.artifact) == has(self.pool)",message="artifact and pool go together: a pod is saved by the pool that runs it"
// +kubebuilder:validation:XValidation:rule="!has(self.podUID) || has(self.podName)",message="podUID needs podName"
// +kubebuilder:validation:XValidation:rule="has(self.podName) == has(oldSelf.podName) && has(self.podUID) == has(oldSelf.podUID)",message="podName, podUID, artifact and pool are immutable: make another VMSnapshot"
type VMSnapshotSpec struct {
	// PodName is the pod to save, in the same namespace.
	// +kubebuilder:validation:MaxLength=253
	// +kubebuilder:validation:Pattern=`^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$`
	// +kubebuilder:validation:XValidation:rule="self == oldSelf",message="podName is immutable: make another VMSnapshot"
	PodName string `json:"podName,omitempty"`
	// PodUID, if set, keeps any other pod of that name from being saved.
	// +kubebuilder:validation:Type=string
	// +kubebuilder:validation:MinLength=1
	// +kubebuilder:validation:MaxLength=128
	// +kubebuilder:validation:XValidation:rule="self == oldSelf",message="podUID is immutable: make another VMSnapshot"
	PodUID types.UID `json:"podUID,omitempty"`
	// Artifact imports a snapshot: it is the status.artifact of one that was taken in a namespace of
	// the same name, by a pool with the same key.
	// +kubebuilder:validation:MinLength=1
	// +kubebuilder:validation:MaxLength=512
	// +kubebuilder:validation:XValidation:rule="self == oldSelf",message="artifact is immutable: make another VMSnapshot"
	Artifact string `json:"artifact,omitempty"`
	// Pool is the pool that imports the artifact.
	// +kubebuilder:validation:MaxLength=63
	// +kubebuilder:validation:Pattern=`^[a-z0-9]([-a-z0-9]*[a-z0-9])?$`
	// +kubebuilder:validation:XValidation:rule="self == oldSelf",message="pool is immutable: make another VMSnapshot"
	Pool string `json:"pool,omitempty"`
	// TTL, such as "90m" or "72h", is how long after its creation the VMSnapshot is deleted.
	// +kubebuilder:validation:MaxLength=32
	// +kubebuilder:validation:XValidation:rule="self.matches('^([0-9]+([.][0-9]+)?[hms])+$') && duration(self) > duration('0s')",message="ttl is a positive duration in h, m and s, such as 90m or 72h"
	TTL string `json:"ttl,omitempty"`
	// RetainArtifact leaves the snapshot in the registry when the VMSnapshot is deleted. An imported
	// artifact is always left.
	RetainArtifact bool `json:"retainArtifact,omitempty"`
}

// VMSnapshotStatus is the pool's only record of a snapshot.
type VMSnapshotStatus struct {
	// Conditions are Ready and Pushed.
	// +listType=map
	// +listMapKey=type
	Conditions []metav1.Condition `json:"conditions,omitempty"`
	// Pool is the pool that keeps the snapshot.
	Pool string `json:"pool,omitempty"`
	// ID is the snapshot's name on hosts, and its tag in the registry. Each attempt has a new one.
	ID string `json:"id,omitempty"`
	// PodName is the pod that is saved.
	PodName string `json:"podName,omitempty"`
	// PodUID is that pod's UID.
	PodUID types.UID `json:"podUID,omitempty"`
	// Host is the host that was asked to capture the pod.
	Host string `json:"host,omitempty"`
	// Manifest is the digest of the snapshot. It is set once enough hosts hold it, and never changes.
	Manifest string `json:"manifest,omitempty"`
	// TakenAt is when the pod was saved.
	TakenAt *metav1.Time `json:"takenAt,omitempty"`
	// Build is the QEMU, kernel and agent that the pod ran on, and that its forks run on.
	Build string `json:"build,omitempty"`
	// ExpiresAt is when the VMSnapshot will be deleted.
	ExpiresAt *metav1.Time `json:"expiresAt,omitempty"`
	// SizeBytes is the compressed size of one copy, without its images and template.
	SizeBytes int64 `json:"sizeBytes,omitempty"`
	// Copies is how many hosts that answer hold a whole copy.
	Copies int32 `json:"copies,omitempty"`
	// WantedCopies is the pool's setting, or less if the pool has too few hosts.
	WantedCopies int32 `json:"wantedCopies,omitempty"`
	// Hosts are those that Copies counts.
	// +listType=set
	Hosts []string `json:"hosts,omitempty"`
	// Artifact is the snapshot's reference in the registry.
	Artifact string `json:"artifact,omitempty"`
	// Summary repeats the above as text for `kubectl get`.
	Summary VMSnapshotSummary `json:"summary,omitempty"`
}

// VMSnapshotSummary is text for people. Programs should read the other status fields.
type VMSnapshotSummary struct {
	// Size is such as "3.4Mi".
	Size string `json:"size,omitempty"`
	// Copies is whole over wanted, such as "2/2".
	Copies string `json:"copies,omitempty"`
}

// VMSnapshotList is a list of snapshots.
//
// +kubebuilder:object:root=true
type VMSnapshotList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`

	Items []VMSnapshot `json:"items"`
}
