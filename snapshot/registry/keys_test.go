package registry

import (
	"encoding/hex"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/vmpool/vmpool/snapshot"
)

// If these values change, the artifacts that exist can no longer be opened.
func TestKeysAreThoseOfVersionOne(t *testing.T) {
	key, err := DeriveKey([]byte("0123456789abcdef0123456789abcdef"), "team")
	require.NoError(t, err)
	assert.Equal(t, "8e6e8b545aa73074e9268dc913254bd8c34776453cbb0866b07668337bba3906", hex.EncodeToString(key))
	id, err := keyID(key)
	require.NoError(t, err)
	assert.Equal(t, "6024929f38783a31", id)
	sealer, err := partSealer(key, snapshot.Digest{})
	require.NoError(t, err)
	assert.Equal(t, "b482920c9a09a997672d94167e7ccad98ab89abc5499c4084db34d4a3763b89493", hex.EncodeToString(sealer.seal([]byte("label"), []byte("plain"))))
}

func TestDeriveKey(t *testing.T) {
	assert.NotEqual(t, keyOf(t, "team"), keyOf(t, "other"))
	_, err := DeriveKey([]byte("password"), "team")
	assert.ErrorContains(t, err, "has 8 bytes, and needs at least 32")
	_, err = DeriveKey(poolKey, "")
	assert.ErrorContains(t, err, "needs a namespace")
}

func TestOnlyWhatWasSealedOpens(t *testing.T) {
	sealer, err := partSealer(keyOf(t, "team"), snapshot.Digest{1})
	require.NoError(t, err)
	otherPart, err := partSealer(keyOf(t, "team"), snapshot.Digest{2})
	require.NoError(t, err)
	rapid.Check(t, func(t *rapid.T) {
		label, plain := rapid.SliceOf(rapid.Byte()).Draw(t, "label"), rapid.SliceOfN(rapid.Byte(), 1, 200).Draw(t, "plain")
		sealed := sealer.seal(label, plain)
		require.Equal(t, sealed, sealer.seal(label, plain))
		shifted := sealer.seal(append(slices.Clone(label), plain[0]), plain[1:])
		require.NotEqual(t, sealed[:nonceBytes], shifted[:nonceBytes], "two messages share a nonce")

		opened, err := sealer.open(label, slices.Clone(sealed))
		require.NoError(t, err)
		require.Equal(t, plain, opened)

		at := rapid.IntRange(0, len(sealed)-1).Draw(t, "at")
		flipped := slices.Clone(sealed)
		flipped[at] ^= 1
		_, flippedErr := sealer.open(label, flipped)
		_, cutErr := sealer.open(label, slices.Clone(sealed[:at]))
		_, labelErr := sealer.open(append(label, 0), slices.Clone(sealed))
		_, partErr := otherPart.open(label, slices.Clone(sealed))
		for _, err := range []error{flippedErr, cutErr, labelErr, partErr} {
			require.ErrorIs(t, err, ErrDamaged)
		}
	})
}
