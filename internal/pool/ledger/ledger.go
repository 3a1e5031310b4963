// Package ledger is one leader's picture of its pool: what each host has said, which pods are
// placed where, and what is reserved for them meanwhile. It does no I/O. A new term starts with an
// empty ledger, and fills it from Kubernetes and from the hosts.
package ledger

import (
	"net/netip"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/pool/addresses"
	"github.com/vmpool/vmpool/scheduler"
)

// Config sets up a ledger.
type Config struct {
	Range  addresses.Range
	Policy scheduler.Policy
	// AddressSeed should differ from term to term.
	AddressSeed uint32
	Now         func() time.Time
	// Leased keeps pods off each host until SetLease has opened it.
	Leased bool
}

// Listener hears what has changed. Its functions run under the ledger's lock, so they must neither
// block nor call the ledger. Any may be nil.
type Listener struct {
	// Pod is called when what the hosts say of a pod has changed, or whether its host is known,
	// silent or given up.
	Pod  func(types.UID)
	Host func(name string)
	// Room is called when a pod that did not fit may fit now.
	Room   func()
	Routes func()
	// Snapshot is called when a host's word on a snapshot has changed.
	Snapshot func(id string)
	// Stores is called when a host has come, gone, answered, fallen silent, or begun or ceased to drain.
	Stores func()
}

// Ledger is safe for concurrent use. The messages that go in and out of it are never changed.
type Ledger struct {
	config Config

	mu        sync.Mutex
	listeners []Listener
	hosts     map[string]*host
	leases    map[string]Lease
	// candidates is kept up to date in place, so that a placement builds nothing.
	candidates []scheduler.Host
	claims     map[types.UID]*claim
	// arrivals has the second claim of each moving pod.
	arrivals map[types.UID]*claim
	// kept has the address of each pod that exists as a snapshot.
	kept       map[types.UID]netip.Addr
	identities map[types.UID]*scheduler.Pod
	// keeps has the host that keeps room for each waiting pod.
	keeps map[types.UID]*host
	// bookings is by host name. It is apart from hosts because a pod may name a host that is gone.
	bookings map[string]*booking
	// reports is by pod, then by host. A pod has several only while an old placement lingers.
	reports     map[types.UID]map[string]*hostv1.PodReport
	book        *addresses.Book
	bookVersion uint64
	snapshots   snapshotIndex
	volumes     volumePins
}

// New returns an empty ledger.
func New(config Config) *Ledger {
	return &Ledger{
		config:     config,
		hosts:      map[string]*host{},
		leases:     map[string]Lease{},
		claims:     map[types.UID]*claim{},
		kept:       map[types.UID]netip.Addr{},
		identities: map[types.UID]*scheduler.Pod{},
		keeps:      map[types.UID]*host{},
		arrivals:   map[types.UID]*claim{},
		bookings:   map[string]*booking{},
		reports:    map[types.UID]map[string]*hostv1.PodReport{},
		book:       addresses.NewBook(config.Range, config.AddressSeed),
		snapshots:  newSnapshotIndex(),
		volumes:    volumePins{hosts: map[string][]string{}, reasons: map[string]map[string]string{}},
	}
}

// Listen adds a listener for the life of the ledger.
func (l *Ledger) Listen(listener Listener) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.listeners = append(l.listeners, listener)
}

// unlock ends a change, and tells of new routes if it made any.
func (l *Ledger) unlock() {
	if version := l.book.Version(); version != l.bookVersion {
		l.bookVersion = version
		l.routesChanged()
	}
	l.mu.Unlock()
}

func (l *Ledger) podChanged(uid types.UID) {
	for _, listener := range l.listeners {
		if listener.Pod != nil {
			listener.Pod(uid)
		}
	}
}

func (l *Ledger) hostChanged(name string) {
	for _, listener := range l.listeners {
		if listener.Host != nil {
			listener.Host(name)
		}
	}
}

func (l *Ledger) roomGrew() {
	for _, listener := range l.listeners {
		if listener.Room != nil {
			listener.Room()
		}
	}
}

func (l *Ledger) routesChanged() {
	for _, listener := range l.listeners {
		if listener.Routes != nil {
			listener.Routes()
		}
	}
}

// AddressFreed rests an address that was given up before this term began.
func (l *Ledger) AddressFreed(address netip.Addr, at time.Time) {
	l.mu.Lock()
	defer l.unlock()
	l.book.Freed(address, at)
}

// Addresses returns how many addresses pods hold, how many of those lie outside their host's
// block, and how many the range has.
func (l *Ledger) Addresses() (held, exceptions, total int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.book.Count()
}
