package copies

import (
	"context"
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"time"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/pool/ledger"
)

const (
	// maxPeers is how many hosts a source names.
	maxPeers = 8
	// artifactTimeout bounds the reading of the registry's credentials.
	artifactTimeout = 5 * time.Second
)

// Status is the state of a wanted snapshot at one moment.
type Status struct {
	// Manifest, Origin and Bytes are zero until a host has reported the snapshot in this term,
	// but for a manifest that was given to Want.
	Manifest string
	Origin   *snapshotv1.Origin
	Bytes    int64
	// Holders are the hosts that answer and have a whole copy, in order.
	Holders []string
	// Wanted is the setting, or less for the reason in Shortfall.
	Wanted    int
	Shortfall string
	// Durable is true while that many hosts that are not being drained hold it. Otherwise Why says why not.
	Durable bool
	Why     string
	// Failing is true when too few hosts are left to ask that answer and have not failed at it.
	Failing bool
	// Failure is the cause of a copy that has failed, and has not been made since.
	Failure string
	// OverQuota is true for an uncommitted snapshot that its namespace has no room for. It is not copied.
	OverQuota bool
	// Lost is true when every host has answered without a copy, and none is known to be in the registry.
	// A host that joins with its old disk may still bring one.
	Lost bool
	// Artifact is its reference in the registry once it is there. PushFailure is why it is not.
	Artifact, PushFailure string
}

func (s Status) equal(other Status) bool {
	if s.Origin != other.Origin {
		return false
	}
	s.Origin, other.Origin = nil, nil
	return reflect.DeepEqual(s, other)
}

// Status describes a snapshot. It has only Why for one that is not wanted.
func (k *Keeper) Status(id string) Status {
	k.mu.Lock()
	defer k.mu.Unlock()
	e := k.entries[id]
	if e == nil || !e.wanted {
		return Status{Why: "the pool does not keep the snapshot"}
	}
	return k.status(e, k.observe(e))
}

// observe brings an entry up to date with the ledger.
func (k *Keeper) observe(e *entry) *situation {
	s := &situation{
		Settings: k.Settings, Holdings: k.Ledger.Snapshot(e.id, e.manifest), manifest: e.manifest, committed: e.committed, imported: e.imported,
		holding: map[string]bool{}, dropping: e.dropping, setbacks: e.setbacks, incoming: k.incoming, now: time.Now(),
	}
	if e.ofVolume() {
		s.Settings.Copies = max(s.Settings.Copies, minVolumeCopies)
	}
	for host, report := range s.Holdings.Copies {
		if report.GetName().GetNamespace() != e.name.GetNamespace() && report.GetDamage() == "" {
			delete(s.Holdings.Copies, host)
		}
	}
	for host, report := range s.Twins {
		if report.GetName().GetNamespace() != e.name.GetNamespace() {
			delete(s.Twins, host)
		}
	}
	if report := s.sample(); report != nil && e.origin == nil && e.wanted {
		k.setManifest(e, report.GetManifest())
		s.manifest, e.origin, e.bytes = e.manifest, report.GetOrigin(), report.GetStoredBytes()
	}
	if e.origin != nil && !e.admitted {
		e.admitted = e.committed || e.ofVolume() || k.admit(e.name.GetNamespace(), e.manifest, e.bytes) == nil
	}
	if k.Registry != nil && !e.ofVolume() {
		s.pushed = e.artifact != ""
		s.mayBePushed = s.pushed || e.committed
	}

	for _, store := range s.Stores {
		report := s.Holdings.Copies[store.Name]
		if s.whole(report) {
			s.bundle = store.Bundle
			if e.wanted && !e.dropping[store.Name] {
				delete(e.setbacks, store.Name)
			}
		}
	}
	for host, t := range e.holding {
		// A finished transfer counts until the watch has caught up with it.
		if !t.landed.IsZero() && (s.whole(s.Holdings.Copies[host]) || s.now.Sub(t.landed) >= watchLag) {
			delete(e.holding, host)
		} else {
			s.holding[host] = true
		}
	}
	for host := range e.dropping {
		if s.Holdings.Copies[host] == nil {
			delete(e.dropping, host)
		}
	}
	return s
}

func (k *Keeper) status(e *entry, s *situation) Status {
	c := s.count()
	status := Status{
		Manifest: e.manifest, Origin: e.origin, Bytes: e.bytes, Holders: c.holders(), Wanted: c.wanted, Shortfall: s.shortfall(&c),
		Durable: c.durable(), Why: s.why(&c), Failing: s.failing(&c), Failure: s.failure(), Lost: s.lost(&c),
		Artifact: e.artifact, PushFailure: e.pushSetback.cause,
	}
	if e.origin != nil && !e.admitted {
		if err := k.admit(e.name.GetNamespace(), e.manifest, e.bytes); err != nil {
			status.Durable, status.OverQuota, status.Why = false, true, err.Error()
		}
	}
	return status
}

// Source tells a host where to get a wanted snapshot, under a fresh grant.
func (k *Keeper) Source(id, forHost string) (*snapshotv1.Source, error) {
	k.mu.Lock()
	e := k.entries[id]
	if e == nil || !e.wanted {
		k.mu.Unlock()
		return nil, fmt.Errorf("the pool does not keep snapshot %s", id)
	}
	s := k.observe(e)
	c, namespace, reference := s.count(), e.name.GetNamespace(), e.artifact
	k.mu.Unlock()

	holders := c.holders()
	// Forks that start together should not all turn to one host first.
	rand.Shuffle(len(holders), func(i, j int) { holders[i], holders[j] = holders[j], holders[i] })
	source := &snapshotv1.Source{}
	named := map[string]bool{forHost: true}
	for _, host := range slices.Concat(holders, s.twins(), names(c.spoiled)) {
		if !named[host] && len(source.Peers) < maxPeers {
			named[host] = true
			source.Peers = append(source.Peers, k.Ledger.Host(host).Peer())
		}
	}
	if s.manifest != "" {
		source.Subject = manifestSubject(s.manifest)
		var err error
		if source.Grant, err = k.Grant(source.Subject, forHost); err != nil {
			return nil, fmt.Errorf("grant snapshot %s to host %s: %w", id, forHost, err)
		}
	}
	if !s.mayBePushed || reference == "" && len(holders) > 0 {
		return source, nil
	}
	if reference == "" {
		reference = k.Registry.Reference(id)
	}
	ctx, cancel := context.WithTimeout(context.Background(), artifactTimeout)
	defer cancel()
	var err error
	// The registry is only a fallback while a host has the snapshot.
	if source.Artifact, err = k.Registry.Artifact(ctx, namespace, reference); err != nil && len(source.Peers) == 0 && s.Holdings.Copies[forHost] == nil {
		return nil, err
	}
	return source, nil
}

// Handover returns how many of a draining host's copies are still needed there, and why one is.
func (k *Keeper) Handover(host string) (left int, why string) {
	ids := k.Ledger.SnapshotsOn(host)
	slices.Sort(ids)
	for _, id := range ids {
		if reason := k.neededOn(id, host); reason != "" {
			if left++; why == "" {
				why = reason
			}
		}
	}
	return left, why
}

func (k *Keeper) neededOn(id, host string) string {
	k.mu.Lock()
	defer k.mu.Unlock()
	e := k.entries[id]
	_, released := k.released.Get(id)
	switch {
	case released && (e == nil || !k.twinWaits(e)), e != nil && e.orphan:
		return ""
	case e == nil || !e.wanted:
		return fmt.Sprintf("snapshot %s: it is not yet known whether it is needed", id)
	}
	s := k.observe(e)
	if !slices.ContainsFunc(s.Stores, func(store ledger.Store) bool { return store.Name == host && store.Draining }) {
		return describe(e.name) + ": the drain has only just begun"
	}
	if why := s.handedOver(); why != "" {
		return describe(e.name) + ": " + why
	}
	return ""
}
