package membership

import (
	"cmp"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/memberlist"
)

// State is what gossip believes of a member. It proves nothing about the member's VMs.
type State string

// The states of a member.
const (
	Alive State = "Alive"
	// Left is a member that said goodbye.
	Left State = "Left"
	// Dead is a member that stopped answering.
	Dead State = "Dead"
)

// Member is one process in the pool.
type Member struct {
	Name    string
	Address netip.AddrPort
	State   State
	// Record is empty when this build cannot read what the member sent.
	Record Record
}

// forgetAfter is how long a member that is gone stays listed.
const forgetAfter = 10 * time.Minute

type entry struct {
	Member
	goneAt time.Time
}

// roster copies memberlist's events, which arrive under its lock and point at live data.
type roster struct {
	log  *slog.Logger
	wake chan struct{}

	mu      sync.Mutex
	entries map[string]entry
	changed map[string]struct{}
}

func newRoster(log *slog.Logger) *roster {
	return &roster{log: log, wake: make(chan struct{}, 1), entries: map[string]entry{}, changed: map[string]struct{}{}}
}

func (r *roster) NotifyJoin(node *memberlist.Node)   { r.note(node, true) }
func (r *roster) NotifyUpdate(node *memberlist.Node) { r.note(node, true) }
func (r *roster) NotifyLeave(node *memberlist.Node)  { r.note(node, false) }

func (r *roster) note(node *memberlist.Node, alive bool) {
	record, leaving, err := decode(node.Meta)
	if err != nil {
		r.log.Warn("Ignoring a member's record", "member", node.Name, "err", err)
	}
	address, _ := netip.AddrFromSlice(node.Addr)
	next := entry{Member: Member{Name: node.Name, Address: netip.AddrPortFrom(address.Unmap(), node.Port), State: Alive, Record: record}}
	switch {
	case leaving:
		next.State, next.goneAt = Left, time.Now()
	case !alive:
		next.State, next.goneAt = Dead, time.Now()
	}

	r.mu.Lock()
	r.entries[node.Name] = next
	r.changed[node.Name] = struct{}{}
	r.mu.Unlock()
	signal(r.wake)
}

func (r *roster) takeChanged() []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	names := slices.Collect(maps.Keys(r.changed))
	clear(r.changed)
	return names
}

func (r *roster) forgetOld(now time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	maps.DeleteFunc(r.entries, func(_ string, e entry) bool {
		return e.State != Alive && now.Sub(e.goneAt) > forgetAfter
	})
}

func (r *roster) member(name string) (Member, bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	found, ok := r.entries[name]
	return found.Member, ok
}

func (r *roster) members() []Member {
	r.mu.Lock()
	defer r.mu.Unlock()
	members := make([]Member, 0, len(r.entries))
	for _, e := range r.entries {
		members = append(members, e.Member)
	}
	slices.SortFunc(members, func(a, b Member) int { return cmp.Compare(a.Name, b.Name) })
	return members
}

func signal(wake chan<- struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}
