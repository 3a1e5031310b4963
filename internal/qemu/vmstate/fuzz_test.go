package vmstate

import (
	"bufio"
	"bytes"
	"errors"
	"testing"

	"github.com/stretchr/testify/require"
)

// FuzzMigration checks that every step takes input and gives only whole pages, and that the
// devices are left as they came.
func FuzzMigration(f *testing.F) {
	f.Add([]byte(migration + sections))
	f.Add([]byte(header + ramStart + "\x00\x00\x00\x00\x00\x00\x20\x02\x03ram\x00" + endOfPart + sections))
	f.Add([]byte(header + "\x07\xff\xff\xff\xff"))
	f.Fuzz(func(t *testing.T, stream []byte) {
		source := bytes.NewReader(stream)
		in := bufio.NewReader(source)
		for reader, left := NewReader(in), len(stream); ; {
			page, err := reader.Step()
			unread := source.Len() + in.Buffered()
			if errors.Is(err, ErrDevices) {
				require.Equal(t, left, unread)
				require.EqualValues(t, wholeSection, stream[len(stream)-unread])
			}
			if err != nil {
				require.Zero(t, page)
				return
			}
			require.Less(t, unread, left)
			if left = unread; page.Data != nil {
				require.True(t, len(page.Data) == PageBytes && page.Offset%PageBytes == 0, page.Offset)
				require.True(t, bytes.HasSuffix(stream[:len(stream)-unread], page.Data) || bytes.Equal(page.Data, make([]byte, PageBytes)))
			}
		}
	})
}
