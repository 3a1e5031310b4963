// Package guestlink carries hostd's calls to the agent in a VM over one serial port.
//
// From the bottom: sessions marked in the byte stream, yamux, and on each yamux stream one call
// made of length-prefixed protobuf messages. No open call has a timeout and there is no keepalive,
// because a paused guest is not a dead one; callers bound their calls with contexts.
package guestlink

import (
	"encoding/binary"
	"fmt"
	"io"
	"time"

	"github.com/hashicorp/yamux"
	"google.golang.org/protobuf/proto"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
)

const (
	// ProtocolVersion is what this build's agent reports, and the newest that its client accepts.
	ProtocolVersion = 1
	// MaxData is the most that one log chunk or one piece of a stream carries.
	MaxData = 64 << 10
	// MaxEvents is the most events in one update.
	MaxEvents = 256
	// MaxRequest bounds a message to the guest, and so a pod with all its volumes' files.
	MaxRequest = 32 << 20
	// MaxCalls is the most calls that one session has open at a time.
	MaxCalls = 512

	maxContainers   = 1024
	maxLogs         = 8 * maxContainers
	maxDataResponse = MaxData + 1024
	maxResponse     = 1 << 20
	maxErrorMessage = 4 << 10
	// maxFields is several times what the status or the usage of the largest pod has.
	maxFields = 1 << 15
	// callWindow is how much of a call's answers the host holds unread.
	callWindow = 256 << 10
	prefixSize = 4
)

// Error is a call's failure as the agent reported it.
type Error struct {
	Code    guestv1.Error_Code
	Message string
}

func (e *Error) Error() string { return e.Message }

// Errorf makes an error whose code reaches the caller when an Agent returns it.
func Errorf(code guestv1.Error_Code, format string, args ...any) error {
	return &Error{Code: code, Message: fmt.Sprintf(format, args...)}
}

func muxConfig() *yamux.Config {
	config := yamux.DefaultConfig()
	config.EnableKeepAlive = false
	config.ConnectionWriteTimeout = 100 * 365 * 24 * time.Hour // yamux has no "never"
	config.StreamOpenTimeout = 0
	// On this timeout yamux resets the stream, and the other end loses what it has not yet read:
	// the end of a command's output, say, while its user sits in a pager.
	config.StreamCloseTimeout = 0
	config.AcceptBacklog = MaxCalls
	config.MaxStreamWindowSize = callWindow
	config.LogOutput = io.Discard
	return config
}

type tooLarge struct {
	size  int64
	limit int
}

func (e tooLarge) Error() string {
	return fmt.Sprintf("a message of %d bytes is over the guest link's limit of %d", e.size, e.limit)
}

func encodeMessage(message proto.Message, limit int) ([]byte, error) {
	size := proto.Size(message)
	if size > limit {
		return nil, tooLarge{int64(size), limit}
	}
	out := binary.BigEndian.AppendUint32(make([]byte, 0, prefixSize+size), uint32(size))
	return proto.MarshalOptions{UseCachedSize: true}.MarshalAppend(out, message)
}

// readMessage returns io.EOF only if the stream ended between messages.
func readMessage(r io.Reader, message proto.Message, limit int) error {
	body, err := readBody(r, limit)
	if err != nil {
		return err
	}
	return proto.Unmarshal(body, message)
}

func readBody(r io.Reader, limit int) ([]byte, error) {
	var prefix [prefixSize]byte
	if _, err := io.ReadFull(r, prefix[:]); err != nil {
		return nil, err
	}
	size := binary.BigEndian.Uint32(prefix[:])
	if int64(size) > int64(limit) {
		return nil, tooLarge{int64(size), limit}
	}
	body := make([]byte, size)
	if _, err := io.ReadFull(r, body); err != nil {
		if err == io.EOF {
			return nil, io.ErrUnexpectedEOF
		}
		return nil, err
	}
	return body, nil
}
