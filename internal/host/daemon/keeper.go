package daemon

import (
	"context"
	"errors"
	"io/fs"
	"net/netip"
	"os"

	"github.com/vmpool/vmpool/internal/host/config"
	"github.com/vmpool/vmpool/internal/host/keeper"
	"github.com/vmpool/vmpool/internal/host/records"
)

func keeperSite(settings *config.Settings) keeper.Site {
	return keeper.Site{StateDir: settings.StateDir, Contained: settings.VMs.Contained, CgroupParent: settings.VMs.CgroupParent}
}

// superviseKeeper keeps a keeper running until stop is called, which does not end it.
func (d *daemon) superviseKeeper(ctx context.Context) (stop func(), err error) {
	d.keeper, err = keeper.NewSupervisor(keeper.Config{
		Site:       keeperSite(d.settings),
		Address:    netip.AddrPortFrom(d.address, d.settings.KeeperPort),
		SetPaused:  d.lease.SetPaused,
		Logger:     d.logger,
		Registerer: d.registry,
	})
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	done := make(chan struct{})
	go func() {
		defer close(done)
		d.keeper.Run(ctx)
	}()
	return func() { cancel(); <-done }, nil
}

// StopKeeper ends the keeper, and leaves the VMs: paused if the host is fenced, and else running.
func StopKeeper(ctx context.Context, settings *config.Settings) error {
	if _, err := os.Stat(settings.StateDir); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if records.InUse(settings.StateDir) {
		return errors.New("hostd is running, and would start another keeper: stop it first")
	}
	return keeper.Remove(ctx, keeperSite(settings))
}
