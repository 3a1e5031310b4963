package qemu

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"
	"time"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/qemu/qmp"
	"github.com/vmpool/vmpool/internal/qemu/vmstate"
	"github.com/vmpool/vmpool/snapshot"
)

// Restoration says what a VM is restored from.
type Restoration struct {
	// Manifest is a pod's, with what Capture.Put returned. The VM does not need it afterwards.
	Manifest snapshot.Digest
	// Images are this host's copies of the disks from Capture.Images, in the same order.
	Images []string
	// Sole says that no other VM is to come from this snapshot. Its changed pages then go straight
	// into its own memory, and not into a file for others to share.
	Sole bool
}

// Restore starts a saved VM, paused, on the bundle and template that it was saved with. It replaces
// any writable disk in spec.Dir. After a failure nothing runs, and Destroy removes the files.
func (l *Launcher) Restore(ctx context.Context, spec Spec, from Restoration) (*VM, error) {
	began := time.Now()
	vm, err := l.restore(ctx, spec, from)
	if err != nil {
		return nil, fmt.Errorf("restore the VM: %w", err)
	}
	l.metrics.launches.WithLabelValues("snapshot").Observe(time.Since(began).Seconds())
	return vm, nil
}

func (l *Launcher) restore(ctx context.Context, spec Spec, from Restoration) (*VM, error) {
	plan, saved, release, err := l.planFrom(ctx, spec, from)
	if err != nil {
		return nil, err
	}
	defer release()
	if err := saved.readState(); err != nil {
		return nil, err
	}
	plan.snapshot = from.Manifest.String()
	if !from.Sole {
		if plan.base, err = l.state.baseOf(from.Manifest); err != nil {
			return nil, err
		}
		defer l.holds.take(filepath.Base(plan.base.dir))()
		if err := l.ensureBase(ctx, plan.base, saved, plan.template); err != nil {
			return nil, err
		}
	}
	if plan.disk, err = saved.restoreDisk(ctx, spec.Dir, plan.base); err != nil {
		return nil, fmt.Errorf("its disk: %w", err)
	}
	defer plan.disk.Close()
	plan.load = func(ctx context.Context, monitor *qmp.Client) error { return saved.load(ctx, monitor, from.Sole) }
	return l.launch(ctx, plan)
}

// planFrom readies all that a VM from elsewhere runs on, and keeps that and the manifest until release.
func (l *Launcher) planFrom(ctx context.Context, spec Spec, from Restoration) (plan launchPlan, saved savedVM, release func(), err error) {
	if l.config.Store == nil {
		return plan, saved, nil, errNoStore
	}
	if err := spec.check(); err != nil {
		return plan, saved, nil, err
	}
	lease := l.config.Store.Begin()
	if saved, err = l.readSavedVM(lease, from.Manifest); err != nil {
		lease.Close()
		return plan, saved, nil, err
	}
	letGo := l.holds.take(saved.bundle.Id, saved.template.GetId())
	release = func() {
		letGo()
		lease.Close()
	}
	if plan, err = l.planSaved(ctx, spec, saved, from.Images); err != nil {
		release()
	}
	return plan, saved, release, err
}

func (l *Launcher) planSaved(ctx context.Context, spec Spec, saved savedVM, images []string) (_ launchPlan, err error) {
	plan := l.planFor(spec, nil)
	if err := plan.shape.canRun(saved.machine.Shape); err != nil {
		return plan, err
	}
	plan.shape, plan.paused = saved.machine.Shape, true
	if plan.images, err = saved.machine.withImages(images); err != nil {
		return plan, err
	}
	if err := saved.machine.checkExtraDisks(spec.ExtraDisks); err != nil {
		return plan, err
	}
	if err := l.vacate(ctx, spec.Dir); err != nil {
		return plan, err
	}
	if plan.bundle, err = l.importBundle(ctx, saved.bundle); err != nil {
		return plan, fmt.Errorf("its bundle: %w", err)
	}
	if err := saved.planPC(&plan, spec); err != nil {
		return plan, err
	}
	if saved.template != nil {
		if plan.template, err = l.templateOf(ctx, saved); err != nil {
			return plan, fmt.Errorf("its template: %w", err)
		}
	}
	return plan, nil
}

// savedVM is a pod's manifest with its small files read.
type savedVM struct {
	stored
	machine machine
	// template is nil for a VM that booted cold.
	bundle, template *snapshotv1.Dependency
	// These are set by readState. The manifest of a VM that is moving has none.
	devices, firmware []byte
}

func (l *Launcher) readSavedVM(lease *snapshot.Lease, manifest snapshot.Digest) (s savedVM, err error) {
	if err := lease.Hold(manifest); err != nil {
		return s, err
	}
	if s.stored, err = l.openStored(manifest, snapshotv1.Kind_KIND_POD); err != nil {
		return s, err
	}
	s.bundle, s.template = dependencyOf(s.Requires, snapshotv1.Kind_KIND_BUNDLE), dependencyOf(s.Requires, snapshotv1.Kind_KIND_TEMPLATE)
	if s.bundle == nil {
		return s, errors.New("the manifest names no bundle")
	}
	err = readStoredJSON(s.stored, savedMachine, &s.machine)
	return s, err
}

func (s *savedVM) readState() (err error) {
	if s.devices, err = s.read(savedDevices, maxDevicesBytes); err != nil {
		return err
	}
	if s.firmware, err = s.read(savedFirmware, maxFirmwareBytes); err != nil {
		return err
	}
	switch memory := s.file(savedMemory); {
	case s.file(savedDisk) == nil:
		return errors.New("the snapshot has no disk")
	case memory.GetSize() != s.machine.Shape.MemoryMiB*mib:
		return fmt.Errorf("the snapshot has %d bytes of memory for a VM of %d MiB", memory.GetSize(), s.machine.Shape.MemoryMiB)
	case memory.GetBase().GetManifest() != s.template.GetManifest():
		return errors.New("the snapshot's memory is not based on its template")
	}
	return vmstate.CheckDevices(s.devices)
}

// canRun reports why a VM of this shape cannot take over a saved one's state.
func (s shape) canRun(saved shape) error {
	if saved.VCPUs != s.VCPUs || saved.MemoryMiB != s.MemoryMiB {
		return fmt.Errorf("it had %d vCPUs and %d MiB, and is to have %d and %d MiB", saved.VCPUs, saved.MemoryMiB, s.VCPUs, s.MemoryMiB)
	}
	return s.platform.canRun(saved.platform)
}

func (m machine) withImages(paths []string) ([]imageDisk, error) {
	if len(paths) != len(m.ImageFilesystems) || len(paths) > MaxImages {
		return nil, fmt.Errorf("it had %d image disks, and is given %d", len(m.ImageFilesystems), len(paths))
	}
	images := make([]imageDisk, len(paths))
	for i, path := range paths {
		images[i] = imageDisk{Path: path, Filesystem: m.ImageFilesystems[i]}
	}
	return images, nil
}

func (l *Launcher) templateOf(ctx context.Context, saved savedVM) (*template, error) {
	manifest, err := snapshot.ParseDigest(saved.template.Manifest)
	if err != nil {
		return nil, err
	}
	t, err := l.describeTemplate(manifest)
	if err != nil {
		return nil, err
	}
	if t.Digest != saved.template.Id || t.Bundle != saved.bundle.Id || t.Shape != saved.machine.Shape {
		return nil, errors.New("it is not the one that the snapshot describes")
	}
	return t, l.importTemplate(ctx, t, manifest)
}

// diskBytes is what the writable disk takes, without its holes.
func (s savedVM) diskBytes() int64 { return totalLength(snapshot.Extents(s.file(savedDisk))) }

// restoreDisk puts the writable disk in place, from the base if there is one.
func (s savedVM) restoreDisk(ctx context.Context, dir string, from *base) (_ *os.File, err error) {
	path := filepath.Join(dir, diskFile)
	disk, err := os.OpenFile(path+partialSuffix, os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			disk.Close()
			_ = os.Remove(disk.Name())
		}
	}()
	if from != nil {
		err = copyFile(ctx, disk, filepath.Join(from.dir, baseDisk))
	} else if err = errors.Join(checkRoom(disk, s.diskBytes()), disk.Truncate(s.file(savedDisk).Size)); err == nil {
		err = s.store.Extract(ctx, s.digest, savedDisk, disk, snapshot.ExtractOptions{})
	}
	if err != nil {
		return nil, err
	}
	// The guest takes what it has flushed to be durable. The record's write makes the name so.
	if err := disk.Sync(); err != nil {
		return nil, err
	}
	return disk, os.Rename(disk.Name(), path)
}

// load gives QEMU the firmware and the devices, and the pages that differ from the template if it has not mapped them.
func (s savedVM) load(ctx context.Context, monitor *qmp.Client, withMemory bool) error {
	theirs, ours, err := os.Pipe()
	if err != nil {
		return err
	}
	written := make(chan error, 1)
	go func() {
		// The devices come last, so QEMU cannot take a stream that breaks off for a whole one.
		defer ours.Close()
		written <- s.writeStream(ctx, ours, withMemory)
	}()
	err = transferState(ctx, monitor, "migrate-incoming", theirs)
	theirs.Close()
	ours.Close()
	if writeErr := <-written; err != nil && !errors.Is(writeErr, os.ErrClosed) {
		return errors.Join(writeErr, err)
	}
	return err
}

func (s savedVM) writeStream(ctx context.Context, to io.Writer, withMemory bool) error {
	stream := vmstate.NewWriter(to, s.machine.PC.machineType())
	if withMemory {
		if err := s.store.Extract(ctx, s.digest, savedMemory, &streamedRAM{stream: stream}, snapshot.ExtractOptions{OverBase: true}); err != nil {
			return err
		}
	}
	if err := stream.Memory(firmwareBlock, 0, s.firmware); err != nil {
		return err
	}
	return stream.Finish(s.devices)
}

// streamedRAM is a guest's RAM as a file that several may write at once.
type streamedRAM struct {
	mu     sync.Mutex
	stream *vmstate.Writer
}

func (r *streamedRAM) WriteAt(pages []byte, offset int64) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := r.stream.Memory(ramBlock, offset, pages); err != nil {
		return 0, err
	}
	return len(pages), nil
}
