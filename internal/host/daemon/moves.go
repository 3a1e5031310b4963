package daemon

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	grpcpeer "google.golang.org/grpc/peer"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/host/transit"
	"github.com/vmpool/vmpool/internal/host/worker"
	"github.com/vmpool/vmpool/internal/qemu"
	"github.com/vmpool/vmpool/snapshot"
	"github.com/vmpool/vmpool/snapshot/peer"
)

func (d *daemon) dialTarget(target *snapshotv1.PeerAddress) (*transit.Target, error) {
	identity := d.transfers.identity.Load()
	if identity == nil {
		return nil, errNotJoined
	}
	return transit.Dial(target.GetAddress(), grpc.WithTransportCredentials(credentials.NewTLS(identity.PeerTLS(target.GetHost()))))
}

// caller returns the name in the certificate of the host that makes a call.
func (d *daemon) caller(ctx context.Context) (string, error) {
	if caller, ok := grpcpeer.FromContext(ctx); ok {
		if info, ok := caller.AuthInfo.(credentials.TLSInfo); ok && len(info.State.PeerCertificates) > 0 {
			return d.transfers.identity.Load().Trust().HostName(info.State.PeerCertificates[0])
		}
	}
	return "", errors.New("the caller showed no certificate")
}

// resolve answers a peer whose grant names something other than a manifest.
func (d *daemon) resolve(ctx context.Context, lease *snapshot.Lease, subject *snapshotv1.Subject) (snapshot.Digest, error) {
	uid := subject.GetMovingPod()
	if uid == "" {
		return d.sharer.Resolve(ctx, lease, subject)
	}
	manifest, moving := d.host.Outbound(uid)
	if !moving {
		return manifest, fmt.Errorf("%w: it is not moving the pod", peer.ErrNotFound)
	}
	return manifest, nil
}

func (vm qemuVM) Offer(ctx context.Context, lease *snapshot.Lease) (worker.Sender, worker.Captured, error) {
	launcher, err := vm.machines.awaitReady(ctx)
	if err != nil {
		return nil, worker.Captured{}, err
	}
	saved, images, err := launcher.Describe(ctx, lease, vm.VM)
	if err != nil {
		return nil, worker.Captured{}, err
	}
	return sender{launcher, vm.VM, images}, worker.Captured{Files: saved.Files, Requires: saved.Requires, Platform: saved.Platform}, nil
}

type sender struct {
	launcher *qemu.Launcher
	vm       *qemu.VM
	images   []string
}

func (s sender) Images() []string { return s.images }

func (s sender) Send(ctx context.Context, stream io.ReadWriteCloser, hooks worker.SendHooks) (int64, error) {
	stats, err := s.launcher.Send(ctx, s.vm, stream, qemu.SendOptions{
		Images:      s.images,
		BeforePause: hooks.BeforePause,
		Paused:      hooks.Paused,
		Progress:    func(p qemu.MoveProgress) { hooks.Progress(p.SentBytes, p.RemainingBytes, p.ThrottlePercent > 0) },
	})
	return stats.MemoryBytes + stats.DiskBytes, err
}

func (n vmNetwork) Depart(address, target netip.Addr) (worker.Diversion, error) {
	departure, err := n.Network.Depart(address, target)
	if err != nil {
		return nil, err
	}
	return departure, nil
}

func (n vmNetwork) Leave(address netip.Addr) error { return n.Release(address) }
