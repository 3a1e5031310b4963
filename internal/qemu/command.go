package qemu

import (
	"fmt"
	"os"
	"path"
	"strings"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	"github.com/vmpool/vmpool/internal/bundle"
	"github.com/vmpool/vmpool/internal/network"
	"github.com/vmpool/vmpool/internal/qemu/confine"
)

// virtio-mmio has no hot-plug, so every VM has all its slots from the start. With the NIC and the
// serial port they take 22 of microvm's 24 transports.
const (
	writableSlot   = 0
	modulesSlot    = 1
	firstImageSlot = 2
	slots          = guestv1.Slots

	// MaxImages is how many disks AttachDisk can give one VM, less one for each extra disk.
	MaxImages = slots - firstImageSlot
)

const microVM = "microvm"

// translationCacheMiB bounds the emulator's code cache, which by default grows to a gigabyte.
const translationCacheMiB = 40

// shape is the hardware that a guest sees. Saved state loads only into the same shape.
type shape struct {
	platform
	VCPUs     uint32 `json:"vcpus"`
	MemoryMiB int64  `json:"memoryMiB"`
}

// memorySource is what backs a guest's RAM.
type memorySource int

const (
	anonymousMemory memorySource = iota
	// sharedMemory writes through to the file, to make a template of it.
	sharedMemory
	// clonedMemory maps the file copy-on-write.
	clonedMemory
)

// attachments are the open files that a QEMU gets. It can open no others.
type attachments struct {
	source memorySource
	// incoming makes QEMU wait for saved state.
	incoming bool
	// agentDialled makes QEMU take a connection that waits at the agent's socket before it makes the port.
	agentDialled bool
	// memory becomes standard input. For anonymous memory it is /dev/null.
	memory, messages        *os.File
	monitor, agent, console *os.File
	tap                     *os.File
	// disk is nil in a VM that runs no pod.
	disk *os.File
	// images fill the slots from firstImageSlot.
	images []*os.File
	// seed is a PC's.
	seed *os.File
	// extra are the disks of Spec.ExtraDisks.
	extra []*os.File
}

type diskCaps struct{ bytesPerSecond, iops int64 }

// options returns the end of a drive's options.
func (c diskCaps) options() string {
	if c == (diskCaps{}) {
		return ""
	}
	return fmt.Sprintf(",throttling.group=caps,throttling.bps-total=%d,throttling.iops-total=%d", c.bytesPerSecond, c.iops)
}

// commandLine is QEMU's arguments. They hold only constants, numbers and a name from safeName:
// every path of the host travels as a descriptor, so no text of a user's can become an option.
type commandLine struct {
	args  []string
	files []*os.File
}

func (c *commandLine) add(option, format string, values ...any) {
	c.args = append(c.args, option, fmt.Sprintf(format, values...))
}

// pass returns the number that a file has in QEMU.
func (c *commandLine) pass(file *os.File) int {
	c.files = append(c.files, file)
	return len(c.files) - 1
}

func inJail(name string) string { return path.Join(confine.ProgramDir, name) }

// safeName keeps of an ID what is harmless in an option and in a file name.
func safeName(id string) string {
	name := strings.Map(func(r rune) rune {
		if 'a' <= r && r <= 'z' || 'A' <= r && r <= 'Z' || '0' <= r && r <= '9' || r == '-' {
			return r
		}
		return '_'
	}, id)
	return name[:min(len(name), 64)]
}

// command returns a QEMU that waits, paused, for its monitor.
func command(r record, a attachments, caps diskCaps) confine.Command {
	c := commandLine{
		args:  []string{inJail(bundle.QEMU), "-S", "-nodefaults", "-no-user-config"},
		files: []*os.File{a.memory, a.messages, a.messages},
	}
	c.add("-name", "guest=%s", safeName(r.ID))
	c.add("-display", "none")
	c.add("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny")
	if a.incoming {
		c.add("-incoming", "defer")
	}
	if r.PC != nil {
		c.addPC(r, a, caps)
	} else {
		c.addMicroVM(r.Shape, a, caps)
	}

	return confine.Command{
		Args: c.args,
		Env: []string{
			"LD_LIBRARY_PATH=" + inJail(bundle.LibraryDir), "QEMU_MODULE_DIR=" + inJail(bundle.QEMUModulesDir),
			// One heap for all of QEMU saves a megabyte.
			"G_SLICE=always-malloc", "MALLOC_ARENA_MAX=1",
		},
		Files:     c.files,
		UID:       r.UID,
		LendStdin: a.source != anonymousMemory,
	}
}

func (c *commandLine) addConnections(a attachments) {
	c.add("-chardev", "socket,id=monitor,fd=%d,server=on,wait=off", c.pass(a.monitor))
	c.add("-mon", "chardev=monitor,mode=control")
	c.add("-chardev", "socket,id=console,fd=%d,server=on,wait=off", c.pass(a.console))
	c.add("-serial", "chardev:console")
	c.add("-chardev", "socket,id=agent,fd=%d,server=on,wait=%t", c.pass(a.agent), a.agentDialled)
	c.add("-netdev", "tap,id=nic,fd=%d", c.pass(a.tap))
}

func (c *commandLine) addProcessor(s shape, source memorySource, cacheMiB int, cpu string) {
	c.add("-m", "%dM", s.MemoryMiB)
	// Merging pages across VMs would let them spy on each other, and a core dump would hold secrets.
	const memory = "id=ram,size=%dM,merge=off,dump=off"
	switch source {
	case anonymousMemory:
		c.add("-object", "memory-backend-ram,"+memory, s.MemoryMiB)
	case sharedMemory:
		c.add("-object", "memory-backend-file,"+memory+",mem-path=/dev/stdin,share=on", s.MemoryMiB)
	case clonedMemory:
		c.add("-object", "memory-backend-file,"+memory+",mem-path=/dev/stdin,share=off", s.MemoryMiB)
	}
	if s.Accelerator == KVM {
		c.add("-accel", "kvm")
	} else {
		c.add("-accel", "tcg,tb-size=%d", cacheMiB)
	}
	c.add("-cpu", "%s", cpu)
	c.add("-L", "%s", inJail(bundle.FirmwareDir))
}

func (c *commandLine) addMicroVM(s shape, a attachments, caps diskCaps) {
	c.args = append(c.args, "-no-reboot")
	// Without ACPI there are only eight virtio transports, and the kernel would not find them.
	c.add("-machine", "%s,acpi=on,ioapic2=on,rtc=on,memory-backend=ram", microVM)
	// With this no device of a paused VM changes by itself, which a capture relies on. The agent sets the time.
	c.add("-rtc", "clock=vm")
	// A modern transport saves 1024 queues whether or not it has them, which lengthens every pause and start.
	c.add("-global", "virtio-mmio.force-legacy=true")
	c.add("-smp", "%d", s.VCPUs)
	c.addProcessor(s, a.source, translationCacheMiB, s.cpuOption())
	c.add("-kernel", "%s", inJail(bundle.Kernel))
	c.add("-initrd", "%s", inJail(bundle.Initrd))
	c.add("-append", "%s", kernelParameters(s.platform))
	c.addConnections(a)
	c.add("-device", "virtio-serial-device,max_ports=2")
	c.add("-device", "virtserialport,chardev=agent,name=vmpool.agent")
	// Routes, not ARP, say where a VM is, so a clone or a moved VM has nothing to announce.
	c.add("-device", "virtio-net-device,netdev=nic,guest_announce=off,mac=%s", network.GuestMAC)
	c.addDisks(a.disk, a.images, a.extra, caps)
}

func kernelParameters(p platform) string {
	parameters := []string{
		"console=ttyS0", "quiet",
		// A panic ends QEMU at once, by way of -no-reboot.
		"panic=-1", "reboot=t",
		// What this machine lacks or does not need, and would spend time or memory on.
		"pci=off", "i8042.noaux", "i8042.nokbd", "swiotlb=noforce", "cryptomgr.notests", "audit=0",
		// Huge pages make a guest copy memory that it does not use, and hold about 100 MiB in reserve.
		"transparent_hugepage=never",
		// Mounts and device binds wait for RCU, and a pod's start is little else.
		"rcupdate.rcu_expedited=1",
		// AppArmor and TOMOYO would have no policy, and still be asked at every step.
		"lsm=landlock,yama,bpf",
		// For the agent, so that the template has the route.
		"VMPOOL_GATEWAY=" + network.Gateway + "," + network.GatewayMAC,
		// For the agent, which has no loop that needs a signal to leave.
		"GODEBUG=asyncpreemptoff=1",
		// A paused or starved VM is not a stuck one.
		"rcupdate.rcu_cpu_stall_suppress=1", "nowatchdog", "no_timer_check",
	}
	if p.Accelerator == Emulation {
		// Left to measure the counter itself, the kernel hangs silently in some boots. The emulator
		// does not speculate, so the mitigations only cost.
		parameters = append(parameters, fmt.Sprintf("tsc_early_khz=%d", p.TSCKHz), "tsc=reliable", "mitigations=off")
		// Pressure would tell of the emulator more than of the pod, and is counted at every switch of tasks.
		parameters = append(parameters, "psi=0")
	}
	return strings.Join(parameters, " ")
}

// openedFile is the start of the options of a file that QEMU neither reopens nor locks.
const openedFile = "file.driver=file,file.locking=off,file.auto-read-only=off,file.filename="

func (c *commandLine) addDisks(writable *os.File, images, extra []*os.File, caps diskCaps) {
	// A throttle node would keep the size of an empty slot, so the caps go on the drives.
	throttling := caps.options()
	for slot := range slots {
		backing := fmt.Sprintf("file.driver=null-co,file.read-zeroes=on,file.size=%d", emptySlotBytes(slot))
		index, isExtra := extraIndex(slot, len(extra))
		switch {
		case isExtra:
			c.add("-add-fd", "fd=%d,set=%d", c.pass(extra[index]), slot)
			backing = fmt.Sprintf("%s/dev/fdset/%d", openedFile, slot)
		case slot == writableSlot && writable != nil:
			c.add("-add-fd", "fd=%d,set=0", c.pass(writable))
			backing = openedFile + "/dev/fdset/0"
		case slot == modulesSlot:
			backing = openedFile + inJail(bundle.ModulesDisk)
		case slot >= firstImageSlot && slot-firstImageSlot < len(images):
			c.add("-add-fd", "fd=%d,set=%d", c.pass(images[slot-firstImageSlot]), slot)
			backing = fmt.Sprintf("%s/dev/fdset/%d,file.node-name=%s", openedFile, slot, imageNode(slot))
		}
		access := "read-only=on"
		if slot == writableSlot || isExtra {
			access = "read-only=off,discard=unmap"
		}
		c.add("-drive", "if=none,id=drive%d,driver=raw,node-name=%s,auto-read-only=off,%s,%s%s", slot, slotNode(slot), access, backing, throttling)
		// By default a full host disk would pause the VM for good, unseen.
		c.add("-device", "virtio-blk-device,drive=drive%d,serial=slot%[1]d,num-queues=1,werror=report,rerror=report", slot)
	}
}

// emptySlotBytes gives the slots that every pod uses more than any file will have. The guest then
// sets them up once, in the template, and keeps that size. QEMU refuses what lies past the file.
func emptySlotBytes(slot int) int64 {
	if slot == writableSlot || slot == firstImageSlot {
		return 1 << 50
	}
	return 0
}

func slotNode(slot int) string  { return fmt.Sprintf("slot%d", slot) }
func imageNode(slot int) string { return fmt.Sprintf("image%d", slot) }
