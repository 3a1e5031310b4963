package hostclient

import (
	"context"
	"time"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
)

// transferTimeout is a last resort, since these calls take as long as a VM is large. Keepalives end
// a call to a host that has gone, and the host ends a transfer that makes no progress.
const transferTimeout = 6 * time.Hour

// CapturePod saves a pod and lets it run on. It returns once the host holds the snapshot. The save
// goes on if ctx ends, and a repeated call waits for the same outcome.
func (c *Client) CapturePod(ctx context.Context, request *hostv1.CapturePodRequest) (*hostv1.CapturePodResponse, error) {
	return call(ctx, transferTimeout, c.host.CapturePod, request)
}

// HoldSnapshot has the host fetch what it lacks of a snapshot, or mend its copy. It returns once the
// copy is whole on disk. A repeated call keeps what an interrupted one fetched.
func (c *Client) HoldSnapshot(ctx context.Context, request *hostv1.HoldSnapshotRequest) (*hostv1.HoldSnapshotResponse, error) {
	return call(ctx, transferTimeout, c.host.HoldSnapshot, request)
}

// DropSnapshot has the host let go of its copy, and refuse every earlier order to make one.
func (c *Client) DropSnapshot(ctx context.Context, request *hostv1.DropSnapshotRequest) error {
	_, err := call(ctx, removeTimeout, c.host.DropSnapshot, request)
	return err
}

// PushSnapshot has the host copy a snapshot that it holds to a registry.
func (c *Client) PushSnapshot(ctx context.Context, request *hostv1.PushSnapshotRequest) (*hostv1.PushSnapshotResponse, error) {
	return call(ctx, transferTimeout, c.host.PushSnapshot, request)
}
