package daemon

import (
	"context"
	"os"

	"github.com/vmpool/vmpool/internal/host/volumes"
)

func (d *daemon) openVolumes() (err error) {
	d.machines.volumes, err = volumes.Open(volumes.Config{
		Records: d.records, Snapshots: d.snapshots, Format: d.machines.format, Logger: d.logger, Registerer: d.registry,
	})
	return err
}

func (m *machines) format(ctx context.Context, path string) error {
	launcher, err := m.awaitReady(ctx)
	if err != nil {
		return err
	}
	return launcher.FormatDisk(ctx, path)
}

func (vm qemuVM) CopyDisk(ctx context.Context, index int) (*os.File, error) {
	launcher, err := vm.machines.awaitReady(ctx)
	if err != nil {
		return nil, err
	}
	return launcher.CopyDisk(ctx, vm.VM, index)
}
