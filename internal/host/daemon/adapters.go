package daemon

import (
	"context"
	"errors"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/host/share"
	"github.com/vmpool/vmpool/internal/host/worker"
	"github.com/vmpool/vmpool/internal/image"
	"github.com/vmpool/vmpool/internal/network"
)

// images is the image store as workers use it.
type images struct {
	*image.Store
	sharer *share.Sharer
}

func (i images) Pull(ctx context.Context, owner string, spec *podv1.Image, shared []*snapshotv1.Source, pulling func()) (worker.Pulled, error) {
	if _, err := image.Normalise(spec.Reference); (err == nil || spec.Download) && spec.PullPolicy != podv1.PullPolicy_PULL_POLICY_NEVER && !i.Present(spec) {
		pulling()
	}
	pulled, err := i.sharer.Pull(ctx, owner, spec, shared)
	switch {
	case errors.Is(err, image.ErrInvalidName):
		return worker.Pulled{}, classified{err, worker.ErrInvalidImageName}
	case errors.Is(err, image.ErrNeverPull):
		return worker.Pulled{}, classified{err, worker.ErrNeverPull}
	case err != nil:
		return worker.Pulled{}, err
	}
	return worker.Pulled{
		Name:       pulled.Name,
		ID:         pulled.ID,
		DiskPath:   pulled.DiskPath,
		Filesystem: pulled.Filesystem,
		Config:     pulled.Config,
		SizeBytes:  pulled.Size,
	}, nil
}

// classified gives an error a kind without changing its text.
type classified struct {
	error
	kind error
}

func (c classified) Is(target error) bool { return target == c.kind }

// vmNetwork is the network as workers use it.
type vmNetwork struct{ *network.Network }

func (n vmNetwork) Uplink() worker.Uplink {
	return worker.Uplink{Gateway: network.Gateway, GatewayMAC: network.GatewayMAC, MTU: n.MTU()}
}
