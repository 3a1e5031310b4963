// Package stock keeps a few warm VMs of each size that a host's pods ask for, in the memory that no
// pod has claimed.
package stock

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

const (
	// maxSizes bounds the stock, since users choose their sizes.
	maxSizes = 4
	// keepFor is how long a size is stocked after its last pod, and how often its count is reviewed.
	keepFor = 30 * time.Minute
	// restockDelay lets the pod that has caused a new VM start before it.
	restockDelay = time.Second
	// makeTimeout is long, because a busy host has little time for a VM without a pod.
	makeTimeout = 5 * time.Minute
	retryAfter  = time.Minute
	// lookEvery is how soon the stock notices memory that has been freed, and VMs that have died.
	lookEvery = 2 * time.Second
)

// VM is a warm VM.
type VM interface {
	// Done is closed if it dies.
	Done() <-chan struct{}
	Discard() error
}

// Config is the settings of a Stock.
type Config[V VM] struct {
	// PerSize is the most VMs that are kept of one size.
	PerSize int
	Make    func(context.Context, *podv1.Machine) (V, error)
	// Unclaimed returns the bytes of the host's offer of memory that no pod has.
	Unclaimed  func() int64
	Logger     *slog.Logger
	Registerer prometheus.Registerer
}

// A Stock is safe for concurrent use.
type Stock[V VM] struct {
	Config[V]
	metrics *metrics

	// trimming is held until the VMs that were given up are gone.
	trimming sync.Mutex

	mu sync.Mutex
	// shelves has the most recently asked for first.
	shelves []*shelf[V]
	// making is the VM that is not ready yet, if there is one.
	making *order
	// restockAt is the earliest time for the next VM.
	restockAt time.Time
	wake      chan struct{}
}

// A shelf has the VMs of one size.
type shelf[V VM] struct {
	size *podv1.Machine
	// wanted grows with each pod that finds none, and so follows the size of the bursts.
	wanted int
	// unneeded is the fewest VMs that the shelf has had since reviewedAt.
	unneeded   int
	reviewedAt time.Time
	lastAsked  time.Time
	failedAt   time.Time
	vms        []V
}

type order struct {
	bytes  int64
	cancel context.CancelFunc
	// done is closed once the VM is on its shelf, or gone.
	done chan struct{}
}

// New returns a stock that is empty until pods have asked and Run has made VMs.
func New[V VM](config Config[V]) *Stock[V] {
	s := &Stock[V]{Config: config, wake: make(chan struct{}, 1)}
	s.metrics = newMetrics(config.Registerer, s.level)
	return s
}

func sameSize(a, b *podv1.Machine) bool {
	return a.Vcpus == b.Vcpus && a.MemoryBytes == b.MemoryBytes && a.DiskBytes == b.DiskBytes
}

func (sh *shelf[V]) bytesEach() int64 {
	return max(sh.size.MemoryBytes, sh.size.Charge.GetMemoryBytes())
}

func isDead[V VM](vm V) bool {
	select {
	case <-vm.Done():
		return true
	default:
		return false
	}
}

// Take gives up a VM of this size for good, if there is one, and has it replaced.
func (s *Stock[V]) Take(size *podv1.Machine) (vm V, found bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if sh := s.shelfOf(size); sh != nil {
		if i := slices.IndexFunc(sh.vms, func(vm V) bool { return !isDead(vm) }); i >= 0 {
			s.metrics.requests.WithLabelValues("hit").Inc()
			vm = sh.vms[i]
			sh.vms = slices.Delete(sh.vms, i, i+1)
			sh.unneeded = min(sh.unneeded, len(sh.vms))
			s.noteUse(sh)
			return vm, true
		}
	}
	s.metrics.requests.WithLabelValues("miss").Inc()
	return vm, false
}

// Grow says that a pod had to start a VM of its own. It comes after that start, so that the pod,
// which knows where to fetch a template, is the one to get it.
func (s *Stock[V]) Grow(size *podv1.Machine) {
	s.mu.Lock()
	defer s.mu.Unlock()
	sh := s.shelfOf(size)
	if sh == nil {
		sh = &shelf[V]{size: size, reviewedAt: time.Now()}
	}
	sh.wanted, sh.unneeded = min(sh.wanted+1, s.PerSize), 0
	s.noteUse(sh)
}

// shelfOf needs s.mu.
func (s *Stock[V]) shelfOf(size *podv1.Machine) *shelf[V] {
	if i := slices.IndexFunc(s.shelves, func(sh *shelf[V]) bool { return sameSize(sh.size, size) }); i >= 0 {
		return s.shelves[i]
	}
	return nil
}

// noteUse puts a shelf first, and has it restocked. It needs s.mu.
func (s *Stock[V]) noteUse(sh *shelf[V]) {
	s.shelves = slices.Insert(slices.DeleteFunc(s.shelves, func(other *shelf[V]) bool { return other == sh }), 0, sh)
	sh.lastAsked = time.Now()
	// Only the first pod of a run puts it off, or a steady stream of pods would keep the stock empty.
	if sh.lastAsked.After(s.restockAt) {
		s.restockAt = sh.lastAsked.Add(restockDelay)
	}
	select {
	case s.wake <- struct{}{}:
	default:
	}
}

// held returns the bytes of all VMs, the one in the making too. It needs s.mu.
func (s *Stock[V]) held() (bytes int64) {
	if s.making != nil {
		bytes = s.making.bytes
	}
	for _, sh := range s.shelves {
		bytes += int64(len(sh.vms)) * sh.bytesEach()
	}
	return bytes
}

func (s *Stock[V]) level() (l level) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, sh := range s.shelves {
		l.ready, l.wanted = l.ready+len(sh.vms), l.wanted+sh.wanted
	}
	l.bytes = s.held()
	return l
}
