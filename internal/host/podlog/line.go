package podlog

import (
	"bytes"
	"time"
)

// MaxChunkBytes bounds one append, and so one line.
const MaxChunkBytes = 64 << 10

// line is one line of the CRI format: "2006-01-02T15:04:05.999999999Z stdout F text".
type line struct {
	time time.Time
	// text ends in a newline, unless the next line of the same stream continues it.
	text    []byte
	partial bool
}

func parseLine(raw []byte) (line, bool) {
	stamp, rest, _ := bytes.Cut(raw, []byte(" "))
	stream, rest, _ := bytes.Cut(rest, []byte(" "))
	tag, text, complete := bytes.Cut(rest, []byte(" "))
	if !complete || !bytes.HasSuffix(text, []byte("\n")) || string(stream) != "stdout" && string(stream) != "stderr" {
		return line{}, false
	}
	at, err := time.Parse(time.RFC3339Nano, string(stamp))
	switch {
	case err != nil:
		return line{}, false
	case string(tag) == "P":
		return line{time: at, text: text[:len(text)-1], partial: true}, true
	default:
		return line{time: at, text: text}, string(tag) == "F"
	}
}

func wellFormed(chunk []byte) bool {
	for raw := range bytes.Lines(chunk) {
		if _, ok := parseLine(raw); !ok {
			return false
		}
	}
	return len(chunk) <= MaxChunkBytes
}
