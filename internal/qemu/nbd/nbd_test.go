package nbd

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const size = 1 << 20

type recorder []string

func (r *recorder) Write(offset int64, data []byte) error {
	*r = append(*r, fmt.Sprint("write ", offset, len(data)))
	return nil
}

func (r *recorder) Zero(offset, length int64) error {
	*r = append(*r, fmt.Sprint("zero ", offset, length))
	return nil
}

func serve(t *testing.T, sent ...any) (changes recorder, replies []byte, err error) {
	var in, out bytes.Buffer
	for _, part := range sent {
		require.NoError(t, binary.Write(&in, binary.BigEndian, part))
	}
	err = Serve(struct {
		io.Reader
		io.Writer
	}{&in, &out}, size, &changes)
	const greetingBytes = 152
	return changes, out.Bytes()[greetingBytes:], err
}

func TestChangesArePassedOnInPiecesAndAnswered(t *testing.T) {
	changes, replies, err := serve(t,
		request{Magic: requestMagic, Command: write, Cookie: 7, Offset: 512, Length: MaxWriteBytes + 512}, make([]byte, MaxWriteBytes+512),
		request{Magic: requestMagic, Command: trim, Cookie: 8, Length: size},
		request{Magic: requestMagic, Command: disconnect})
	require.NoError(t, err)
	assert.Equal(t, recorder{"write 512 262144", "write 262656 512", "zero 0 1048576"}, changes)
	const success = "\x67\x44\x66\x98\x00\x00\x00\x00" + "\x00\x00\x00\x00\x00\x00\x00"
	assert.Equal(t, success+"\x07"+success+"\x08", string(replies))
}

func TestABadRequestEndsTheConversation(t *testing.T) {
	for r, want := range map[request]string{
		{Command: write}: "no request",
		{Magic: requestMagic, Command: writeZeros, Offset: size, Length: 1}:      "outside the disk",
		{Magic: requestMagic, Command: writeZeros, Offset: 1<<64 - 1, Length: 2}: "outside the disk",
		{Magic: requestMagic, Length: 512}:                                       "the command 0",
		{Magic: requestMagic, Command: write, Length: 512}:                       "EOF",
	} {
		changes, replies, err := serve(t, r)
		assert.ErrorContains(t, err, want)
		assert.Empty(t, changes)
		assert.Empty(t, replies)
	}
}
