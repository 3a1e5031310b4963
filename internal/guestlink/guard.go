package guestlink

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"sync/atomic"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// The parts of a yamux frame header that the guard reads.
const (
	muxHeaderSize = 12
	muxVersion    = 0
	muxTypeData   = 0
	muxTypeWindow = 1
	muxFlagSYN    = 1
)

// ErrProtocol marks a failure that no agent of any version causes, whatever the state of its host.
var ErrProtocol = errors.New("the guest broke the protocol")

func violation(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrProtocol, fmt.Sprintf(format, args...))
}

// guard passes a guest's yamux frames on, and fails at one that would make the host act. yamux
// starts a goroutine for every ping, so a guest that never read the answers could use up memory.
type guard struct {
	frames  io.Reader
	meter   *meter
	header  [muxHeaderSize]byte
	unsent  []byte // of the header
	payload uint32 // bytes left in the current frame
	// refusal is why the guard ended the session, which yamux tells no call.
	refusal atomic.Pointer[error]
}

func (g *guard) Read(p []byte) (int, error) {
	if len(g.unsent) == 0 && g.payload == 0 {
		if _, err := io.ReadFull(g.frames, g.header[:]); err != nil {
			return 0, err
		}
		g.meter.charge(stepCost)
		if err := g.admit(); err != nil {
			g.refusal.Store(&err)
			return 0, err
		}
		g.unsent = g.header[:]
	}
	if len(g.unsent) > 0 {
		n := copy(p, g.unsent)
		g.unsent = g.unsent[n:]
		return n, nil
	}
	n, err := g.frames.Read(p[:min(int64(len(p)), int64(g.payload))])
	g.payload -= uint32(n)
	return n, err
}

func (g *guard) admit() error {
	version, kind := g.header[0], g.header[1]
	flags, length := binary.BigEndian.Uint16(g.header[2:]), binary.BigEndian.Uint32(g.header[8:])
	switch {
	case version != muxVersion || kind != muxTypeData && kind != muxTypeWindow:
		return violation("it sent a frame of version %d and type %d", version, kind)
	case flags&muxFlagSYN != 0:
		return violation("it opened a stream")
	case kind == muxTypeWindow:
	case length > callWindow:
		return violation("it sent a frame of %d bytes, and the limit is %d", length, callWindow)
	default:
		g.payload = length
	}
	return nil
}

// explain returns the guard's reason for a failure, if it has one.
func (g *guard) explain(err error) error {
	if refusal := g.refusal.Load(); refusal != nil {
		return *refusal
	}
	return err
}

// countFields counts the fields of an encoded message at every depth, until they pass limit. It
// runs before decoding, since a list of empty messages decodes to a hundred times its size.
func countFields(encoded []byte, kind protoreflect.MessageDescriptor, limit int) (count int) {
	for len(encoded) > 0 && count <= limit {
		number, wireType, tagSize := protowire.ConsumeTag(encoded)
		if tagSize < 0 {
			break
		}
		if wireType == protowire.StartGroupType {
			return limit + 1 // No version has groups, which could hide any number.
		}
		size := protowire.ConsumeFieldValue(number, wireType, encoded[tagSize:])
		if size < 0 {
			break
		}
		count++
		if field := kind.Fields().ByNumber(number); wireType == protowire.BytesType && field != nil && field.Message() != nil {
			inner, _ := protowire.ConsumeBytes(encoded[tagSize:])
			count += countFields(inner, field.Message(), limit-count)
		}
		encoded = encoded[tagSize+size:]
	}
	return count
}
