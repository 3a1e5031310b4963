package host

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/host/podlog"
	"github.com/vmpool/vmpool/internal/host/records"
	"github.com/vmpool/vmpool/internal/host/worker"
	"github.com/vmpool/vmpool/internal/tracing"
)

var errTooOld = status.Error(codes.Aborted, "the order is too old to add anything to the host; give it again")

// refusal is a definite no, which fail turns into the API's form.
type refusal struct {
	reason  hostv1.Refusal_Reason
	message string
}

func (r *refusal) Error() string { return r.message }

func invalid(err error) error { return &refusal{hostv1.Refusal_REASON_INVALID, err.Error()} }

// fail returns the gRPC error for a call that changes the host.
func (h *Host) fail(err error) error {
	if errors.Is(err, errStaleEpoch) {
		err = &refusal{hostv1.Refusal_REASON_STALE_EPOCH, err.Error()}
	}
	refused, definite := errors.AsType[*refusal](err)
	if !definite {
		if _, isStatus := status.FromError(err); isStatus {
			return err
		}
		h.logger.Error("an order failed", "error", err)
		return status.Error(codes.Internal, err.Error())
	}
	h.metrics.refused(refused.reason)
	detailed, err := status.New(codes.FailedPrecondition, refused.message).WithDetails(&hostv1.Refusal{
		Reason:       refused.reason,
		Message:      refused.message,
		HighestEpoch: h.fence.highest.Load(),
		Capacity:     h.ledger.Capacity(),
	})
	if err != nil {
		return status.Error(codes.Internal, err.Error())
	}
	return detailed.Err()
}

func orderOf(order *hostv1.Order) records.Order {
	return records.Order{Epoch: order.GetEpoch(), Sequence: order.GetSequence()}
}

// obey runs one order on one pod, inside the fence.
func (h *Host) obey(order records.Order, uid string, act func() error) error {
	_, release, err := h.fence.enter(order.Epoch)
	if err != nil {
		return err
	}
	defer release()
	if err := checkUID(uid); err != nil {
		return invalid(err)
	}
	defer h.orders.lock(uid)()
	return act()
}

// EnsurePod implements hostv1.HostServer.
func (h *Host) EnsurePod(ctx context.Context, request *hostv1.EnsurePodRequest) (*hostv1.EnsurePodResponse, error) {
	desired := desiredOf(request)
	uid, unknown := request.Pod.GetUid(), unsupported(request)
	for {
		var (
			leaving *pod
			report  *hostv1.PodReport
		)
		err := h.obey(desired.Order, uid, func() (err error) {
			leaving, err = h.ensure(ctx, uid, desired, unknown)
			report = h.feed.Report(uid)
			return err
		})
		if err != nil {
			return nil, h.fail(err)
		}
		if leaving == nil {
			return &hostv1.EnsurePodResponse{Report: report, Capacity: h.ledger.Capacity()}, nil
		}
		if err := leaving.awaitRemoval(ctx); err != nil {
			return nil, err
		}
	}
}

// ensure returns an earlier placement of the pod if that has to go first. An order with an unknown
// part is refused, unless it stops the pod.
func (h *Host) ensure(ctx context.Context, uid string, desired records.Desired, unknown error) (leaving *pod, err error) {
	if desired.Generation == 0 {
		return nil, invalid(errors.New("generation: placements count from one"))
	}
	tombstone, err := h.records.Tombstone(uid)
	if err != nil {
		return nil, status.Error(codes.DataLoss, err.Error())
	}
	if tombstone.Covers(desired.Generation) {
		return nil, h.refuseForGood(uid, desired, tombstone)
	}
	p, stops := h.pod(uid), desired.Pod.Message.Stop != nil && desired.Incoming == nil
	if unknown != nil && !stops {
		if p == nil {
			return nil, h.refuseForGood(uid, desired, records.Tombstone{Generation: desired.Generation, Reason: hostv1.Refusal_REASON_UNSUPPORTED, Message: unknown.Error()})
		}
		return nil, unknown
	}
	if p == nil {
		return nil, h.admit(ctx, uid, desired)
	}
	if p.damage != nil {
		return nil, status.Error(codes.DataLoss, p.damage.Error())
	}
	current := p.worker.Desired()
	switch {
	case tombstone.Covers(current.Generation):
		return p, nil
	case desired.Generation < current.Generation:
		return nil, &refusal{hostv1.Refusal_REASON_STALE_PLACEMENT, fmt.Sprintf("the host has the pod's placement %d", current.Generation)}
	case desired.Generation == current.Generation && desired.Order.Before(current.Order):
		return nil, nil
	case desired.Incoming != nil && desired.Incoming.Generation == current.Generation:
		return nil, invalid(errors.New("incoming: this host has the placement that is to move"))
	case desired.Generation > current.Generation && !carriesOn(current, desired, h.feed.Report(uid).GetVmState()):
		return p, h.remove(uid, p, desired.Order, current.Generation)
	}
	if unknown != nil {
		desired.Pod = records.WireOf(onlyStop(current.Pod.Message, desired.Pod.Message))
	}
	next, err := revise(current.Pod.Message, desired.Pod.Message)
	if err == nil {
		err = errors.Join(checkSuspend(desired), checkMoveTo(desired))
	}
	if err != nil {
		return nil, invalid(err)
	}
	if h.isFreed(uid) || h.feed.Report(uid).GetVmState() == hostv1.VMState_VM_STATE_HANDED_OVER {
		next = withoutSecrets(next)
	}
	desired.Restore = reviseRestore(current.Restore, desired.Restore)
	desired.Incoming = reviseIncoming(current.Incoming, desired.Incoming)
	if desired.Volumes = current.Volumes; len(desired.VolumeSources) == 0 {
		desired.VolumeSources = current.VolumeSources
	}
	if len(desired.Shared) == 0 {
		desired.Shared = current.Shared
	}
	desired.Pod = records.WireOf(next)
	if err := h.records.PutDesired(uid, desired); err != nil {
		return nil, err
	}
	p.worker.Update(desired)
	return nil, nil
}

func (h *Host) isGone(uid string) bool {
	return h.feed.Report(uid).GetVmState() == hostv1.VMState_VM_STATE_GONE
}

func (h *Host) isFreed(uid string) bool { return worker.IsFinal(h.feed.Report(uid).GetVmState()) }

// beginTrace returns nil for a pod that does not start here: one that moves in, or is stopped already.
func (h *Host) beginTrace(ctx context.Context, desired records.Desired) *tracing.Span {
	pod := desired.Pod.Message
	if desired.Incoming != nil || pod.Stop != nil {
		return nil
	}
	return h.config.Tracer.Continue(ctx, "start on host").WithPod(pod.Namespace, pod.Name, pod.Uid)
}

func (h *Host) admit(ctx context.Context, uid string, desired records.Desired) (err error) {
	trace := h.beginTrace(ctx, desired)
	admission := trace.Step("admit")
	defer func() {
		if admission.End(err); err != nil {
			trace.End(err)
		}
	}()
	if h.fence.predatesFloor(desired.Order) || h.fence.predatesWatch(desired.Order) {
		return errTooOld
	}
	pod := desired.Pod.Message
	refuse := func(reason hostv1.Refusal_Reason, message string) error {
		h.logger.Info("pod refused", "pod", pod.Namespace+"/"+pod.Name, "uid", uid, "reason", message)
		return h.refuseForGood(uid, desired, records.Tombstone{Generation: desired.Generation, Reason: reason, Message: message})
	}
	if err := checkDesired(desired); err != nil {
		return refuse(hostv1.Refusal_REASON_INVALID, err.Error())
	}
	if desired.MoveTo != nil {
		// The pod may have been handed over by a hostd whose records are lost.
		return refuse(hostv1.Refusal_REASON_STALE_PLACEMENT, "the host does not have the pod that it is to move")
	}
	h.mu.Lock()
	problem := h.problem
	h.mu.Unlock()
	if pod.Stop != nil && desired.Incoming == nil {
		return h.admitEnded(uid, desired)
	}
	if problem != "" {
		return refuse(hostv1.Refusal_REASON_UNAVAILABLE, problem)
	}
	if refused := h.promiseVolumes(uid, desired); refused != nil {
		return refuse(refused.reason, refused.message)
	}
	defer func() {
		if err != nil {
			h.releaseVolumes(uid)
		}
	}()
	h.chargeStore()
	if refused := h.ledger.Admit(uid, claimOf(pod)); refused != nil {
		return refuse(refused.Reason, refused.Message)
	}
	if err := h.records.PutDesired(uid, desired); err != nil {
		h.ledger.Release(uid)
		return errors.Join(err, h.records.DeletePod(uid))
	}
	h.logger.Info("pod admitted", "pod", pod.Namespace+"/"+pod.Name, "uid", uid, "generation", desired.Generation)
	h.run(uid, worker.New(h.config.Workers, observer{h}, desired, trace))
	return nil
}

// admitEnded takes a pod that was stopped before it ever came here. It gets no VM, so it needs no
// room, and its address may be another pod's.
func (h *Host) admitEnded(uid string, desired records.Desired) error {
	progress := worker.Ended(desired, nil)
	if err := h.records.PutEnded(uid, desired, progress); err != nil {
		return err
	}
	h.run(uid, worker.Inherit(h.config.Workers, observer{h}, records.Pod{Desired: desired, Progress: progress}))
	return nil
}

// refuseForGood makes sure that no copy of an order, however late, gets another answer.
func (h *Host) refuseForGood(uid string, desired records.Desired, tombstone records.Tombstone) error {
	if tombstone.Written.IsZero() || tombstone.Order.Before(desired.Order) {
		tombstone.Order, tombstone.Written = desired.Order, time.Now()
		if err := h.records.PutTombstone(uid, tombstone); err != nil {
			return err
		}
	}
	return &refusal{tombstone.Reason, tombstone.Message}
}

// RemovePod implements hostv1.HostServer.
func (h *Host) RemovePod(ctx context.Context, request *hostv1.RemovePodRequest) (*hostv1.RemovePodResponse, error) {
	if err := h.understand(request); err != nil {
		return nil, err
	}
	uid, order := request.Uid, orderOf(request.Order)
	var leaving *pod
	err := h.obey(order, uid, func() error {
		if leaving = h.pod(uid); leaving != nil && h.feed.Report(uid).GetGeneration() > request.Generation {
			leaving = nil
			return nil
		}
		return h.remove(uid, leaving, order, request.Generation)
	})
	if err != nil {
		return nil, h.fail(err)
	}
	if leaving != nil {
		if err := leaving.awaitRemoval(ctx); err != nil {
			return nil, err
		}
	}
	return &hostv1.RemovePodResponse{Capacity: h.ledger.Capacity()}, nil
}

// remove records the removal, which from then on survives a crash, and sets it going. p may be nil.
func (h *Host) remove(uid string, p *pod, order records.Order, generation uint64) error {
	last, err := h.records.Tombstone(uid)
	if err != nil && !errors.Is(err, records.ErrCorrupt) {
		return status.Error(codes.DataLoss, err.Error())
	}
	if p != nil && errors.Is(p.damage, records.ErrNewer) {
		return status.Error(codes.DataLoss, p.damage.Error())
	}
	// A tombstone that can't be read turns down every placement as it is.
	if err == nil {
		if err := h.records.PutTombstone(uid, records.Tombstone{
			Generation: max(last.Generation, generation),
			Finished:   last.Finished || h.isGone(uid),
			Reason:     hostv1.Refusal_REASON_STALE_PLACEMENT,
			Message:    "the pod has been removed from this host",
			Order:      last.Order.Later(order),
			Written:    time.Now(),
		}); err != nil {
			return err
		}
	}
	switch {
	case p == nil:
		return nil
	case p.damage != nil:
		return h.removeDamaged(uid, p)
	default:
		p.worker.Remove()
		return nil
	}
}

// removeDamaged frees what can be found by the pod's UID, and keeps its records for inspection.
func (h *Host) removeDamaged(uid string, p *pod) error {
	env := h.config.Workers
	ctx, cancel := context.WithTimeout(h.ctx, time.Minute)
	defer cancel()
	if err := env.Machines.Destroy(ctx, uid); err != nil {
		return err
	}
	err := env.Images.Release(uid)
	// A move leaves more than a tap, which goes with its VM: routes and tracked connections.
	if report := h.feed.Report(uid); err == nil && report.GetVmState() == hostv1.VMState_VM_STATE_INCOMING {
		if address, invalid := netip.ParseAddr(report.Address); invalid == nil {
			err = env.Network.Leave(address)
		}
	}
	if report := h.feed.Report(uid); err == nil && report.GetName() != "" {
		identity := podlog.Identity{Namespace: report.Namespace, Name: report.Name, UID: uid}
		err = env.Logs.Pod(identity, filepath.Join(h.records.PodDir(uid), "logs")).Remove()
	}
	if err == nil {
		err = h.records.SetAside(uid)
	}
	if err == nil {
		h.forget(uid, p)
	}
	return err
}

func (p *pod) awaitRemoval(ctx context.Context) error {
	select {
	case <-p.removed:
		return nil
	case <-ctx.Done():
		return status.FromContextError(ctx.Err()).Err()
	}
}
