package enrol

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/vmpool/vmpool/internal/pki"
)

// The key in testdata/v1 was made for this test, under a CA whose own key was thrown away.
func TestCredentialsOfVersion1OpenWhole(t *testing.T) {
	loaded, err := loadCredentials("testdata/v1")
	require.NoError(t, err)
	require.NotNil(t, loaded)
	assert.NoError(t, pki.CheckPair(loaded.certificate, loaded.key))
	identity, err := pki.Verify(loaded.ca, loaded.certificate, loaded.certificate.NotAfter)
	require.NoError(t, err)
	assert.Equal(t, pki.Host("default", "host-1"), identity)
	assert.Equal(t, "a gossip key of thirty-two bytes", string(loaded.gossipKey))
	assert.Equal(t, []string{"192.0.2.1:7946"}, loaded.seeds)
}

func TestNewerCredentialsAreNotTakenForDamaged(t *testing.T) {
	_, err := parseCredentials([]byte(`{"version": 2, "key": {"another": "shape"}}`))
	assert.EqualError(t, err, "its format is version 2, and this hostd reads version 1: upgrade hostd")
}
