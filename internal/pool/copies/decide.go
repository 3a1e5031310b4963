package copies

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/pool/ledger"
)

// situation is all that the care of one wanted snapshot depends on.
type situation struct {
	Settings
	ledger.Holdings
	// manifest is empty until the snapshot has been made or imported.
	manifest  string
	committed bool
	// pushed is set when the registry is known to have the snapshot, and mayBePushed when it is worth asking.
	pushed, mayBePushed bool
	imported            bool
	// holding and dropping are the hosts that have been told to get a copy, or to let go of theirs.
	holding, dropping map[string]bool
	// setbacks is by host.
	setbacks map[string]setback
	// incoming counts each host's transfers, of all snapshots.
	incoming map[string]int
	bundle   string
	now      time.Time
}

// setback is an order that has failed, and is not repeated until a time.
type setback struct {
	failures int
	until    time.Time
	cause    string
}

func (s setback) after(err error, now time.Time) setback {
	const first, longest = 500 * time.Millisecond, 2 * time.Minute
	return setback{failures: s.failures + 1, until: now.Add(min(first<<min(s.failures, 10), longest)), cause: err.Error()}
}

// census sorts the hosts by what they have of a snapshot.
type census struct {
	// wanted is the setting, or the number of hosts that can count if that is less.
	wanted int
	// staying is the number of hosts that are not being drained.
	staying int
	// safe are the whole copies that count towards wanted, and leaving those on draining hosts.
	safe, leaving []ledger.Store
	// spoiled are copies that are damaged, or of another manifest.
	spoiled []ledger.Store
	// silent are the hosts that do not answer and may have a copy.
	silent []string
	// awaited is how many of those are still counted on, and patience is when that next changes.
	awaited  int
	patience time.Time
}

func (s *situation) whole(report *hostv1.SnapshotReport) bool {
	return report != nil && report.GetManifest() == s.manifest && report.GetDamage() == ""
}

func (s *situation) count() census {
	var c census
	for _, store := range s.Stores {
		if !store.Draining {
			c.staying++
		}
	}
	c.wanted = max(1, min(s.Settings.Copies, cmp.Or(c.staying, len(s.Stores))))
	for _, store := range s.Stores {
		report := s.Holdings.Copies[store.Name]
		leaving := store.Draining && c.staying > 0
		switch {
		case !store.Known:
			if report == nil && store.Heard {
				continue
			}
			c.silent = append(c.silent, store.Name)
			// A new snapshot waits for no one. An old one is not copied because hostd restarts.
			if until := store.SilentSince.Add(s.ReplaceAfter); s.committed && !leaving && !store.GivenUp && s.now.Before(until) && (report == nil || s.whole(report)) {
				c.awaited++
				c.patience = sooner(c.patience, until)
			}
		case report == nil || s.dropping[store.Name]:
		case !s.whole(report):
			c.spoiled = append(c.spoiled, store)
		case leaving:
			c.leaving = append(c.leaving, store)
		default:
			c.safe = append(c.safe, store)
		}
	}
	slices.Sort(c.silent)
	return c
}

func (c *census) durable() bool { return len(c.safe) >= c.wanted }

func (c *census) holders() []string { return names(slices.Concat(c.safe, c.leaving)) }

// plan is the orders that a snapshot needs now.
type plan struct {
	hold, drop []string
	// cancel are transfers that are no longer of use.
	cancel []string
	// again is when to look again although nothing has happened. It may be zero.
	again time.Time
}

func decide(s *situation) plan {
	c := s.count()
	if c.durable() {
		p := plan{cancel: slices.Sorted(maps.Keys(s.holding))}
		// Not a transfer whose copy has arrived before its reply.
		p.cancel = slices.DeleteFunc(p.cancel, func(host string) bool { return s.whole(s.Holdings.Copies[host]) })
		if s.committed {
			p.drop, p.again = s.unshunned(surplus(s, &c))
		}
		return p
	}

	p := plan{again: c.patience}
	missing := c.wanted - len(c.safe) - c.awaited
	if s.manifest == "" {
		// A tag could change between two fetches, so one host settles what an import is.
		missing = 1
	}
	var free []ledger.Store
	sourced := s.sourced(&c)
	for _, store := range s.Stores {
		report := s.Holdings.Copies[store.Name]
		fit := store.Known && (!store.Draining || c.staying == 0)
		switch {
		case s.whole(report) && !s.dropping[store.Name]:
		case s.holding[store.Name] && fit:
			missing--
		case s.holding[store.Name]:
			p.cancel = append(p.cancel, store.Name)
		case !fit:
		case report.GetManifest() != "" && report.GetManifest() != s.manifest:
			// The host refuses a second manifest under one ID.
			if len(c.holders()) > 0 && !s.dropping[store.Name] {
				p.drop = append(p.drop, store.Name)
			}
		case sourced || report != nil:
			free = append(free, store)
		}
	}
	slices.SortFunc(free, s.compareTargets)
	var targets []string
	for _, store := range free {
		targets = append(targets, store.Name)
	}
	targets, retry := s.unshunned(targets)
	p.hold = targets[:max(0, min(missing, len(targets)))]
	if len(p.hold) < missing {
		p.again = sooner(p.again, retry)
	}
	p.drop, retry = s.unshunned(p.drop)
	p.again = sooner(p.again, retry)
	return p
}

// sourced reports whether a host with nothing could get the snapshot from somewhere.
func (s *situation) sourced(c *census) bool {
	// Copies that are damaged in different places make a whole one.
	return s.mayBePushed || len(c.holders()) > 0 || len(c.spoiled) > 1 || len(s.twins()) > 0
}

func (s *situation) twins() []string {
	var hosts []string
	for _, store := range s.Stores {
		if store.Known && s.Twins[store.Name] != nil {
			hosts = append(hosts, store.Name)
		}
	}
	return hosts
}

// compareTargets puts first the hosts that have least to fetch, and then spreads the load.
func (s *situation) compareTargets(a, b ledger.Store) int {
	first := func(test func(ledger.Store) bool) int {
		switch {
		case test(a) == test(b):
			return 0
		case test(a):
			return -1
		}
		return 1
	}
	return cmp.Or(
		cmp.Compare(s.setbacks[a.Name].failures, s.setbacks[b.Name].failures),
		first(func(h ledger.Store) bool { return s.Holdings.Copies[h.Name] != nil || s.Twins[h.Name] != nil }),
		first(func(h ledger.Store) bool { return h.Open }),
		first(func(h ledger.Store) bool { return h.Bundle == s.bundle }),
		cmp.Compare(s.incoming[a.Name], s.incoming[b.Name]),
		cmp.Compare(a.Bytes, b.Bytes),
		cmp.Compare(a.Name, b.Name),
	)
}

// surplus lists the copies that a durable snapshot can do without.
func surplus(s *situation, c *census) []string {
	// A pool with too few hosts keeps what it has: a drained host may well come back.
	if len(c.safe) < s.Settings.Copies {
		return nil
	}
	safe := slices.SortedFunc(slices.Values(c.safe), s.compareTargets)
	return names(slices.Concat(safe[s.Settings.Copies:], c.leaving, c.spoiled))
}

// unshunned leaves out the hosts that have failed lately, and says when the first of those is due.
func (s *situation) unshunned(hosts []string) (due []string, next time.Time) {
	for _, host := range hosts {
		if until := s.setbacks[host].until; s.now.Before(until) {
			next = sooner(next, until)
		} else {
			due = append(due, host)
		}
	}
	return due, next
}

// lost is true only when every host has answered, and the registry is not worth waiting for.
func (s *situation) lost(c *census) bool {
	return s.committed && len(s.Holdings.Copies) == 0 && len(s.Twins) == 0 && len(c.silent) == 0 &&
		!s.pushed && (!s.mayBePushed || len(s.setbacks) > 0)
}

func (s *situation) failing(c *census) bool {
	hopeful := 0
	for _, store := range s.Stores {
		if store.Known && (!store.Draining || c.staying == 0) && s.setbacks[store.Name].failures == 0 {
			hopeful++
		}
	}
	return s.manifest != "" && !c.durable() && hopeful < c.wanted
}

// shortfall says why fewer copies are wanted than the setting asks for.
func (s *situation) shortfall(c *census) string {
	switch {
	case c.wanted >= s.Settings.Copies:
		return ""
	case len(s.Stores) == 0:
		return "the pool has no host"
	case c.staying > 0 && c.staying < len(s.Stores):
		return fmt.Sprintf("the pool has only %s not dead or being drained", plural(c.staying, "host that is", "hosts that are"))
	}
	return "the pool has only " + plural(len(s.Stores), "host", "hosts")
}

// why says what keeps a snapshot from being durable.
func (s *situation) why(c *census) string {
	if c.durable() {
		return ""
	}
	text := fmt.Sprintf("%d of %s", len(c.safe), plural(c.wanted, "copy", "copies"))
	for _, store := range c.spoiled {
		text += fmt.Sprintf("; the copy on %s is damaged (%.200s)", store.Name, cmp.Or(s.Holdings.Copies[store.Name].GetDamage(), "it has another manifest"))
	}
	if failure := s.failure(); failure != "" {
		return text + "; " + failure
	}
	if len(s.holding) > 0 {
		return text + "; copying to " + slices.Min(slices.Collect(maps.Keys(s.holding)))
	}
	unknown := c.silent
	if len(unknown) == 0 {
		unknown = names(slices.DeleteFunc(slices.Clone(s.Stores), func(h ledger.Store) bool { return h.Known || h.Draining }))
	}
	if len(unknown) > 0 {
		return text + fmt.Sprintf("; host %s does not answer", unknown[0])
	}
	if s.lost(c) {
		return "no host of the pool has a copy"
	}
	return text
}

func (s *situation) failure() string {
	if len(s.setbacks) == 0 {
		return ""
	}
	host := slices.Min(slices.Collect(maps.Keys(s.setbacks)))
	return fmt.Sprintf("host %s could not make a copy: %.400s", host, s.setbacks[host].cause)
}

// handedOver says why a draining host's copy is still needed, or nothing if it is not.
func (s *situation) handedOver() string {
	switch c := s.count(); {
	case c.staying == 0 && s.pushed && !s.imported:
		return ""
	case c.staying == 0:
		return "the pool has no other host to take it"
	default:
		return s.why(&c)
	}
}

// sample returns a report of the manifest, preferring a whole copy.
func (s *situation) sample() *hostv1.SnapshotReport {
	var found *hostv1.SnapshotReport
	for _, host := range slices.Sorted(maps.Keys(s.Holdings.Copies)) {
		report := s.Holdings.Copies[host]
		if report.GetOrigin() != nil && (s.manifest == "" || report.GetManifest() == s.manifest) && (found == nil || found.GetDamage() != "") {
			found = report
		}
	}
	return found
}

func manifestSubject(manifest string) *snapshotv1.Subject {
	return &snapshotv1.Subject{Kind: &snapshotv1.Subject_Manifest{Manifest: manifest}}
}

func names(stores []ledger.Store) []string {
	var hosts []string
	for _, store := range stores {
		hosts = append(hosts, store.Name)
	}
	slices.Sort(hosts)
	return hosts
}

// sooner returns the earlier of two times, of which zero means never.
func sooner(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

func plural(n int, one, many string) string {
	if n == 1 {
		return "1 " + one
	}
	return fmt.Sprintf("%d %s", n, many)
}
