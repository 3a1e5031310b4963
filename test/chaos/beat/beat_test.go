package beat

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestABeatSurvivesEncoding(t *testing.T) {
	sent := Beat{Run: 1 << 60, Count: 7, Starts: 2, Last: true, Heard: []ID{{netip.MustParseAddr("10.208.0.3"), 9}}}
	data := sent.Encode()
	got, err := Decode(data)
	require.NoError(t, err)
	assert.Equal(t, sent, got)

	_, err = Decode(data[:len(data)-1])
	assert.Error(t, err)
	_, err = Decode(nil)
	assert.Error(t, err)
}
