package container

import (
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestPipesAreDrainedOnlyOnceTheirDataIsPassedOn(t *testing.T) {
	ours, theirs, err := os.Pipe()
	require.NoError(t, err)
	p := &pipes{outputs: []*os.File{ours}}
	defer p.close()
	assert.True(t, p.drained())
	_, err = theirs.WriteString("x")
	require.NoError(t, err)
	assert.False(t, p.drained(), "in the pipe")

	exited, copied, output := make(chan struct{}), make(chan struct{}), make(chan string)
	go func() {
		defer close(copied)
		p.copyOutput(exited, func(_ Stream, data []byte) error {
			output <- string(data)
			<-output
			return nil
		})
	}()
	assert.Equal(t, "x", <-output)
	assert.False(t, p.drained(), "on its way")
	output <- ""
	require.Eventually(t, p.drained, time.Minute, time.Millisecond)

	require.NoError(t, theirs.Close())
	close(exited)
	<-copied
	assert.True(t, p.drained())
}
