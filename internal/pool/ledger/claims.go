package ledger

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"k8s.io/apimachinery/pkg/types"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/pool/addresses"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/scheduler"
)

// claim is a pod's hold on a host and an address.
type claim struct {
	// The generation is zero until the placement has been recorded in the pod's status.
	placement.Placement
	charge scheduler.Resources
	// reserving is true while the host's own figures may not count the pod yet.
	reserving bool
}

// booking is all the claims on one host.
type booking struct {
	claims   map[types.UID]*claim
	reserved scheduler.Resources
}

// RangeFull says that a host has room for a pod, but no address is free.
type RangeFull struct{ Range netip.Prefix }

func (e *RangeFull) Error() string {
	return fmt.Sprintf("no address is free in the pool's range %s (a freed one rests for %s)", e.Range, addresses.Rest)
}

// Reserve picks a host and an address for a pod, and holds both until Record or Release. A pod
// that has a claim gets that one again, unless its host has closed before it was recorded. It fails
// with *scheduler.Unschedulable or *RangeFull.
func (l *Ledger) Reserve(uid types.UID, request scheduler.Request) (placement.Placement, error) {
	l.mu.Lock()
	defer l.unlock()
	if existing := l.claims[uid]; existing != nil {
		if existing.Generation > 0 || l.takesPods(existing.Host) {
			return existing.Placement, nil
		}
		// Should a write of this reservation land after all, Record brings it back.
		l.dropClaim(uid)
	}
	name, err := scheduler.Place(l.candidates, request, l.config.Policy)
	if err != nil {
		return placement.Placement{}, err
	}
	// A host that has not answered may run VMs that no pod claims, on any address of its block.
	known := func(lender string) bool { return l.hosts[lender].link == Known }
	address, ok := l.kept[uid]
	if !ok {
		address, ok = l.book.Pick(name, known, l.config.Now())
	}
	if !ok {
		return placement.Placement{}, &RangeFull{Range: l.config.Range.Prefix()}
	}
	chosen := placement.Placement{Host: name, Address: address}
	l.identify(uid, request.Pod)
	l.addClaim(uid, &claim{Placement: chosen, charge: request.Resources})
	return chosen, nil
}

func (l *Ledger) takesPods(name string) bool {
	h := l.hosts[name]
	return h != nil && l.candidates[h.slot].Ready && !h.spec.Cordoned
}

// Record notes the placement that a pod's status holds. It replaces any other claim of the pod.
func (l *Ledger) Record(uid types.UID, recorded placement.Placement, charge scheduler.Resources) {
	l.mu.Lock()
	defer l.unlock()
	if existing := l.claims[uid]; existing != nil && existing.Host == recorded.Host && existing.Address == recorded.Address {
		existing.Generation = recorded.Generation
		if l.settle(uid, existing) {
			l.refreshByName(existing.Host)
		}
		return
	}
	l.dropClaim(uid)
	l.addClaim(uid, &claim{Placement: recorded, charge: charge})
}

// Release drops a pod's claim. Its address stays taken for as long as a host reports a VM on it.
func (l *Ledger) Release(uid types.UID) {
	l.mu.Lock()
	defer l.unlock()
	l.dropClaim(uid)
}

// Withdraw drops a pod's claim if it was recorded, and keeps one that is only reserved.
func (l *Ledger) Withdraw(uid types.UID) {
	l.mu.Lock()
	defer l.unlock()
	if existing := l.claims[uid]; existing != nil && existing.Generation > 0 {
		l.dropClaim(uid)
	}
}

// KeepAddress holds the address of a sleeping pod, on no host, until ForgetAddress. Reserve gives the
// pod that address again.
func (l *Ledger) KeepAddress(uid types.UID, address netip.Addr) {
	l.mu.Lock()
	defer l.unlock()
	if l.kept[uid] != address {
		l.forgetAddress(uid)
		l.kept[uid] = address
		l.book.Hold(address, addresses.Holder{Pod: string(uid)})
	}
}

// ForgetAddress undoes KeepAddress. A claim or a VM of the pod goes on holding the address.
func (l *Ledger) ForgetAddress(uid types.UID) {
	l.mu.Lock()
	defer l.unlock()
	l.forgetAddress(uid)
}

func (l *Ledger) forgetAddress(uid types.UID) {
	if address, kept := l.kept[uid]; kept {
		delete(l.kept, uid)
		l.book.Release(address, addresses.Holder{Pod: string(uid)}, l.config.Now())
	}
}

func (l *Ledger) addClaim(uid types.UID, added *claim) {
	l.unkeep(uid)
	if l.bookings[added.Host] == nil {
		l.bookings[added.Host] = &booking{claims: map[types.UID]*claim{}}
	}
	l.claims[uid], l.bookings[added.Host].claims[uid] = added, added
	l.book.Hold(added.Address, addresses.Holder{Pod: string(uid), Host: added.Host})
	l.settle(uid, added)
	l.refreshByName(added.Host)
}

// unbook gives back the room that a claim or an arrival has on its host.
func (l *Ledger) unbook(uid types.UID, dropped *claim) {
	booked := l.bookings[dropped.Host]
	if dropped.reserving {
		booked.reserved = booked.reserved.Sub(dropped.charge)
	}
	if delete(booked.claims, uid); len(booked.claims) == 0 {
		delete(l.bookings, dropped.Host)
	}
}

func (l *Ledger) dropClaim(uid types.UID) {
	dropped := l.claims[uid]
	if dropped == nil {
		return
	}
	delete(l.claims, uid)
	l.unbook(uid, dropped)
	l.book.Release(dropped.Address, addresses.Holder{Pod: string(uid), Host: dropped.Host}, l.config.Now())
	l.refreshByName(dropped.Host)
}

// settle reserves a claim's charge exactly while its host has not reported the placement. A report
// never comes before the capacity that counts it, so a pod may be counted twice but never missed.
func (l *Ledger) settle(uid types.UID, c *claim) (changed bool) {
	report := l.reports[uid][c.Host]
	reserving := c.Generation == 0 || report.GetGeneration() < c.Generation
	if reserving == c.reserving {
		return false
	}
	booked := l.bookings[c.Host]
	if c.reserving = reserving; reserving {
		booked.reserved = booked.reserved.Add(c.charge)
	} else {
		booked.reserved = booked.reserved.Sub(c.charge)
	}
	return true
}

func (l *Ledger) refreshByName(name string) {
	if h := l.hosts[name]; h != nil {
		l.refresh(h)
	}
}

// Pod is what the ledger knows of one pod at one moment.
type Pod struct {
	// Claim has no host when there is none, and no generation while it is only reserved.
	Claim placement.Placement
	// Link, Lease and HostAddress are those of the host that was asked about.
	Link        Link
	Lease       Lease
	HostAddress netip.Addr
	// Platform is that of the pod's VM on that host, or else of the host's new VMs.
	Platform scheduler.Platform
	// Reports is by host, and has only those of known hosts.
	Reports map[string]*hostv1.PodReport
	// Contested is true when another pod has the claim's address too.
	Contested bool
}

// Pod describes a pod together with a host, so that "the host is known and does not have it" is
// one observation and not two.
func (l *Ledger) Pod(uid types.UID, hostName string) Pod {
	l.mu.Lock()
	defer l.mu.Unlock()
	pod := Pod{Reports: maps.Clone(l.reports[uid])}
	maps.DeleteFunc(pod.Reports, func(name string, _ *hostv1.PodReport) bool { return l.hosts[name].link != Known })
	if h := l.hosts[hostName]; h != nil {
		pod.Link, pod.Lease, pod.HostAddress = h.link, h.lease, h.spec.Address
		pod.Platform = scheduler.PlatformOf(cmp.Or(h.reports[uid].GetPlatform(), h.info.GetPlatform()))
	}
	if c := l.claims[uid]; c != nil {
		pod.Claim, pod.Contested = c.Placement, l.book.Contested(c.Address, string(uid))
	}
	return pod
}

// PodsOn lists the pods that have a claim on a host.
func (l *Ledger) PodsOn(name string) []types.UID {
	l.mu.Lock()
	defer l.mu.Unlock()
	if booked := l.bookings[name]; booked != nil {
		return slices.Collect(maps.Keys(booked.claims))
	}
	return nil
}
