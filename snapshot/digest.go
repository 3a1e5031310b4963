package snapshot

import (
	"crypto/sha256"
	"encoding/hex"
	"strings"
)

const digestPrefix = "sha256:"

// Digest names a manifest or a chunk by its plain content.
type Digest [sha256.Size]byte

// Sum returns the digest of content.
func Sum(content []byte) Digest { return sha256.Sum256(content) }

// ParseDigest is the inverse of [Digest.String].
func ParseDigest(s string) (Digest, error) {
	digits, prefixed := strings.CutPrefix(s, digestPrefix)
	d, ok := parseHex(digits)
	if !prefixed || !ok {
		return Digest{}, invalid("digest", "%.80q is not %q and 64 lower-case hex digits", s, digestPrefix)
	}
	return d, nil
}

// String returns "sha256:" and 64 hex digits.
func (d Digest) String() string { return digestPrefix + d.hex() }

func (d Digest) hex() string { return hex.EncodeToString(d[:]) }

func parseHex(s string) (Digest, bool) {
	raw, err := hex.DecodeString(s)
	if err != nil || len(raw) != sha256.Size {
		return Digest{}, false
	}
	return Digest(raw), Digest(raw).hex() == s
}
