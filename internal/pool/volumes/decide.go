package volumes

import (
	"fmt"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/pool/ledger"
)

// change is one step of a volume's record. It needs no host to do anything first.
type change struct {
	Record
	// answered says that the operator's annotation is used up.
	answered bool
	// The event, if there is a reason.
	kind, reason, message string
}

func (c change) because(kind, reason, format string, args ...any) change {
	c.kind, c.reason, c.message = kind, reason, fmt.Sprintf(format, args...)
	return c
}

// decide returns the next change, if there is one.
func decide(s *situation) (_ change, due bool) {
	if s.Erased {
		return change{}, false
	}
	for _, rule := range []func(*situation) (change, bool){erase, adopt, resolve, sleep, release, keepCopy, accept} {
		if c, due := rule(s); due {
			return c, true
		}
	}
	return change{}, false
}

func erase(s *situation) (change, bool) {
	r := s.Record
	r.Erased, r.Copy, r.Next = true, nil, nil
	return change{Record: r}, s.doomed
}

// adopt takes a host's word over a record that was set back, unless a pod is writing to what that names.
func adopt(s *situation) (change, bool) {
	name := s.unrecorded()
	if name == "" || slices.ContainsFunc(s.open(), s.has) {
		return change{}, false
	}
	host := s.hosts[name]
	r := s.begun(Use{Serial: host.disk.GetSerial(), Host: name, Store: host.store, Generation: host.disk.GetGeneration()}, s.now)
	if r.Serial = r.Disk.Serial; !r.owns(types.UID(host.disk.GetPodUid())) {
		r.Pod = &Pod{UID: types.UID(host.disk.GetPodUid())}
	}
	return change{Record: r}.because(corev1.EventTypeWarning, "NewerDiskFound", "Host %s has a newer disk than the record knew of, which is the volume from now on", name), true
}

// resolve settles a pending use of which it is known whether it began.
func resolve(s *situation) (change, bool) {
	for _, use := range slices.Backward(s.Pending) {
		switch {
		case s.neverRan(use):
			return change{Record: s.void(use.Serial)}, true
		case s.has(use) && !s.owner.sleepsOn(use):
			return change{Record: s.begun(use, s.now)}, true
		}
	}
	return change{}, false
}

// sleep takes the copy of a paused pod's disk for all of it, once it is certain that the VM never runs again.
func sleep(s *situation) (change, bool) {
	if !s.owner.sleep.Stage.Saved() || !s.savedFor(s.owner.sleep.SnapshotID) || s.Copy.Whole {
		return change{}, false
	}
	r, whole := s.Record, *s.Copy
	whole.Whole = true
	r.Copy, r.Changed = &whole, time.Time{}
	return change{Record: r}, true
}

// savedFor reports whether Copy is the disk that goes with a snapshot of the pod.
func (r Record) savedFor(snapshot string) bool {
	return r.Copy != nil && r.Disk != nil && r.Copy.Serial == r.Disk.Serial && r.Copy.Sleeps == snapshot
}

func release(s *situation) (change, bool) {
	r := s.Record
	r.Pod = nil
	return change{Record: r}, s.Pod != nil && len(s.open()) == 0 && !s.owner.needs()
}

// keepCopy begins a copy, takes one that is durable in place of the last, or gives one up.
func keepCopy(s *situation) (change, bool) {
	r := s.Record
	switch next := s.Next; {
	case next == nil && s.copyDue():
		r.Next = &Copy{ID: s.freshID, Serial: s.Disk.Serial, Whole: s.Disk.Closed, Taken: s.now}
		if !s.Disk.Closed {
			r.Next.Sleeps = s.owner.pausedFor()
		}
	case next == nil:
		return change{}, false
	case s.next.Durable && s.next.Manifest != "":
		made := *next
		made.Manifest = s.next.Manifest
		if r.Copy, r.Next, r.Changed = &made, nil, made.Taken; r.current() {
			r.Changed = time.Time{}
		}
	// A copy of a disk that has come to rest should not wait behind an earlier one.
	case s.diskUsable() && (!next.Whole || next.Serial != s.Disk.Serial),
		s.owner.pausedFor() != "" && len(s.open()) > 0 && next.Sleeps != s.owner.pausedFor(),
		len(s.next.Holders) == 0 && (s.nextFailed || s.Disk == nil || next.Serial != s.Disk.Serial):
		r.Next = nil
	default:
		return change{}, false
	}
	return change{Record: r}, true
}

func (s *situation) copyDue() bool {
	switch {
	case s.Disk == nil || len(s.Pending) > 0 || !s.has(*s.Disk) || s.now.Before(s.copyAfter):
		return false
	case s.Disk.Closed:
		return !s.current() || len(s.copy.Holders) == 0 && !s.settling
	case s.current() || s.owner.over(*s.Disk):
		return false
	case s.owner.pausedFor() != "":
		return !s.savedFor(s.owner.pausedFor())
	}
	return s.interval > 0 && !s.now.Before(s.Changed.Add(s.interval)) && !s.owner.needs()
}

// accept is the one way to an older or an empty disk. A request that does not fit is taken away, so
// that it cannot lie in wait for a later loss.
func accept(s *situation) (change, bool) {
	if s.accept == "" || s.settling {
		return change{}, false
	}
	t, older := s.trouble(), s.fallback()
	refused := change{Record: s.Record, answered: true}
	switch {
	case t.why == "":
		return refused.because(corev1.EventTypeWarning, "OlderDiskRefused", "%s is removed, since the volume is not lost", api.AnnotationAcceptOlder), true
	case !t.lost || slices.ContainsFunc(s.open(), func(use Use) bool { return !s.owner.over(use) || s.canSay(use) || !s.troubleOf(use).lost }):
		return change{}, false
	case s.accept == acceptEmpty:
		older = fallback{acceptEmpty, "an empty disk", true}
	case s.accept != older.token:
		return refused.because(corev1.EventTypeWarning, "OlderDiskRefused", "%s is removed, since %.80q is not what is left of the volume: that is %q", api.AnnotationAcceptOlder, s.accept, older.token), true
	case !older.ready:
		return change{}, false
	}
	r := s.Record
	// A pod that sleeps cannot wake on anything but what it had.
	r.Pod, r.Pending, r.Next = nil, nil, nil
	switch {
	case older.token == acceptEmpty:
		r.Disk, r.Copy, r.Changed = nil, nil, time.Time{}
	case s.Copy != nil && older.token == s.Copy.ID:
		r.Serial++
		copied := *s.Copy
		copied.Serial, copied.Whole = r.Serial, true
		r.Disk, r.Copy, r.Changed = &Use{Serial: r.Serial, Closed: true}, &copied, time.Time{}
	}
	return change{Record: r, answered: true}.because(corev1.EventTypeWarning, "OlderDiskAccepted", "The volume goes on from %s. It was lost: %s", older.what, t.why), true
}

type orderKind string

const (
	closeOrder orderKind = "close"
	copyOrder  orderKind = "copy"
	dropOrder  orderKind = "drop"
)

type order struct {
	kind   orderKind
	host   string
	serial uint64
	// copy is the ID of the one to make.
	copy string
}

// orders returns what hosts must do for a volume whose record has no change due. Each stays right
// whatever the record says later.
func orders(s *situation) (due []order) {
	for _, name := range slices.Sorted(maps.Keys(s.hosts)) {
		host := s.hosts[name]
		serial := host.disk.GetSerial()
		superseded := serial > 0 && serial <= s.Serial && !slices.ContainsFunc(s.uses(), func(use Use) bool { return use.Serial == serial })
		if host.known() && host.disk != nil && (s.Erased || superseded) {
			due = append(due, order{kind: dropOrder, host: name, serial: serial})
		}
	}
	if s.Erased {
		return due
	}
	for _, use := range s.uses() {
		// A disk that has a whole copy is over, and may have been another pod's than the record's.
		if over := s.owner.over(use) || s.current() && use == *s.Disk; over && !use.Closed && s.canSay(use) {
			due = append(due, order{kind: closeOrder, host: use.Host, serial: use.Serial})
		}
	}
	if s.Next != nil && len(s.next.Holders) == 0 && s.Disk != nil && s.Next.Serial == s.Disk.Serial && s.has(*s.Disk) {
		due = append(due, order{kind: copyOrder, host: s.Disk.Host, serial: s.Next.Serial, copy: s.Next.ID})
	}
	return due
}

// erased reports whether no host that is waited for can have a disk of an erased volume.
func (s *situation) erased() bool {
	for _, host := range s.hosts {
		if !host.over() && (!host.known() || host.disk != nil) {
			return false
		}
	}
	return s.Erased
}

// needed returns the hosts that may have data which is not yet safe on others.
func (s *situation) needed() (hosts []string) {
	if s.Erased {
		return nil
	}
	uses := s.Pending
	if s.Disk != nil && (!s.current() || !s.copy.Durable && !s.settling) {
		uses = s.uses()
	}
	for _, use := range uses {
		// A disk that counts as lost may be whole, with only its record damaged.
		if host := s.hosts[use.Host]; use.Host != "" && (!host.known() || host.disk != nil || !s.troubleOf(use).lost) {
			hosts = append(hosts, use.Host)
		}
	}
	if name := s.unrecorded(); name != "" {
		hosts = append(hosts, name)
	}
	return hosts
}

// State is the value of api.AnnotationVolumeState.
type State string

// The states of a volume.
const (
	Empty       State = "Empty"
	Attached    State = "Attached"
	Copying     State = "Copying"
	Detached    State = "Detached"
	Asleep      State = "Asleep"
	Unavailable State = "Unavailable"
	Lost        State = "Lost"
	Deleting    State = "Deleting"
)

var states = []State{Empty, Attached, Copying, Detached, Asleep, Unavailable, Lost, Deleting}

// describe returns the volume's state, and words that can follow its name and a colon.
func (s *situation) describe() (State, string) {
	switch t := s.trouble(); {
	case s.Erased:
		return Deleting, "its disks are being deleted"
	case t.lost:
		older := s.fallback()
		return Lost, fmt.Sprintf("%s. Bring that back, or go on from %s: kubectl annotate pv %s %s=%s", t.why, older.what, s.name, api.AnnotationAcceptOlder, older.token)
	case t.why != "":
		return Unavailable, t.why
	case len(s.open()) > 0:
		return Attached, "it is attached to " + s.Pod.String()
	case s.Disk == nil:
		return Empty, "it has never been attached"
	case !s.current():
		return Copying, fmt.Sprintf("it is being copied from host %s%s", s.Disk.Host, s.copyTrouble())
	case !s.copy.Durable:
		return Copying, "it has " + s.copy.Why
	case s.Pod != nil:
		return Asleep, "it is kept for the hibernated " + s.Pod.String()
	}
	return Detached, "no pod has it"
}

func (s *situation) copyTrouble() string {
	switch {
	case s.copyFailure != "":
		return ", which has failed: " + s.copyFailure
	case s.Next != nil && len(s.next.Holders) > 0:
		return ", and has " + s.next.Why
	}
	return ""
}

// awaited reports whether a host that matters has yet to answer a new leader, or fail to.
func (s *situation) awaited() bool {
	for _, host := range s.hosts {
		if host.link == ledger.Awaited {
			return true
		}
	}
	return s.settling && s.current() && !s.copy.Durable
}

func (p *Pod) String() string {
	switch {
	case p == nil:
		return "no pod"
	case p.Name == "":
		return "the pod with UID " + string(p.UID)
	}
	return "pod " + p.Namespace + "/" + p.Name
}
