package ledger

import (
	"maps"
	"slices"
	"time"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
)

// Store is a host as a place for copies of snapshots.
type Store struct {
	Name string
	// Known is true while the host's reports are current. Otherwise they are its last word, if it
	// has been Heard in this term, and it has said nothing since SilentSince.
	Known, Heard bool
	SilentSince  time.Time
	// Open is true for a host that takes new pods.
	Open bool
	// Draining is true for a host that is being drained or was declared dead, and GivenUp for one
	// that is not waited for.
	Draining, GivenUp bool
	// Bundle is the digest of what its new VMs run on.
	Bundle string
	// Bytes adds up the sizes of its copies.
	Bytes int64
}

// Holdings is what the hosts have of one snapshot at one moment.
type Holdings struct {
	// Stores has every host of the pool. It is shared and must not be changed.
	Stores []Store
	// Copies is by host, and has the last word of silent hosts too.
	Copies map[string]*hostv1.SnapshotReport
	// Twins is by host, and has copies of the same manifest under other IDs.
	Twins map[string]*hostv1.SnapshotReport
}

type snapshotIndex struct {
	// copies is by ID, then by host.
	copies map[string]map[string]*hostv1.SnapshotReport
	// ids is by manifest, and counts the copies of each ID.
	ids map[string]map[string]int
	// stores is nil when it has to be built again.
	stores []Store
}

func newSnapshotIndex() snapshotIndex {
	return snapshotIndex{copies: map[string]map[string]*hostv1.SnapshotReport{}, ids: map[string]map[string]int{}}
}

// Snapshot describes the copies of a snapshot. The manifest, which may be empty, finds its twins.
func (l *Ledger) Snapshot(id, manifest string) Holdings {
	l.mu.Lock()
	defer l.mu.Unlock()
	index := &l.snapshots
	if index.stores == nil {
		for _, candidate := range l.candidates {
			index.stores = append(index.stores, l.hosts[candidate.Name].store)
		}
	}
	held := Holdings{Stores: index.stores, Copies: maps.Clone(index.copies[id]), Twins: map[string]*hostv1.SnapshotReport{}}
	for twin := range index.ids[manifest] {
		for name, report := range index.copies[twin] {
			if twin != id && report.GetManifest() == manifest && (held.Twins[name] == nil || report.GetDamage() == "") {
				held.Twins[name] = report
			}
		}
	}
	return held
}

// SnapshotsOn lists the IDs of the snapshots that a host holds, or last said that it held.
func (l *Ledger) SnapshotsOn(name string) []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	if h := l.hosts[name]; h != nil {
		return slices.Collect(maps.Keys(h.snapshots))
	}
	return nil
}

// SnapshotIDs lists the snapshots that any host holds.
func (l *Ledger) SnapshotIDs() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Collect(maps.Keys(l.snapshots.copies))
}

func (l *Ledger) replaceSnapshots(h *host, inventory map[string]*hostv1.SnapshotReport) {
	if h.snapshots == nil {
		h.snapshots = map[string]*hostv1.SnapshotReport{}
	}
	for id := range h.snapshots {
		if inventory[id] == nil {
			l.setSnapshot(h, id, nil)
		}
	}
	for id, report := range inventory {
		l.setSnapshot(h, id, report)
	}
}

// setSnapshot replaces what the host says of a snapshot. Nil means nothing. Reports have no
// version, so only the watch may bring them: a reply could overtake it.
func (l *Ledger) setSnapshot(h *host, id string, report *hostv1.SnapshotReport) {
	index, last := &l.snapshots, h.snapshots[id]
	if id == "" || last == nil && report == nil {
		return
	}
	h.snapshotBytes += report.GetStoredBytes() - last.GetStoredBytes()
	if last != nil {
		delete(h.snapshots, id)
		if delete(index.copies[id], h.name); len(index.copies[id]) == 0 {
			delete(index.copies, id)
		}
		index.count(last.GetManifest(), id, -1)
	}
	if report != nil {
		if index.copies[id] == nil {
			index.copies[id] = map[string]*hostv1.SnapshotReport{}
		}
		h.snapshots[id], index.copies[id][h.name] = report, report
		index.count(report.GetManifest(), id, 1)
	}
	for _, listener := range l.listeners {
		if listener.Snapshot != nil {
			listener.Snapshot(id)
		}
	}
}

func (x *snapshotIndex) count(manifest, id string, change int) {
	if manifest == "" {
		return
	}
	if x.ids[manifest] == nil {
		x.ids[manifest] = map[string]int{}
	}
	ids := x.ids[manifest]
	if ids[id] += change; ids[id] == 0 {
		delete(ids, id)
	}
	if len(ids) == 0 {
		delete(x.ids, manifest)
	}
}

func (l *Ledger) refreshStore(h *host) {
	before := h.store
	h.store = Store{
		Name: h.name, Known: h.link == Known, Heard: h.snapshots != nil, SilentSince: h.silentSince,
		Open: l.candidates[h.slot].Ready && !h.spec.Cordoned, Draining: h.spec.Draining || h.lease.Dead, GivenUp: h.lease.GivenUp,
		Bundle: h.info.GetBundle(), Bytes: h.snapshotBytes,
	}
	if h.store != before {
		l.snapshots.stores = nil
	}
	if before.Name == "" || before.Known != h.store.Known || before.Draining != h.store.Draining || before.GivenUp != h.store.GivenUp {
		l.storesChanged()
	}
}

func (l *Ledger) storesChanged() {
	l.snapshots.stores = nil
	for _, listener := range l.listeners {
		if listener.Stores != nil {
			listener.Stores()
		}
	}
}
