package sessions

import (
	"time"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/pool/clusternet"
)

// Cluster is what the leader knows of the network beyond the pool.
type Cluster interface {
	Snapshot() *clusternet.Snapshot
	Surroundings() (*clusternet.Surroundings, <-chan struct{})
}

// sendCluster keeps one host's Services and policy sets current until its session ends. It closes
// tried after the first attempt, whatever its outcome.
func (m *Manager) sendCluster(s *session, tried chan<- struct{}) {
	// sent is nil while it is unknown what the host has.
	var sent *clusternet.Snapshot
	for first := true; ; first = false {
		snapshot := m.config.Cluster.Snapshot()
		err := m.order(s, "UpdateCluster", func(s *session, order *hostv1.Order) error {
			return s.client.UpdateCluster(s.ctx, order, sent == nil, snapshot.Since(sent))
		})
		if first {
			close(tried)
		}
		var retry <-chan time.Time
		replaced := snapshot.Replaced()
		if sent = snapshot; err != nil && s.ctx.Err() == nil {
			m.config.Logger.Warn("Could not send a host the cluster's Services and policy peers", "host", s.host, "err", err)
			sent, replaced, retry = nil, nil, time.After(routesRetry)
		}
		select {
		case <-s.ctx.Done():
			return
		case <-replaced:
		case <-retry:
		}
	}
}
