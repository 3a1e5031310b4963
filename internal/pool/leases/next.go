package leases

import (
	"slices"
	"time"

	"github.com/vmpool/vmpool/api/v1alpha1"
)

// maxTerms bounds the record of a host that keeps returning and never stores its new terms.
const maxTerms = 16

// Margin is how much longer than a lease the leader waits: the time in which a host stops its VMs
// even if its keeper is frozen, and a share for clocks that run apart.
func Margin(lease time.Duration) time.Duration { return 2*time.Second + lease/8 }

// Next returns what a host's status.lease should become, or nil. The write must be conditional on the
// VMHost that was last entered, and counts only once its outcome has been entered.
func (b *Book) Next(name string, now time.Time) *v1alpha1.HostLease {
	m := b.members[name]
	switch {
	case m == nil || m.dead && m.in(v1alpha1.LeaseExpired):
	case m.dead:
		return lease(v1alpha1.LeaseExpired, m.terms()...)
	case m.record == nil && m.ask.Serial != 0 && m.ask.Paused && !m.hostd.Empty:
		// Its last VMHost was deleted, and its pods with it. A grant would resume their VMs.
		if m.hostd.Answers {
			return lease(v1alpha1.LeaseExpired, v1alpha1.LeaseTerms{Serial: m.ask.Serial})
		}
	case m.record == nil && m.hostd.Answers, m.in(v1alpha1.LeaseExpired) && m.hostd.Empty:
		if m.asking(now) {
			return lease(v1alpha1.LeaseHeld, v1alpha1.LeaseTerms{Serial: m.ask.Serial}, b.newTerms(m, now))
		}
	case m.in(v1alpha1.LeaseRevoked):
		return b.nextOfRevoked(m, now)
	case m.in(v1alpha1.LeaseHeld):
		return b.nextOfHeld(m, now)
	}
	return nil
}

func (b *Book) nextOfHeld(m *member, now time.Time) *v1alpha1.HostLease {
	possible := m.possibleTerms()
	// One change at a time, and none that the keeper cannot take: each listed terms must be denied.
	if m.asking(now) && len(possible) == 1 {
		if next := b.newTerms(m, now); next.Seconds != possible[0].Seconds || !slices.Equal(next.Witnesses, possible[0].Witnesses) {
			possible = append(possible, next)
		}
	}
	sameTerms := func(a, b v1alpha1.LeaseTerms) bool { return a.Serial == b.Serial }
	switch {
	case !slices.EqualFunc(possible, m.terms(), sameTerms):
		return lease(v1alpha1.LeaseHeld, possible...)
	case m.unheard(now) && m.fenced() && m.forsaken(now) && b.sighted(now):
		return lease(v1alpha1.LeaseRevoked, possible...)
	}
	return nil
}

func (b *Book) nextOfRevoked(m *member, now time.Time) *v1alpha1.HostLease {
	// Some witnesses may have denied the old terms, and nothing undoes that.
	if possible := m.possibleTerms(); m.asking(now) && len(possible) < maxTerms {
		return lease(v1alpha1.LeaseHeld, append(possible, b.newTerms(m, now))...)
	}
	if end, certain := b.expiry(m); certain && !now.Before(end) && b.sighted(now) {
		return lease(v1alpha1.LeaseExpired, m.terms()...)
	}
	return nil
}

// expiry returns when the keeper of a revoked lease has paused its VMs, if that is certain to happen.
// A keeper counts from when it asked, which is before any grant or vouch that answered it.
func (b *Book) expiry(m *member) (end time.Time, certain bool) {
	if !m.fenced() {
		return end, false
	}
	renewable := []time.Time{b.began.Add(b.settings.ElectionLease), m.grantedAt}
	var longest time.Duration
	for _, terms := range m.terms() {
		deniedAt, denied := m.deniedSince(terms)
		if !denied {
			return end, false
		}
		renewable, longest = append(renewable, deniedAt), max(longest, durationOf(terms))
	}
	return slices.MaxFunc(renewable, time.Time.Compare).Add(longest + Margin(longest)), true
}

// possibleTerms returns a new list of all that the keeper may be holding. Its serial never falls, so
// that is what it last named, and whatever is newer.
func (m *member) possibleTerms() []v1alpha1.LeaseTerms {
	possible := slices.Clone(m.terms())
	if !m.asked {
		return possible
	}
	possible = slices.DeleteFunc(possible, func(terms v1alpha1.LeaseTerms) bool { return terms.Serial < m.ask.Serial })
	if len(possible) == 0 || possible[0].Serial != m.ask.Serial {
		possible = slices.Insert(possible, 0, v1alpha1.LeaseTerms{Serial: m.ask.Serial})
	}
	return possible
}

// fenced reports whether the keeper pauses its VMs when it is cut off, whichever terms it holds.
func (m *member) fenced() bool {
	unwitnessed := func(terms v1alpha1.LeaseTerms) bool { return len(terms.Witnesses) == 0 }
	return len(m.terms()) > 0 && !slices.ContainsFunc(m.terms(), unwitnessed) && !slices.ContainsFunc(m.possibleTerms(), unwitnessed)
}

// newTerms takes its serial from the clock where it can, so that no witness has denied it for an
// earlier host of the same name.
func (b *Book) newTerms(m *member, now time.Time) v1alpha1.LeaseTerms {
	return v1alpha1.LeaseTerms{
		Serial:    max(now.UnixMilli(), m.newest().Serial+1, m.ask.Serial+1),
		Seconds:   int32(b.settings.Duration / time.Second),
		Witnesses: b.chooseWitnesses(m, now),
	}
}

// unknown reports whether the terms only stand for something that a keeper holds, or for nothing.
func unknown(terms v1alpha1.LeaseTerms) bool { return terms.Seconds == 0 }

func durationOf(terms v1alpha1.LeaseTerms) time.Duration {
	return time.Duration(terms.Seconds) * time.Second
}

func lease(state v1alpha1.LeaseState, terms ...v1alpha1.LeaseTerms) *v1alpha1.HostLease {
	// The API takes an empty list, but not a null.
	return &v1alpha1.HostLease{State: state, Terms: append([]v1alpha1.LeaseTerms{}, terms...)}
}
