package sessions

import (
	"context"
	"fmt"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
)

// These orders take as long as a snapshot is large, so they use none of the slots that pods' orders
// need, and their callers limit them. Their outcome reaches the ledger through the watch.

// CapturePod sets the request's order, and returns once the host holds the snapshot.
func (m *Manager) CapturePod(ctx context.Context, host string, request *hostv1.CapturePodRequest) (reply *hostv1.CapturePodResponse, err error) {
	err = m.orderSnapshot(ctx, host, "CapturePod", func(ctx context.Context, s *session, order *hostv1.Order) (err error) {
		request.Order = order
		reply, err = s.client.CapturePod(ctx, request)
		return err
	})
	return reply, err
}

// HoldSnapshot sets the request's order, and returns once the host's copy is whole.
func (m *Manager) HoldSnapshot(ctx context.Context, host string, request *hostv1.HoldSnapshotRequest) (reply *hostv1.HoldSnapshotResponse, err error) {
	err = m.orderSnapshot(ctx, host, "HoldSnapshot", func(ctx context.Context, s *session, order *hostv1.Order) (err error) {
		request.Order = order
		reply, err = s.client.HoldSnapshot(ctx, request)
		return err
	})
	return reply, err
}

// PushSnapshot sets the request's order, and returns once the registry has the snapshot.
func (m *Manager) PushSnapshot(ctx context.Context, host string, request *hostv1.PushSnapshotRequest) (reply *hostv1.PushSnapshotResponse, err error) {
	err = m.orderSnapshot(ctx, host, "PushSnapshot", func(ctx context.Context, s *session, order *hostv1.Order) (err error) {
		request.Order = order
		reply, err = s.client.PushSnapshot(ctx, request)
		return err
	})
	return reply, err
}

// DropSnapshot has a host let go of its copy.
func (m *Manager) DropSnapshot(ctx context.Context, host, id string) error {
	return m.orderSnapshot(ctx, host, "DropSnapshot", func(ctx context.Context, s *session, order *hostv1.Order) error {
		return s.client.DropSnapshot(ctx, &hostv1.DropSnapshotRequest{Order: order, Id: id})
	})
}

func (m *Manager) orderSnapshot(ctx context.Context, host, call string, send func(context.Context, *session, *hostv1.Order) error) error {
	s := m.sessionWith(host)
	if s == nil {
		return fmt.Errorf("host %s is not answering", host)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.ctx, cancel)()
	return m.order(s, call, func(s *session, order *hostv1.Order) error { return send(ctx, s, order) })
}
