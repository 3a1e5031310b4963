package leases

import (
	"cmp"
	"hash/crc32"
	"slices"
	"time"

	"github.com/vmpool/vmpool/api/v1alpha1"
)

const (
	// With one witness, the loss of that host and the leader would pause a healthy host.
	minWitnesses = 2
	maxWitnesses = 4
	// maxDuties is where even spread starts to count for more than zones. It bounds how many terms
	// change when one host leaves.
	maxDuties = 2 * maxWitnesses
	// replaceAfter is how long a witness may be unheard before a spare takes its place.
	replaceAfter = 15 * time.Second
)

// chooseWitnesses keeps a host's witnesses where it can, and returns them by name. It looks at the
// rest of the pool only when one is lacking or lost.
func (b *Book) chooseWitnesses(m *member, now time.Time) []v1alpha1.LeaseWitness {
	wanted := min(maxWitnesses, b.living-1)
	if wanted < minWitnesses {
		return nil
	}
	var chosen, unheard, givenUp []*member
	for _, witness := range m.newest().Witnesses {
		switch w := b.find(peerOf(witness)); {
		case w == nil || w.dead:
		case w.in(v1alpha1.LeaseExpired):
			givenUp = append(givenUp, w)
		case w.quiet(now) >= replaceAfter && b.sighted(now):
			unheard = append(unheard, w)
		default:
			chosen = append(chosen, w)
		}
	}
	for len(chosen) < wanted {
		spare := b.bestSpare(m, chosen, now)
		if spare == nil {
			break
		}
		chosen = append(chosen, spare)
	}
	// Without a spare, one that may come back is better than none.
	fill := func(from []*member, upTo int) {
		chosen = append(chosen, from[:max(0, min(len(from), upTo-len(chosen)))]...)
	}
	fill(unheard, wanted)
	fill(givenUp, minWitnesses)
	if len(chosen) < minWitnesses {
		return nil
	}

	witnesses := make([]v1alpha1.LeaseWitness, len(chosen))
	for i, w := range chosen {
		witnesses[i] = v1alpha1.LeaseWitness{Name: w.Name, Address: w.address, KeyFingerprint: w.KeyFingerprint}
	}
	slices.SortFunc(witnesses, func(a, b v1alpha1.LeaseWitness) int { return cmp.Compare(a.Name, b.Name) })
	return witnesses
}

// bestSpare picks among the keepers that are heard now, since a witness that does not work would
// pause its host when the leader goes. It returns nil if there is none.
func (b *Book) bestSpare(m *member, chosen []*member, now time.Time) *member {
	// The host's own zone counts for one and a half, so that most witnesses outlive its loss.
	crowding := map[string]int{m.hostd.Zone: 3}
	for _, w := range chosen {
		crowding[w.hostd.Zone] += 2
	}
	var best *member
	var bestRank []int
	for _, w := range b.members {
		if w == m || w.dead || !w.asking(now) || w.in(v1alpha1.LeaseExpired) || slices.Contains(chosen, w) {
			continue
		}
		// A keeper vouches only after its first grant, which needs its hostd.
		if w.record == nil && !w.hostd.Answers {
			continue
		}
		duties := b.duties[w.Name]
		rank := [...]int{duties / maxDuties, crowding[w.hostd.Zone], duties}
		order := slices.Compare(rank[:], bestRank)
		if best == nil || order < 0 || order == 0 && drawsBefore(m, w, best) {
			best, bestRank = w, append(bestRank[:0], rank[:]...)
		}
	}
	return best
}

// drawsBefore breaks a tie in an order that is each host's own, so that hosts which choose at the same
// moment do not all choose alike.
func drawsBefore(m, a, b *member) bool {
	lot := func(w *member) uint32 {
		// A CRC alone is linear: it would order the names much alike for all hosts.
		const goldenRatio = 0x9e3779b1
		return crc32.ChecksumIEEE([]byte(m.Name+"/"+w.Name)) * goldenRatio
	}
	return cmp.Or(cmp.Compare(lot(a), lot(b)), cmp.Compare(a.Name, b.Name)) < 0
}
