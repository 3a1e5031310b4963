package ledger

// Lease is what the leader makes of a host's lease.
type Lease struct {
	// Open is true while the lease lets the host take new pods.
	Open bool
	// Silent is true while the host's pods may be paused or gone: nobody hears from it, or its lease
	// is revoked or expired. A host that has lost only hostd, or only the leader, is not silent.
	Silent bool
	// GivenUp is true once the API has the lease as Expired. It stays so until the host is Empty.
	GivenUp bool
	// Dead is true if the host is given up on the operator's word, which stops no VM.
	Dead bool

	// Renewed, Reason and Message make the VMHost's Leased condition. Reason is empty in the moments
	// in which nothing is known either way.
	Renewed         bool
	Reason, Message string
}

// SetLease notes a host's lease, whether or not the ledger has the host yet. The zero value forgets it.
func (l *Ledger) SetLease(name string, lease Lease) {
	l.mu.Lock()
	defer l.unlock()
	before := l.leases[name]
	if lease == before {
		return
	}
	if l.leases[name] = lease; lease == (Lease{}) {
		delete(l.leases, name)
	}
	h := l.hosts[name]
	if h == nil {
		return
	}
	h.lease = lease
	l.refresh(h)
	if lease.Silent != before.Silent || lease.GivenUp != before.GivenUp || lease.Dead != before.Dead {
		l.wakePodsOn(h)
	}
}

// Empty reports whether the host has confirmed that it has no VM, and no pod is placed on it or moving to it.
func (h Host) Empty() bool { return h.Link == Known && h.VMs == 0 && h.Placed == 0 }
