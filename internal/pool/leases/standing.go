package leases

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/pool/ledger"
)

// The reasons of a VMHost's Leased condition. With the first four it is true.
const (
	ReasonWitnessed            = "Witnessed"
	ReasonUnfenced             = "Unfenced"
	ReasonWitnessesUnreachable = "WitnessesUnreachable"
	ReasonVouched              = "Vouched"

	ReasonKeeperUnreachable = "KeeperUnreachable"
	ReasonTermsNotStored    = "TermsNotStored"
	ReasonPaused            = "Paused"
	ReasonSilent            = "Silent"
	ReasonLeaderBlind       = "LeaderBlind"
	ReasonRevoked           = "Revoked"
	ReasonExpired           = "Expired"
	ReasonDeclaredDead      = "DeclaredDead"
)

var reasons = []string{
	ReasonWitnessed, ReasonUnfenced, ReasonWitnessesUnreachable, ReasonVouched, ReasonKeeperUnreachable, ReasonTermsNotStored,
	ReasonPaused, ReasonSilent, ReasonLeaderBlind, ReasonRevoked, ReasonExpired, ReasonDeclaredDead,
}

const ifOff = " If you are sure that the machine is off, set spec.dead"

// Standing returns what the rest of the leader, and the operator, are to know of a host's lease.
func (b *Book) Standing(name string, now time.Time) ledger.Lease {
	m := b.members[name]
	switch {
	case m == nil:
		return ledger.Lease{}
	case m.in(v1alpha1.LeaseExpired):
		return m.givenUp(now)
	case m.dead:
		return ledger.Lease{Silent: m.in(v1alpha1.LeaseRevoked) || m.unheard(now)}
	case m.in(v1alpha1.LeaseRevoked) || m.unheard(now) && !m.vouched(now):
		reason, message := b.whySilent(m)
		return ledger.Lease{Silent: true, Reason: reason, Message: message}
	case m.quiet(now) >= silentAfter && m.vouched(now):
		return ledger.Lease{Renewed: true, Reason: ReasonVouched, Message: fmt.Sprintf(
			"The leader cannot reach the keeper at %s, but its witnesses renew the lease. The host keeps its pods, and takes no new ones", m.address)}
	case m.quiet(now) >= silentAfter:
		return ledger.Lease{Silent: m.fenced() && m.forsaken(now), Reason: ReasonKeeperUnreachable, Message: fmt.Sprintf(
			"hostd answers, but the keeper at %s does not, so the host takes no new pods and may have paused its VMs. Open that port to the controllers and the other hosts, or read hostd's log", m.address)}
	case !m.asked || !m.in(v1alpha1.LeaseHeld):
		return ledger.Lease{}
	}
	return m.held(now)
}

// Steady reports whether the host's keeper keeps asking under the terms that it is to hold. For as long as
// that is so, its standing changes only with its VMHost or with an ask that is news.
func (b *Book) Steady(name string, now time.Time) bool {
	m := b.members[name]
	return m != nil && !m.dead && m.in(v1alpha1.LeaseHeld) && m.asking(now) && m.ask.Serial == m.newest().Serial
}

func (m *member) givenUp(now time.Time) ledger.Lease {
	standing := ledger.Lease{Silent: true, GivenUp: true, Dead: m.dead, Reason: ReasonExpired}
	switch {
	case m.dead:
		standing.Reason = ReasonDeclaredDead
		standing.Message = "spec.dead is set, so the host's pods are given up. Delete this VMHost, or unset spec.dead to let the host come back empty"
	case !m.hostd.Answers:
		standing.Message = "The lease has run out, and the host's pods are given up. If the host returns, its VMs are removed and it takes pods again. If it is gone for good, delete this VMHost"
	case m.hostd.Empty && m.quiet(now) >= silentAfter:
		standing.Message = fmt.Sprintf("The host is back and has no VM, but gets no lease until its keeper at %s answers", m.address)
	default:
		standing.Message = "The host's pods were given up. It gets a new lease once its VMs are removed"
	}
	return standing
}

func (b *Book) whySilent(m *member) (reason, message string) {
	_, certain := b.expiry(m)
	switch {
	case !m.fenced():
		return ReasonSilent, "The host is silent and has no witnesses, so its VMs may be running and its pods are not given up." + ifOff
	case b.sight.Blind():
		return ReasonLeaderBlind, "The leader has lost sight of most hosts, and gives up no pods. Check the leader's network." + ifOff
	case !m.in(v1alpha1.LeaseRevoked):
		return ReasonSilent, fmt.Sprintf("The host is silent. Its lease is revoked once most of its witnesses (%s) say that they do not hear it either.%s", names(m.newest()), ifOff)
	case !certain:
		return ReasonRevoked, fmt.Sprintf("The host is silent. Its pods are given up once most of its witnesses (%s) have denied its lease, and that has run out.%s", names(m.newest()), ifOff)
	}
	return ReasonRevoked, "The host is silent, and its lease is running out. Its pods are given up unless it returns before that"
}

// held describes a host whose keeper the leader hears.
func (m *member) held(now time.Time) ledger.Lease {
	terms := m.newest()
	unreachable := terms
	unreachable.Witnesses = slices.DeleteFunc(slices.Clone(terms.Witnesses), func(witness v1alpha1.LeaseWitness) bool {
		return !slices.Contains(m.ask.Unreachable, witness.Name)
	})
	switch {
	case m.ask.Serial != terms.Serial && now.Sub(m.recordedAt) >= silentAfter:
		return ledger.Lease{Silent: m.ask.Paused, Reason: ReasonTermsNotStored, Message: "The keeper does not store its new terms, so the host takes no new pods. Its disk may be full"}
	case m.ask.Paused:
		return ledger.Lease{Silent: true, Reason: ReasonPaused, Message: "The keeper has paused the host's VMs, and the leader is renewing its lease"}
	case slices.ContainsFunc(m.terms(), unknown) || slices.ContainsFunc(m.possibleTerms(), unknown):
		return ledger.Lease{}
	case !m.fenced():
		return ledger.Lease{Open: true, Renewed: true, Reason: ReasonUnfenced,
			Message: "The host has no witnesses, which takes three hosts that answer. If it falls silent its VMs run on, and only spec.dead gives its pods up"}
	case len(terms.Witnesses)-len(unreachable.Witnesses) < toRenew(terms):
		return ledger.Lease{Open: true, Renewed: true, Reason: ReasonWitnessesUnreachable, Message: fmt.Sprintf(
			"The keeper cannot reach its witnesses %s, so it will pause its VMs if it loses the leader. Open the keeper's port between hosts", names(unreachable))}
	}
	return ledger.Lease{Open: true, Renewed: true, Reason: ReasonWitnessed,
		Message: fmt.Sprintf("The leader renews a lease of %s, or else %d of the witnesses %s", durationOf(terms), toRenew(terms), names(terms))}
}

func names(terms v1alpha1.LeaseTerms) string {
	list := make([]string, len(terms.Witnesses))
	for i, witness := range terms.Witnesses {
		list[i] = witness.Name
	}
	return strings.Join(list, ", ")
}
