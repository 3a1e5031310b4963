package enrolment

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var noon = time.Date(2030, time.January, 31, 12, 0, 0, 0, time.UTC)

func TestTokenCheck(t *testing.T) {
	known := tokens{
		"token":          []byte("the-pools-own-token"),
		"ca-fingerprint": []byte("sha256:is-no-token-at-all"),
		"token-rack":     []byte("saved-with-a-newline\n"),
		"expires-rack":   []byte("2030-01-31T12:00:01Z\n"),
		"token-old":      []byte("one-that-has-expired"),
		"expires-old":    []byte("2030-01-31T12:00:00Z"),
		"token-typo":     []byte("one-with-a-bad-expiry"),
		"expires-typo":   []byte("tomorrow"),
		"token-weak":     []byte("short"),
		"token-empty":    nil,
	}
	for token, want := range map[string]string{"the-pools-own-token": "token", "saved-with-a-newline": "token-rack"} {
		entry, err := known.check(token, noon)
		require.NoError(t, err)
		assert.Equal(t, want, entry)
	}
	for token, want := range map[string]string{
		"":                          "is wrong",
		"the-pools-own":             "is wrong",
		"sha256:is-no-token-at-all": "is wrong",
		"one-that-has-expired":      "expired at 2030-01-31T12:00:00Z",
		"one-with-a-bad-expiry":     `"expires-typo" of the join Secret is not a time`,
		"short":                     "shorter than 16",
	} {
		_, err := known.check(token, noon)
		assert.ErrorContains(t, err, want, token)
	}
}

func TestTokenIsReplacedOnlyWhenItExpires(t *testing.T) {
	first := tokens{"token-rack": []byte("an-operators-own-token")}.refreshed("sha256:ca", time.Hour, noon)
	assert.Equal(t, "2030-01-31T13:00:00Z", string(first["expires"]))
	assert.Equal(t, first, first.refreshed("sha256:ca", time.Hour, noon.Add(59*time.Minute)))

	second := first.refreshed("sha256:ca", 0, noon.Add(time.Hour))
	assert.NotEqual(t, first["token"], second["token"])
	assert.NotContains(t, second, "expires")
	assert.Equal(t, first["token-rack"], second["token-rack"])

	second["expires"] = []byte("soon")
	assert.Equal(t, second, second.refreshed("sha256:ca", time.Hour, noon))
}
