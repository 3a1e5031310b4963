// Package records keeps what hostd must remember across a crash. Each record is a file of its
// own, so that damage to one leaves the others readable.
package records

import (
	"cmp"
	"time"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
)

// Order is the place of a leader's order among all orders.
type Order struct {
	Epoch    uint64 `json:"epoch"`
	Sequence uint64 `json:"sequence"`
}

// Before reports whether o was given before other.
func (o Order) Before(other Order) bool {
	return cmp.Or(cmp.Compare(o.Epoch, other.Epoch), cmp.Compare(o.Sequence, other.Sequence)) < 0
}

// Later returns the later of two orders.
func (o Order) Later(other Order) Order {
	if o.Before(other) {
		return other
	}
	return o
}

// Fence is what holds off late orders for the host as a whole.
type Fence struct {
	// Epoch is the highest that any leader has shown.
	Epoch uint64 `json:"epoch"`
	// Floor is the latest order whose tombstone has been collected. No order up to it admits a pod.
	Floor Order `json:"floor"`
	// Incarnation rises with every start of hostd, and seeds the versions of its reports.
	Incarnation uint64 `json:"incarnation"`
}

// Desired is the leader's latest word on a pod.
type Desired struct {
	Order      Order            `json:"order"`
	Generation uint64           `json:"generation"`
	Pod        Wire[*podv1.Pod] `json:"pod"`
	// Suspend is set while the pod is to be saved and stay paused.
	Suspend *Wire[*hostv1.Save] `json:"suspend,omitempty"`
	// Restore is set for a placement that starts from a snapshot.
	Restore *Restore `json:"restore,omitempty"`
	// MoveTo is set while the pod is to be handed to another host.
	MoveTo *Wire[*hostv1.MoveTo] `json:"moveTo,omitempty"`
	// Incoming is set for a placement that begins with a move.
	Incoming *Incoming `json:"incoming,omitempty"`
	// Volumes are the uses of the pod's persistent volumes. They never change.
	Volumes []Wire[*hostv1.VolumeUse] `json:"volumes,omitempty"`
	// VolumeSources say where their copies are, and like Shared are never stored.
	VolumeSources []*snapshotv1.Source `json:"-"`
	// Shared is never stored, since its grants expire and the leader repeats them.
	Shared []*snapshotv1.Source `json:"-"`
}

// Save returns the suspension that is asked for, or nil.
func (d Desired) Save() *hostv1.Save {
	if d.Suspend == nil {
		return nil
	}
	return d.Suspend.Message
}

// Restore is the snapshot that a placement starts from.
type Restore struct {
	Manifest string `json:"manifest"`
	Fork     bool   `json:"fork,omitempty"`
	// Held keeps the pod frozen once it is restored.
	Held bool `json:"held,omitempty"`
	// Source is never stored, since it may hold a registry's credentials and key.
	Source *snapshotv1.Source `json:"-"`
}

// Suspension is how far the host has come with a Suspend. It is a record of its own, so that a host
// whose disk is full can still end it, by deleting it.
type Suspension struct {
	ID string `json:"id"`
	// Paused says that the pod is frozen with this Status. The VM may not run while it is stored.
	Paused bool                `json:"paused,omitempty"`
	Status Wire[*podv1.Status] `json:"status"`
	// At most one of these is set, and it is the outcome.
	Manifest string `json:"manifest,omitempty"`
	Failure  string `json:"failure,omitempty"`
}

// Snapshot is the host's copy of a snapshot, or the memory that it was dropped.
type Snapshot struct {
	// Order is the latest that made, kept or dropped the copy.
	Order   Order                        `json:"order"`
	Dropped bool                         `json:"dropped,omitempty"`
	Report  Wire[*hostv1.SnapshotReport] `json:"report"`
	// Checked is when the copy was written or last read through, or when it was dropped.
	Checked time.Time `json:"checked"`
}

// Progress is how far the host has come with a pod.
type Progress struct {
	// Report holds the pod's status, and repeats its identity in case Desired is damaged.
	Report Wire[*hostv1.PodReport] `json:"report"`
	// Started is set before the current VM is given anything that it could run.
	Started bool `json:"started,omitempty"`
	// Crashed says that the status is that of a dead VM, which the next one carries on from.
	Crashed bool `json:"crashed,omitempty"`
	// Restored is set before a restored pod is thawed. From then on its snapshot is out of date.
	Restored bool `json:"restored,omitempty"`
	// Prepared says that the status, images and logs are those of a VM that is moving here, which
	// its source may have handed over. Arrived says that it has.
	Prepared bool `json:"prepared,omitempty"`
	Arrived  bool `json:"arrived,omitempty"`
	// Thawing says that the status is the snapshot's, and that the guest has yet to show its pod running.
	Thawing bool `json:"thawing,omitempty"`
	// Finished is final: the pod never runs again.
	Finished bool `json:"finished,omitempty"`
	// Images are by container name. With them a restart of hostd needs no registry.
	Images map[string]Image `json:"images,omitempty"`
}

// Image is the outcome of a pull for one container.
type Image struct {
	Reference  string                     `json:"reference"`
	Name       string                     `json:"name"`
	ID         string                     `json:"id"`
	DiskPath   string                     `json:"diskPath"`
	Filesystem string                     `json:"filesystem"`
	Config     Wire[*guestv1.ImageConfig] `json:"config"`
	// Run is the run of the container that it was pulled for.
	Run uint32 `json:"run"`
}

// Tombstone remembers that placements of a pod were refused or removed.
type Tombstone struct {
	// Generation is the latest placement that it covers.
	Generation uint64 `json:"generation"`
	// Finished extends it to every placement, since the pod ran to its end here.
	Finished bool                  `json:"finished,omitempty"`
	Reason   hostv1.Refusal_Reason `json:"reason"`
	Message  string                `json:"message"`
	// Order is the latest that was answered with it.
	Order   Order     `json:"order"`
	Written time.Time `json:"written"`
}

// Covers reports whether the placement must be refused.
func (t Tombstone) Covers(generation uint64) bool { return t.Finished || generation <= t.Generation }
