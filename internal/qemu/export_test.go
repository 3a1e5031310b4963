//go:build integration

package qemu

import (
	"context"
	"fmt"
	"os"
	"time"

	"github.com/vmpool/vmpool/internal/qemu/qmp"
)

// Monitor runs one command on the VM's monitor.
func (vm *VM) Monitor(ctx context.Context, command string, arguments qmp.Arguments, result any) error {
	vm.monitorMu.Lock()
	defer vm.monitorMu.Unlock()
	return vm.withMonitor(ctx, func(ctx context.Context, monitor *qmp.Client) error {
		return monitor.Execute(ctx, command, arguments, result)
	})
}

// Record is the stored record of a VM.
type Record = record

var ReadRecord = readRecord

func WriteRecord(dir string, r Record) error { return r.write(dir) }

var DigestTemplate = digestTemplate

// Collect runs the collector as if it were this time.
func (l *Launcher) Collect(now time.Time) error { return l.collect(now) }

// Memory returns all of the guest's RAM.
func (vm *VM) Memory(ctx context.Context) ([]byte, error) {
	file, err := os.Open(fmt.Sprintf("/proc/%d/mem", vm.PID()))
	if err != nil {
		return nil, err
	}
	defer file.Close()
	memory := make([]byte, vm.currentRecord().Shape.MemoryMiB*mib)
	return memory, vm.control(ctx, func(ctx context.Context, monitor *qmp.Client) error {
		where, err := readMemoryMap(ctx, monitor, vm.record)
		if err == nil {
			_, err = file.ReadAt(memory, int64(where.ram))
		}
		return err
	})
}
