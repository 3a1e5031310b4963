// Package volumes is the leader's care of persistent volumes: it provisions them, gives each to one
// placement at a time, has them copied, and deletes them.
//
// A volume's record is an annotation of its PersistentVolume, and every write of it is conditional on
// the version that was read. A use is recorded before its host hears of it, and leaves the record only
// on proof of whether it began. While that is unknown, nobody gets the volume.
package volumes

import (
	"encoding/json"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vmpool/vmpool/api"
)

const recordVersion = 1

// Record says where a volume's data is. What its pointers lead to is replaced, never changed.
type Record struct {
	Version int   `json:"version"`
	Bytes   int64 `json:"bytes"`
	// Serial is that of the last use that was given out.
	Serial uint64 `json:"serial,omitempty"`
	// Pod has the uses that are not closed, or sleeps on the volume as it is.
	Pod *Pod `json:"pod,omitempty"`
	// Disk is the last use that is known to have begun. Without one, nothing was ever written.
	Disk *Use `json:"disk,omitempty"`
	// Pending are the later uses, oldest first. Any of them may have begun.
	Pending []Use `json:"pending,omitempty"`
	// Copy is the newest that enough hosts have held, and Next one that is being made.
	Copy *Copy `json:"copy,omitempty"`
	Next *Copy `json:"next,omitempty"`
	// Changed is since when there may be writes that Copy lacks.
	Changed time.Time `json:"changed,omitzero"`
	// Erased is final: the data is being deleted.
	Erased bool `json:"erased,omitempty"`
}

// Pod names a pod. One that is known only from a host's report has no name.
type Pod struct {
	UID       types.UID `json:"uid"`
	Namespace string    `json:"namespace,omitempty"`
	Name      string    `json:"name,omitempty"`
}

// Use is one placement's right to write the volume.
type Use struct {
	Serial uint64 `json:"serial"`
	// Host is empty for a copy that an operator has accepted as the volume.
	Host string `json:"host,omitempty"`
	// Store is the state directory that the host had.
	Store      string `json:"store,omitempty"`
	Generation uint64 `json:"generation,omitempty"`
	// It starts from the one of these that is set, or else blank.
	FromDisk uint64 `json:"fromDisk,omitempty"`
	FromCopy string `json:"fromCopy,omitempty"`
	Moved    bool   `json:"moved,omitempty"`
	// Wakes is the snapshot that the pod wakes from.
	Wakes string `json:"wakes,omitempty"`
	// Closed says that its host has promised that it writes no more.
	Closed bool `json:"closed,omitempty"`
}

// Copy is the volume as a snapshot.
type Copy struct {
	ID       string `json:"id"`
	Manifest string `json:"manifest,omitempty"`
	// Serial is the use that it is of, and Whole says that it has all which that use wrote.
	Serial uint64    `json:"serial"`
	Whole  bool      `json:"whole,omitempty"`
	Taken  time.Time `json:"taken"`
	// Sleeps is the snapshot for which the pod was paused meanwhile. If the pod goes to sleep on that, the copy is whole.
	Sleeps string `json:"sleeps,omitempty"`
}

// RecordOf reads the record of a pool's volume.
func RecordOf(volume *corev1.PersistentVolume) (Record, error) {
	var header struct{ Version int }
	var record Record
	text := []byte(volume.Annotations[api.AnnotationVolumeRecord])
	err := json.Unmarshal(text, &header)
	if err == nil && header.Version != recordVersion {
		err = fmt.Errorf("it has version %d, and this build reads %d", header.Version, recordVersion)
	}
	if err == nil {
		err = json.Unmarshal(text, &record)
	}
	if err != nil {
		return Record{}, fmt.Errorf("the annotation %s cannot be read: %w", api.AnnotationVolumeRecord, err)
	}
	return record, nil
}

func (r Record) String() string {
	text, _ := json.Marshal(r) // It has nothing that cannot be encoded.
	return string(text)
}

// open returns the uses that may write, or may have.
func (r Record) open() []Use {
	if r.Disk != nil && !r.Disk.Closed && !r.current() {
		return r.uses()
	}
	return slices.Clone(r.Pending)
}

// uses returns Disk and Pending.
func (r Record) uses() []Use {
	if r.Disk != nil {
		return append([]Use{*r.Disk}, r.Pending...)
	}
	return slices.Clone(r.Pending)
}

// current reports whether Copy is all that Disk has.
func (r Record) current() bool {
	return r.Copy != nil && r.Copy.Whole && r.Disk != nil && r.Copy.Serial == r.Disk.Serial
}

func (r Record) owns(uid types.UID) bool { return r.Pod != nil && r.Pod.UID == uid }

func (r Record) copies() (named []*Copy) {
	return slices.DeleteFunc([]*Copy{r.Copy, r.Next}, func(c *Copy) bool { return c == nil })
}

// begun records that a use has begun. The ones before it have then ended, or never began.
func (r Record) begun(use Use, now time.Time) Record {
	r.Disk = &use
	r.Pending = slices.DeleteFunc(slices.Clone(r.Pending), func(u Use) bool { return u.Serial <= use.Serial })
	if r.Changed.IsZero() {
		r.Changed = now
	}
	return r
}

// void records that a pending use has written nothing that counts, and never will.
func (r Record) void(serial uint64) Record {
	r.Pending = slices.DeleteFunc(slices.Clone(r.Pending), func(u Use) bool { return u.Serial == serial })
	return r
}

// closed records a host's answer to the closing of a use: its store, and the last use that began there.
func (r Record) closed(serial uint64, store string, begun uint64, now time.Time) Record {
	uses := r.uses()
	i := slices.IndexFunc(uses, func(u Use) bool { return u.Serial == serial })
	if i < 0 || uses[i].Store != store {
		return r
	}
	use := uses[i]
	switch use.Closed = true; {
	case r.Disk != nil && r.Disk.Serial == serial:
		r.Disk = &use
		return r
	case begun == serial:
		return r.begun(use, now)
	}
	return r.void(serial)
}
