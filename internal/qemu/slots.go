package qemu

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	"github.com/vmpool/vmpool/internal/bundle"
	"github.com/vmpool/vmpool/internal/qemu/qmp"
)

// ErrNoSlot means that a VM has MaxImages disks already.
var ErrNoSlot = fmt.Errorf("a VM can use at most %d different images in its life, less one for each claim", MaxImages)

// WritableDisk says where the guest finds its own disk.
func (vm *VM) WritableDisk() *guestv1.Disk {
	return &guestv1.Disk{Slot: writableSlot, Filesystem: "ext4"}
}

// ModulesDisk says where the guest finds its kernel's modules.
func (vm *VM) ModulesDisk() *guestv1.Disk {
	return &guestv1.Disk{Slot: modulesSlot, Filesystem: bundle.ModulesFilesystem}
}

// AttachDisk puts a file that never changes behind a free slot, read-only. The same path gives the
// same slot, also after Attach.
func (vm *VM) AttachDisk(ctx context.Context, path, filesystem string) (*guestv1.Disk, error) {
	vm.monitorMu.Lock()
	defer vm.monitorMu.Unlock()
	image := imageDisk{Path: path, Filesystem: filesystem}
	index := slices.Index(vm.record.Images, image)
	if index >= 0 && vm.attached[firstImageSlot+index] {
		return &guestv1.Disk{Slot: uint32(firstImageSlot + index), Filesystem: filesystem}, nil
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if index < 0 {
		if index = len(vm.record.Images); index >= MaxImages-len(vm.record.ExtraDisks) {
			return nil, ErrNoSlot
		}
		// The slot is taken on disk first, so that no crash can give it to another file.
		next := vm.record
		next.Images = append(slices.Clone(next.Images), image)
		if err := next.write(vm.dir); err != nil {
			return nil, err
		}
		vm.record = next
	}
	slot := firstImageSlot + index
	err = vm.withMonitor(ctx, func(ctx context.Context, monitor *qmp.Client) error { return fillSlot(ctx, monitor, slot, file) })
	if err != nil {
		return nil, fmt.Errorf("attach %s: %w", path, err)
	}
	vm.attached[slot] = true
	return &guestv1.Disk{Slot: uint32(slot), Filesystem: filesystem}, nil
}

// fillSlot picks up from wherever an earlier attempt stopped.
func fillSlot(ctx context.Context, monitor *qmp.Client, slot int, file *os.File) error {
	node := imageNode(slot)
	swap := func() error {
		options := qmp.Arguments{"driver": "raw", "node-name": slotNode(slot), "read-only": true, "file": node}
		return monitor.Execute(ctx, "blockdev-reopen", qmp.Arguments{"options": []qmp.Arguments{options}}, nil)
	}
	// Unless an earlier attempt got as far as making the node, QEMU refuses this.
	var refused *qmp.Error
	if err := swap(); !errors.As(err, &refused) {
		return err
	}
	if err := monitor.ExecuteWithFile(ctx, "add-fd", qmp.Arguments{"fdset-id": slot}, file, nil); err != nil {
		return err
	}
	err := monitor.Execute(ctx, "blockdev-add", qmp.Arguments{
		"driver": "file", "node-name": node, "filename": fmt.Sprintf("/dev/fdset/%d", slot), "read-only": true, "locking": "off",
	}, nil)
	if err != nil {
		return err
	}
	return swap()
}
