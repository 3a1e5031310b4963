package ledger

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"
	"k8s.io/apimachinery/pkg/types"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/scheduler"
)

// Link is how much the leader knows of a host.
type Link int

const (
	// Absent is a host that is not in the pool.
	Absent Link = iota
	// Awaited is a host that has neither answered nor failed to in this term.
	Awaited
	// Unreachable is a host whose watch has failed. What it runs is unknown.
	Unreachable
	// Known is a host that is fenced, has sent its whole inventory, and is reporting changes.
	Known
)

// Obstacle is why a host can take no pod.
type Obstacle string

// The obstacles, which are also the reasons of a VMHost's Ready condition.
const (
	NotAnswered   Obstacle = "NotAnswered"
	NoContact     Obstacle = "Unreachable"
	CannotRunVMs  Obstacle = "CannotRunVMs"
	RoutesPending Obstacle = "RoutesPending"
	RoutesFailed  Obstacle = "RoutesFailed"
	NotReserved   Obstacle = "NotReserved"
	LeasePending  Obstacle = "LeasePending"
	NoLease       Obstacle = "NoLease"
)

// HostSpec is what Kubernetes says of a host.
type HostSpec struct {
	Address netip.Addr
	// Port is that of hostd's gRPC server.
	Port     uint16
	Cordoned bool
	// Draining is set for a host that is to hold neither VMs nor needed copies of snapshots.
	Draining bool
	// SharesNode is set for a host that is also a cluster node. It offers no more than Reserved,
	// the amount withheld from that node's kubelet.
	SharesNode bool
	Reserved   scheduler.Resources
	// Labels override those that the host gives itself.
	Labels map[string]string
	// Block is the one that an earlier leader recorded.
	Block netip.Prefix
}

// Host is a copy of what the ledger knows of one host.
type Host struct {
	Name string
	HostSpec
	Link  Link
	Lease Lease
	// Obstacle is empty when the host is ready. Detail has the words of the host or the transport.
	Obstacle Obstacle
	Detail   string
	// Info and Capacity are the last heard, and nil before the first.
	Info     *hostv1.HostInfo
	Capacity *hostv1.Capacity
	// Placed counts the pods that are placed on the host, and VMs those that it says have not ended.
	Placed, VMs int
	// Snapshots counts the copies that the host holds, and SnapshotBytes adds up their sizes.
	Snapshots     int
	SnapshotBytes int64
	// Volumes counts those that depend on the host. While it drains, VolumeNeeded names one and says why.
	Volumes      int
	VolumeNeeded string
}

// Peer returns where other hosts reach this one.
func (h Host) Peer() *snapshotv1.PeerAddress {
	return &snapshotv1.PeerAddress{Host: h.Name, Address: netip.AddrPortFrom(h.Address, h.Port).String()}
}

type host struct {
	name string
	spec HostSpec
	// lease counts towards readiness if the host is leased.
	lease  Lease
	leased bool
	// slot is the host's index in candidates.
	slot      int
	link      Link
	linkError string
	session   *Session
	info      *hostv1.HostInfo
	// labels are those that a host selector sees.
	labels      map[string]string
	capacity    *hostv1.Capacity
	routed      bool
	routesError string
	reports     map[types.UID]*hostv1.PodReport
	vms         int
	// snapshots is by ID, and nil before the host's first inventory.
	snapshots     map[string]*hostv1.SnapshotReport
	snapshotBytes int64
	// silentSince is when the host was last known, or else when this term first heard of it.
	silentSince time.Time
	// store is what the listeners last heard of.
	store Store
}

func (h *host) obstacle() (Obstacle, string) {
	switch {
	case h.link == Awaited:
		return NotAnswered, ""
	case h.link == Unreachable:
		return NoContact, h.linkError
	case h.lease.GivenUp || h.leased && !h.lease.Open && h.lease.Reason != "":
		return NoLease, h.lease.Message
	case h.info.GetProblem() != "":
		return CannotRunVMs, h.info.GetProblem()
	case h.spec.Address.Is6():
		return RoutesFailed, "the overlay needs an IPv4 address on every host"
	case h.routesError != "":
		return RoutesFailed, h.routesError
	case !h.routed:
		return RoutesPending, ""
	case h.spec.SharesNode && h.spec.Reserved == scheduler.Resources{}:
		return NotReserved, ""
	case h.leased && !h.lease.Open:
		return LeasePending, ""
	}
	return "", ""
}

// usable is the host's capacity, with its offer cut to the share that its node has reserved.
func (h *host) usable() *hostv1.Capacity {
	setAside, reserved := scheduler.ResourcesOf(h.info.GetSetAside()), h.spec.Reserved
	if h.capacity.GetOffered() == nil || reserved == (scheduler.Resources{}) {
		return h.capacity
	}
	share := func(offered, reserved, setAside int64) int64 {
		if reserved >= setAside {
			return offered
		}
		return int64(float64(offered) * float64(reserved) / float64(setAside))
	}
	capacity := proto.CloneOf(h.capacity)
	capacity.Offered.MilliCpu = share(capacity.Offered.MilliCpu, reserved.MilliCPU, setAside.MilliCPU)
	capacity.Offered.MemoryBytes = share(capacity.Offered.MemoryBytes, reserved.MemoryBytes, setAside.MemoryBytes)
	return capacity
}

// SetHosts adds or updates hosts. All recorded blocks are adopted before any new one is assigned.
func (l *Ledger) SetHosts(specs map[string]HostSpec) {
	l.mu.Lock()
	defer l.unlock()
	names := slices.Sorted(maps.Keys(specs))
	for _, name := range names {
		l.book.AdoptBlock(name, specs[name].Block)
	}
	for _, name := range names {
		h := l.hosts[name]
		if h == nil {
			h = &host{name: name, slot: len(l.candidates), link: Awaited, silentSince: l.config.Now(), reports: map[types.UID]*hostv1.PodReport{}}
			h.lease, h.leased = l.leases[name], l.config.Leased
			l.hosts[name] = h
			l.candidates = append(l.candidates, scheduler.Host{Name: name})
		}
		if h.spec.Address != specs[name].Address {
			l.routesChanged()
		}
		h.spec = specs[name]
		h.relabel()
		l.book.AssignBlock(name)
		l.refresh(h)
	}
}

// RemoveHost forgets a host and all that it reported. Pods placed on it keep their claims until
// they are released.
func (l *Ledger) RemoveHost(name string) {
	l.mu.Lock()
	defer l.unlock()
	h := l.hosts[name]
	if h == nil {
		return
	}
	h.session = nil
	for uid := range h.reports {
		l.setReport(h, uid, nil)
	}
	l.replaceSnapshots(h, nil)
	last := len(l.candidates) - 1
	l.candidates[h.slot] = l.candidates[last]
	l.hosts[l.candidates[h.slot].Name].slot = h.slot
	l.candidates = l.candidates[:last]
	delete(l.hosts, name)

	l.book.ReleaseBlock(name)
	for _, other := range l.candidates {
		if l.book.AssignBlock(other.Name) {
			l.hostChanged(other.Name)
		}
	}
	l.wakePodsOn(h)
	l.hostChanged(name)
	l.routesChanged()
	l.storesChanged()
}

// refresh brings the host's candidate up to date, and tells the listeners.
func (l *Ledger) refresh(h *host) {
	candidate := &l.candidates[h.slot]
	before := *candidate
	obstacle, _ := h.obstacle()
	candidate.Ready, candidate.Cordoned = obstacle == "", h.spec.Cordoned
	candidate.Architecture, candidate.Labels = h.info.GetArchitecture(), h.labels
	candidate.Platform = scheduler.PlatformOf(h.info.GetPlatform())
	candidate.Offered = scheduler.ResourcesOf(h.usable().GetOffered())
	candidate.Used = scheduler.ResourcesOf(h.capacity.GetUsed())
	if booked := l.bookings[h.name]; booked != nil {
		candidate.Used = candidate.Used.Add(booked.reserved)
	}
	candidate.SetPods(l.podsOn(h.name))
	l.hostChanged(h.name)
	l.refreshStore(h)

	opened := !before.Ready || before.Cordoned || !maps.Equal(before.Labels, candidate.Labels)
	freed := before.Offered.Sub(before.Used).Lacks(candidate.Offered.Sub(candidate.Used)) != ""
	if candidate.Ready && !candidate.Cordoned && (opened || freed) {
		l.roomGrew()
	}
}

func (l *Ledger) wakePodsOn(h *host) {
	for uid := range h.reports {
		l.podChanged(uid)
	}
	if booked := l.bookings[h.name]; booked != nil {
		for uid := range booked.claims {
			l.podChanged(uid)
		}
	}
}

// Host describes one host. Its Link is Absent when the ledger does not have it.
func (l *Ledger) Host(name string) Host {
	l.mu.Lock()
	defer l.mu.Unlock()
	if h := l.hosts[name]; h != nil {
		return l.describe(h)
	}
	return Host{Name: name}
}

// Hosts describes every host, in no particular order.
func (l *Ledger) Hosts() []Host {
	l.mu.Lock()
	defer l.mu.Unlock()
	hosts := make([]Host, 0, len(l.hosts))
	for _, h := range l.hosts {
		hosts = append(hosts, l.describe(h))
	}
	return hosts
}

func (l *Ledger) describe(h *host) Host {
	described := Host{Name: h.name, HostSpec: h.spec, Link: h.link, Lease: h.lease, Info: h.info, Capacity: h.usable(), VMs: h.vms}
	described.Snapshots, described.SnapshotBytes = len(h.snapshots), h.snapshotBytes
	described.Volumes, described.VolumeNeeded = l.volumes.on(h)
	described.Block = l.book.Block(h.name)
	described.Obstacle, described.Detail = h.obstacle()
	if booked := l.bookings[h.name]; booked != nil {
		described.Placed = len(booked.claims)
	}
	return described
}

// Peers says which addresses are on which host, by host name.
func (l *Ledger) Peers() []*hostv1.Routes_Peer {
	l.mu.Lock()
	defer l.mu.Unlock()
	// A new term enters its pods first. Until the blocks follow, each of them would be a route to sort.
	if len(l.hosts) == 0 {
		return nil
	}
	prefixes := l.book.Prefixes()
	peers := make([]*hostv1.Routes_Peer, 0, len(l.hosts))
	for name, h := range l.hosts {
		// One host with a bad address must not make the others refuse the whole table.
		if !h.spec.Address.Is4() {
			continue
		}
		peer := &hostv1.Routes_Peer{Name: name, Address: h.spec.Address.String()}
		for _, prefix := range prefixes[name] {
			peer.Prefixes = append(peer.Prefixes, prefix.String())
		}
		peers = append(peers, peer)
	}
	slices.SortFunc(peers, func(a, b *hostv1.Routes_Peer) int { return cmp.Compare(a.GetName(), b.GetName()) })
	return peers
}
