package volumes

import (
	"fmt"
	"slices"
	"time"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/pool/copies"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/placement"
)

// situation is all that the care of one volume depends on.
type situation struct {
	Record
	name string
	// hosts has those that the record names, and those that report a disk of the volume.
	hosts map[string]hostView
	owner ownerView
	// copy and next are the states of the record's copies.
	copy, next copies.Status
	// interval is how often an attached volume is copied. Zero means never.
	interval time.Duration
	// accept is what an operator has asked to go on from.
	accept string
	// doomed says that Kubernetes wants the data deleted.
	doomed bool
	// settling is true while hosts may have yet to answer a new leader.
	settling bool
	// nextFailed says that Next will come to nothing, and copyAfter is when another may begin.
	nextFailed bool
	copyAfter  time.Time
	// copyFailure is why the last copies have failed, if several have.
	copyFailure string
	// freshID is for a copy that begins now.
	freshID string
	now     time.Time
}

type hostView struct {
	link    ledger.Link
	givenUp bool
	// store and disk are its last word. The disk is nil if it has none of the volume.
	store string
	disk  *hostv1.VolumeDisk
}

func (h hostView) known() bool { return h.link == ledger.Known }

// over reports whether the host neither answers nor is waited for.
func (h hostView) over() bool {
	return h.link == ledger.Absent || h.givenUp && h.link == ledger.Unreachable
}

// ownerView is what is known of the record's pod. The zero value is one of which nothing is.
type ownerView struct {
	// gone is true for a pod that has ended or been deleted.
	gone   bool
	placed placement.Placement
	sleep  placement.Hibernation
	move   placement.Move
	// unreadable is true for a pod whose records are of a later version.
	unreadable bool
	// report is from the host of the record's Disk, if that answers and is not given up.
	report *hostv1.PodReport
}

// over reports whether the pod's record has left a use's placement behind, for good.
func (o ownerView) over(use Use) bool {
	switch {
	case o.gone || use.Generation < o.placed.Generation:
		return true
	case use.Generation == o.placed.Generation:
		return !o.placed.Placed() && !o.unreadable
	}
	return use.Generation < o.move.Generation || use.Generation == o.move.Generation && !o.move.UnderWay()
}

// sleepsOn reports whether the pod is still the snapshot that a use was to wake it from.
func (o ownerView) sleepsOn(use Use) bool {
	return use.Wakes != "" && !o.gone && o.sleep.Stage.Saved() && o.sleep.SnapshotID == use.Wakes
}

// pausedFor returns the snapshot that the pod is saved as, while it waits to go to sleep on that.
func (o ownerView) pausedFor() string {
	if o.gone || o.sleep.Stage != placement.Saving || o.sleep.Manifest == "" {
		return ""
	}
	return o.sleep.SnapshotID
}

// needs reports whether the pod's memory goes with the volume as it is.
func (o ownerView) needs() bool { return !o.gone && (o.sleep.Stage != placement.Awake || o.unreadable) }

// neverRan reports whether there is proof, without its host's word, that a pending use's pod has not run.
func (s *situation) neverRan(use Use) bool {
	if !s.owner.over(use) {
		return false
	}
	report := s.owner.report
	stayed := use.Moved && !s.owner.gone && s.Disk != nil && s.owner.placed.Generation == s.Disk.Generation &&
		report.GetGeneration() == s.Disk.Generation && report.GetVmState() == hostv1.VMState_VM_STATE_RUNNING &&
		(report.GetMove().GetGeneration() != use.Generation || report.GetMove().GetStep() == hostv1.MoveReport_STEP_FAILED)
	// What the kernel of a pod that was never thawed has written, the next try writes again.
	return stayed || s.owner.sleepsOn(use)
}

// has reports whether a use's host answers, and has its disk.
func (s *situation) has(use Use) bool {
	host := s.hosts[use.Host]
	return host.known() && host.store == use.Store && host.disk.GetSerial() == use.Serial
}

// canSay reports whether a use's host answers, and would know if the use had begun.
func (s *situation) canSay(use Use) bool {
	host := s.hosts[use.Host]
	return host.known() && host.store == use.Store && host.disk.GetDamage() == ""
}

func (s *situation) diskUsable() bool { return s.Disk != nil && s.Disk.Closed && s.has(*s.Disk) }
func (s *situation) copyUsable() bool { return s.current() && len(s.copy.Holders) > 0 }

// unrecorded returns the host with the newest disk that the record does not know, as after a restore of etcd.
func (s *situation) unrecorded() (name string) {
	newest := s.Serial
	for candidate, host := range s.hosts {
		if serial := host.disk.GetSerial(); host.known() && serial > newest {
			name, newest = candidate, serial
		}
	}
	return name
}

// trouble is why the volume's newest data cannot be had. The zero value is none.
type trouble struct {
	// lost says that waiting will not help, unless a host that was given up returns.
	lost bool
	why  string
}

func (s *situation) troubleOf(use Use) trouble {
	switch host := s.hosts[use.Host]; {
	case use.Host == "":
		return trouble{true, "no host has a copy of it any more"}
	case host.link == ledger.Absent:
		return trouble{true, fmt.Sprintf("its newest data is on host %s, which was removed from the pool", use.Host)}
	case host.over():
		return trouble{true, fmt.Sprintf("its newest data is on host %s, which is lost", use.Host)}
	case !host.known():
		return trouble{false, fmt.Sprintf("its newest data is on host %s, which does not answer", use.Host)}
	case host.disk.GetDamage() != "":
		return trouble{true, fmt.Sprintf("its disk on host %s is damaged (%.200s)", use.Host, host.disk.GetDamage())}
	case host.store != use.Store || s.Disk != nil && use.Serial == s.Disk.Serial && host.disk.GetSerial() < use.Serial:
		return trouble{true, fmt.Sprintf("host %s no longer has its disk", use.Host)}
	}
	return trouble{}
}

func (s *situation) trouble() trouble {
	for _, use := range slices.Backward(s.Pending) {
		if t := s.troubleOf(use); t.why != "" && !s.neverRan(use) {
			return t
		}
	}
	if s.Disk == nil || s.copyUsable() {
		return trouble{}
	}
	t := s.troubleOf(*s.Disk)
	if s.Disk.Closed && len(s.Pending) == 0 && t.why == "" && !s.has(*s.Disk) {
		t = trouble{true, fmt.Sprintf("host %s no longer has its disk", s.Disk.Host)}
	}
	if t.why != "" && s.current() && !s.copy.Lost {
		return trouble{false, "no host that has it answers"}
	}
	return t
}

// acceptEmpty is the value with which an operator gives up all of a lost volume's data.
const acceptEmpty = "empty"

// fallback is the newest that is left of a lost volume.
type fallback struct {
	// token is what an operator must name to get it.
	token, what string
	// ready is false while no host that has it answers.
	ready bool
}

func (s *situation) fallback() fallback {
	switch {
	case len(s.Pending) > 0 && s.Disk != nil && (s.has(*s.Disk) || s.copyUsable()):
		return fallback{fmt.Sprintf("disk-%d", s.Disk.Serial), "the disk from before it went there", s.Disk.Closed || s.current()}
	case s.Copy != nil && !s.copy.Lost:
		return fallback{s.Copy.ID, "the copy of " + s.Copy.Taken.UTC().Format(time.RFC3339), len(s.copy.Holders) > 0}
	}
	return fallback{acceptEmpty, "an empty disk, since there is no copy", true}
}
