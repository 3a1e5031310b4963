package ledger

import (
	"net/netip"
	"time"

	"google.golang.org/protobuf/proto"
	"k8s.io/apimachinery/pkg/types"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/pool/addresses"
)

// reviewPerHost lets heartbeats wake the listeners 20 times a second in all, however many hosts send them.
const reviewPerHost = 50 * time.Millisecond

// Session takes in what one host says during one watch. Once it has ended, or another has begun,
// its methods do nothing: a late reply cannot spoil a newer inventory.
type Session struct {
	ledger *Ledger
	host   *host
	// inventory and snapshots gather the pages. They are nil after the last.
	inventory map[types.UID]*hostv1.PodReport
	snapshots map[string]*hostv1.SnapshotReport
	// heardCapacity is false until the first, which counts whatever its version: the host may have
	// been installed afresh.
	heardCapacity bool
	updatedAt     time.Time
}

// Begin starts a session with a host.
func (l *Ledger) Begin(name string) *Session {
	l.mu.Lock()
	defer l.unlock()
	s := &Session{ledger: l, host: l.hosts[name], inventory: map[types.UID]*hostv1.PodReport{}, snapshots: map[string]*hostv1.SnapshotReport{}}
	if s.host != nil {
		s.host.session = s
	}
	return s
}

func (s *Session) update(change func(*Ledger, *host)) {
	s.ledger.mu.Lock()
	defer s.ledger.unlock()
	if s.host != nil && s.host.session == s {
		s.updatedAt = s.ledger.config.Now()
		change(s.ledger, s.host)
		s.ledger.refresh(s.host)
	}
}

// Observe takes in one message of the watch.
func (s *Session) Observe(message *hostv1.WatchResponse) {
	if message.GetInfo() == nil && !message.GetInventoryComplete() &&
		len(message.GetPods()) == 0 && len(message.GetRemovedPodUids()) == 0 &&
		len(message.GetSnapshots()) == 0 && len(message.GetRemovedSnapshotIds()) == 0 && !s.isNews(message.GetCapacity()) {
		return
	}
	s.update(func(l *Ledger, h *host) {
		if info := message.GetInfo(); info != nil {
			h.info = info
			h.relabel()
			images := make(map[string]bool, len(info.GetCachedImages()))
			for _, image := range info.GetCachedImages() {
				images[image] = true
			}
			l.candidates[h.slot].Images = images
		}
		s.noteCapacity(message.GetCapacity())
		if s.inventory != nil {
			s.takeInventory(message)
			return
		}
		for _, id := range message.GetRemovedSnapshotIds() {
			l.setSnapshot(h, id, nil)
		}
		for _, report := range message.GetSnapshots() {
			l.setSnapshot(h, report.GetName().GetId(), report)
		}
		for _, uid := range message.GetRemovedPodUids() {
			l.setReport(h, types.UID(uid), nil)
		}
		for _, report := range message.GetPods() {
			l.noteReport(h, report)
		}
	})
}

// isNews is false for a capacity that only repeats the last, as in a heartbeat, unless the listeners are
// due another look at the host.
func (s *Session) isNews(capacity *hostv1.Capacity) bool {
	s.ledger.mu.Lock()
	defer s.ledger.mu.Unlock()
	if capacity == nil || !s.heardCapacity {
		return capacity != nil
	}
	due := s.ledger.config.Now().Sub(s.updatedAt) >= time.Duration(len(s.ledger.hosts))*reviewPerHost
	return due || !proto.Equal(capacity, s.host.capacity)
}

func (s *Session) takeInventory(page *hostv1.WatchResponse) {
	for _, uid := range page.GetRemovedPodUids() {
		delete(s.inventory, types.UID(uid))
	}
	for _, report := range page.GetPods() {
		s.inventory[types.UID(report.GetUid())] = report
	}
	for _, id := range page.GetRemovedSnapshotIds() {
		delete(s.snapshots, id)
	}
	for _, report := range page.GetSnapshots() {
		s.snapshots[report.GetName().GetId()] = report
	}
	if !page.GetInventoryComplete() {
		return
	}
	l, h := s.ledger, s.host
	for uid := range h.reports {
		if s.inventory[uid] == nil {
			l.setReport(h, uid, nil)
		}
	}
	for uid, report := range s.inventory {
		l.setReport(h, uid, report)
	}
	l.replaceSnapshots(h, s.snapshots)
	s.inventory, s.snapshots = nil, nil
	h.link, h.linkError = Known, ""
	l.wakePodsOn(h)
}

// Admitted takes in the reply to EnsurePod.
func (s *Session) Admitted(reply *hostv1.EnsurePodResponse) {
	s.update(func(l *Ledger, h *host) {
		s.noteCapacity(reply.GetCapacity())
		if reply.GetReport() != nil {
			l.noteReport(h, reply.GetReport())
		}
	})
}

// Removed takes in the reply to RemovePod.
func (s *Session) Removed(uid types.UID, generation uint64, reply *hostv1.RemovePodResponse) {
	s.update(func(l *Ledger, h *host) {
		s.noteCapacity(reply.GetCapacity())
		if h.reports[uid].GetGeneration() <= generation {
			l.setReport(h, uid, nil)
		}
	})
}

// Refused takes in a refusal.
func (s *Session) Refused(refusal *hostv1.Refusal) {
	s.update(func(*Ledger, *host) { s.noteCapacity(refusal.GetCapacity()) })
}

// Routed takes in the outcome of SetRoutes. A host takes pods only once it has had routes.
func (s *Session) Routed(err error) {
	s.update(func(_ *Ledger, h *host) {
		h.routed, h.routesError = err == nil, ""
		if err != nil {
			h.routesError = err.Error()
		}
	})
}

// End makes the host unknown. Its last reports stay, and keep their addresses from other pods.
func (s *Session) End(cause error) {
	s.update(func(l *Ledger, h *host) {
		h.session = nil
		if h.link == Known {
			h.silentSince = l.config.Now()
		}
		// A pod may have been waiting for the host to answer or fail to.
		if h.link != Unreachable {
			l.wakePodsOn(h)
		}
		h.link, h.linkError = Unreachable, cause.Error()
		h.routed, h.routesError = false, ""
	})
}

func (s *Session) noteCapacity(capacity *hostv1.Capacity) {
	if capacity != nil && (!s.heardCapacity || capacity.GetVersion() >= s.host.capacity.GetVersion()) {
		s.host.capacity, s.heardCapacity = capacity, true
	}
}

// noteReport keeps the newer of two reports, since replies and the watch overtake each other.
func (l *Ledger) noteReport(h *host, report *hostv1.PodReport) {
	uid := types.UID(report.GetUid())
	last := h.reports[uid]
	if last == nil || report.GetGeneration() > last.GetGeneration() ||
		report.GetGeneration() == last.GetGeneration() && report.GetVersion() >= last.GetVersion() {
		l.setReport(h, uid, report)
	}
}

// setReport replaces what the host says of a pod. Nil means nothing.
func (l *Ledger) setReport(h *host, uid types.UID, report *hostv1.PodReport) {
	last := h.reports[uid]
	if last == nil && report == nil {
		return
	}
	holder := addresses.Holder{Pod: string(uid), Host: h.name}
	if before, after := heldAddress(last), heldAddress(report); before != after {
		if after.IsValid() {
			l.book.Hold(after, holder)
		}
		l.book.Release(before, holder, l.config.Now())
	}
	if HasVM(last) {
		h.vms--
	}
	if HasVM(report) {
		h.vms++
	}

	if report == nil {
		delete(h.reports, uid)
		if delete(l.reports[uid], h.name); len(l.reports[uid]) == 0 {
			delete(l.reports, uid)
		}
	} else {
		if l.reports[uid] == nil {
			l.reports[uid] = map[string]*hostv1.PodReport{}
		}
		h.reports[uid], l.reports[uid][h.name] = report, report
	}
	if claim := l.claims[uid]; claim != nil {
		l.settle(uid, claim)
	}
	if arrival := l.arrivals[uid]; arrival != nil {
		l.settle(uid, arrival)
	}
	l.podChanged(uid)
}

// HasVM reports whether there is a report, and its pod has not ended for good.
func HasVM(report *hostv1.PodReport) bool {
	return report != nil && report.GetVmState() != hostv1.VMState_VM_STATE_GONE
}

func heldAddress(report *hostv1.PodReport) netip.Addr {
	// Neither end of a move that does not run the pod may draw its route.
	if state := report.GetVmState(); !HasVM(report) || state == hostv1.VMState_VM_STATE_INCOMING || state == hostv1.VMState_VM_STATE_HANDED_OVER {
		return netip.Addr{}
	}
	address, _ := netip.ParseAddr(report.GetAddress()) // A malformed address holds nothing.
	return address
}
