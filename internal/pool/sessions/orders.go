package sessions

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/types"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/hostclient"
	"github.com/vmpool/vmpool/internal/pool/election"
	"github.com/vmpool/vmpool/internal/tracing"
)

// ErrBusy means that an order was not sent, because the host has too many to answer.
var ErrBusy = errors.New("the host has too many open orders")

// EnsurePod sets the request's order and sends it. The reply is in the ledger when it returns.
func (m *Manager) EnsurePod(host string, request *hostv1.EnsurePodRequest, trace *tracing.Span) error {
	return m.orderPod(host, "EnsurePod", func(s *session, order *hostv1.Order) error {
		request.Order = order
		ctx, call := trace.Call(s.ctx, "EnsurePod")
		reply, err := s.client.EnsurePod(ctx, request)
		call.With(tracing.Host, host).With(tracing.Result, resultOf(err)).End(err)
		if err == nil {
			s.ledger.Admitted(reply)
		}
		return err
	})
}

// RemovePod has a host delete all of a pod, and refuse its placements up to that generation.
func (m *Manager) RemovePod(host string, uid types.UID, generation uint64) error {
	return m.orderPod(host, "RemovePod", func(s *session, order *hostv1.Order) error {
		reply, err := s.client.RemovePod(s.ctx, &hostv1.RemovePodRequest{Order: order, Uid: string(uid), Generation: generation})
		if err == nil {
			s.ledger.Removed(uid, generation, reply)
		}
		return err
	})
}

func (m *Manager) orderPod(host, call string, send func(*session, *hostv1.Order) error) error {
	s := m.sessionWith(host)
	if s == nil {
		return fmt.Errorf("host %s is not answering", host)
	}
	select {
	case s.slots <- struct{}{}:
		defer func() { <-s.slots }()
		return m.order(s, call, send)
	default:
		return ErrBusy
	}
}

func (m *Manager) sessionWith(host string) *session {
	m.mu.Lock()
	defer m.mu.Unlock()
	if f := m.hosts[host]; f != nil {
		return f.current.Load()
	}
	return nil
}

func (m *Manager) order(s *session, call string, send func(*session, *hostv1.Order) error) error {
	// The host would refuse it too, but only once the next leader has reached it.
	if !election.Holds(m.term) {
		return election.ErrNotLeading
	}
	start := time.Now()
	err := send(s, &hostv1.Order{Epoch: m.config.Epoch, Sequence: m.sequence.Add(1)})
	if refusal := hostclient.RefusalOf(err); refusal != nil {
		s.ledger.Refused(refusal)
	}
	m.orders.WithLabelValues(call, resultOf(err)).Observe(time.Since(start).Seconds())
	return m.checkEpoch(s.host, err)
}

// resultOf names the outcome of an order, for metrics and traces.
func resultOf(err error) string {
	if err == nil {
		return "ok"
	}
	if refusal := hostclient.RefusalOf(err); refusal != nil {
		return strings.ToLower(strings.TrimPrefix(refusal.GetReason().String(), "REASON_"))
	}
	return "unknown"
}
