package daemon

import (
	"context"
	"crypto/tls"
	"path/filepath"
	"sync/atomic"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/enrol"
	"github.com/vmpool/vmpool/internal/host/snapshots"
	"github.com/vmpool/vmpool/snapshot"
	"github.com/vmpool/vmpool/snapshot/peer"
	"github.com/vmpool/vmpool/snapshot/registry"
)

// transfers moves snapshots between this host and its peers or a registry.
type transfers struct {
	*registry.Pusher
	peers *peer.Client
	local func(context.Context, *snapshot.Lease, *snapshotv1.Dependency) error
	// identity is set before the host serves, and so before any order can name a peer.
	identity atomic.Pointer[enrol.Identity]
}

func (t *transfers) Fetch(ctx context.Context, lease *snapshot.Lease, source *snapshotv1.Source) (snapshot.Digest, snapshot.FetchStats, error) {
	return t.peers.Fetch(ctx, lease, source, snapshot.FetchOptions{Local: t.local})
}

func (d *daemon) openSnapshots() (err error) {
	t := &transfers{local: d.offerOwnCopy}
	t.peers = peer.NewClient(peer.ClientConfig{
		TLS:        func(host string) *tls.Config { return t.identity.Load().PeerTLS(host) },
		Registerer: d.registry,
	})
	d.snapshots, err = snapshots.Open(snapshots.Config{
		Limits:    d.settings.Snapshots,
		Dir:       filepath.Join(d.settings.StateDir, "store"),
		Records:   d.records,
		Transfers: t,
		FreeBytes: func() (uint64, error) {
			disk, err := d.stateFilesystem()
			return disk.GetAvailableBytes(), err
		},
		Logger:     d.logger,
		Registerer: d.registry,
	})
	if err == nil {
		t.Pusher, d.transfers = registry.NewPusher(d.snapshots.Store(), d.registry), t
	}
	return err
}

// offerOwnCopy puts a bundle, template or image that the host has into the store, so that it is not fetched.
func (d *daemon) offerOwnCopy(ctx context.Context, lease *snapshot.Lease, dependency *snapshotv1.Dependency) error {
	if dependency.Kind == snapshotv1.Kind_KIND_IMAGE {
		return d.images.Offer(ctx, lease, dependency)
	}
	launcher, err := d.machines.ready()
	if err != nil {
		return err
	}
	return launcher.Offer(ctx, lease, dependency)
}
