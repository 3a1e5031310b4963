package pods

import (
	"maps"
	"slices"
	"time"

	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/pool/leases"
	"github.com/vmpool/vmpool/internal/pool/ledger"
)

// simKeeper holds a host's lease, and is a witness to others. Its times are the world's.
type simKeeper struct {
	host *simHost
	// Its clock runs up to 8% slow, and it stops its VMs up to 1.5 s late.
	slowness float64
	lateness time.Duration
	// stopped counts the faults that keep it from asking and answering. Its VMs stop on time all the same.
	stopped int

	terms             v1alpha1.LeaseTerms
	epoch             uint64
	deadline, granted time.Duration
	denied            [simHosts]int64
	vouched           [simHosts]time.Duration
}

func (k *simKeeper) runs() bool { return k.host.off == 0 && k.stopped == 0 }

func (k *simKeeper) paused() bool { return len(k.terms.Witnesses) > 0 && k.host.now >= k.deadline }

func (k *simKeeper) extend(asked time.Duration) {
	was := k.paused()
	k.deadline = max(k.deadline, asked+time.Duration(float64(k.terms.Seconds)*k.slowness*float64(time.Second))+k.lateness)
	if was && !k.paused() {
		k.host.logf("%s resumes its VMs", k.host.name)
		k.host.stirred = true
	}
}

func (k *simKeeper) tick() {
	h, asked := k.host, k.host.now
	if h.gentle && k.paused() {
		h.violate("%s %s: it is paused", h.name, needlessHarm)
	}
	if !k.runs() {
		return
	}
	k.ask()
	if asked-k.granted < simLease/4 || h.planted == noWitnesses {
		return
	}
	terms, vouches := k.terms, 0
	for _, name := range terms.Witnesses {
		witness := &h.host(name.Name).keeper
		h.send(h.node, witness.host.node, func() {
			if !witness.runs() || witness.denied[h.node] >= terms.Serial {
				return
			}
			witness.vouched[h.node] = h.now
			h.send(witness.host.node, h.node, func() {
				if vouches++; vouches == (len(terms.Witnesses)+1)/2 && k.runs() && k.terms.Serial == terms.Serial && asked >= h.bootedAt {
					k.extend(asked)
				}
			})
		})
	}
}

func (k *simKeeper) ask() {
	h, asked, ask := k.host, k.host.now, leases.Ask{Serial: k.terms.Serial, Paused: k.paused()}
	for _, t := range h.terms {
		h.send(h.node, t.node, func() { t.do(func() { t.asked(h, asked, ask) }) })
	}
}

func (k *simKeeper) grant(epoch uint64, asked time.Duration, terms v1alpha1.LeaseTerms) {
	if !k.runs() || epoch < k.epoch || terms.Serial < k.terms.Serial || asked < k.host.bootedAt {
		return
	}
	k.epoch, k.granted = epoch, max(k.granted, asked)
	if terms.Serial == k.terms.Serial {
		k.extend(asked)
		return
	}
	k.terms, k.deadline, k.host.stirred = terms, 0, true
	k.extend(asked)
	k.ask()
}

// The rest is the leader's side, wired as leases.Controller does it.

// leaseView is what a term has of one VMHost.
type leaseView struct {
	object *v1alpha1.VMHost
	// busy is set during a call to the API server, and visited during one to the host as a witness.
	busy, stale, visited bool
	askedAt              time.Duration
}

func (t *term) clock() time.Time { return t.began.Add(t.now + t.clockError) }

func (t *term) enter(h *simHost, object *v1alpha1.VMHost) {
	if t.views[h.node].object = object; object == nil {
		t.book.Remove(h.name)
		t.ledger.SetLease(h.name, ledger.Lease{})
		t.ledger.RemoveHost(h.name)
		t.sessions[h.node] = nil
		return
	}
	t.book.Enter(object, t.clock())
	t.publish(h)
}

func (t *term) publish(h *simHost) {
	known := t.ledger.Host(h.name)
	t.book.Observe(h.name, leases.Hostd{Answers: known.Link == ledger.Known, Empty: known.Empty()})
	t.ledger.SetLease(h.name, t.book.Standing(h.name, t.clock()))
}

func (t *term) asked(h *simHost, asked time.Duration, ask leases.Ask) {
	view := &t.views[h.node]
	// Asks come in order, over one stream.
	if t.book == nil || asked < view.askedAt {
		return
	}
	view.askedAt = asked
	t.book.Asked(h.peer(), ask, t.clock())
	if !t.holds() {
		return
	}
	if terms, granted := t.book.Grant(h.peer(), t.clock()); granted {
		t.send(t.node, h.node, func() { h.keeper.grant(t.epoch, asked, terms) })
	}
}

func (t *term) keepLeases() {
	t.book.Survey(t.clock())
	for _, h := range t.hosts {
		t.keepLease(h)
	}
	errands := t.book.Errands(t.clock())
	for _, h := range t.hosts {
		if errand := errands[h.peer()]; errand != nil && !t.views[h.node].visited && t.holds() {
			t.visit(h, errand)
		}
	}
}

func (t *term) keepLease(h *simHost) {
	view := &t.views[h.node]
	if view.object == nil {
		return
	}
	if t.publish(h); view.busy {
		return
	}
	var reply *v1alpha1.VMHost
	serve := func() error { reply = h.object; return nil }
	if hinted := view.object != h.object && t.linked(apiServer, t.node) && t.stalled == 0; !view.stale && !hinted {
		seen, next := view.object, t.book.Next(h.name, t.clock())
		if next == nil || !t.holds() {
			return
		}
		serve = func() error {
			if h.object != seen {
				return errConflict
			}
			t.seen[string(next.State)]++
			if t.tracing {
				t.logf("term %d writes the lease of %s: %v", t.epoch, h.name, *next)
			}
			t.editHost(h, func(host *v1alpha1.VMHost) { host.Status.Lease = next })
			reply = h.object
			return nil
		}
	}
	view.busy = true
	t.request(apiServer, serve, func(err error) {
		if view.busy, view.stale = false, err != nil; err == nil {
			t.enter(h, reply)
		}
	})
}

func (t *term) visit(witness *simHost, errand *leases.Errand) {
	view, k, askedAt := &t.views[witness.node], &witness.keeper, t.clock()
	var quiet [simHosts]time.Duration
	view.visited = true
	t.request(witness.node, func() error {
		if !k.runs() {
			return errNoAnswer
		}
		for i := range quiet {
			quiet[i] = t.now - max(k.vouched[i], witness.bootedAt)
		}
		for name, serial := range errand.Deny {
			k.denied[t.host(name).node] = max(k.denied[t.host(name).node], serial)
		}
		return nil
	}, func(err error) {
		if view.visited = false; err != nil {
			return
		}
		speakers := []*simHost{witness}
		if t.planted == noDenialQuorum {
			speakers = t.hosts
		}
		for _, speaker := range speakers {
			for _, name := range errand.Recall {
				t.book.Recalled(speaker.peer(), name, quiet[t.host(name).node], askedAt)
			}
			for _, name := range slices.Sorted(maps.Keys(errand.Deny)) {
				t.book.Denied(speaker.peer(), name, errand.Deny[name], t.clock())
			}
		}
	})
}
