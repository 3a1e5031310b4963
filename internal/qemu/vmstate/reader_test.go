package vmstate

import (
	"bufio"
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	ramStart  = "\x01\x00\x00\x00\x02\x03ram\x00\x00\x00\x00\x00\x00\x00\x04"
	endOfPart = "\x00\x00\x00\x00\x00\x00\x00\x10" + "\x7e\x00\x00\x00\x02"
)

var migration = header + "\x07\x00\x00\x00\x07microvm" +
	ramStart + "\x00\x00\x00\x00\x00\x00\x80\x04" + "\x03ram\x00\x00\x00\x00\x00\x00\x80\x00" + endOfPart +
	"\x02\x00\x00\x00\x02" + "\x00\x00\x00\x00\x00\x00\x10\x08\x03ram" + strings.Repeat("a", PageBytes) + endOfPart +
	"\x08\x00\x0b\x00\x00" +
	"\x03\x00\x00\x00\x02" + "\x00\x00\x00\x00\x00\x00\x20\x22\x00" + endOfPart

func readPages(stream string) (pages []string, rest string, err error) {
	in := bufio.NewReader(strings.NewReader(stream))
	for r := NewReader(in); err == nil; {
		var page Page
		if page, err = r.Step(); page.Data != nil {
			pages = append(pages, fmt.Sprintf("%s %#x %d×%q", page.Block, page.Offset, len(page.Data), page.Data[PageBytes-1]))
		}
	}
	unread, _ := io.ReadAll(in)
	return pages, string(unread), err
}

func TestAMigrationIsTakenApart(t *testing.T) {
	pages, rest, err := readPages(migration + sections)
	require.ErrorIs(t, err, ErrDevices)
	assert.Equal(t, []string{`ram 0x1000 4096×'a'`, `ram 0x2000 4096×'\x00'`}, pages)
	assert.Equal(t, sections, rest)
}

func TestABrokenMigrationNeverReachesItsDevices(t *testing.T) {
	for length := range len(migration) {
		_, _, err := readPages(migration[:length])
		require.ErrorIs(t, err, io.ErrUnexpectedEOF, length)
	}
	for stream, want := range map[string]string{
		"something else":                         "no known format",
		header + "\x09":                          "kind 0x9",
		header + "\x01\x00\x00\x00\x02\x05block": `live section "block"`,
		header + ramStart + "\x00\x00\x00\x00\x00\x00\x00\x40":                               "flags 0x40",
		header + ramStart + "\x00\x00\x00\x00\x00\x00\x80\x04" + strings.Repeat("\x00", 999): "too many blocks",
	} {
		_, _, err := readPages(stream)
		assert.ErrorContains(t, err, want)
	}
}
