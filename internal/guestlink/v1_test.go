package guestlink

import (
	"bytes"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// testdata/v1 has what each side of protocol 1 sent, after the markers, for one Hello. The amount of
// memory makes an escape byte.
func TestAnAgentOfProtocol1IsUnderstood(t *testing.T) {
	answer, err := os.ReadFile("testdata/v1/hello.guest")
	require.NoError(t, err)
	question, err := os.ReadFile("testdata/v1/hello.host")
	require.NoError(t, err)
	host, guest := net.Pipe()
	require.NoError(t, guest.SetDeadline(time.Now().Add(time.Minute)), "so that a question which is too short fails the test")
	go func() {
		defer guest.Close()
		marker, asked := make([]byte, 26), make([]byte, len(question))
		_, _ = io.ReadFull(guest, marker)
		assert.True(t, bytes.HasPrefix(marker, []byte{0xF5, 1}))
		_, _ = guest.Write(marker)
		_, _ = io.ReadFull(guest, asked)
		copy(asked[8:12], question[8:]) // The size of the window may change.
		assert.Equal(t, question, asked, "the old agent has to understand this")
		_, _ = guest.Write(answer)
		_, _ = io.Copy(io.Discard, guest)
	}()
	client, err := Dial(t.Context(), host)
	require.NoError(t, err)
	defer client.Close()
	reply, err := client.Hello(t.Context())
	require.NoError(t, err)
	assert.EqualValues(t, 1, reply.ProtocolVersion)
	assert.Equal(t, "6.1.0", reply.KernelRelease)
	assert.EqualValues(t, 0xF5, reply.AvailableMemoryBytes)
	assert.True(t, reply.Frozen)
}
