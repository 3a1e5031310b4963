package qemu

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/snapshot"
)

// A VM's files in the manifest of a pod.
const (
	savedMachine  = "vm/machine.json"
	savedDevices  = "vm/devices"
	savedFirmware = "vm/firmware"
	savedMemory   = "vm/memory"
	savedDisk     = "vm/disk"
)

const maxDescriptionBytes = 64 << 10

var errNoStore = errors.New("this host has no snapshot store")

// machine is the hardware of a saved VM. Its version stands for the devices on QEMU's command
// line too: a build that changes them must raise it, and keep the old line for old snapshots.
type machine struct {
	versioned
	Shape shape `json:"shape"`
	PC    *PC   `json:"pc,omitempty"`
	// ImageFilesystems has an entry for each slot in use, from firstImageSlot.
	ImageFilesystems []string `json:"imageFilesystems,omitempty"`
	// ExtraDiskBytes has the size of each extra disk. Their content is not in the snapshot.
	ExtraDiskBytes []int64 `json:"extraDiskBytes,omitempty"`
}

// Saved is a VM's part of the manifest of a pod.
type Saved struct {
	// Files have names that begin with "vm/".
	Files []*snapshotv1.File
	// Requires has the bundle and any template. The image disks are the caller's to add.
	Requires []*snapshotv1.Dependency
	Platform *snapshotv1.Platform
}

// Put stores the capture, its bundle and its template. previous is an earlier snapshot of the VM,
// whose chunks are reused if the store has it. Zero means the one that it was restored from, if any.
func (c *Capture) Put(ctx context.Context, lease *snapshot.Lease, previous snapshot.Digest) (Saved, error) {
	l, r := c.launcher, c.record
	saved, err := l.describe(ctx, lease, r, c.carried)
	if err != nil {
		return Saved{}, err
	}
	if previous == (snapshot.Digest{}) {
		previous, _ = snapshot.ParseDigest(r.Snapshot)
	}

	memory := snapshot.Input{Name: savedMemory, Size: r.Shape.MemoryMiB * mib, Data: c.memory, Sparse: true, Extents: c.written}
	if r.Template != "" {
		manifest, err := snapshot.ParseDigest(dependencyOf(saved.Requires, snapshotv1.Kind_KIND_TEMPLATE).GetManifest())
		if err != nil {
			return Saved{}, err
		}
		pages, err := os.Open(filepath.Join(l.state.templates(), r.Template, templateMemory))
		if err != nil {
			return Saved{}, err
		}
		defer pages.Close()
		memory.Base, memory.BaseData = snapshot.FileRef{Manifest: manifest, Name: templateMemory}, pages
	}
	if r.Base != "" {
		pages, inherited, err := base{filepath.Join(l.state.bases(), r.Base)}.open()
		if err != nil {
			return Saved{}, err
		}
		defer pages.Close()
		memory.Data, memory.Extents = overlay{top: c.memory, bottom: pages, extents: c.written}, append(inherited, c.written...)
	}
	disk, err := sparseInput(savedDisk, c.disk)
	if err != nil {
		return Saved{}, err
	}
	for _, input := range []snapshot.Input{memory, disk} {
		if previous != (snapshot.Digest{}) {
			input.Previous = snapshot.FileRef{Manifest: previous, Name: input.Name}
		}
		file, err := lease.PutFile(ctx, input)
		if err != nil {
			return Saved{}, err
		}
		saved.Files = append(saved.Files, file)
	}

	devices, devicesErr := lease.PutBytes(ctx, savedDevices, c.devices)
	firmware, firmwareErr := lease.PutBytes(ctx, savedFirmware, c.firmware)
	if err := errors.Join(devicesErr, firmwareErr); err != nil {
		return Saved{}, err
	}
	saved.Files = append(saved.Files, devices, firmware)
	return saved, nil
}

// describe stores the VM's hardware, its bundle and its template, which the caller holds.
func (l *Launcher) describe(ctx context.Context, lease *snapshot.Lease, r record, carried carriedFiles) (Saved, error) {
	if l.config.Store == nil {
		return Saved{}, errNoStore
	}
	bundle, err := l.exportBundle(ctx, lease, r.Bundle)
	if err != nil {
		return Saved{}, err
	}
	requires := []*snapshotv1.Dependency{{Kind: snapshotv1.Kind_KIND_BUNDLE, Id: r.Bundle, Manifest: bundle.String()}}
	if r.Template != "" {
		t := &template{Digest: r.Template, Bundle: r.Bundle, Shape: r.Shape, dir: filepath.Join(l.state.templates(), r.Template)}
		manifest, err := l.exportTemplate(ctx, lease, t)
		if err != nil {
			return Saved{}, err
		}
		requires = append(requires, &snapshotv1.Dependency{Kind: snapshotv1.Kind_KIND_TEMPLATE, Id: r.Template, Manifest: manifest.String()})
	}
	m := machine{versioned: currentVersion, Shape: r.Shape, PC: r.PC, ExtraDiskBytes: sizesOf(r.ExtraDisks)}
	for _, image := range r.Images {
		m.ImageFilesystems = append(m.ImageFilesystems, image.Filesystem)
	}
	description, err := putJSON(ctx, lease, savedMachine, m)
	if err != nil {
		return Saved{}, err
	}
	files, err := carried.put(ctx, lease)
	return Saved{Files: append(files, description), Requires: requires, Platform: r.Shape.message()}, err
}

func sparseInput(name string, file *os.File) (snapshot.Input, error) {
	info, err := file.Stat()
	if err != nil {
		return snapshot.Input{}, err
	}
	extents, err := dataExtents(file, info.Size())
	return snapshot.Input{Name: name, Size: info.Size(), Data: file, Sparse: true, Extents: extents}, err
}

func putJSON[T any](ctx context.Context, lease *snapshot.Lease, name string, value T) (*snapshotv1.File, error) {
	content, err := json.Marshal(value)
	if err != nil {
		return nil, err
	}
	return lease.PutBytes(ctx, name, content)
}

// stored is a manifest in the store, which its user keeps held.
type stored struct {
	store  *snapshot.Store
	digest snapshot.Digest
	*snapshotv1.Manifest
}

func (l *Launcher) openStored(digest snapshot.Digest, kind snapshotv1.Kind) (stored, error) {
	manifest, err := l.config.Store.Manifest(digest)
	if err == nil && manifest.Kind != kind {
		err = fmt.Errorf("%s is a %v, not a %v", digest, manifest.Kind, kind)
	}
	return stored{l.config.Store, digest, manifest}, err
}

// file returns nil if there is none of this name.
func (s stored) file(name string) *snapshotv1.File {
	for _, file := range s.Files {
		if file.Name == name {
			return file
		}
	}
	return nil
}

// dependencyOf returns nil if there is none of this kind.
func dependencyOf(requires []*snapshotv1.Dependency, kind snapshotv1.Kind) *snapshotv1.Dependency {
	for _, dependency := range requires {
		if dependency.Kind == kind {
			return dependency
		}
	}
	return nil
}

func (s stored) read(name string, limit int64) ([]byte, error) {
	file, err := s.store.OpenFile(s.digest, name)
	if err != nil {
		return nil, err
	}
	if file.Size() > limit {
		return nil, fmt.Errorf("%s has %d bytes, and the limit is %d", name, file.Size(), limit)
	}
	return io.ReadAll(file)
}

func readStoredJSON[T any](s stored, name string, into *T) error {
	content, err := s.read(name, maxDescriptionBytes)
	if err != nil {
		return err
	}
	return decodeJSON(name, content, into)
}
