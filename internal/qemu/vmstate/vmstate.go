// Package vmstate takes apart the stream in which a QEMU sends a VM, and writes the one from which
// another loads it. QEMU's own stream of a privately mapped guest holds all of its RAM.
package vmstate

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
)

// PageBytes is the unit of memory in a stream.
const PageBytes = 4096

// header is the magic number and the version.
const header = "QEVM\x00\x00\x00\x03"

// The first byte of each part of a stream.
const (
	endOfStream   = 0x00
	firstPart     = 0x01
	middlePart    = 0x02
	lastPart      = 0x03
	wholeSection  = 0x04
	description   = 0x06
	configuration = 0x07
	command       = 0x08
	endOfSection  = 0x7e
)

// The section of RAM is made of records, each an offset with flags in its low bits.
const (
	ramName, ramVersion = "ram", 4
	// ramSection only has to differ from the numbers of the devices' sections.
	ramSection = 1 << 30

	maxBlocks = 64

	zeroRecord  = 0x02
	sizesRecord = 0x04
	pageRecord  = 0x08
	lastRecord  = 0x10
	sameBlock   = 0x20
)

// CheckDevices reports whether state is all of what xen-save-devices-state wrote.
func CheckDevices(state []byte) error {
	if !bytes.HasPrefix(state, []byte(header)) {
		return errors.New("the devices' state is in no known format")
	}
	const trailerBytes = 1 + 4 + 1
	if n := len(state); n < len(header)+trailerBytes || state[n-trailerBytes] != endOfSection || state[n-1] != endOfStream {
		return errors.New("the devices' state is cut short")
	}
	return nil
}

// Writer writes one stream: any memory, then the devices.
type Writer struct {
	// out keeps its first error, and returns it from every later call.
	out         *bufio.Writer
	block       string
	memoryEnded bool
}

// NewWriter begins a stream for a QEMU of this machine type.
func NewWriter(to io.Writer, machine string) *Writer {
	start := append([]byte(header), configuration)
	start = append(binary.BigEndian.AppendUint32(start, uint32(len(machine))), machine...)
	start = appendName(binary.BigEndian.AppendUint32(append(start, wholeSection), ramSection), ramName)
	const instance = 0
	start = binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(start, instance), ramVersion)
	w := &Writer{out: bufio.NewWriterSize(to, 256<<10)}
	_, _ = w.out.Write(start)
	return w
}

func appendName(to []byte, name string) []byte { return append(append(to, byte(len(name))), name...) }

// Memory sets whole pages of one of QEMU's RAM blocks. Other pages stay as QEMU has mapped them.
func (w *Writer) Memory(block string, offset int64, pages []byte) error {
	if offset < 0 || offset%PageBytes != 0 || len(pages)%PageBytes != 0 {
		return fmt.Errorf("%d bytes at %d of %s are not whole pages", len(pages), offset, block)
	}
	for ; len(pages) > 0; offset, pages = offset+PageBytes, pages[PageBytes:] {
		record := w.out.AvailableBuffer()
		if block == w.block {
			record = binary.BigEndian.AppendUint64(record, uint64(offset)|pageRecord|sameBlock)
		} else {
			record = appendName(binary.BigEndian.AppendUint64(record, uint64(offset)|pageRecord), block)
		}
		w.block = block
		_, _ = w.out.Write(record)
		if _, err := w.out.Write(pages[:PageBytes]); err != nil {
			return err
		}
	}
	return nil
}

// Finish ends the stream with what xen-save-devices-state wrote.
func (w *Writer) Finish(devices []byte) error {
	if err := CheckDevices(devices); err != nil {
		return err
	}
	// QEMU waits for a description of the stream, and skips it.
	return w.Devices(slices.Concat(devices[len(header):], []byte{description, 0, 0, 0, 0}))
}

// Devices hands on the next piece of what a Reader left unread. No memory may follow.
func (w *Writer) Devices(piece []byte) error {
	if !w.memoryEnded {
		w.memoryEnded = true
		_, _ = w.out.Write(binary.BigEndian.AppendUint32(append(binary.BigEndian.AppendUint64(nil, lastRecord), endOfSection), ramSection))
	}
	_, _ = w.out.Write(piece)
	return w.out.Flush()
}

// Flush hands on all that has been written so far.
func (w *Writer) Flush() error { return w.out.Flush() }
