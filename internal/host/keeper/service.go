package keeper

import (
	"cmp"
	"context"
	"errors"
	"io"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	keeperv1 "github.com/vmpool/vmpool/api/keeper/v1"
	"github.com/vmpool/vmpool/api/strict"
	"github.com/vmpool/vmpool/internal/pki"
	"github.com/vmpool/vmpool/internal/version"
)

// openAsks is how many of a session's newest asks can still be granted.
const openAsks = 64

// service answers the leader and other hosts' keepers.
type service struct {
	keeperv1.UnimplementedKeeperServer
	keeper *keeper
	// caller returns the verified identity of whoever makes a call.
	caller func(context.Context) (pki.Identity, error)
}

func (s *service) admit(ctx context.Context, role pki.Role) (pki.Identity, error) {
	caller, err := s.caller(ctx)
	if err != nil || caller.Role != role {
		return pki.Identity{}, status.Errorf(codes.PermissionDenied, "only a %s may make this call", role)
	}
	s.keeper.noteWanted()
	return caller, nil
}

// asks remembers when each ask of a session was sent.
type asks struct {
	mu     sync.Mutex
	newest uint64
	sent   [openAsks]time.Duration
}

func (a *asks) add(now time.Duration) uint64 {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.newest++
	a.sent[a.newest%openAsks] = now
	return a.newest
}

func (a *asks) sentAt(number uint64) (at time.Duration, open bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.sent[number%openAsks], number > 0 && number <= a.newest && a.newest-number < openAsks
}

func (s *service) Renew(stream keeperv1.Keeper_RenewServer) error {
	if _, err := s.admit(stream.Context(), pki.RoleController); err != nil {
		return err
	}
	k, sent, ended := s.keeper, &asks{}, make(chan error, 1)
	go func() {
		var err error
		for err == nil {
			var grant *keeperv1.Grant
			if grant, err = stream.Recv(); err == nil {
				err = s.take(grant, sent)
			}
		}
		ended <- err
	}()
	for {
		k.mu.Lock()
		held, news := k.record.Terms, k.news
		ask := &keeperv1.Ask{
			Number: sent.add(k.now()), Serial: held.Serial, Paused: k.mode == modePaused, Version: version.Version,
			UnreachableWitnesses: k.unreachable, WantsDenials: !k.record.Informed,
		}
		k.mu.Unlock()
		if err := stream.Send(ask); err != nil {
			return err
		}
		select {
		case err := <-ended:
			if errors.Is(err, io.EOF) {
				return nil
			}
			return err
		case <-news:
		case <-time.After(held.askInterval()):
		}
	}
}

func (s *service) take(grant *keeperv1.Grant, sent *asks) error {
	if err := cmp.Or(strict.Check(grant.Terms), strict.Check(grant.Denials)); err != nil {
		return status.Error(codes.Unimplemented, err.Error())
	}
	var offered *terms
	err := checkDenials(grant.Denials.GetSerials())
	if err == nil && grant.Terms != nil {
		offered = new(terms)
		if *offered, err = parseTerms(grant.Terms); err == nil && offered.Serial != grant.Serial {
			err = errors.New("the grant and its terms have different serials")
		}
	}
	if err != nil {
		return status.Error(codes.InvalidArgument, err.Error())
	}
	if err := s.keeper.follow(grant.Epoch); err != nil {
		return status.Error(codes.FailedPrecondition, err.Error())
	}
	s.keeper.noteWanted()
	asked, open := sent.sentAt(grant.Ask)
	if !open {
		return nil
	}
	if grant.Denials != nil {
		s.keeper.deny(grant.Denials.Serials, true)
	}
	s.keeper.grant(asked, grant.Serial, offered)
	return nil
}

func (s *service) Deny(ctx context.Context, request *keeperv1.DenyRequest) (*keeperv1.DenyResponse, error) {
	if _, err := s.admit(ctx, pki.RoleController); err != nil {
		return nil, err
	}
	if err := strict.Check(request); err != nil {
		return nil, status.Error(codes.Unimplemented, err.Error())
	}
	if err := checkDenials(request.Serials); err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	s.keeper.deny(request.Serials, false)
	if err := s.keeper.save(); err != nil {
		return nil, status.Errorf(codes.Unavailable, "store the denials: %v", err)
	}
	return &keeperv1.DenyResponse{}, nil
}

func (s *service) Vouch(ctx context.Context, request *keeperv1.VouchRequest) (*keeperv1.VouchResponse, error) {
	host, err := s.admit(ctx, pki.RoleHost)
	if err != nil {
		return nil, err
	}
	switch err := s.keeper.vouch(host.Name, request.Serial); {
	case errors.Is(err, errDenied):
		return nil, status.Error(codes.FailedPrecondition, err.Error())
	case err != nil:
		return nil, status.Error(codes.Unavailable, err.Error())
	}
	return &keeperv1.VouchResponse{}, nil
}

func (s *service) Recall(ctx context.Context, request *keeperv1.RecallRequest) (*keeperv1.RecallResponse, error) {
	if _, err := s.admit(ctx, pki.RoleController); err != nil {
		return nil, err
	}
	if len(request.Hosts) > maxHosts {
		return nil, status.Errorf(codes.InvalidArgument, "at most %d hosts can be recalled at once, not %d", maxHosts, len(request.Hosts))
	}
	response := &keeperv1.RecallResponse{Quiet: map[string]*durationpb.Duration{}}
	for _, host := range request.Hosts {
		response.Quiet[host] = durationpb.New(s.keeper.quiet(host))
	}
	return response, nil
}
