package leases

import (
	"maps"
	"slices"
	"time"

	"github.com/vmpool/vmpool/api/v1alpha1"
)

const (
	// vouchedWithin is how recent a vouch must be to show that a host still reaches that witness.
	vouchedWithin = 5 * time.Second
	// accountLife is how long a witness's word on that counts.
	accountLife = 5 * time.Second
)

// account is a witness's answer to Recall, and when it was asked.
type account struct {
	vouching bool
	at       time.Time
}

// denial is the highest serial that a witness has denied, and when it confirmed that.
type denial struct {
	serial int64
	at     time.Time
}

// Errand is what the leader wants of one witness.
type Errand struct {
	// Recall names the hosts to ask about.
	Recall []string
	// Deny has the serial up to which each host is to be denied.
	Deny map[string]int64
}

// Errands returns what is wanted of each witness now. It goes by the records, so a new leader repeats
// the denials of the last, and each is wanted until it has been confirmed.
func (b *Book) Errands(now time.Time) map[Peer]*Errand {
	errands := map[Peer]*Errand{}
	of := func(witness Peer) *Errand {
		if errands[witness] == nil {
			errands[witness] = &Errand{Deny: map[string]int64{}}
		}
		return errands[witness]
	}
	for witness, serials := range b.owed {
		maps.Copy(of(witness).Deny, serials)
	}
	for name, m := range b.members {
		switch serial := m.newest().Serial; {
		case m.in(v1alpha1.LeaseRevoked), m.in(v1alpha1.LeaseExpired):
			for witness := range b.witnessesOf(m) {
				if m.denials[witness].serial < serial {
					of(witness).Deny[name] = serial
				}
			}
		case m.quiet(now) >= missedAfter:
			for witness := range b.witnessesOf(m) {
				of(witness).Recall = append(of(witness).Recall, name)
			}
		}
	}
	return errands
}

// Denials returns all that a witness must have denied, for one that has no record of its own.
func (b *Book) Denials(witness Peer) map[string]int64 {
	serials := map[string]int64{}
	maps.Copy(serials, b.owed[witness])
	for name, m := range b.members {
		if !m.in(v1alpha1.LeaseHeld) && b.witnessesOf(m)[witness] {
			serials[name] = m.newest().Serial
		}
	}
	return serials
}

// witnessesOf returns those of all listed terms that are still in the pool. One that has left may go
// on vouching, so it never counts as having denied.
func (b *Book) witnessesOf(m *member) map[Peer]bool {
	witnesses := map[Peer]bool{}
	for _, terms := range m.terms() {
		for _, witness := range terms.Witnesses {
			if b.find(peerOf(witness)) != nil {
				witnesses[peerOf(witness)] = true
			}
		}
	}
	return witnesses
}

// Recalled notes a witness's word that it had not vouched for a host for that long when it was asked.
func (b *Book) Recalled(witness Peer, host string, quiet time.Duration, askedAt time.Time) {
	if m := b.members[host]; m != nil {
		m.accounts[witness] = account{vouching: quiet < vouchedWithin, at: askedAt}
	}
}

// Denied notes that a witness has confirmed a denial.
func (b *Book) Denied(witness Peer, host string, serial int64, now time.Time) {
	if owed := b.owed[witness]; owed[host] <= serial {
		if delete(owed, host); len(owed) == 0 {
			delete(b.owed, witness)
		}
	}
	if m := b.members[host]; m != nil && m.denials[witness].serial < serial {
		m.denials[witness] = denial{serial: serial, at: now}
	}
}

// A keeper needs half of its witnesses, and the leader more than half, so the two always overlap.
func toRenew(terms v1alpha1.LeaseTerms) int { return (len(terms.Witnesses) + 1) / 2 }
func toDeny(terms v1alpha1.LeaseTerms) int  { return len(terms.Witnesses)/2 + 1 }

// deniedSince returns when too few witnesses were left to renew the terms.
func (m *member) deniedSince(terms v1alpha1.LeaseTerms) (since time.Time, denied bool) {
	var times []time.Time
	for _, witness := range terms.Witnesses {
		if denial, confirmed := m.denials[peerOf(witness)]; confirmed && denial.serial >= m.newest().Serial {
			times = append(times, denial.at)
		}
	}
	if len(times) < toDeny(terms) {
		return since, false
	}
	slices.SortFunc(times, time.Time.Compare)
	return times[toDeny(terms)-1], true
}

// tally counts the witnesses that vouch for the host, and those that do not although it has had the
// time to turn to them.
func (m *member) tally(terms v1alpha1.LeaseTerms, now time.Time) (vouching, idle int) {
	for _, witness := range terms.Witnesses {
		switch account, given := m.accounts[peerOf(witness)]; {
		case !given || now.Sub(account.at) >= accountLife:
		case account.vouching:
			vouching++
		case m.quiet(account.at) >= silentAfter:
			idle++
		}
	}
	return vouching, idle
}

// vouched reports whether the witnesses say that they renew the lease.
func (m *member) vouched(now time.Time) bool {
	return slices.ContainsFunc(m.terms(), func(terms v1alpha1.LeaseTerms) bool {
		vouching, _ := m.tally(terms, now)
		return vouching > 0 && vouching >= toRenew(terms)
	})
}

// forsaken reports whether the witnesses say that they cannot be renewing it.
func (m *member) forsaken(now time.Time) bool {
	return !slices.ContainsFunc(m.terms(), func(terms v1alpha1.LeaseTerms) bool {
		_, idle := m.tally(terms, now)
		return idle < toDeny(terms)
	})
}
