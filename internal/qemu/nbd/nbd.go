// Package nbd has both ends of a network block device that can only be written: the server that QEMU
// mirrors a disk to, and a client of QEMU. Neither trusts what the other end sends.
package nbd

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
)

// MaxWriteBytes is the most that one call of Disk.Write gets.
const MaxWriteBytes = 256 << 10

// Disk takes the client's changes in order, each within the device's size.
type Disk interface {
	// Write does not keep data.
	Write(offset int64, data []byte) error
	Zero(offset, length int64) error
}

const (
	// The old style of handshake has no options, and the client nothing to say.
	greeting     = "NBDMAGIC\x00\x00\x42\x02\x81\x86\x12\x53"
	requestMagic = 0x25609513
	replyMagic   = 0x67446698

	hasFlags, canTrim, canZero = 1 << 0, 1 << 5, 1 << 6

	write, disconnect, trim, writeZeros = 1, 2, 4, 6
)

type request struct {
	Magic          uint32
	Flags, Command uint16
	Cookie, Offset uint64
	Length         uint32
}

// Serve answers one client until it disconnects. A request is answered once disk has taken it.
func Serve(conn io.ReadWriter, size int64, disk Disk) error {
	hello := binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64([]byte(greeting), uint64(size)), hasFlags|canTrim|canZero)
	if _, err := conn.Write(append(hello, make([]byte, 124)...)); err != nil {
		return err
	}
	in, buffer := bufio.NewReader(conn), make([]byte, MaxWriteBytes)
	for {
		var r request
		if err := binary.Read(in, binary.BigEndian, &r); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if r.Magic != requestMagic {
			return errors.New("the disk's mirror sent something that is no request")
		}
		if r.Command == disconnect {
			return nil
		}
		if err := r.apply(in, buffer, size, disk); err != nil {
			return err
		}
		const success = 0
		reply := binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(nil, replyMagic), success)
		if _, err := conn.Write(binary.BigEndian.AppendUint64(reply, r.Cookie)); err != nil {
			return err
		}
	}
}

func (r request) apply(in io.Reader, buffer []byte, size int64, disk Disk) error {
	if r.Offset > uint64(size) || uint64(r.Length) > uint64(size)-r.Offset {
		return fmt.Errorf("the disk's mirror asks for %d bytes at %d, outside the disk", r.Length, r.Offset)
	}
	offset, end := int64(r.Offset), int64(r.Offset)+int64(r.Length)
	switch r.Command {
	case trim, writeZeros:
		return disk.Zero(offset, end-offset)
	case write:
		for ; offset < end; offset += MaxWriteBytes {
			data := buffer[:min(end-offset, MaxWriteBytes)]
			if _, err := io.ReadFull(in, data); err != nil {
				return err
			}
			if err := disk.Write(offset, data); err != nil {
				return err
			}
		}
		return nil
	default:
		return fmt.Errorf("the disk's mirror sent the command %d", r.Command)
	}
}
