// Package leases is the leader's side of fencing. It renews each host's lease, chooses its witnesses,
// and gives a silent host up once its keeper has paused its VMs for certain.
//
// Book holds every decision, and has no I/O, clock or lock. Controller feeds it and carries it out.
package leases

import (
	"fmt"
	"iter"
	"maps"
	"net"
	"slices"
	"strconv"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/vmpool/vmpool/api/v1alpha1"
)

const (
	// DefaultDuration gives a silent host's pods up in about 35 s.
	DefaultDuration = 20 * time.Second
	// A keeper needs a few seconds to miss the leader and turn to its witnesses.
	minDuration = 8 * time.Second
	maxDuration = time.Hour

	// A keeper asks every second. After missedAfter its witnesses are asked about it, and after
	// silentAfter it is silent.
	missedAfter = 4 * time.Second
	silentAfter = 8 * time.Second
)

// CheckDuration refuses a length that terms cannot hold, or that would pause healthy hosts.
func CheckDuration(duration time.Duration) error {
	if duration < minDuration || duration > maxDuration || duration%time.Second != 0 {
		return fmt.Errorf("a host's lease must last a whole number of seconds, from %s to %s, not %s", minDuration, maxDuration, duration)
	}
	return nil
}

// Settings are the times that a leader goes by.
type Settings struct {
	// Duration is that of new terms.
	Duration time.Duration
	// ElectionLease is how long an earlier leader may go on granting after this term has begun.
	ElectionLease time.Duration
}

// Peer is a keeper: a host's name, and the key that it has shown.
type Peer struct{ Name, KeyFingerprint string }

func peerOf(witness v1alpha1.LeaseWitness) Peer { return Peer{witness.Name, witness.KeyFingerprint} }

// Ask is what a keeper says when it asks for a renewal.
type Ask struct {
	// Serial is that of the terms which it has on disk, or zero.
	Serial int64
	Paused bool
	// Unreachable names the witnesses that it cannot connect to.
	Unreachable []string
}

// Hostd is what the leader knows of a host apart from its keeper.
type Hostd struct {
	Answers bool
	// Empty is true if it has confirmed that it has no VM, and no pod is placed on it.
	Empty bool
	Zone  string
}

// member is one host.
type member struct {
	Peer
	uid     types.UID
	address string
	dead    bool
	// record is the lease as the API has it, since recordedAt. It may be nil, and is never changed.
	record     *v1alpha1.HostLease
	recordedAt time.Time
	hostd      Hostd

	// ask is the keeper's last, if it has asked in this term. heardAt is its time, or else when the
	// host was entered.
	ask       Ask
	asked     bool
	heardAt   time.Time
	grantedAt time.Time

	// These are by witness.
	accounts map[Peer]account
	denials  map[Peer]denial
}

func (m *member) in(state v1alpha1.LeaseState) bool {
	return m.record != nil && m.record.State == state
}

func (m *member) terms() []v1alpha1.LeaseTerms {
	if m.record == nil {
		return nil
	}
	return m.record.Terms
}

func (m *member) newest() v1alpha1.LeaseTerms {
	if terms := m.terms(); len(terms) > 0 {
		return terms[len(terms)-1]
	}
	return v1alpha1.LeaseTerms{}
}

func (m *member) quiet(now time.Time) time.Duration { return now.Sub(m.heardAt) }

func (m *member) asking(now time.Time) bool { return m.asked && m.quiet(now) < missedAfter }

// unheard reports whether the leader hears neither the keeper nor hostd.
func (m *member) unheard(now time.Time) bool { return m.quiet(now) >= silentAfter && !m.hostd.Answers }

// Book is what one term knows of the leases. Times must come from one monotonic clock. Only Survey,
// Errands, Denials and a change of witnesses take time in proportion to the pool.
type Book struct {
	settings Settings
	began    time.Time
	members  map[string]*member
	// living counts the members that are not declared dead.
	living int
	// duties counts, by name, the newest terms that have a host as their witness.
	duties map[string]int
	// owed has the denials, by witness and then by host, that hosts which have left the pool are due.
	owed  map[Peer]map[string]int64
	sight Sight
	// blindAt is the last survey that found most hosts unheard.
	blindAt time.Time
}

// NewBook returns the empty book of a term that has begun by now.
func NewBook(settings Settings, now time.Time) *Book {
	return &Book{settings: settings, began: now, members: map[string]*member{}, duties: map[string]int{}, owed: map[Peer]map[string]int64{}}
}

// Enter notes a VMHost. It must come from a consistent read in this term or be the reply to a write,
// never from a cache: a lease that looks Held there may have been given up since.
func (b *Book) Enter(host *v1alpha1.VMHost, now time.Time) {
	enrolment := host.Spec.Enrolment
	peer := Peer{host.Name, enrolment.KeyFingerprint}
	m := b.members[host.Name]
	if m == nil || m.uid != host.UID {
		b.Remove(host.Name)
		m = &member{Peer: peer, uid: host.UID, heardAt: now, accounts: map[Peer]account{}, denials: map[Peer]denial{}}
		b.members[host.Name] = m
	} else {
		b.count(m, -1)
	}
	if m.Peer != peer {
		m.Peer, m.ask, m.asked = peer, Ask{}, false
	}
	m.address = net.JoinHostPort(enrolment.Address, strconv.Itoa(int(enrolment.KeeperPort)))
	m.dead = host.Spec.Dead
	before := m.newest().Serial
	if m.record = host.Status.Lease; m.newest().Serial != before {
		m.recordedAt = now
		clear(m.accounts)
		clear(m.denials)
	}
	b.count(m, 1)
}

// Remove forgets a host whose VMHost is gone. Its witnesses are told to vouch for it no more, so that
// VMs which it may still run are paused.
func (b *Book) Remove(name string) {
	m := b.members[name]
	if m == nil {
		return
	}
	b.count(m, -1)
	delete(b.members, name)
	delete(b.owed, m.Peer)
	for witness := range b.witnessesOf(m) {
		if b.owed[witness] == nil {
			b.owed[witness] = map[string]int64{}
		}
		b.owed[witness][name] = m.newest().Serial
	}
}

func (b *Book) count(m *member, change int) {
	if !m.dead {
		b.living += change
	}
	for _, witness := range m.newest().Witnesses {
		if b.duties[witness.Name] += change; b.duties[witness.Name] == 0 {
			delete(b.duties, witness.Name)
		}
	}
}

// Hosts yields the name of each host, in no particular order.
func (b *Book) Hosts() iter.Seq[string] { return maps.Keys(b.members) }

// find returns nil unless the pool has that host with that key.
func (b *Book) find(peer Peer) *member {
	if m := b.members[peer.Name]; m != nil && m.Peer == peer {
		return m
	}
	return nil
}

// Observe notes how a host's hostd stands.
func (b *Book) Observe(name string, hostd Hostd) {
	if m := b.members[name]; m != nil {
		m.hostd = hostd
	}
}

// Asked notes a keeper's ask. It is no news if it repeats the last, and that was recent.
func (b *Book) Asked(keeper Peer, ask Ask, now time.Time) (news bool) {
	m := b.find(keeper)
	if m == nil {
		return false
	}
	news = !m.asking(now) || ask.Serial != m.ask.Serial || ask.Paused != m.ask.Paused || !slices.Equal(ask.Unreachable, m.ask.Unreachable)
	m.ask, m.asked, m.heardAt = ask, true, now
	return news
}

// Grant returns the terms under which a keeper's last ask is renewed, if it is. The caller must have
// checked, since that ask, that it still leads.
func (b *Book) Grant(keeper Peer, now time.Time) (terms v1alpha1.LeaseTerms, granted bool) {
	m := b.find(keeper)
	if m == nil || !m.asked || m.dead || !m.in(v1alpha1.LeaseHeld) || unknown(m.newest()) || m.newest().Serial < m.ask.Serial {
		return terms, false
	}
	m.grantedAt = now
	return m.newest(), true
}

// Sight is how much of the pool the leader hears. Hosts that are given up do not count.
type Sight struct{ Unheard, Hosts int }

// Blind reports whether most hosts are unheard. The fault is then more likely the leader's own.
func (s Sight) Blind() bool { return 2*s.Unheard > s.Hosts }

// Survey counts the unheard hosts. It must be called about once a second.
func (b *Book) Survey(now time.Time) Sight {
	b.sight = Sight{}
	for _, m := range b.members {
		if m.dead || m.in(v1alpha1.LeaseExpired) {
			continue
		}
		b.sight.Hosts++
		if m.unheard(now) {
			b.sight.Unheard++
		}
	}
	if b.sight.Blind() {
		b.blindAt = now
	}
	return b.sight
}

// sighted is false for a while after blindness too, since hosts do not all come back at once.
func (b *Book) sighted(now time.Time) bool {
	return !b.sight.Blind() && (b.blindAt.IsZero() || now.Sub(b.blindAt) >= silentAfter)
}
