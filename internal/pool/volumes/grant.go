package volumes

import (
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/types"
)

// Why a pod does not get a volume, in its status and its events.
const (
	// ReasonWaiting is for a claim that is missing or not bound, and for what passes by itself.
	ReasonWaiting     = "WaitingForClaim"
	ReasonInUse       = "VolumeInUse"
	ReasonUnavailable = "VolumeUnavailable"
	ReasonLost        = "VolumeLost"
	// ReasonHostUnfit says that another host may do.
	ReasonHostUnfit = "HostKeepsNoVolumes"
)

// Obstacle is why a pod cannot have its volumes now.
type Obstacle struct {
	Reason, Message string
	// Passing says that the pool is removing it, so the pod should keep its placement.
	Passing bool
}

// Target is the placement that is to have a pod's volumes.
type Target struct {
	Host       string
	Generation uint64
	// Moved says that they come with the VM. Wakes is the snapshot that the pod wakes from, if any.
	Moved bool
	Wakes string
}

func (s *situation) blocked(reason, format string, args ...any) *Obstacle {
	return &Obstacle{Reason: reason, Message: "volume " + s.name + ": " + fmt.Sprintf(format, args...), Passing: reason == ReasonWaiting}
}

// obstacle says why a pod that has no VM could get the volume on no host.
func (s *situation) obstacle(uid types.UID, wakes bool) *Obstacle {
	state, words := s.describe()
	held := slices.ContainsFunc(s.open(), func(use Use) bool { return !s.owner.over(use) })
	switch {
	case wakes && !s.owns(uid):
		return s.blocked(ReasonLost, "it is no longer as the pod left it, so the pod cannot wake. Delete the pod")
	case s.Pod != nil && !s.owns(uid) && (held || s.owner.needs()):
		return s.blocked(ReasonInUse, "%s has it", s.Pod)
	case state == Lost:
		return s.blocked(ReasonLost, "%s", words)
	case state == Unavailable || state == Deleting:
		return s.blocked(ReasonUnavailable, "%s", words)
	}
	return nil
}

// granted returns the use that a placement has been given, if that is not closed.
func (r Record) granted(uid types.UID, host string, generation uint64) (_ Use, found bool) {
	open := r.open()
	i := slices.IndexFunc(open, func(use Use) bool { return use.Host == host && use.Generation == generation })
	if i < 0 || !r.owns(uid) || r.Erased {
		return Use{}, false
	}
	return open[i], true
}

// grant returns the record with a use for the target, whose host has that store.
func grant(s *situation, pod Pod, to Target, store string) (Record, *Obstacle) {
	use := Use{Serial: s.Serial + 1, Host: to.Host, Store: store, Generation: to.Generation, Moved: to.Moved, Wakes: to.Wakes}
	if blocked := s.obstacle(pod.UID, to.Wakes != ""); blocked != nil {
		return Record{}, blocked
	}
	switch {
	case s.unrecorded() != "":
		return Record{}, s.blocked(ReasonWaiting, "host %s has a newer disk than the record knows of", s.unrecorded())
	case to.Moved:
		if !s.owns(pod.UID) || s.Disk == nil || s.Disk.Closed || s.Disk.Generation != s.owner.placed.Generation {
			return Record{}, s.blocked(ReasonWaiting, "the pod's host has yet to report its disk")
		}
	case len(s.open()) > 0 || s.Pod != nil && !s.owns(pod.UID):
		return Record{}, s.blocked(ReasonWaiting, "it is being detached from %s", s.Pod)
	case s.Disk == nil:
	// A wake that fails must leave the volume as it was, so it never gets the disk itself.
	case s.Disk.Host == to.Host && s.diskUsable() && to.Wakes == "":
		use.FromDisk = s.Disk.Serial
	case s.copyUsable():
		use.FromCopy = s.Copy.ID
	default:
		_, words := s.describe()
		return Record{}, s.blocked(ReasonWaiting, "%s", words)
	}
	r := s.Record
	r.Serial, r.Pod, r.Pending = use.Serial, &pod, append(slices.Clone(r.Pending), use)
	if use.FromCopy != "" {
		// Another must not take its place while it is fetched.
		r.Next = nil
	}
	return r, nil
}
