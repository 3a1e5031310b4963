package system

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
)

const blockDriver = "/sys/bus/virtio/drivers/virtio_blk"

// Disks are the VM's virtio-blk slots. The host may swap the file behind a slot that is not in
// use, so an empty one stays unbound from its driver until it is mounted, when the kernel reads its
// size afresh. A slot that has a size at boot will get no larger file. It stays bound, which saves
// every clone that work.
type Disks struct {
	devices map[string]string // by serial number, such as "virtio3"
	// nodes has the paths under /dev of the devices that stay bound.
	nodes map[string]string
}

// FindDisks learns which device is which slot, and unbinds the empty ones.
func FindDisks() (Disks, error) {
	serials, err := filepath.Glob(blockDriver + "/virtio*/block/*/serial")
	if err != nil {
		return Disks{}, err
	}
	disks := Disks{devices: map[string]string{}, nodes: map[string]string{}}
	for _, file := range serials {
		serial, err := os.ReadFile(file)
		if err != nil {
			return Disks{}, err
		}
		device, _, _ := strings.Cut(strings.TrimPrefix(file, blockDriver+"/"), "/")
		disks.devices[strings.TrimSpace(string(serial))] = device
		if err := disks.ready(device, filepath.Dir(file)); err != nil {
			return Disks{}, err
		}
	}
	return disks, nil
}

func (d Disks) ready(device, blockDir string) error {
	sectors, err := os.ReadFile(blockDir + "/size")
	if err != nil {
		return err
	}
	if string(sectors) == "0\n" {
		return WriteSetting(blockDriver+"/unbind", device)
	}
	d.nodes[device] = "/dev/" + filepath.Base(blockDir)
	// The host orders and paces the requests itself. A kernel may be built without the pacing.
	_ = WriteSetting(blockDir+"/queue/wbt_lat_usec", "0")
	return WriteSetting(blockDir+"/queue/scheduler", "none")
}

// Mount mounts the file system of a slot that is not in use.
func (d Disks) Mount(disk *guestv1.Disk, target string, flags uintptr, options string) error {
	device, err := d.device(disk)
	if node, bound := d.nodes[device]; bound {
		err = Mount(node, target, disk.GetFilesystem(), flags, options)
	} else if err == nil {
		err = mountDevice(device, target, disk.GetFilesystem(), flags, options)
	}
	if err != nil {
		return fmt.Errorf("disk slot %d: %w", disk.GetSlot(), err)
	}
	return nil
}

// Node returns the path under /dev of a slot's block device, which it binds if need be.
func (d Disks) Node(slot int) (string, error) {
	device, err := d.device(&guestv1.Disk{Slot: uint32(slot)})
	if err != nil {
		return "", err
	}
	if node, err := blockNode(device); err == nil {
		return node, nil
	}
	if err := WriteSetting(blockDriver+"/bind", device); err != nil {
		return "", err
	}
	return blockNode(device)
}

func (d Disks) device(disk *guestv1.Disk) (string, error) {
	device, ok := d.devices[fmt.Sprintf("slot%d", disk.GetSlot())]
	if !ok {
		return "", errors.New("the VM has no such slot")
	}
	return device, nil
}

func mountDevice(device, target, filesystem string, flags uintptr, options string) error {
	if node, err := blockNode(device); err == nil {
		return Mount(node, target, filesystem, flags, options)
	}
	if err := WriteSetting(blockDriver+"/bind", device); err != nil {
		return err
	}
	node, err := blockNode(device)
	if err == nil {
		err = Mount(node, target, filesystem, flags, options)
	}
	if err != nil {
		_ = WriteSetting(blockDriver+"/unbind", device) // so that it can be tried again
	}
	return err
}

// blockNode returns the path under /dev of a device that is bound.
func blockNode(device string) (string, error) {
	nodes, err := os.ReadDir(filepath.Join(blockDriver, device, "block"))
	if err != nil {
		return "", err
	}
	if len(nodes) != 1 {
		return "", fmt.Errorf("%s has %d block devices", device, len(nodes))
	}
	return "/dev/" + nodes[0].Name(), nil
}
