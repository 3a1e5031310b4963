package records

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"os"

	"google.golang.org/protobuf/proto"
)

const (
	formatVersion = 1
	headerFormat  = "vmpool-record %d %08x"
)

var (
	// ErrCorrupt marks a record that fails its checksum or cannot be parsed.
	ErrCorrupt = errors.New("corrupt record")
	// ErrNewer marks a record that a later version of hostd wrote.
	ErrNewer = errors.New("record written by a newer hostd")
)

// encode returns a header line with the format's version and a checksum, followed by JSON.
func encode[T any](record T) ([]byte, error) {
	body, err := json.Marshal(record)
	if err != nil {
		return nil, err
	}
	header := fmt.Appendf(nil, headerFormat+"\n", formatVersion, crc32.ChecksumIEEE(body))
	return append(header, body...), nil
}

func read[T any](path string) (T, error) {
	content, err := os.ReadFile(path)
	if err != nil {
		var none T
		return none, err
	}
	return decode[T](path, content)
}

func decode[T any](path string, content []byte) (T, error) {
	var record, none T
	header, body, _ := bytes.Cut(content, []byte("\n"))
	var version, sum uint32
	_, err := fmt.Sscanf(string(header), headerFormat, &version, &sum)
	switch {
	case version > formatVersion:
		return none, fmt.Errorf("%s: %w: it has version %d, and this one reads %d", path, ErrNewer, version, formatVersion)
	case err != nil || version != formatVersion:
		return none, fmt.Errorf("%s: %w: bad header", path, ErrCorrupt)
	case sum != crc32.ChecksumIEEE(body):
		return none, fmt.Errorf("%s: %w: wrong checksum", path, ErrCorrupt)
	}
	if err := json.Unmarshal(body, &record); err != nil {
		return none, fmt.Errorf("%s: %w: %w", path, ErrCorrupt, err)
	}
	return record, nil
}

// Wire stores a message in protobuf's binary form, which keeps the fields that a newer leader
// sent and this hostd does not know.
type Wire[M proto.Message] struct{ Message M }

// WireOf wraps a message for storing.
func WireOf[M proto.Message](message M) Wire[M] { return Wire[M]{message} }

// MarshalJSON implements json.Marshaler.
func (w Wire[M]) MarshalJSON() ([]byte, error) {
	content, err := proto.Marshal(w.Message)
	if err != nil {
		return nil, err
	}
	return json.Marshal(content)
}

// UnmarshalJSON implements json.Unmarshaler.
func (w *Wire[M]) UnmarshalJSON(text []byte) error {
	var content []byte
	if err := json.Unmarshal(text, &content); err != nil {
		return err
	}
	w.Message = w.Message.ProtoReflect().Type().New().Interface().(M)
	return proto.Unmarshal(content, w.Message)
}
