package qemu

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/internal/qemu/nbd"
	"github.com/vmpool/vmpool/internal/qemu/qmp"
	"github.com/vmpool/vmpool/internal/qemu/vmstate"
)

// Receive takes a VM from another host's Send. from.Manifest has what Describe returned there. It
// returns when the VM is loaded and paused, and its disk and record are durable. It replaces any
// writable disk in spec.Dir. After a failure nothing runs, the stream is closed, and Destroy removes the files.
//
// If this process dies meanwhile, Attach may find a QEMU that is not loaded, and about to end.
func (l *Launcher) Receive(ctx context.Context, spec Spec, from Restoration, stream io.ReadWriteCloser) (*VM, error) {
	keepStream := context.AfterFunc(ctx, func() { stream.Close() })
	vm, err := l.receive(ctx, spec, from, stream)
	keepStream()
	if err != nil {
		stream.Close()
		return nil, fmt.Errorf("receive the VM: %w", errors.Join(context.Cause(ctx), err))
	}
	return vm, nil
}

func (l *Launcher) receive(ctx context.Context, spec Spec, from Restoration, stream io.ReadWriter) (*VM, error) {
	plan, saved, release, err := l.planFrom(ctx, spec, from)
	if err != nil {
		return nil, err
	}
	defer release()
	r := &receiver{in: bufio.NewReaderSize(stream, wireBufferBytes), answers: stream, memoryBytes: plan.shape.MemoryMiB * mib}
	if r.diskBytes, err = readHello(r.in, spec.Machine.DiskBytes); err != nil {
		return nil, err
	}
	if plan.disk, err = createIncomingDisk(spec.Dir, r.diskBytes, plan.pc); err != nil {
		return nil, err
	}
	defer plan.disk.Close()
	if r.extra, err = openDisks(spec.ExtraDisks); err != nil {
		return nil, err
	}
	defer closeAll(r.extra)
	r.extraBytes = saved.machine.ExtraDiskBytes
	if plan.template != nil {
		// The guest's first steps here should not wait for the disk.
		go prefetch(filepath.Join(plan.template.dir, templateMemory))
	}

	theirs, ours, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer ours.Close()
	defer context.AfterFunc(ctx, func() { ours.Close() })()
	// With more room QEMU wakes less often.
	if raw, err := ours.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _, _ = unix.FcntlInt(fd, unix.F_SETPIPE_SZ, mib) })
	}
	r.state = vmstate.NewWriter(ours, plan.pc.machineType())
	plan.holdPort = plan.pc == nil
	// The record is written now, and so not during the pause.
	plan.load = func(ctx context.Context, monitor *qmp.Client) error {
		// The guest keeps its addresses and its gateway, and has nothing to announce.
		if err := monitor.Execute(ctx, "migrate-set-parameters", qmp.Arguments{"announce-rounds": 0}, nil); err != nil {
			return err
		}
		return beginTransfer(ctx, monitor, "migrate-incoming", theirs, nil)
	}
	vm, err := l.launch(ctx, plan)
	theirs.Close()
	if err != nil {
		return nil, err
	}
	if err := vm.withIncomingDisk(ctx, plan.disk, func(disk incomingDisk) error {
		r.disk = disk
		return r.run(ctx, vm)
	}); err != nil {
		cleanup := errors.Join(vm.Kill(), vm.record.release(context.WithoutCancel(ctx), l.node))
		return nil, errors.Join(fmt.Errorf("%w%s", err, vm.lastWords()), cleanup)
	}
	return vm, nil
}

func readHello(in io.Reader, maxDiskBytes int64) (diskBytes int64, err error) {
	switch f, err := readFrame(in); {
	case err != nil:
		return 0, err
	case f.kind != frameHello || f.length != wireVersion:
		return 0, fmt.Errorf("the source does not send version %d of a move", wireVersion)
	case f.offset <= 0 || f.offset > maxDiskBytes:
		return 0, fmt.Errorf("its disk has %d bytes, and may have %d", f.offset, maxDiskBytes)
	default:
		return f.offset, nil
	}
}

func prefetch(path string) {
	file, err := os.Open(path)
	if err != nil {
		return
	}
	defer file.Close()
	extents, _ := dataExtents(file, MaxMemoryBytes)
	for _, e := range extents {
		_ = unix.Fadvise(int(file.Fd()), e.Offset, e.Length, unix.FADV_WILLNEED)
	}
}

// receiver trusts nothing that the source sends. Only QEMU, in its jail, reads the devices' state.
type receiver struct {
	in                     *bufio.Reader
	answers                io.Writer
	memoryBytes, diskBytes int64
	state                  *vmstate.Writer
	disk                   incomingDisk
	// extra follow the disk in the frames' offsets, end to end.
	extra      []*os.File
	extraBytes []int64
	// unflushed says that a disk has changed since they were last flushed.
	unflushed bool
	buffer    [nbd.MaxWriteBytes]byte
}

func (r *receiver) run(ctx context.Context, vm *VM) error {
	first, err := r.readMemoryAndDisk()
	if err != nil {
		return err
	}
	flushed := make(chan error, 1)
	go func() { flushed <- r.flush() }()
	// With the monitor open before QEMU has the devices, its event cannot be missed.
	err = vm.control(ctx, func(ctx context.Context, monitor *qmp.Client) error {
		if err := r.readDevices(first); err != nil {
			return err
		}
		return awaitTransfer(ctx, monitor, "migrate-incoming")
	})
	return errors.Join(err, <-flushed)
}

// readMemoryAndDisk returns the first piece of the devices.
func (r *receiver) readMemoryAndDisk() ([]byte, error) {
	for {
		f, data, err := r.next()
		if err != nil || f.kind == frameDevices {
			return data, err
		}
		if err := r.apply(f, data); err != nil {
			return nil, err
		}
	}
}

func (r *receiver) readDevices(piece []byte) error {
	for offset := int64(0); ; {
		if err := r.state.Devices(piece); err != nil {
			return err
		}
		offset += int64(len(piece))
		f, data, err := r.next()
		if err != nil || f.kind == frameEnd {
			return err
		}
		if f.kind != frameDevices || f.offset != offset {
			return errors.New("the source's frames are out of order")
		}
		piece = data
	}
}

// next returns a frame that is within bounds, and its data, which is valid until the next call.
func (r *receiver) next() (frame, []byte, error) {
	f, err := readFrame(r.in)
	if err != nil {
		return f, nil, err
	}
	var size int64
	switch f.kind {
	case frameMemory:
		size = r.memoryBytes
	case frameFirmware:
		size = maxFirmwareBytes
	case frameDisk, frameDiskZeros:
		_, start, length := r.diskAt(f.offset)
		size = start + length
	case frameDevices:
		size = maxDevicesBytes
	}
	dataBytes := f.length
	if f.kind == frameDiskZeros {
		dataBytes = 0
	}
	if !f.within(size) || dataBytes > int64(len(r.buffer)) {
		return f, nil, fmt.Errorf("the source sent a frame of the kind %d with %d bytes at %d, which is out of bounds", f.kind, f.length, f.offset)
	}
	if _, err := io.ReadFull(r.in, r.buffer[:dataBytes]); err != nil {
		return f, nil, fmt.Errorf("read from the source: %w", err)
	}
	return f, r.buffer[:dataBytes], nil
}

func (r *receiver) apply(f frame, data []byte) error {
	switch f.kind {
	case frameMemory:
		return r.state.Memory(ramBlock, f.offset, data)
	case frameFirmware:
		return r.state.Memory(firmwareBlock, f.offset, data)
	case frameDisk:
		r.unflushed = true
		disk, start, _ := r.diskAt(f.offset)
		return disk.Write(f.offset-start, data)
	case frameDiskZeros:
		r.unflushed = true
		disk, start, _ := r.diskAt(f.offset)
		return disk.Zero(f.offset-start, f.length)
	case frameSync:
		if err := errors.Join(r.state.Flush(), r.flush()); err != nil {
			return err
		}
		_, err := r.answers.Write([]byte{byte(frameSync)})
		return err
	default:
		return fmt.Errorf("the source sent a frame of the kind %d", f.kind)
	}
}

func (r *receiver) flush() error {
	if !r.unflushed {
		return nil
	}
	r.unflushed = false
	err := r.disk.Sync()
	for _, disk := range r.extra {
		err = errors.Join(err, disk.Sync())
	}
	return err
}
