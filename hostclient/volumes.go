package hostclient

import (
	"context"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
)

// CloseVolume ends a volume's uses up to a serial, and says which was the last to begin on the host.
func (c *Client) CloseVolume(ctx context.Context, request *hostv1.CloseVolumeRequest) (*hostv1.CloseVolumeResponse, error) {
	return call(ctx, removeTimeout, c.host.CloseVolume, request)
}

// CopyVolume stores a volume's disk as a snapshot. It returns and may be repeated as CapturePod.
func (c *Client) CopyVolume(ctx context.Context, request *hostv1.CopyVolumeRequest) (*hostv1.CopyVolumeResponse, error) {
	return call(ctx, transferTimeout, c.host.CopyVolume, request)
}

// DropVolume has the host delete the disk of one use of a volume.
func (c *Client) DropVolume(ctx context.Context, request *hostv1.DropVolumeRequest) error {
	_, err := call(ctx, removeTimeout, c.host.DropVolume, request)
	return err
}
