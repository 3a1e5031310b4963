package daemon

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/keepalive"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/enrol"
	"github.com/vmpool/vmpool/internal/host"
	"github.com/vmpool/vmpool/membership"
	"github.com/vmpool/vmpool/snapshot/peer"
)

const (
	refreshInterval = time.Second
	leaveTimeout    = 2 * time.Second
)

// serve answers the pool's controllers and the other hosts, and gossips, until ctx ends.
func (d *daemon) serve(ctx context.Context, identity *enrol.Identity) error {
	listener, err := d.listen("api-port", d.settings.APIPort)
	if err != nil {
		return err
	}
	server := grpc.NewServer(append(identity.ServerOptions(peer.ServiceName, hostv1.Move_ServiceDesc.ServiceName),
		// Twice the limit, so that a pod which is too large gets a refusal that says so.
		grpc.MaxRecvMsgSize(2*host.MaxPodBytes),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 5 * time.Second, PermitWithoutStream: true}),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: 30 * time.Second, Timeout: 30 * time.Second}),
		grpc.WaitForHandlers(true),
	)...)
	hostv1.RegisterHostServer(server, d.host)
	hostv1.RegisterMoveServer(server, d.host.Moves())
	peer.Register(server, peer.ServerConfig{
		Store:      d.snapshots.Store(),
		Trust:      identity.Trust(),
		Resolve:    d.resolve,
		Registerer: d.registry,
		Logger:     d.logger,
	})
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	// Streams last as long as their callers like, and every call may be repeated, so none is awaited.
	defer server.Stop()

	gossiped := d.host.Capacity()
	group, err := membership.Start(membership.Config{
		Pool:   d.settings.Pool,
		Name:   d.settings.Name,
		Bind:   netip.AddrPortFrom(d.address, d.settings.GossipPort),
		Key:    identity.GossipKey(),
		Seeds:  identity.Seeds,
		Logger: d.logger,
	}, d.gossipRecord(gossiped))
	if err != nil {
		return fmt.Errorf("check address and gossip-port: %w", err)
	}
	defer d.leave(group)
	d.logger.Info("serving", "address", listener.Addr())

	ticker := time.NewTicker(refreshInterval)
	defer ticker.Stop()
	for {
		removed := errors.Is(identity.Err(), enrol.ErrRemoved)
		d.keeper.SetRemoved(removed)
		d.warm.removed.Store(removed)
		info := d.info()
		d.host.SetInfo(info)
		if err := identity.Err(); err != nil || info.Problem == "" {
			d.ready.set(err)
		} else {
			d.ready.set(errors.New(info.Problem))
		}
		if current := d.host.Capacity(); current.Version != gossiped.Version {
			gossiped = current
			if err := group.Update(d.gossipRecord(current)); err != nil {
				d.logger.Error("cannot gossip the host's capacity", "error", err)
			}
		}
		select {
		case <-ctx.Done():
			d.ready.set(errors.New("hostd is stopping"))
			return nil
		case err := <-failed:
			return fmt.Errorf("serve the API: %w", err)
		case <-ticker.C:
		}
	}
}

func (d *daemon) leave(group *membership.Group) {
	ctx, cancel := context.WithTimeout(context.Background(), leaveTimeout)
	defer cancel()
	if err := errors.Join(group.Leave(ctx), group.Close()); err != nil {
		d.logger.Warn("the pool may not have heard this host leave", "error", err)
	}
}
