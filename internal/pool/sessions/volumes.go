package sessions

import (
	"context"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
)

// CloseVolume sets the request's order, and returns the host's last word on a use of a volume.
func (m *Manager) CloseVolume(ctx context.Context, host string, request *hostv1.CloseVolumeRequest) (reply *hostv1.CloseVolumeResponse, err error) {
	err = m.orderSnapshot(ctx, host, "CloseVolume", func(ctx context.Context, s *session, order *hostv1.Order) (err error) {
		request.Order = order
		reply, err = s.client.CloseVolume(ctx, request)
		return err
	})
	return reply, err
}

// CopyVolume sets the request's order, and returns once the host holds the copy.
func (m *Manager) CopyVolume(ctx context.Context, host string, request *hostv1.CopyVolumeRequest) error {
	return m.orderSnapshot(ctx, host, "CopyVolume", func(ctx context.Context, s *session, order *hostv1.Order) error {
		request.Order = order
		_, err := s.client.CopyVolume(ctx, request)
		return err
	})
}

// DropVolume sets the request's order, and returns once the disk is gone.
func (m *Manager) DropVolume(ctx context.Context, host string, request *hostv1.DropVolumeRequest) error {
	return m.orderSnapshot(ctx, host, "DropVolume", func(ctx context.Context, s *session, order *hostv1.Order) error {
		request.Order = order
		return s.client.DropVolume(ctx, request)
	})
}
