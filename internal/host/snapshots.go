package host

import (
	"context"
	"errors"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/host/records"
	"github.com/vmpool/vmpool/internal/host/snapshots"
	"github.com/vmpool/vmpool/snapshot"
)

// failSnapshot returns the gRPC error for a call about a snapshot.
func (h *Host) failSnapshot(err error) error {
	switch {
	case errors.Is(err, snapshots.ErrInvalid):
		err = invalid(err)
	case errors.Is(err, snapshots.ErrDropped):
		err = &refusal{hostv1.Refusal_REASON_STALE_PLACEMENT, err.Error()}
	case errors.Is(err, snapshots.ErrNoRoom):
		err = &refusal{hostv1.Refusal_REASON_NO_DISK, err.Error()}
	}
	if _, refused := errors.AsType[*refusal](err); refused {
		return h.fail(err)
	}
	// This also keeps a peer's status code from passing for this host's.
	return accessError(err)
}

// acquire begins a job inside the fence, and waits for it outside: a transfer must not hold up a
// new leader, who hears of its outcome through Watch.
func (h *Host) acquire(ctx context.Context, order records.Order, begin func() (*snapshots.Job, error)) (snapshots.Outcome, error) {
	_, release, err := h.fence.enter(order.Epoch)
	if err != nil {
		return snapshots.Outcome{}, h.fail(err)
	}
	if h.fence.predatesFloor(order) {
		release()
		return snapshots.Outcome{}, errTooOld
	}
	job, err := begin()
	release()
	var outcome snapshots.Outcome
	if err == nil {
		outcome, err = job.Wait(ctx)
	}
	if err != nil {
		return snapshots.Outcome{}, h.failSnapshot(err)
	}
	return outcome, nil
}

// CapturePod implements hostv1.HostServer.
func (h *Host) CapturePod(ctx context.Context, request *hostv1.CapturePodRequest) (*hostv1.CapturePodResponse, error) {
	if err := h.understand(request); err != nil {
		return nil, err
	}
	order, save := orderOf(request.Order), request.Save
	// The pod is looked at last, since a snapshot that was made of it outlives it.
	outcome, err := h.acquire(ctx, order, func() (*snapshots.Job, error) {
		return h.snapshots.Save(h.ctx, order, save.GetName(), func(ctx context.Context, lease *snapshot.Lease, slot *snapshots.Slot) (none snapshot.Digest, _ error) {
			p := h.pod(request.Uid)
			if p != nil && p.damage != nil {
				return none, p.damage
			}
			if p == nil || p.worker.Desired().Generation != request.Generation {
				return none, &refusal{hostv1.Refusal_REASON_STALE_PLACEMENT, fmt.Sprintf("the host has no placement %d of pod %.80q", request.Generation, request.Uid)}
			}
			if err := checkSave(save, p.worker.Desired().Pod.Message); err != nil {
				return none, invalid(err)
			}
			return p.worker.Capture(ctx, lease, slot, save)
		})
	})
	if err != nil {
		return nil, err
	}
	return &hostv1.CapturePodResponse{Snapshot: outcome.Report}, nil
}

// HoldSnapshot implements hostv1.HostServer.
func (h *Host) HoldSnapshot(ctx context.Context, request *hostv1.HoldSnapshotRequest) (*hostv1.HoldSnapshotResponse, error) {
	if err := h.understand(request); err != nil {
		return nil, err
	}
	order := orderOf(request.Order)
	outcome, err := h.acquire(ctx, order, func() (*snapshots.Job, error) {
		return h.snapshots.Hold(h.ctx, order, request.Name, request.Source)
	})
	if err != nil {
		return nil, err
	}
	return &hostv1.HoldSnapshotResponse{Snapshot: outcome.Report, FetchedBytes: outcome.FetchedBytes}, nil
}

// DropSnapshot implements hostv1.HostServer.
func (h *Host) DropSnapshot(_ context.Context, request *hostv1.DropSnapshotRequest) (*hostv1.DropSnapshotResponse, error) {
	if err := h.understand(request); err != nil {
		return nil, err
	}
	_, release, err := h.fence.enter(request.Order.GetEpoch())
	if err != nil {
		return nil, h.fail(err)
	}
	defer release()
	if err := h.snapshots.Drop(orderOf(request.Order), request.Id); err != nil {
		return nil, h.failSnapshot(err)
	}
	return &hostv1.DropSnapshotResponse{}, nil
}

// PushSnapshot implements hostv1.HostServer. A new leader ends it, since it may be about to delete
// the artifact.
func (h *Host) PushSnapshot(ctx context.Context, request *hostv1.PushSnapshotRequest) (*hostv1.PushSnapshotResponse, error) {
	if err := h.understand(request); err != nil {
		return nil, err
	}
	term, release, err := h.fence.enter(request.Order.GetEpoch())
	if err != nil {
		return nil, h.fail(err)
	}
	release()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(term, cancel)()
	reference, err := h.snapshots.Push(ctx, request.Id, request.Artifact)
	switch {
	case err == nil:
		return &hostv1.PushSnapshotResponse{Reference: reference}, nil
	case term.Err() != nil:
		return nil, status.Error(codes.Aborted, errStaleEpoch.Error())
	default:
		return nil, h.failSnapshot(err)
	}
}
