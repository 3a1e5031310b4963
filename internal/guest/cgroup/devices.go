package cgroup

import (
	"errors"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"
)

const anyMinor = -1

// harmlessDevices are the character devices that runc lets every container open. Containers may
// make device nodes, so without a filter they could open the VM's disks.
var harmlessDevices = []struct{ major, minor int32 }{
	{1, 3}, {1, 5}, {1, 7}, {1, 8}, {1, 9}, // null, zero, full, random, urandom
	{5, 0}, {5, 2}, {136, anyMinor}, // tty, ptmx, pts
	{10, 200}, // tun
}

// instruction is the kernel's struct bpf_insn.
type instruction struct {
	code      uint8
	registers uint8 // source in the high half, destination in the low
	offset    int16
	immediate int32
}

// deviceFilter is an eBPF program over struct bpf_cgroup_dev_ctx {access<<16|type, major, minor}.
// It also lets the disks be opened, which are numbers of block devices.
func deviceFilter(disks []uint64) []instruction {
	const result, context, access, major, minor = 0, 1, 2, 3, 4
	load := func(register uint8, offset int16) instruction {
		return instruction{code: unix.BPF_LDX | unix.BPF_MEM | unix.BPF_W, registers: context<<4 | register, offset: offset}
	}
	skipUnless := func(register uint8, value int32, count int16) instruction {
		return instruction{code: unix.BPF_JMP | unix.BPF_JNE | unix.BPF_K, registers: register, offset: count, immediate: value}
	}
	answer := func(allowed int32) instruction {
		return instruction{code: unix.BPF_ALU64 | unix.BPF_MOV | unix.BPF_K, registers: result, immediate: allowed}
	}
	exit := instruction{code: unix.BPF_JMP | unix.BPF_EXIT}

	program := []instruction{
		load(access, 0), load(major, 4), load(minor, 8), answer(1),
		skipUnless(access, unix.BPF_DEVCG_ACC_MKNOD<<16|unix.BPF_DEVCG_DEV_CHAR, 1), exit,
		skipUnless(access, unix.BPF_DEVCG_ACC_MKNOD<<16|unix.BPF_DEVCG_DEV_BLOCK, 1), exit,
		{code: unix.BPF_JMP | unix.BPF_JSET | unix.BPF_K, registers: access, offset: int16(3*len(disks) + 2), immediate: unix.BPF_DEVCG_DEV_CHAR},
	}
	for _, disk := range disks {
		program = append(program, skipUnless(major, int32(unix.Major(disk)), 2), skipUnless(minor, int32(unix.Minor(disk)), 1), exit)
	}
	program = append(program, answer(0), exit)
	for _, device := range harmlessDevices {
		if device.minor == anyMinor {
			program = append(program, skipUnless(major, device.major, 1), exit)
		} else {
			program = append(program, skipUnless(major, device.major, 2), skipUnless(minor, device.minor, 1), exit)
		}
	}
	return append(program, answer(0), exit)
}

// filterDevices gives a container with disks a filter of its own.
func (p *Pod) filterDevices(group Group, disks []uint64) error {
	if len(disks) == 0 {
		return attachDeviceFilter(p.devices, group)
	}
	filter, err := loadDeviceFilter(disks...)
	if err != nil {
		return fmt.Errorf("load the device filter: %w", err)
	}
	return errors.Join(attachDeviceFilter(filter, group), unix.Close(filter))
}

func loadDeviceFilter(disks ...uint64) (int, error) {
	program := deviceFilter(disks)
	return bpf(unix.BPF_PROG_LOAD, &struct {
		kind, count  uint32
		instructions *instruction
		licence      *byte
	}{unix.BPF_PROG_TYPE_CGROUP_DEVICE, uint32(len(program)), &program[0], new(byte)})
}

func attachDeviceFilter(filter int, group Group) error {
	dir, err := group.Open()
	if err != nil {
		return err
	}
	defer dir.Close()
	if _, err := bpf(unix.BPF_PROG_ATTACH, &struct{ target, program, kind, flags uint32 }{
		uint32(dir.Fd()), uint32(filter), unix.BPF_CGROUP_DEVICE, unix.BPF_F_ALLOW_MULTI,
	}); err != nil {
		return fmt.Errorf("attach the device filter: %w", err)
	}
	return nil
}

func bpf[T any](command uintptr, attributes *T) (int, error) {
	for {
		fd, _, errno := unix.Syscall(unix.SYS_BPF, command, uintptr(unsafe.Pointer(attributes)), unsafe.Sizeof(*attributes))
		switch errno {
		case 0:
			return int(fd), nil
		case unix.EAGAIN: // a signal interrupted the verifier
		default:
			return 0, errno
		}
	}
}
