package v1alpha1

// LeaseState says how far the pool has gone in giving a host up.
//
// +kubebuilder:validation:Enum=Held;Revoked;Expired
type LeaseState string

const (
	// LeaseHeld is a lease that the leader and the witnesses renew.
	LeaseHeld LeaseState = "Held"
	// LeaseRevoked is the lease of a silent host. No leader renews it, and witnesses are told not to.
	// A host that returns gets new terms, and resumes its pods.
	LeaseRevoked LeaseState = "Revoked"
	// LeaseExpired is a lease that has run out for certain, or that of a host which was declared dead.
	// The host's pods are given up, and it gets new terms only once it has no VM.
	LeaseExpired LeaseState = "Expired"
)

// HostLease is the record of a host's lease.
type HostLease struct {
	State LeaseState `json:"state"`
	// Terms are all that the host's keeper may be holding, the newest last. Once it confirms the
	// newest, the others are dropped.
	// +listType=atomic
	Terms []LeaseTerms `json:"terms"`
}

// LeaseTerms are the conditions of a lease.
type LeaseTerms struct {
	// Serial names the terms, and rises with each change.
	Serial int64 `json:"serial"`
	// Seconds is how long one renewal lasts. Zero stands for whatever a keeper held before the pool
	// gave it terms, or for terms of which the pool has no record.
	Seconds int32 `json:"seconds"`
	// Witnesses are the hosts of which at least half renew the lease when the leader does not. With
	// none the host is not fenced, and its VMs run on whatever it can reach.
	// +listType=atomic
	Witnesses []LeaseWitness `json:"witnesses,omitempty"`
}

// LeaseWitness is a host as it was enrolled when it became a witness.
type LeaseWitness struct {
	Name string `json:"name"`
	// Address is the IP address and port of its keeper.
	Address        string `json:"address"`
	KeyFingerprint string `json:"keyFingerprint"`
}
