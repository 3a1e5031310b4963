package copies

import (
	"maps"
	"slices"

	"github.com/vmpool/vmpool/internal/pool/ledger"
)

// A released snapshot's copy on a silent host is a pending drop. The host's VMHost lists those, so
// that a later leader can tell them from orphans.

const (
	// maxPendingDrops bounds a VMHost's list. The oldest stay, since the host is likeliest to have them.
	maxPendingDrops = 1000
	// A silent host may have copies that it has not reported, so every release is listed until the list is this long.
	maxGuessedDrops = maxPendingDrops / 2
)

// OnPendingDrop calls found when a host's PendingDrops has more than its VMHost lists. It must not
// block, and must be set before Run.
func (k *Keeper) OnPendingDrop(found func(host string)) { k.foundPending = found }

// PendingDrops returns what a host's VMHost should list, given what it lists now.
func (k *Keeper) PendingDrops(host string, listed []string) []string {
	answers := k.Ledger.Host(host).Link == ledger.Known
	if answers && len(listed) == 0 {
		return nil
	}
	held := k.Ledger.SnapshotsOn(host)
	slices.Sort(held)
	if answers {
		return slices.DeleteFunc(slices.Clone(listed), func(id string) bool {
			_, found := slices.BinarySearch(held, id)
			return !found
		})
	}

	k.mu.Lock()
	defer k.mu.Unlock()
	pending := slices.Clone(listed)
	add := func(ids []string, limit int) {
		for _, id := range ids {
			if _, released := k.released.Get(id); released && len(pending) < limit && !slices.Contains(pending, id) {
				pending = append(pending, id)
			}
		}
	}
	add(held, maxPendingDrops)
	add(k.missed[host], maxGuessedDrops)
	return pending
}

// noteMissed remembers a release for the hosts that do not answer.
func (k *Keeper) noteMissed(id string) {
	silent := map[string]bool{}
	for _, store := range k.Ledger.Snapshot(id, "").Stores {
		if store.Known {
			continue
		}
		silent[store.Name] = true
		if ids := k.missed[store.Name]; len(ids) < maxGuessedDrops {
			k.missed[store.Name] = append(ids, id)
		}
	}
	maps.DeleteFunc(k.missed, func(host string, _ []string) bool { return !silent[host] })
}

// Lingering names the hosts that may still have a released snapshot, and whose VMHosts do not say so.
func (k *Keeper) Lingering(id string) []string {
	k.mu.Lock()
	defer k.mu.Unlock()
	return names(k.lingering(id))
}

func (k *Keeper) lingering(id string) (stores []ledger.Store) {
	held := k.Ledger.Snapshot(id, "")
	for _, store := range held.Stores {
		unlisted := func(limit int) bool {
			listed := k.ListedDrops(store.Name)
			return len(listed) < limit && !slices.Contains(listed, id)
		}
		if held.Copies[store.Name] != nil && (store.Known || unlisted(maxPendingDrops)) ||
			!store.Known && slices.Contains(k.missed[store.Name], id) && unlisted(maxGuessedDrops) {
			stores = append(stores, store)
		}
	}
	return stores
}

func (k *Keeper) announcePending(id string) {
	for _, store := range k.lingering(id) {
		if !store.Known {
			k.foundPending(store.Name)
		}
	}
}
