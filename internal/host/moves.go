package host

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/host/records"
	"github.com/vmpool/vmpool/internal/host/worker"
	"github.com/vmpool/vmpool/snapshot"
)

func checkIncoming(desired records.Desired) error {
	switch incoming := desired.Incoming; {
	case incoming == nil:
		return nil
	case incoming.Host == "":
		return errors.New("incoming.source.peers: it must name the one host that has the pod")
	case incoming.Generation == 0 || incoming.Generation >= desired.Generation:
		return fmt.Errorf("incoming.generation: %d is not a placement before %d", incoming.Generation, desired.Generation)
	case desired.Restore != nil:
		return errors.New("incoming: a placement cannot also be restored")
	default:
		return nil
	}
}

func checkMoveTo(desired records.Desired) error {
	if desired.MoveTo == nil {
		return nil
	}
	to := desired.Move()
	if _, err := netip.ParseAddrPort(to.Target.GetAddress()); err != nil || to.Target.GetHost() == "" {
		return errors.New("move_to.target: it needs a host's name, and its IP address and port")
	}
	if to.Generation <= desired.Generation {
		return fmt.Errorf("move_to.generation: %d is not a placement after %d", to.Generation, desired.Generation)
	}
	return nil
}

// reviseIncoming keeps where a placement comes from. An order that no longer says is the leader's proof.
func reviseIncoming(current, next *records.Incoming) *records.Incoming {
	if current == nil {
		return nil
	}
	revised := &records.Incoming{Host: current.Host, Generation: current.Generation, Proven: current.Proven || next == nil}
	if next != nil && next.Host == current.Host {
		revised.Source = next.Source
	}
	return revised
}

// Outbound returns the manifest of what a pod's VM runs on, while the pod is being moved away.
func (h *Host) Outbound(uid string) (snapshot.Digest, bool) {
	w, err := h.workerOf(uid)
	if err != nil {
		return snapshot.Digest{}, false
	}
	return w.Outbound()
}

// Moves returns the service through which other hosts hand pods to this one.
func (h *Host) Moves() hostv1.MoveServer { return moveServer{host: h} }

type moveServer struct {
	hostv1.UnimplementedMoveServer
	host *Host
}

// target returns the placement that waits for this move from the caller.
func (s moveServer) target(ctx context.Context, name *hostv1.MoveName) (*worker.Worker, error) {
	caller, err := s.host.config.Caller(ctx)
	if err != nil {
		return nil, status.Error(codes.PermissionDenied, err.Error())
	}
	if w, err := s.host.workerOf(name.GetUid()); err == nil {
		desired := w.Desired()
		if in := desired.Incoming; in != nil && in.Host == caller && in.Generation == name.SourceGeneration && desired.Generation == name.TargetGeneration {
			return w, nil
		}
	}
	// One answer for all cases, so that a host learns nothing of pods that are not its own.
	return nil, status.Errorf(codes.NotFound, "the host expects no placement %d of pod %.80q from host %s", name.GetTargetGeneration(), name.GetUid(), caller)
}

func (s moveServer) Transfer(stream hostv1.Move_TransferServer) error {
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	w, err := s.target(stream.Context(), first.GetOffer().GetName())
	if err != nil {
		return err
	}
	if err := s.host.understand(first); err != nil {
		return err
	}
	return accessError(w.Receive(first.GetOffer(), stream))
}

func (s moveServer) Channel(stream hostv1.Move_ChannelServer) error {
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	w, err := s.target(stream.Context(), first.GetName())
	if err != nil {
		return err
	}
	return accessError(w.Channel(stream))
}

func (s moveServer) Settle(ctx context.Context, request *hostv1.SettleRequest) (*hostv1.SettleResponse, error) {
	w, err := s.target(ctx, request.Name)
	if err != nil {
		return nil, err
	}
	return &hostv1.SettleResponse{}, accessError(w.Settle(ctx, request.HandedOver))
}
