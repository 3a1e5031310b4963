package host

import (
	"context"
	"errors"
	"fmt"
	"os"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/host/records"
	"github.com/vmpool/vmpool/internal/host/snapshots"
	"github.com/vmpool/vmpool/internal/host/volumes"
	"github.com/vmpool/vmpool/snapshot"
)

const maxVolumeBytes = 8 << 40

// splitUses parts the uses from their sources' peers and grants, which are never stored.
func splitUses(uses []*hostv1.VolumeUse) (stored []records.Wire[*hostv1.VolumeUse], sources []*snapshotv1.Source) {
	for _, use := range uses {
		if source := use.GetCopy(); source != nil {
			use, sources = proto.CloneOf(use), append(sources, source)
			use.Start = &hostv1.VolumeUse_Copy{Copy: &snapshotv1.Source{Subject: source.Subject}}
		}
		stored = append(stored, records.WireOf(use))
	}
	return stored, sources
}

// checkUses checks the order that admits a pod. One that has none of the uses that its pod needs is
// meant for a host that has them, so the pod must not start without.
func checkUses(desired records.Desired) error {
	pod, uses := desired.Pod.Message, desired.Uses()
	switch claims := len(pod.Claims()); {
	case pod.Stop != nil && desired.Incoming == nil:
		return nil
	case claims != len(uses) || claims > podv1.MaxClaims:
		return fmt.Errorf("volumes: the pod has %d claims, of at most %d, and the order has %d", claims, podv1.MaxClaims, len(uses))
	case claims > 0 && desired.Restore != nil && desired.Restore.Fork:
		return errors.New("volumes: a fork can have none")
	}
	seen := map[string]bool{}
	for i, use := range uses {
		if err := checkUse(use, desired); err != nil {
			return fmt.Errorf("volumes[%d]: %w", i, err)
		}
		if seen[use.Id] {
			return fmt.Errorf("volumes[%d]: the pod has %s twice", i, use.Id)
		}
		seen[use.Id] = true
	}
	return nil
}

func checkUse(use *hostv1.VolumeUse, desired records.Desired) error {
	switch {
	case use.GetSerial() == 0 || use.GetStart() == nil || use.GetDisk() >= use.Serial:
		return errors.New("it needs a serial, and something earlier to start from")
	case use.SizeBytes <= 0 || use.SizeBytes > maxVolumeBytes || use.SizeBytes%(1<<20) != 0:
		return fmt.Errorf("%d bytes is not a whole number of MiB up to %d TiB", use.SizeBytes, maxVolumeBytes>>40)
	case (use.GetMoved() != nil) != (desired.Incoming != nil):
		return errors.New("it comes with the VM if, and only if, the pod moves here")
	case desired.Restore != nil && use.GetCopy() == nil:
		return errors.New("a pod wakes only on a copy")
	}
	if source := use.GetCopy(); source != nil {
		if _, err := snapshot.ParseDigest(source.GetSubject().GetManifest()); err != nil {
			return fmt.Errorf("copy.subject.manifest: %w", err)
		}
	}
	return volumes.CheckID(use.Id)
}

// promiseVolumes takes the sizes of a new pod's volumes off the offer, or says why it cannot.
func (h *Host) promiseVolumes(uid string, desired records.Desired) *refusal {
	uses, store := desired.Uses(), h.config.Workers.Volumes
	if len(uses) == 0 {
		return nil
	}
	for _, use := range uses {
		if store == nil || use.Store != store.ID() {
			return &refusal{hostv1.Refusal_REASON_UNAVAILABLE, fmt.Sprintf("volume %s was given to another state directory than the host has", use.Id)}
		}
	}
	h.promising.Lock()
	defer h.promising.Unlock()
	h.chargeStore()
	capacity := h.ledger.Capacity()
	free := max(capacity.Offered.DiskBytes-capacity.Used.DiskBytes-desired.Pod.Message.Machine.Charge.DiskBytes, 0)
	if lacking := store.Lacking(uses); lacking > free {
		return &refusal{hostv1.Refusal_REASON_NO_DISK, fmt.Sprintf("the pod's volumes need %dMi of disk and %dMi is free", lacking>>20, free>>20)}
	}
	store.Promise(uid, uses)
	return nil
}

// inheritVolumes keeps the volumes of a pod that may have a VM.
func (h *Host) inheritVolumes(record records.Pod) {
	if store, uses := h.config.Workers.Volumes, record.Desired.Uses(); store != nil && (len(uses) > 0 || record.Desired.Pod.Message == nil) {
		store.Promise(record.UID, uses)
	}
}

func (h *Host) releaseVolumes(uid string) {
	if store := h.config.Workers.Volumes; store != nil {
		store.Release(uid)
	}
}

func (h *Host) volumeBytes() int64 {
	if store := h.config.Workers.Volumes; store != nil {
		return store.Bytes()
	}
	return 0
}

// publishInfo reports a new description, or else the last one, with the volumes as they are now.
func (h *Host) publishInfo(info *hostv1.HostInfo) {
	h.describing.Lock()
	defer h.describing.Unlock()
	if info != nil {
		h.info = info
	}
	if info = h.info; h.config.Workers.Volumes != nil {
		info = proto.CloneOf(info)
		info.Volumes = h.config.Workers.Volumes.Inventory()
	}
	h.feed.SetInfo(info)
}

// checkVolumeOrder returns the gRPC error for an order that cannot be carried out.
func (h *Host) checkVolumeOrder(request proto.Message, id string) error {
	if err := h.understand(request); err != nil {
		return err
	}
	if h.config.Workers.Volumes == nil {
		return status.Error(codes.Unimplemented, "the host keeps no volumes")
	}
	if err := volumes.CheckID(id); err != nil {
		return h.fail(invalid(fmt.Errorf("id: %w", err)))
	}
	return nil
}

// admitVolumeOrder does not keep the fence, since a flush or a deletion may take long. A serial is
// never used twice, so an order that is overtaken by a new leader does no harm.
func (h *Host) admitVolumeOrder(request proto.Message, order *hostv1.Order, id string) error {
	if err := h.checkVolumeOrder(request, id); err != nil {
		return err
	}
	_, release, err := h.fence.enter(order.GetEpoch())
	if err != nil {
		return h.fail(err)
	}
	release()
	return nil
}

// CloseVolume implements hostv1.HostServer.
func (h *Host) CloseVolume(_ context.Context, request *hostv1.CloseVolumeRequest) (*hostv1.CloseVolumeResponse, error) {
	if err := h.admitVolumeOrder(request, request.Order, request.Id); err != nil {
		return nil, err
	}
	store := h.config.Workers.Volumes
	begun, err := store.Close(request.Id, request.Serial)
	if err != nil && !errors.Is(err, volumes.ErrInUse) {
		return nil, h.fail(err)
	}
	return &hostv1.CloseVolumeResponse{InUse: err != nil, Store: store.ID(), Serial: begun}, nil
}

// DropVolume implements hostv1.HostServer.
func (h *Host) DropVolume(_ context.Context, request *hostv1.DropVolumeRequest) (*hostv1.DropVolumeResponse, error) {
	if err := h.admitVolumeOrder(request, request.Order, request.Id); err != nil {
		return nil, err
	}
	switch err := h.config.Workers.Volumes.Drop(request.Id, request.Serial); {
	case errors.Is(err, volumes.ErrInUse):
		return nil, status.Error(codes.Aborted, err.Error())
	case err != nil:
		return nil, h.fail(err)
	}
	h.chargeStore()
	return &hostv1.DropVolumeResponse{}, nil
}

// CopyVolume implements hostv1.HostServer.
func (h *Host) CopyVolume(ctx context.Context, request *hostv1.CopyVolumeRequest) (*hostv1.CopyVolumeResponse, error) {
	if err := h.checkVolumeOrder(request, request.Id); err != nil {
		return nil, err
	}
	order := orderOf(request.Order)
	outcome, err := h.acquire(ctx, order, func() (*snapshots.Job, error) {
		return h.snapshots.Save(h.ctx, order, request.Name, func(ctx context.Context, lease *snapshot.Lease, slot *snapshots.Slot) (digest snapshot.Digest, err error) {
			err = h.readVolume(ctx, request, slot, func(ctx context.Context, disk *os.File) (err error) {
				digest, err = volumes.Put(ctx, lease, disk, request.Name.Namespace, request.Previous)
				return err
			})
			return digest, err
		})
	})
	if err != nil {
		return nil, err
	}
	return &hostv1.CopyVolumeResponse{Snapshot: outcome.Report}, nil
}

func (h *Host) readVolume(ctx context.Context, request *hostv1.CopyVolumeRequest, slot *snapshots.Slot, read func(context.Context, *os.File) error) error {
	store := h.config.Workers.Volumes
	if request.Closed {
		return store.Read(ctx, request.Id, request.Serial, true, read)
	}
	uid, found := store.User(request.Id, request.Serial)
	if !found {
		return fmt.Errorf("the host has no disk of the volume's use %d", request.Serial)
	}
	w, err := h.workerOf(uid)
	if err != nil {
		return err
	}
	if request.Suspension != "" {
		return w.WhileSuspended(request.Suspension, func() error { return store.Read(ctx, request.Id, request.Serial, false, read) })
	}
	// Each takes room for all of the disk's data, and may take long, so they neither overlap nor keep a slot.
	leave := func() {}
	defer func() { leave() }()
	if err := slot.Lend(ctx, func() error {
		select {
		case h.mirroring <- struct{}{}:
			leave = func() { <-h.mirroring }
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}); err != nil {
		return err
	}
	copied, err := w.CopyVolume(ctx, slot, request.Id, request.Serial)
	if err != nil {
		return err
	}
	defer copied.Close()
	return read(ctx, copied)
}
