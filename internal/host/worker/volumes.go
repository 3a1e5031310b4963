package worker

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/host/snapshots"
	"github.com/vmpool/vmpool/internal/host/volumes"
)

// DiskCopier is a VM that can have persistent volumes.
type DiskCopier interface {
	// CopyDisk returns a nameless copy of the disk of the claim with this index, taken while the VM runs.
	CopyDisk(ctx context.Context, index int) (*os.File, error)
}

// prepareVolumes comes before Machines makes a VM, which then finds the disks by the pod's UID.
func (w *Worker) prepareVolumes(ctx context.Context, occasion volumes.Occasion) error {
	for i, use := range w.Desired().Uses() {
		source := func() *snapshotv1.Source { return w.Desired().VolumeSource(i) }
		if err := w.env.Volumes.Prepare(ctx, use, occasion, source); err != nil {
			return fmt.Errorf("prepare volume %s: %w", use.Id, err)
		}
	}
	return nil
}

// beginVolumes comes before the pod can run.
func (w *Worker) beginVolumes() error {
	desired := w.Desired()
	for _, use := range desired.Uses() {
		if err := w.env.Volumes.Begin(use, w.uid, desired.Generation); err != nil {
			return fmt.Errorf("attach volume %s: %w", use.Id, err)
		}
	}
	return nil
}

// volumesForBoot does both for a VM that boots.
func (w *Worker) volumesForBoot(ctx context.Context, hasRun bool) error {
	occasion := volumes.First
	if hasRun {
		occasion = volumes.Again
	}
	if err := w.prepareVolumes(ctx, occasion); err != nil {
		return err
	}
	return w.beginVolumes()
}

// WhileSuspended calls read, and fails unless the pod was saved as that snapshot before and still is.
// A suspension ends for good before the VM runs, so its disks were at rest all the while.
func (w *Worker) WhileSuspended(snapshot string, read func() error) error {
	check := func() error {
		if current := w.suspensionNow(); current.ID != snapshot || current.Manifest == "" {
			return fmt.Errorf("the pod is not suspended as snapshot %.140q", snapshot)
		}
		return nil
	}
	if err := check(); err != nil {
		return err
	}
	return errors.Join(read(), check())
}

// CopyVolume returns a nameless copy of one of the pod's volumes, as a power cut would leave it.
// Saves and moves wait for it.
func (w *Worker) CopyVolume(ctx context.Context, slot *snapshots.Slot, id string, serial uint64) (copied *os.File, err error) {
	w.mu.Lock()
	s := w.saver
	w.mu.Unlock()
	index := slices.IndexFunc(w.Desired().Uses(), func(use *hostv1.VolumeUse) bool { return use.Id == id && use.Serial == serial })
	if s == nil || index < 0 {
		return nil, errNoVM
	}
	vm, able := s.link.vm.(DiskCopier)
	if !able {
		return nil, errors.New("the pod's VM cannot copy its disks")
	}
	err = slot.Lend(ctx, func() (err error) {
		ctx, cancel := context.WithCancelCause(ctx)
		defer cancel(nil)
		defer context.AfterFunc(s.ctx, func() { cancel(errNoVM) })()
		if err := s.occupy(ctx); err != nil {
			return err
		}
		defer s.busy.leave()
		if w.asleep() {
			return ErrAsleep
		}
		copied, err = vm.CopyDisk(ctx, index)
		return err
	})
	if err != nil && copied != nil {
		copied.Close()
	}
	return copied, err
}
