package vmstate

import (
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const sections = "\x04device\x7e\x00\x00\x00\x01\x00"

func TestAStreamHasMemoryThenDevices(t *testing.T) {
	var stream strings.Builder
	a, b := strings.Repeat("a", PageBytes), strings.Repeat("b", PageBytes)
	w := NewWriter(&stream, "microvm")
	require.NoError(t, w.Memory("ram", 0x3000, []byte(a+b)))
	require.NoError(t, w.Memory("pc.bios", 0, []byte(a)))
	require.NoError(t, w.Finish([]byte(header+sections)))
	assert.Equal(t, "QEVM\x00\x00\x00\x03"+"\x07\x00\x00\x00\x07microvm"+
		"\x04\x40\x00\x00\x00\x03ram\x00\x00\x00\x00\x00\x00\x00\x04"+
		"\x00\x00\x00\x00\x00\x00\x30\x08\x03ram"+a+
		"\x00\x00\x00\x00\x00\x00\x40\x28"+b+
		"\x00\x00\x00\x00\x00\x00\x00\x08\x07pc.bios"+a+
		"\x00\x00\x00\x00\x00\x00\x00\x10"+"\x7e\x40\x00\x00\x00"+
		sections+"\x06\x00\x00\x00\x00", stream.String())
}

func TestBadPartsAreRefused(t *testing.T) {
	w := NewWriter(io.Discard, "microvm")
	assert.ErrorContains(t, w.Memory("ram", 1, make([]byte, PageBytes)), "not whole pages")
	assert.ErrorContains(t, w.Memory("ram", 0, make([]byte, 1)), "not whole pages")
	assert.ErrorContains(t, w.Finish([]byte(sections)), "no known format")
	assert.ErrorContains(t, w.Finish([]byte(header)), "cut short")
	assert.ErrorContains(t, w.Finish([]byte(header+sections[:len(sections)-1])), "cut short")
}
