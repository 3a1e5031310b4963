package sessions

import (
	"context"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/hostclient"
	"github.com/vmpool/vmpool/internal/ctxtime"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/work"
)

const (
	// pausePerPeer spaces the changes of the table: each one goes whole to every host.
	pausePerPeer = 2 * time.Millisecond
	routesRetry  = time.Second
)

// routeTable is the one table that all hosts get.
type routeTable struct {
	ledger  *ledger.Ledger
	overlay Overlay
	cluster Cluster
	stale   work.Signal

	mu     sync.Mutex
	routes *hostv1.Routes
	// encoded returns routes as they are sent.
	encoded func() (hostclient.RouteTable, error)
	// replaced is closed when routes is.
	replaced chan struct{}
}

func newRouteTable(from *ledger.Ledger, overlay Overlay, cluster Cluster) *routeTable {
	t := &routeTable{ledger: from, overlay: overlay, cluster: cluster, stale: work.NewSignal(), replaced: make(chan struct{})}
	from.Listen(ledger.Listener{Routes: t.stale.Raise})
	return t
}

func (t *routeTable) run(ctx context.Context) {
	for {
		surroundings, resurveyed := t.cluster.Surroundings()
		routes := &hostv1.Routes{PodRange: t.overlay.PodRange, Vni: t.overlay.VNI, Port: t.overlay.Port, Peers: t.ledger.Peers()}
		surroundings.Complete(routes)
		t.mu.Lock()
		if !proto.Equal(routes, t.routes) {
			close(t.replaced)
			t.routes, t.replaced = routes, make(chan struct{})
			t.encoded = sync.OnceValues(func() (hostclient.RouteTable, error) { return hostclient.EncodeRoutes(routes) })
		}
		t.mu.Unlock()
		ctxtime.Sleep(ctx, time.Duration(len(routes.GetPeers()))*pausePerPeer)
		select {
		case <-ctx.Done():
			return
		case <-t.stale:
		case <-resurveyed:
		}
	}
}

func (t *routeTable) current() (routes *hostv1.Routes, encoded func() (hostclient.RouteTable, error), replaced <-chan struct{}) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.routes, t.encoded, t.replaced
}

// Routes returns the table that the hosts get, which may be nil, and a channel that is closed when
// there is a newer one.
func (m *Manager) Routes() (*hostv1.Routes, <-chan struct{}) {
	routes, _, replaced := m.routes.current()
	return routes, replaced
}

// sendRoutes keeps one host's routes current until its session ends.
func (m *Manager) sendRoutes(s *session) {
	// Routes let the host take pods, whose first packets may be for a Service.
	servicesTried := make(chan struct{})
	m.running.Go(func() { m.sendCluster(s, servicesTried) })
	<-servicesTried
	for routed := false; ; {
		routes, encoded, replaced := m.routes.current()
		var retry <-chan time.Time
		// A table from before the host joined would give it no block.
		if lists(routes, s.host) {
			err := m.order(s, "SetRoutes", func(s *session, order *hostv1.Order) error {
				table, err := encoded()
				if err != nil {
					return err
				}
				return s.client.SetRoutes(s.ctx, order, table)
			})
			if err == nil {
				s.routes.Store(routes)
			}
			// One lost update is no reason to take a working host out of service.
			if s.ctx.Err() == nil && (err == nil || !routed || hostclient.RefusalOf(err) != nil) {
				s.ledger.Routed(err)
			}
			if routed = err == nil; !routed {
				retry = time.After(routesRetry)
			}
		}
		select {
		case <-s.ctx.Done():
			return
		case <-replaced:
		case <-retry:
		}
	}
}

func lists(routes *hostv1.Routes, host string) bool {
	for _, peer := range routes.GetPeers() {
		if peer.GetName() == host && !peer.GetGatewayOnly() {
			return true
		}
	}
	return false
}
