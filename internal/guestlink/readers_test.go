package guestlink

import (
	"io"
	"net"
	"testing"

	"github.com/hashicorp/yamux"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// slowCloser holds yamux in the steps during which its readers spin.
type slowCloser struct {
	net.Conn
	closer io.Closer
	until  <-chan struct{}
}

func (c slowCloser) Close() error {
	err := c.closer.Close()
	<-c.until
	return err
}

func TestReadsEndBeforeYamuxHasClosedTheirStreams(t *testing.T) {
	ours, theirs := net.Pipe()
	go func() { _, _ = io.Copy(io.Discard, theirs) }()
	reading, read := &readers{}, make(chan struct{})
	defer close(read)
	mux, err := yamux.Client(slowCloser{ours, endingCloser{reading, ours}, read}, muxConfig())
	require.NoError(t, err)
	early, err := mux.OpenStream()
	require.NoError(t, err)
	late, err := mux.OpenStream()
	require.NoError(t, err)

	go mux.Close()
	for _, stream := range []*yamux.Stream{early, late} {
		_, err := reading.of(stream).Read(make([]byte, 1))
		assert.Equal(t, io.EOF, err)
	}
}
