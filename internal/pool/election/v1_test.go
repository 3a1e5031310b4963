package election

import (
	"encoding/json"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAnEpochOfVersion1IsRead(t *testing.T) {
	content, err := os.ReadFile("testdata/v1/epoch.json")
	require.NoError(t, err)
	var data map[string]string
	require.NoError(t, json.Unmarshal(content, &data))
	epoch, err := parseEpoch(data)
	require.NoError(t, err)
	assert.EqualValues(t, 1767323045, epoch)

	data[formatKey] = "2"
	_, err = parseEpoch(data)
	assert.EqualError(t, err, `its format is "2", and this build reads "1"`)
}
