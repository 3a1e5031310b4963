package qemu

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"os"
	"regexp"
	"strconv"
	"strings"

	"github.com/vmpool/vmpool/internal/qemu/qmp"
	"github.com/vmpool/vmpool/internal/qemu/vmstate"
)

// QEMU's names for the two blocks of memory that a guest can write.
const (
	ramBlock      = "ram"
	firmwareBlock = "pc.bios"
)

// These bound what is taken from a QEMU, which its guest may have taken over.
const (
	maxDevicesBytes  = 16 * mib
	maxFirmwareBytes = 1 * mib
)

// memoryMap says where in QEMU's address space a guest's memory is. A false one gains QEMU nothing:
// it only has other memory of its own saved.
type memoryMap struct {
	ram, firmware uint64
	firmwareBytes int64
}

func readMemoryMap(ctx context.Context, monitor *qmp.Client, r record) (m memoryMap, err error) {
	ask := func(question string) (answer string, err error) {
		err = monitor.Execute(ctx, "human-monitor-command", qmp.Arguments{"command-line": question}, &answer)
		return answer, err
	}
	locate := func(block string, guestAddress int64) (uint64, error) {
		answer, err := ask(fmt.Sprintf("gpa2hva %#x", guestAddress))
		if err != nil {
			return 0, err
		}
		return parseHostAddress(answer, block)
	}
	if r.PC != nil {
		// Its firmware is read-only.
		m.ram, err = locate(ramBlock, 0)
		return m, err
	}
	blocks, err := ask("info ramblock")
	if err != nil {
		return m, err
	}
	if m.firmwareBytes, err = parseFirmwareSize(blocks); err != nil {
		return m, err
	}
	if m.ram, err = locate(ramBlock, 0); err != nil {
		return m, err
	}
	m.firmware, err = locate(firmwareBlock, 1<<32-m.firmwareBytes)
	return m, err
}

var ramBlockLine = regexp.MustCompile(`(?m)^ *(\S+) +\d+ \w+ +0x[0-9a-f]+ +0x([0-9a-f]+) `)

// parseFirmwareSize also makes sure that there is no block that a capture would miss. Those under
// /rom@ are out of the guest's reach, and every QEMU fills them itself.
func parseFirmwareSize(blocks string) (size int64, err error) {
	for _, block := range ramBlockLine.FindAllStringSubmatch(blocks, -1) {
		switch name := block[1]; {
		case name == firmwareBlock:
			size, err = strconv.ParseInt(block[2], 16, 64)
		case name != ramBlock && !strings.HasPrefix(name, "/rom@"):
			return 0, fmt.Errorf("QEMU has a block of memory, %.64q, that this build cannot save", name)
		}
	}
	if err != nil || size <= 0 || size > maxFirmwareBytes || size%pageBytes != 0 {
		return 0, fmt.Errorf("QEMU lists no usable firmware among its memory: %.400q", blocks)
	}
	return size, nil
}

var hostAddressLine = regexp.MustCompile(`\((\S+)\) is 0x([0-9a-f]+)`)

func parseHostAddress(answer, block string) (uint64, error) {
	if match := hostAddressLine.FindStringSubmatch(answer); match != nil && match[1] == block {
		if address, err := strconv.ParseUint(match[2], 16, 62); err == nil && address%pageBytes == 0 {
			return address, nil
		}
	}
	return 0, fmt.Errorf("QEMU does not say where %s is: %.200q", block, answer)
}

// saveDevices returns the state of a paused VM's processors and devices. Unlike a migration, the
// command leaves out RAM and leaves the disks active, so at no point is there anything to undo.
// Despite its name it needs no Xen.
func saveDevices(ctx context.Context, monitor *qmp.Client) ([]byte, error) {
	var status struct{ Running bool }
	if err := monitor.Execute(ctx, "query-status", nil, &status); err != nil {
		return nil, err
	}
	if status.Running {
		return nil, errors.New("the VM is not paused")
	}
	// What QEMU writes here counts against its own memory cap.
	file, err := newMemoryFile("qemu-devices", 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	writable, err := os.OpenFile(fmt.Sprintf("/proc/self/fd/%d", file.Fd()), os.O_WRONLY, 0)
	if err != nil {
		return nil, err
	}
	defer writable.Close()
	// QEMU may keep a removed set until the VM runs again, so no number is used twice.
	set := slots + rand.Int32N(math.MaxInt32-slots)
	if err := monitor.ExecuteWithFile(ctx, "add-fd", qmp.Arguments{"fdset-id": set}, writable, nil); err != nil {
		return nil, err
	}
	err = monitor.Execute(ctx, "xen-save-devices-state", qmp.Arguments{"filename": fmt.Sprintf("/dev/fdset/%d", set), "live": false}, nil)
	var refused *qmp.Error
	if err == nil || errors.As(err, &refused) {
		removeStateFiles(ctx, monitor)
	}
	if err != nil {
		return nil, err
	}
	state, err := io.ReadAll(io.NewSectionReader(file, 0, maxDevicesBytes+1))
	if err := errors.Join(err, file.Truncate(0)); err != nil {
		return nil, err
	}
	if len(state) > maxDevicesBytes {
		return nil, fmt.Errorf("the devices' state has more than %d MiB", maxDevicesBytes/mib)
	}
	return state, vmstate.CheckDevices(state)
}

// removeStateFiles takes back the descriptors of saveDevices, also those of a call that was cut
// short. What it misses is left to the next.
func removeStateFiles(ctx context.Context, monitor *qmp.Client) {
	var sets []struct {
		ID int64 `json:"fdset-id"`
	}
	_ = monitor.Execute(ctx, "query-fdsets", nil, &sets)
	for _, set := range sets {
		if set.ID >= slots {
			_ = monitor.Execute(ctx, "remove-fd", qmp.Arguments{"fdset-id": set.ID}, nil)
		}
	}
}
