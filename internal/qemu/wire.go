package qemu

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"
)

// A move is a row of frames from the source, each a header and perhaps data. The target answers
// only frameSync, with that same byte.
type frameKind uint8

const (
	// frameHello comes first. Its offset is the size of the disk, and its length wireVersion.
	frameHello frameKind = iota + 1
	frameMemory
	frameFirmware
	frameDisk
	// frameDiskZeros has a length but no data.
	frameDiskZeros
	// frameSync asks the target to say when it has taken, and flushed, all that came before.
	frameSync
	// frameDevices has a piece of the devices' state. Only more of them and frameEnd may follow.
	frameDevices
	// frameEnd says that the source's QEMU will not run the VM unless it is told to.
	frameEnd
)

const (
	wireVersion     = 1
	wireBufferBytes = 256 << 10
	// stallDeadline bounds one write to the target, which the guest's writes to its disk wait for.
	stallDeadline = 30 * time.Second
)

type frame struct {
	kind           frameKind
	offset, length int64
}

const frameHeaderBytes = 1 + 8 + 8

func readFrame(in io.Reader) (frame, error) {
	var header [frameHeaderBytes]byte
	if _, err := io.ReadFull(in, header[:]); err != nil {
		return frame{}, fmt.Errorf("read from the source: %w", err)
	}
	return frame{frameKind(header[0]), int64(binary.BigEndian.Uint64(header[1:])), int64(binary.BigEndian.Uint64(header[9:]))}, nil
}

// within reports whether a frame lies inside a thing of this size.
func (f frame) within(size int64) bool {
	return f.offset >= 0 && f.length >= 0 && f.offset <= size && f.length <= size-f.offset
}

// wire is the source's end of a move. It is safe for concurrent use.
type wire struct {
	answers io.Reader

	mu  sync.Mutex
	out *bufio.Writer
	// sent counts the data of each kind of frame.
	sent [frameEnd + 1]int64
}

// newWire calls fail, which must break the stream, if a write stalls.
func newWire(stream io.ReadWriter, fail context.CancelCauseFunc) *wire {
	return &wire{answers: stream, out: bufio.NewWriterSize(watchedWriter{stream, fail}, wireBufferBytes)}
}

func (w *wire) send(f frame, data []byte) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	header := append(w.out.AvailableBuffer(), byte(f.kind))
	_, _ = w.out.Write(binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(header, uint64(f.offset)), uint64(f.length)))
	w.sent[f.kind] += int64(len(data))
	_, err := w.out.Write(data) // It repeats the header's error.
	if err == nil && (f.kind == frameHello || f.kind >= frameSync) {
		err = w.out.Flush()
	}
	if err != nil {
		return fmt.Errorf("write to the target: %w", err)
	}
	return nil
}

func (w *wire) sendData(kind frameKind, offset int64, data []byte) error {
	return w.send(frame{kind, offset, int64(len(data))}, data)
}

// sync returns once nothing that was sent before it is still on its way.
func (w *wire) sync() error {
	if err := w.send(frame{kind: frameSync}, nil); err != nil {
		return err
	}
	var answer [1]byte
	if _, err := io.ReadFull(w.answers, answer[:]); err != nil {
		return fmt.Errorf("wait for the target: %w", err)
	}
	if frameKind(answer[0]) != frameSync {
		return errors.New("the target's answer makes no sense")
	}
	return nil
}

func (w *wire) totals() (memory, disk int64) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.sent[frameMemory] + w.sent[frameFirmware], w.sent[frameDisk]
}

// Write and Zero make a wire the disk of QEMU's mirror. Zeros travel as holes.
func (w *wire) Write(offset int64, data []byte) error {
	var runs []frame
	_ = eachRunIn(data, offset, func(offset int64, run []byte) error {
		runs = append(runs, frame{frameDisk, offset, int64(len(run))})
		return nil
	})
	var err error
	if len(runs) != 1 || runs[0].length < int64(len(data)) {
		err = w.Zero(offset, int64(len(data)))
	}
	for _, run := range runs {
		if err == nil {
			err = w.send(run, data[run.offset-offset:][:run.length])
		}
	}
	return err
}

func (w *wire) Zero(offset, length int64) error {
	return w.send(frame{frameDiskZeros, offset, length}, nil)
}

type watchedWriter struct {
	to   io.Writer
	fail context.CancelCauseFunc
}

func (w watchedWriter) Write(data []byte) (written int, err error) {
	for len(data) > written && err == nil {
		stalled := time.AfterFunc(stallDeadline, func() { w.fail(fmt.Errorf("the target has taken nothing for %s", stallDeadline)) })
		var n int
		n, err = w.to.Write(data[written:min(written+wireBufferBytes, len(data))])
		stalled.Stop()
		written += n
	}
	return written, err
}

// patientReader gives each read of a pipe a deadline.
type patientReader struct {
	file     *os.File
	patience time.Duration
	heard    time.Time
}

func (r *patientReader) Read(into []byte) (int, error) {
	if err := r.file.SetReadDeadline(time.Now().Add(r.patience)); err != nil {
		return 0, err
	}
	n, err := r.file.Read(into)
	if n > 0 {
		r.heard = time.Now()
	}
	return n, err
}
