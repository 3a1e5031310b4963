// Package sessions is the leader's side of its talk with each host: it fences the host, feeds the
// host's inventory and changes into the ledger, sends it routes, and numbers every order.
package sessions

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"k8s.io/apimachinery/pkg/util/wait"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/hostclient"
	"github.com/vmpool/vmpool/internal/pool/election"
	"github.com/vmpool/vmpool/internal/pool/ledger"
)

const (
	retryPause = 250 * time.Millisecond
	// ordersPerHost keeps a slow host from taking all of the reconciler's workers.
	ordersPerHost = 16
)

// Overlay is what every host is told of the pool's network.
type Overlay struct {
	PodRange  string
	VNI, Port uint32
}

// Config sets up the sessions of one term.
type Config struct {
	Epoch   uint64
	Ledger  *ledger.Ledger
	Connect func(host string) (*hostclient.Client, error)
	Overlay Overlay
	Cluster Cluster
	// OnEvent gets each event that a host sends about a pod. It must not block.
	OnEvent func(host string, event *hostv1.PodEvent)
	// Resign ends the term.
	Resign     func(error)
	Logger     *slog.Logger
	Registerer prometheus.Registerer
}

// Manager runs one session with each host. No host's session waits for another's.
type Manager struct {
	config   Config
	term     context.Context
	running  sync.WaitGroup
	sequence atomic.Uint64
	routes   *routeTable
	orders   *prometheus.HistogramVec

	mu    sync.Mutex
	hosts map[string]*follower
}

// follower is the loop that keeps starting sessions with one host.
type follower struct {
	stop context.CancelFunc
	// current is set once the host is fenced, and nil between sessions.
	current atomic.Pointer[session]
}

// session is one watch. Orders sent during it are cancelled when it ends.
type session struct {
	host   string
	ctx    context.Context
	client *hostclient.Client
	ledger *ledger.Session
	slots  chan struct{}
	// routes is the last table that the host has confirmed.
	routes atomic.Pointer[hostv1.Routes]
}

// Start returns a manager whose sessions last no longer than the term.
func Start(term context.Context, config Config) *Manager {
	m := &Manager{
		config: config,
		term:   term,
		routes: newRouteTable(config.Ledger, config.Overlay, config.Cluster),
		hosts:  map[string]*follower{},
		orders: promauto.With(config.Registerer).NewHistogramVec(prometheus.HistogramOpts{
			Name:    "vmpool_host_order_duration_seconds",
			Help:    "Orders to hosts, by call and by result: ok, unknown, or the reason of a refusal.",
			Buckets: prometheus.ExponentialBuckets(0.001, 4, 8),
		}, []string{"call", "result"}),
	}
	m.running.Go(func() { m.routes.run(term) })
	return m
}

// Wait returns when the term is over and every session has ended.
func (m *Manager) Wait() {
	<-m.term.Done()
	// No Follow can start a goroutine after this.
	m.mu.Lock()
	clear(m.hosts)
	m.mu.Unlock()
	m.running.Wait()
}

// Follow keeps a session with a host that is in the ledger, until Unfollow.
func (m *Manager) Follow(host string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.hosts[host] != nil || m.term.Err() != nil {
		return
	}
	ctx, stop := context.WithCancel(m.term)
	f := &follower{stop: stop}
	m.hosts[host] = f
	m.running.Go(func() {
		wait.JitterUntilWithContext(ctx, func(ctx context.Context) { m.converse(ctx, host, f) }, retryPause, 0.5, true)
	})
}

// Unfollow ends the talk with a host.
func (m *Manager) Unfollow(host string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if f := m.hosts[host]; f != nil {
		f.stop()
		delete(m.hosts, host)
	}
}

// converse runs one session to its end.
func (m *Manager) converse(following context.Context, host string, f *follower) {
	ctx, end := context.WithCancel(following)
	defer end()
	s := &session{host: host, ctx: ctx, slots: make(chan struct{}, ordersPerHost)}
	// Under the lock, so that a follower which has been stopped cannot displace its successor.
	m.mu.Lock()
	if following.Err() == nil {
		s.ledger = m.config.Ledger.Begin(host)
	}
	m.mu.Unlock()
	if s.ledger == nil {
		return
	}
	var err error
	if s.client, err = m.config.Connect(host); err != nil {
		s.ledger.End(err)
		return
	}

	answered := false
	err = s.client.WatchAfter(ctx, &hostv1.Order{Epoch: m.config.Epoch, Sequence: m.sequence.Load()}, func(message *hostv1.WatchResponse) {
		if !answered {
			answered = true
			f.current.Store(s)
			m.running.Go(func() { m.sendRoutes(s) })
		}
		s.ledger.Observe(message)
		for _, event := range message.GetEvents() {
			m.config.OnEvent(host, event)
		}
	})
	f.current.CompareAndSwap(s, nil)
	if following.Err() != nil {
		return
	}
	if answered {
		m.config.Logger.Warn("Lost touch with a host", "host", host, "err", err)
	}
	s.ledger.End(m.checkEpoch(host, err))
}

// checkEpoch ends the term if err says that the host has seen a later one. Either this replica is
// no longer the leader, or the epoch's record was set back; a new election cures both.
func (m *Manager) checkEpoch(host string, err error) error {
	refusal := hostclient.RefusalOf(err)
	if refusal.GetReason() != hostv1.Refusal_REASON_STALE_EPOCH {
		return err
	}
	highest := refusal.GetHighestEpoch()
	if highest <= m.config.Epoch || highest > election.MaxEpoch {
		return fmt.Errorf("the host refuses epoch %d for the impossible epoch %d", m.config.Epoch, highest)
	}
	stale := &election.StaleEpoch{Host: host, Highest: highest}
	m.config.Resign(stale)
	return stale
}
