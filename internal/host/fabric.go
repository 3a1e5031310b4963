package host

import (
	"context"
	"errors"
	"io"
	"maps"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/host/records"
	"github.com/vmpool/vmpool/internal/network"
)

// Fabric applies and stores what the leader says of the network beyond this host.
type Fabric interface {
	SetRoutes(*hostv1.Routes) error
	UpdateCluster(change *hostv1.Cluster, replace bool) error
}

// sequencer keeps a late order from undoing a later one. It needs no record, since a call does
// not outlive the hostd that it was made to.
type sequencer struct {
	mu   sync.Mutex
	last records.Order
}

var errOvertaken = status.Error(codes.Aborted, "a later order has overtaken this one")

func (h *Host) changeFabric(s *sequencer, order records.Order, apply func() error) error {
	_, release, err := h.fence.enter(order.Epoch)
	if err != nil {
		return h.fail(err)
	}
	defer release()
	s.mu.Lock()
	defer s.mu.Unlock()
	if order.Before(s.last) {
		return errOvertaken
	}
	s.last = order
	switch err := apply(); {
	case errors.Is(err, network.ErrInvalid):
		return h.fail(invalid(err))
	case errors.Is(err, network.ErrOverlap):
		return h.fail(&refusal{hostv1.Refusal_REASON_UNAVAILABLE, err.Error()})
	case err != nil:
		return h.fail(err)
	default:
		return nil
	}
}

// SetRoutes implements hostv1.HostServer.
func (h *Host) SetRoutes(_ context.Context, request *hostv1.SetRoutesRequest) (*hostv1.SetRoutesResponse, error) {
	if err := h.understand(request); err != nil {
		return nil, err
	}
	err := h.changeFabric(&h.routes, orderOf(request.Order), func() error { return h.config.Fabric.SetRoutes(request.Routes) })
	if err != nil && !errors.Is(err, errOvertaken) {
		return nil, err
	}
	return &hostv1.SetRoutesResponse{}, nil
}

// UpdateCluster implements hostv1.HostServer.
func (h *Host) UpdateCluster(stream hostv1.Host_UpdateClusterServer) error {
	first, err := stream.Recv()
	if errors.Is(err, io.EOF) {
		return status.Error(codes.InvalidArgument, "an update needs at least one page")
	}
	change := &hostv1.Cluster{Services: map[string]*hostv1.Service{}, Sets: map[string]*hostv1.EndpointSet{}}
	for page := first; err == nil; page, err = stream.Recv() {
		if err := h.understand(page); err != nil {
			return err
		}
		maps.Copy(change.Services, page.Changed.GetServices())
		maps.Copy(change.Sets, page.Changed.GetSets())
	}
	if !errors.Is(err, io.EOF) {
		return err
	}
	if err := h.changeFabric(&h.cluster, orderOf(first.Order), func() error { return h.config.Fabric.UpdateCluster(change, first.Replace) }); err != nil {
		return err
	}
	return stream.SendAndClose(&hostv1.UpdateClusterResponse{})
}
