// Package beat is the datagram that the chaos test's pods send to each other, and that the recorder reads.
package beat

import (
	"encoding/binary"
	"errors"
	"net/netip"
)

// Port is the UDP port of every pod.
const Port = 7117

const (
	version    = 1
	headerSize = 22
	heardSize  = 12
	// MaxHeard keeps a beat within one frame.
	MaxHeard = 100
	// MaxSize is that of a beat with MaxHeard entries.
	MaxSize = headerSize + MaxHeard*heardSize
)

// A Beat shows the state of a pod's process.
type Beat struct {
	// Run is drawn when the process starts. A fork has its origin's.
	Run uint64 `json:"run"`
	// Count rises by one with each beat. It is only in memory.
	Count uint64 `json:"count"`
	// Starts is how many processes have started on the pod's disk, and is flushed before the first
	// beat. It is zero if the disk failed.
	Starts uint32 `json:"starts"`
	// Last says that the process has done its work, and exits with 0.
	Last bool `json:"last,omitempty"`
	// Heard are the beats that have arrived since the one before.
	Heard []ID `json:"heard,omitempty"`
}

// An ID names a beat by its sender and its Count.
type ID struct {
	From  netip.Addr `json:"from"`
	Count uint64     `json:"count"`
}

// Encode returns the datagram.
func (b Beat) Encode() []byte {
	data := []byte{version, 0}
	if b.Last {
		data[1] = 1
	}
	data = binary.BigEndian.AppendUint64(data, b.Run)
	data = binary.BigEndian.AppendUint64(data, b.Count)
	data = binary.BigEndian.AppendUint32(data, b.Starts)
	for _, id := range b.Heard {
		data = binary.BigEndian.AppendUint64(append(data, id.From.AsSlice()...), id.Count)
	}
	return data
}

// Decode is the inverse of Encode.
func Decode(data []byte) (Beat, error) {
	if len(data) < headerSize || (len(data)-headerSize)%heardSize != 0 || data[0] != version {
		return Beat{}, errors.New("the datagram is no beat of this version")
	}
	b := Beat{
		Last: data[1] == 1, Run: binary.BigEndian.Uint64(data[2:]),
		Count: binary.BigEndian.Uint64(data[10:]), Starts: binary.BigEndian.Uint32(data[18:]),
	}
	for rest := data[headerSize:]; len(rest) > 0; rest = rest[heardSize:] {
		b.Heard = append(b.Heard, ID{netip.AddrFrom4([4]byte(rest)), binary.BigEndian.Uint64(rest[4:])})
	}
	return b, nil
}
