package qemu

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"time"

	"github.com/vmpool/vmpool/internal/bundle"
	"github.com/vmpool/vmpool/internal/diskimage"
	"github.com/vmpool/vmpool/internal/network"
)

const (
	// pcTranslationCacheMiB holds a whole system's code.
	pcTranslationCacheMiB = 128
	// pcExtraMiB is what a PC's QEMU may take beyond a microVM's: that cache, and the tables of its disks.
	pcExtraMiB = pcTranslationCacheMiB + 64
)

// PC is the hardware of a VM that boots its own system. Such a VM has no agent and no template. Its
// one image disk holds its base, and its writable disk is an overlay of that.
type PC struct {
	// Type is QEMU's, with its version. StartPC sets it.
	Type    string `json:"type"`
	UEFI    bool   `json:"uefi,omitempty"`
	Windows bool   `json:"windows,omitempty"`
	// DiskBytes is the size that the guest sees. StartPC sets it.
	DiskBytes int64    `json:"diskBytes"`
	Base      BaseDisk `json:"base"`
}

// BaseDisk is a part of an image disk.
type BaseDisk struct {
	Format diskimage.Format `json:"format"`
	Offset int64            `json:"offset"`
	Bytes  int64            `json:"bytes"`
}

var pcType = regexp.MustCompile(`^pc-q35-\d+\.\d+`)

// check is for what becomes part of the command line, since a PC may come from a snapshot.
func (p *PC) check(spec Spec) error {
	switch {
	case p.Type == "" || pcType.FindString(p.Type) != p.Type:
		return fmt.Errorf("%.64q is no type of PC", p.Type)
	case p.Base.Format != diskimage.Raw && p.Base.Format != diskimage.QCOW2:
		return fmt.Errorf("%.64q is no format of disk", p.Base.Format)
	case p.DiskBytes != spec.Machine.DiskBytes:
		return fmt.Errorf("its disk had %d bytes, and is to have %d", p.DiskBytes, spec.Machine.DiskBytes)
	}
	return nil
}

// machineType is that of a microVM if p is nil.
func (p *PC) machineType() string {
	if p == nil {
		return microVM
	}
	return p.Type
}

func (r record) guestDiskBytes() int64 {
	if r.PC != nil {
		return r.PC.DiskBytes
	}
	return r.DiskBytes
}

// diskFileLimit is how much of the writable disk's file counts, or zero for all: an overlay grows.
func (r record) diskFileLimit() int64 {
	if r.PC != nil {
		return 0
	}
	return r.DiskBytes
}

// IsPC reports whether the VM boots its own system.
func (vm *VM) IsPC() bool { return vm.currentRecord().PC != nil }

// Dir returns the directory of the VM's files.
func (vm *VM) Dir() string { return vm.dir }

// StartPC starts a PC that is off. spec.Dir must have SeedFile and NotesFile. An overlay that is there
// from an earlier PC is kept, and must be of the same base.
func (l *Launcher) StartPC(ctx context.Context, spec Spec, pc PC, imagePath, filesystem string) (*VM, error) {
	began := time.Now()
	if err := spec.check(); err != nil {
		return nil, err
	}
	pc.Type, pc.DiskBytes = pcType.FindString("pc-q35-"+l.bundle.QEMUVersion), spec.Machine.DiskBytes
	if err := pc.check(spec); err != nil {
		return nil, err
	}
	if err := l.vacate(ctx, spec.Dir); err != nil {
		return nil, err
	}
	disk, err := openOverlay(spec.Dir, pc.DiskBytes)
	if err != nil {
		return nil, fmt.Errorf("make the VM's disk: %w", err)
	}
	defer disk.Close()
	plan := l.planFor(spec, disk)
	plan.pc, plan.images, plan.paused = &pc, []imageDisk{{imagePath, filesystem}}, true
	vm, err := l.launch(ctx, plan)
	if err == nil {
		l.metrics.launches.WithLabelValues("disk").Observe(time.Since(began).Seconds())
	}
	return vm, err
}

func openOverlay(dir string, size int64) (*os.File, error) {
	path := filepath.Join(dir, diskFile)
	if disk, err := os.OpenFile(path, os.O_RDWR, 0); !errors.Is(err, fs.ErrNotExist) {
		return disk, err
	}
	disk, err := os.OpenFile(path+partialSuffix, os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return nil, err
	}
	// The record's write, which comes before the guest's first, makes the name durable.
	if err = diskimage.WriteOverlay(disk, size); err == nil {
		err = disk.Sync()
	}
	if err == nil {
		err = os.Rename(disk.Name(), path)
	}
	if err != nil {
		disk.Close()
		return nil, err
	}
	return disk, nil
}

// cpuFeatures are the parts of Hyper-V's interface without which Windows runs slowly and, when its
// VM is paused, takes its processors for hung.
func (p *PC) cpuFeatures(accelerator Accelerator) string {
	if !p.Windows || accelerator != KVM {
		return ""
	}
	return ",hv-relaxed=on,hv-vapic=on,hv-spinlocks=0x1fff,hv-time=on,hv-vpindex=on,hv-synic=on,hv-stimer=on"
}

// addPC gives the guest no memory that it can write but its RAM, so that it is saved and moved as a
// microVM is: the display draws from RAM, and the firmware has no flash.
func (c *commandLine) addPC(r record, a attachments, caps diskCaps) {
	// A guest that powers off leaves QEMU to say so, also to a later hostd.
	c.args = append(c.args, "-no-shutdown")
	c.addProcessor(r.Shape, a.source, pcTranslationCacheMiB, r.Shape.cpuOption()+r.PC.cpuFeatures(r.Shape.Accelerator))
	c.addConnections(a)
	c.add("-mon", "chardev=agent,mode=control")
	// Without graphics the BIOS writes to the serial port, which Windows wants for itself.
	c.add("-machine", "%s,memory-backend=ram,smm=off,vmport=off,graphics=%t,hpet=%t", r.PC.Type, r.PC.Windows, !r.PC.Windows)
	// Desktop editions of Windows use only two sockets.
	c.add("-smp", "%d,sockets=1,cores=%[1]d", r.Shape.VCPUs)
	// A guest that put itself to sleep would stay so.
	c.add("-global", "ICH9-LPC.disable_s3=1")
	c.add("-global", "ICH9-LPC.disable_s4=1")
	if r.PC.UEFI {
		c.add("-bios", "%s", inJail(bundle.UEFI))
	}
	// Some boot loaders start over for ever without a display.
	c.add("-device", "ramfb")
	c.addOverlay(r.PC.Base, a, caps)
	c.add("-add-fd", "fd=%d,set=%d", c.pass(a.seed), seedSet)
	c.add("-drive", "if=none,id=seed,driver=raw,read-only=on,%s/dev/fdset/%d%s", openedFile, seedSet, caps.options())

	const disk = "drive=drive0,bootindex=1,werror=report,rerror=report"
	extra := c.addExtraDrives(a.extra, caps)
	if !r.PC.Windows {
		c.add("-rtc", "base=utc")
		c.add("-device", "virtio-net-pci,netdev=nic,romfile=,guest_announce=off,mac=%s", network.GuestMAC)
		c.add("-device", "virtio-blk-pci,num-queues=1,%s", disk)
		c.add("-device", "virtio-blk-pci,num-queues=1,drive=seed")
		c.add("-device", "virtio-rng-pci")
		for _, drive := range extra {
			c.add("-device", "virtio-blk-pci,num-queues=1,%s", drive)
		}
		return
	}
	// Windows keeps time by counting ticks, and has drivers for these devices as it comes.
	c.add("-rtc", "base=utc,driftfix=slew")
	c.add("-device", "e1000e,netdev=nic,romfile=,mac=%s", network.GuestMAC)
	c.add("-device", "ide-hd,bus=ide.0,%s", disk)
	c.add("-device", "ide-cd,bus=ide.1,drive=seed")
	for i, drive := range extra {
		c.add("-device", "ide-hd,bus=ide.%d,%s", 2+i, drive)
	}
}

// addExtraDrives returns the options of each one's device.
func (c *commandLine) addExtraDrives(disks []*os.File, caps diskCaps) (devices []string) {
	for i, disk := range disks {
		slot := extraSlot(i)
		c.add("-add-fd", "fd=%d,set=%d", c.pass(disk), slot)
		c.add("-drive", "if=none,id=drive%d,driver=raw,node-name=%s,auto-read-only=off,read-only=off,discard=unmap,%s/dev/fdset/%[1]d%[4]s",
			slot, slotNode(slot), openedFile, caps.options())
		devices = append(devices, fmt.Sprintf("drive=drive%d,serial=claim%d,werror=report,rerror=report", slot, i))
	}
	return devices
}

// seedSet is a set of descriptors that a PC has no other use for.
const seedSet = modulesSlot

func (c *commandLine) addOverlay(base BaseDisk, a attachments, caps diskCaps) {
	c.add("-add-fd", "fd=%d,set=%d", c.pass(a.images[0]), firstImageSlot)
	const sector = 512
	node := fmt.Sprintf(`"driver":"raw","offset":%d,"size":%d,"file":{"driver":"file","locking":"off","filename":"/dev/fdset/%d"}`,
		base.Offset, (base.Bytes+sector-1)&^(sector-1), firstImageSlot)
	if base.Format == diskimage.QCOW2 {
		node = `"driver":"qcow2","backing":null,"file":{` + node + "}"
	}
	c.add("-blockdev", `{"node-name":"base","read-only":true,%s}`, node)
	c.add("-add-fd", "fd=%d,set=%d", c.pass(a.disk), writableSlot)
	c.add("-drive", "if=none,id=drive0,driver=qcow2,backing=base,node-name=%s,auto-read-only=off,read-only=off,discard=unmap,%s/dev/fdset/%d%s",
		slotNode(writableSlot), openedFile, writableSlot, caps.options())
}
