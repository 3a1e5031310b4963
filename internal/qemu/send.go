package qemu

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/vmpool/vmpool/internal/qemu/nbd"
	"github.com/vmpool/vmpool/internal/qemu/qmp"
	"github.com/vmpool/vmpool/internal/qemu/vmstate"
	"github.com/vmpool/vmpool/snapshot"
)

var errMoving = errors.New("the VM is being moved")

// SendOptions are the settings of Send.
type SendOptions struct {
	// Images is what Describe returned. The move fails if the VM has been given another since.
	Images []string
	// BeforePause is called once, when all but the last pages are at the target. The VM is paused as
	// soon as it returns. Rarely, a guest that has gone quiet is paused already.
	BeforePause func(context.Context) error
	// Paused is called once the VM is paused. It runs beside the last pages, and Send waits for it.
	Paused func()
	// Progress is called about once a second while the disk is copied, and then once a pass.
	Progress func(MoveProgress)
}

// MoveProgress is how far a Send has come.
type MoveProgress struct {
	// Pass counts the passes over memory. It is zero while the disk is first copied.
	Pass                      int
	SentBytes, RemainingBytes int64
	ThrottlePercent           int
}

// MoveStats is what a Send took.
type MoveStats struct {
	Passes                 int
	MemoryBytes, DiskBytes int64
	// ThrottlePercent is the most of its processors' time that was taken from the guest.
	ThrottlePercent int
	PausedAt        time.Time
	// PausedEarly says that QEMU paused the VM before BeforePause was called.
	PausedEarly bool
	// MissedPages counts the pages whose last change QEMU had not recorded, and that were sent all the same.
	MissedPages int
}

// Describe stores what a VM runs on, and returns the manifest's part that Receive needs, with the
// paths of the image disks in the order of their slots.
func (l *Launcher) Describe(ctx context.Context, lease *snapshot.Lease, vm *VM) (Saved, []string, error) {
	r := vm.currentRecord()
	defer l.holds.take(r.Bundle, r.Template)()
	carried, err := readCarried(vm.dir, r)
	if err != nil {
		return Saved{}, nil, err
	}
	saved, err := l.describe(ctx, lease, r, carried)
	return saved, r.imagePaths(), err
}

// Send copies a running VM to another host's Receive, and returns when the last byte is written and
// the VM is paused. It never resumes the VM. Resume does, however and wherever this ended. The
// stream is closed only after a failure, and that must end its reads and writes.
func (l *Launcher) Send(ctx context.Context, vm *VM, stream io.ReadWriteCloser, options SendOptions) (MoveStats, error) {
	if !vm.moving.CompareAndSwap(false, true) {
		return MoveStats{}, errMoving
	}
	defer vm.moving.Store(false)
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	keepStream := context.AfterFunc(ctx, func() { stream.Close() })

	s := &sender{vm: vm, record: vm.currentRecord(), options: options, wire: newWire(stream, fail), fail: fail}
	err := s.run(ctx, l.state)
	if err != nil {
		// What broke first is the cause of all else.
		fail(err)
	}
	if err != nil || !keepStream() {
		err = context.Cause(ctx)
	}
	s.close()
	s.stats.MemoryBytes, s.stats.DiskBytes = s.wire.totals()
	l.metrics.movedBytes.WithLabelValues("memory").Add(float64(s.stats.MemoryBytes))
	l.metrics.movedBytes.WithLabelValues("disk").Add(float64(s.stats.DiskBytes))
	l.metrics.missedPages.Add(float64(s.stats.MissedPages))
	if s.stats.PausedEarly {
		l.metrics.earlyPauses.Inc()
		l.log.Info("QEMU paused a moving VM before its traffic was diverted", "vm", s.record.ID)
	}
	if err != nil {
		// A guest that runs on should not stay throttled.
		return s.stats, errors.Join(fmt.Errorf("send the VM: %w", err), vm.control(context.WithoutCancel(ctx), vm.endMove))
	}
	return s.stats, nil
}

// sender lets QEMU find the pages that change, and keeps for itself the choice of when to pause:
// traffic has to be diverted first, because a paused QEMU takes a packet from its tap and keeps it.
// It holds QEMU back by not reading.
type sender struct {
	vm      *VM
	record  record
	options SendOptions
	wire    *wire
	fail    context.CancelCauseFunc
	stats   MoveStats

	// memory is the guest's, as it is now.
	memory io.ReaderAt
	// address is where QEMU has it.
	address uint64
	filter  *pageFilter
	pipe    patientReader
	unread  *bufio.Reader
	stream  *vmstate.Reader
	// steps counts those of this pass.
	steps int64

	files   []*os.File
	workers sync.WaitGroup
}

// own closes a file when the move ends, or fails.
func (s *sender) own(ctx context.Context, file *os.File) {
	s.files = append(s.files, file)
	context.AfterFunc(ctx, func() { file.Close() })
}

func (s *sender) close() {
	for _, file := range s.files {
		file.Close()
	}
	s.workers.Wait()
}

func (s *sender) run(ctx context.Context, state layout) error {
	if err := s.open(ctx, state); err != nil {
		return err
	}
	if s.record.Shape.Accelerator == Emulation {
		s.filter.audit = newAudit(s.filter.size)
	}
	if err := s.copyDisk(ctx); err != nil {
		return err
	}
	if err := s.startMigration(ctx); err != nil {
		return err
	}
	expected, err := s.copyMemory(ctx)
	if err != nil {
		return err
	}
	if s.options.BeforePause != nil {
		if err := s.options.BeforePause(ctx); err != nil {
			return err
		}
	}
	s.vm.monitorMu.Lock()
	defer s.vm.monitorMu.Unlock()
	if !slices.Equal(s.vm.record.imagePaths(), s.options.Images) {
		return errors.New("it has been given another image meanwhile")
	}
	deadline := stallDeadline + 4*expected
	overdue := time.AfterFunc(deadline, func() { s.fail(fmt.Errorf("its pause has lasted %s", deadline.Round(time.Second))) })
	defer overdue.Stop()
	return s.vm.withMonitorFor(ctx, 2*deadline, s.finish)
}

func (s *sender) open(ctx context.Context, state layout) error {
	size := s.record.Shape.MemoryMiB * mib
	if s.record.DiskBytes == 0 {
		return errors.New("it was started by a release that could not move VMs")
	}
	if err := s.wire.send(frame{frameHello, s.record.guestDiskBytes(), wireVersion}, nil); err != nil {
		return err
	}
	memory, err := os.Open(fmt.Sprintf("/proc/%d/mem", s.vm.PID()))
	if err != nil {
		return err
	}
	s.own(ctx, memory)
	err = s.vm.control(ctx, func(ctx context.Context, monitor *qmp.Client) error {
		s.vm.settled = false
		if err := s.vm.endMove(ctx, monitor); err != nil {
			return err
		}
		where, err := readMemoryMap(ctx, monitor, s.record)
		s.memory, s.address = io.NewSectionReader(memory, int64(where.ram), size), where.ram
		return err
	})
	if err != nil {
		return err
	}
	if s.record.Template == "" {
		s.filter = newPageFilter(s.wire, size, nil, nil)
		s.filter.readOnlyFirmware = s.record.PC != nil
		return nil
	}
	template, err := os.Open(filepath.Join(state.templates(), s.record.Template, templateMemory))
	if err != nil {
		return err
	}
	s.own(ctx, template)
	filled, err := dataExtents(template, size)
	s.filter = newPageFilter(s.wire, size, template, filled)
	return err
}

// copyDisk returns once the target has the disks. From then on it gets each write as it is made.
func (s *sender) copyDisk(ctx context.Context) error {
	var start int64
	sizes := append([]int64{s.record.guestDiskBytes()}, sizesOf(s.record.ExtraDisks)...)
	for i, slot := range s.record.writableSlots() {
		ours, theirs, err := newSocketPair()
		if err != nil {
			return err
		}
		s.own(ctx, ours)
		target := shiftedDisk{s.wire, start}
		start += sizes[i]
		s.workers.Go(func() {
			if err := nbd.Serve(ours, sizes[i], target); err != nil && !errors.Is(err, os.ErrClosed) {
				s.fail(err)
			}
		})
		err = s.vm.control(ctx, func(ctx context.Context, monitor *qmp.Client) error { return startMirror(ctx, monitor, slot, theirs) })
		theirs.Close()
		if err != nil {
			return err
		}
	}
	return s.vm.awaitMirrors(ctx, len(sizes), func(remaining int64) { s.report(remaining, 0) })
}

func (s *sender) report(remaining int64, throttlePercent int) {
	if s.options.Progress != nil {
		memory, disk := s.wire.totals()
		s.options.Progress(MoveProgress{s.stats.Passes, memory + disk, remaining, throttlePercent})
	}
}
