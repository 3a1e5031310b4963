package vmstate

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
)

// ErrDevices ends the memory of a stream. The rest is left unread, for Writer.Devices.
var ErrDevices = errors.New("the stream's memory has ended")

// Page is one page of one of QEMU's RAM blocks.
type Page struct {
	Block  string
	Offset int64
	// Data is nil in a step that brought no page, and valid until the next step.
	Data []byte
}

// Reader takes apart the stream of a live migration that has no optional capabilities. It trusts
// nothing in it, and leaves checking a page's place to its caller.
type Reader struct {
	in           *bufio.Reader
	begun, inRAM bool
	block        string
	page, zeros  [PageBytes]byte
	// err is the first failure to read.
	err error
}

// NewReader reads from in only as far as each step needs.
func NewReader(in *bufio.Reader) *Reader { return &Reader{in: in} }

// Step reads one item. QEMU never rests in the middle of one, so a step does not wait long once
// its first byte has come.
func (r *Reader) Step() (page Page, err error) {
	switch {
	case !r.begun:
		if r.begun = true; string(r.bytes(len(header))) != header {
			err = errors.New("it is in no known format")
		}
	case r.inRAM:
		page, err = r.record()
	default:
		err = r.frame()
	}
	if r.err != nil {
		err = r.err
	}
	if err != nil {
		return Page{}, fmt.Errorf("QEMU's stream: %w", err)
	}
	return page, nil
}

// frame reads what stands between the runs of records.
func (r *Reader) frame() error {
	kind, err := r.in.ReadByte()
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	} else if err != nil {
		return err
	}
	switch kind {
	case configuration:
		r.bytes(int(min(r.uint32(), PageBytes)))
	case command:
		r.bytes(int(min(r.uint32()&0xffff, PageBytes)))
	case firstPart:
		r.uint32()
		if name := r.name(); name != ramName {
			return fmt.Errorf("it has a live section %q", name)
		}
		if _, version := r.uint32(), r.uint32(); version != ramVersion {
			return fmt.Errorf("its memory has version %d", version)
		}
		r.inRAM = true
	case middlePart, lastPart:
		r.uint32()
		r.inRAM = true
	case endOfSection:
		r.uint32()
	case wholeSection:
		_ = r.in.UnreadByte() // It follows a read.
		return ErrDevices
	default:
		return fmt.Errorf("it has a part of the kind %#x", kind)
	}
	return nil
}

func (r *Reader) record() (Page, error) {
	word := r.uint64()
	offset, flags := int64(word&^(PageBytes-1)), word&(PageBytes-1)
	switch flags &^ sameBlock {
	case lastRecord:
		r.inRAM = false
		return Page{}, nil
	case sizesRecord:
		for blocks := 0; offset > 0 && r.err == nil; blocks++ {
			if blocks == maxBlocks {
				return Page{}, errors.New("it has too many blocks of memory")
			}
			r.name()
			offset -= int64(r.uint64())
		}
		return Page{}, nil
	case zeroRecord, pageRecord:
		if flags&sameBlock == 0 {
			r.block = r.name()
		}
		if flags&pageRecord != 0 {
			return Page{r.block, offset, r.bytes(PageBytes)}, nil
		}
		r.bytes(1)
		return Page{r.block, offset, r.zeros[:]}, nil
	default:
		return Page{}, fmt.Errorf("it has a record with the flags %#x", flags)
	}
}

// bytes returns n bytes of no meaning after a failure.
func (r *Reader) bytes(n int) []byte {
	if r.err == nil {
		if _, r.err = io.ReadFull(r.in, r.page[:n]); errors.Is(r.err, io.EOF) {
			r.err = io.ErrUnexpectedEOF
		}
	}
	return r.page[:n]
}

func (r *Reader) uint32() uint32 { return binary.BigEndian.Uint32(r.bytes(4)) }
func (r *Reader) uint64() uint64 { return binary.BigEndian.Uint64(r.bytes(8)) }
func (r *Reader) name() string   { return string(r.bytes(int(r.bytes(1)[0]))) }
