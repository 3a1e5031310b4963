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
	"time"

	"github.com/vmpool/vmpool/internal/atomicfile"
	"github.com/vmpool/vmpool/internal/qemu/qmp"
	"github.com/vmpool/vmpool/internal/qemu/vmstate"
)

func (s *sender) startMigration(ctx context.Context) error {
	ours, theirs, err := os.Pipe()
	if err != nil {
		return err
	}
	defer theirs.Close()
	s.own(ctx, ours)
	s.pipe, s.unread = patientReader{ours, qemuDeadline, time.Now()}, bufio.NewReaderSize(&s.pipe, 64<<10)
	s.stream = vmstate.NewReader(s.unread)
	return s.vm.control(ctx, func(ctx context.Context, monitor *qmp.Client) error {
		// With the least limit QEMU pauses by itself only if next to nothing has changed.
		err := monitor.Execute(ctx, "migrate-set-parameters", qmp.Arguments{
			"downtime-limit": 1, "max-bandwidth": 1 << 40,
			"cpu-throttle-initial": 50, "cpu-throttle-increment": 20, "max-cpu-throttle": maxThrottlePercent,
		}, nil)
		if err != nil {
			return err
		}
		return beginTransfer(ctx, monitor, "migrate", theirs, map[string]bool{withoutSharedRAM: false, "auto-converge": true, "pause-before-switchover": true})
	})
}

// switchover is where a migration waits, with the VM paused, to be told to send the rest.
const switchover = "pre-switchover"

type migrationStatus struct {
	Status string
	Error  string `json:"error-desc"`
	RAM    struct {
		Remaining int64
		Pass      int `json:"dirty-sync-count"`
	}
	ThrottlePercent int `json:"cpu-throttle-percentage"`
}

func queryMigration(ctx context.Context, monitor *qmp.Client) (status migrationStatus, err error) {
	err = monitor.Execute(ctx, "query-migrate", nil, &status)
	return status, err
}

func (m migrationStatus) over() bool {
	return slices.Contains([]string{"", "none", "completed", "failed", "cancelled"}, m.Status)
}

func (m migrationStatus) failure() error {
	return fmt.Errorf("QEMU's migration is %.40q: %.200s", m.Status, m.Error)
}

// nearEndBytes is what is left of a pass when it is judged. It is well more than QEMU can write
// ahead, but for zeros, so QEMU is still in that pass: the top of a guest's RAM is always in use.
const nearEndBytes = 1 * mib

// copyMemory returns when it is time to pause, with how long the rest should take.
func (s *sender) copyMemory(ctx context.Context) (time.Duration, error) {
	var last pass
	judged, began := 0, time.Now()
	memory, disk := s.wire.totals()
	sentBefore := memory + disk
	for {
		var status migrationStatus
		err := s.vm.control(ctx, func(ctx context.Context, monitor *qmp.Client) (err error) {
			status, err = queryMigration(ctx, monitor)
			return err
		})
		s.stats.ThrottlePercent = max(s.stats.ThrottlePercent, status.ThrottlePercent)
		switch {
		case err != nil:
			return 0, err
		case status.over():
			return 0, status.failure()
		case status.Status == switchover:
			s.stats.Passes++
			s.stats.PausedEarly = true
			return 0, nil
		case status.Status == "active" && status.RAM.Remaining <= nearEndBytes && status.RAM.Pass != judged:
			judged = status.RAM.Pass
			s.stats.Passes++
			if err := s.settle(); err != nil {
				return 0, err
			}
			memory, disk := s.wire.totals()
			p := pass{
				number: s.stats.Passes, lastBacklog: last.backlog, throttlePercent: status.ThrottlePercent,
				bytesPerSecond: float64(memory+disk-sentBefore) / time.Since(began).Seconds(),
			}
			if p.backlog, err = s.filter.backlog(s.memory); err != nil {
				return 0, err
			}
			s.report(p.backlog, p.throttlePercent)
			if p.isLast() {
				return time.Duration(float64(p.backlog) / max(p.bytesPerSecond, mib) * float64(time.Second)), nil
			}
			last, began, sentBefore = p, time.Now(), memory+disk
			s.steps, s.pipe.heard = 0, began
		}
		if err := s.forwardSome(max(status.RAM.Remaining/pageBytes/2, 16)); err != nil {
			return 0, err
		}
	}
}

// settle does beforehand what would lengthen the pause: it empties the link, and flushes the disks at both ends.
func (s *sender) settle() error {
	flushed := make(chan error, 1)
	go func() {
		err := atomicfile.Sync(filepath.Join(s.vm.dir, diskFile))
		for _, disk := range s.record.ExtraDisks {
			err = errors.Join(err, atomicfile.Sync(disk.Path))
		}
		flushed <- err
	}()
	return errors.Join(s.wire.sync(), <-flushed)
}

// forwardSome takes up to this many steps of QEMU's stream, and returns early if QEMU rests.
func (s *sender) forwardSome(steps int64) error {
	for range steps {
		if s.unread.Buffered() == 0 {
			s.pipe.patience = 5 * time.Millisecond
			_, err := s.unread.Peek(1)
			s.pipe.patience = qemuDeadline
			if errors.Is(err, os.ErrDeadlineExceeded) && time.Since(s.pipe.heard) < qemuDeadline {
				return nil
			}
			if err != nil {
				return fmt.Errorf("QEMU's stream: %w", err)
			}
		}
		if err := s.forward(); err != nil {
			return err
		}
	}
	return nil
}

func (s *sender) forward() error {
	// A pass has one step for each page, and a few around them.
	if s.steps++; s.steps > 8*s.filter.size/pageBytes {
		return errors.New("QEMU's pass over the guest's memory does not end")
	}
	page, err := s.stream.Step()
	if err != nil || page.Data == nil {
		return err
	}
	return s.filter.take(page)
}

// finish is the pause.
func (s *sender) finish(ctx context.Context, monitor *qmp.Client) error {
	s.stats.PausedAt = time.Now()
	if err := monitor.Execute(ctx, "stop", nil, nil); err != nil {
		return err
	}
	if s.options.Paused != nil {
		s.workers.Go(s.options.Paused)
	}
	surveyed, sendMissed := s.beginAudit()
	read := make(chan struct{})
	s.workers.Go(func() {
		defer close(read)
		var err error
		for err == nil {
			err = s.forward()
		}
		if errors.Is(err, vmstate.ErrDevices) {
			if err = sendMissed(); err == nil {
				err = s.forwardDevices()
			}
		}
		if err != nil {
			s.fail(err)
		}
	})
	if err := finishMirrors(ctx, monitor, s.record.writableSlots()...); err != nil {
		return err
	}
	// The event may have gone by already.
	status, err := queryMigration(ctx, monitor)
	for err == nil && status.Status != switchover {
		if status.over() {
			return status.failure()
		}
		err = monitor.NextEvent(ctx, "MIGRATION", &status)
	}
	if err := errors.Join(err, surveyed()); err != nil {
		return err
	}
	if err := monitor.Execute(ctx, "migrate-continue", qmp.Arguments{"state": switchover}, nil); err != nil {
		return err
	}
	// Only a migration that has completed can no longer resume the VM by itself.
	if err := awaitTransfer(ctx, monitor, "migrate"); err != nil {
		return err
	}
	<-read
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return s.wire.send(frame{kind: frameEnd}, nil)
}

// forwardDevices lets the target load the first devices while the last are still being saved.
func (s *sender) forwardDevices() error {
	piece := make([]byte, 64<<10)
	for offset := int64(0); offset < maxDevicesBytes; {
		n, err := s.unread.Read(piece)
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err == nil {
			err = s.wire.sendData(frameDevices, offset, piece[:n])
		}
		if err != nil {
			return err
		}
		offset += int64(n)
	}
	return fmt.Errorf("the devices' state has more than %d MiB", maxDevicesBytes/mib)
}
