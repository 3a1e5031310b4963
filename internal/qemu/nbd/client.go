package nbd

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"syscall"
)

const (
	optionMagic = "IHAVEOPT"
	// fixedNewStyle and noPadding are the client's flags, and byName its one option.
	fixedNewStyle, noPadding = 1 << 0, 1 << 1
	byName                   = 1

	flush = 3
	// maxZeroBytes keeps a length within its field.
	maxZeroBytes = 1 << 30
)

// Client writes to a device that QEMU serves, one request at a time.
type Client struct{ conn io.ReadWriter }

// Open asks the server at the other end of conn for a device.
func Open(conn io.ReadWriter, name string) (*Client, error) {
	var hello struct {
		Magic [16]byte
		Flags uint16
	}
	if err := binary.Read(conn, binary.BigEndian, &hello); err != nil {
		return nil, err
	}
	if string(hello.Magic[:]) != "NBDMAGIC"+optionMagic || hello.Flags&noPadding == 0 {
		return nil, errors.New("the server's greeting is of no known kind")
	}
	ask := append(binary.BigEndian.AppendUint32(nil, fixedNewStyle|noPadding), optionMagic...)
	ask = binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(ask, byName), uint32(len(name)))
	if _, err := conn.Write(append(ask, name...)); err != nil {
		return nil, err
	}
	const sizeAndFlags = 8 + 2
	_, err := io.ReadFull(conn, make([]byte, sizeAndFlags))
	return &Client{conn}, err
}

func (c *Client) Write(offset int64, data []byte) error {
	return c.do(request{Command: write, Offset: uint64(offset), Length: uint32(len(data))}, data)
}

// Zero makes a range read as zeros, whatever lies below it.
func (c *Client) Zero(offset, length int64) error {
	for end := offset + length; offset < end; offset += maxZeroBytes {
		if err := c.do(request{Command: writeZeros, Offset: uint64(offset), Length: uint32(min(end-offset, maxZeroBytes))}, nil); err != nil {
			return err
		}
	}
	return nil
}

// Sync returns once all that was written is durable.
func (c *Client) Sync() error { return c.do(request{Command: flush}, nil) }

func (c *Client) do(r request, data []byte) error {
	r.Magic = requestMagic
	message, err := binary.Append(make([]byte, 0, binary.Size(r)+len(data)), binary.BigEndian, r)
	if err == nil {
		_, err = c.conn.Write(append(message, data...))
	}
	var reply struct {
		Magic, Error uint32
		Cookie       uint64
	}
	if err == nil {
		err = binary.Read(c.conn, binary.BigEndian, &reply)
	}
	switch {
	case err != nil:
		return err
	case reply.Magic != replyMagic:
		return errors.New("the disk's server sent something that is no reply")
	case reply.Error != 0:
		return fmt.Errorf("write the disk: %w", syscall.Errno(reply.Error))
	}
	return nil
}
