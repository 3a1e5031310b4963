package enrolment

import (
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"errors"
	"fmt"
	"maps"
	"strings"
	"time"

	"github.com/vmpool/vmpool/api"
)

// The entries of the join Secret. Beside the pool's own token, an operator may add any number of
// "token-NAME", each with an optional "expires-NAME".
const (
	entryToken       = "token"
	entryExpires     = "expires"
	entryFingerprint = "ca-fingerprint"
)

const minTokenLength = 16

// JoinSecret returns the name of the Secret with what a host needs to join a pool.
func JoinSecret(pool string) string { return api.NodeName(pool) + "-join" }

var errWrongToken = errors.New("the join token is wrong, or has been rotated")

// tokens is the data of the join Secret.
type tokens map[string][]byte

// check returns the entry that holds the token, or why the token admits no host.
func (t tokens) check(token string, now time.Time) (entry string, err error) {
	shown := sha256.Sum256([]byte(token))
	err = errWrongToken
	for name, value := range t {
		if name != entryToken && !strings.HasPrefix(name, entryToken+"-") {
			continue
		}
		known := sha256.Sum256(bytes.TrimSpace(value))
		if token == "" || subtle.ConstantTimeCompare(shown[:], known[:]) != 1 {
			continue
		}
		if err = t.usable(name, now); err == nil {
			return name, nil
		}
	}
	return "", err
}

func (t tokens) usable(entry string, now time.Time) error {
	if len(bytes.TrimSpace(t[entry])) < minTokenLength {
		return fmt.Errorf("the join token in entry %q is shorter than %d characters", entry, minTokenLength)
	}
	expiry, err := t.expiry(entry)
	if err != nil {
		return err
	}
	if !expiry.IsZero() && !now.Before(expiry) {
		return fmt.Errorf("the join token expired at %s", expiry.UTC().Format(time.RFC3339))
	}
	return nil
}

// expiry returns the zero time for a token that never expires.
func (t tokens) expiry(entry string) (time.Time, error) {
	name := entryExpires + strings.TrimPrefix(entry, entryToken)
	text, limited := t[name]
	if !limited {
		return time.Time{}, nil
	}
	expiry, err := time.Parse(time.RFC3339, string(bytes.TrimSpace(text)))
	if err != nil {
		return time.Time{}, fmt.Errorf("entry %q of the join Secret is not a time like 2030-01-31T12:00:00Z", name)
	}
	return expiry, nil
}

// refreshed returns the data with the CA's fingerprint and a live token of the pool's own. With a
// lifetime, that token is given an expiry if it has none.
func (t tokens) refreshed(caFingerprint string, lifetime time.Duration, now time.Time) tokens {
	next := tokens{}
	maps.Copy(next, t)
	next[entryFingerprint] = []byte(caFingerprint)
	expiry, err := next.expiry(entryToken)
	if err != nil {
		// A mistyped time is the operator's to correct; until then check refuses the token with it.
		return next
	}
	if len(bytes.TrimSpace(next[entryToken])) == 0 || (!expiry.IsZero() && !now.Before(expiry)) {
		next[entryToken], expiry = []byte(rand.Text()), time.Time{}
		delete(next, entryExpires)
	}
	if lifetime > 0 && expiry.IsZero() {
		next[entryExpires] = []byte(now.Add(lifetime).UTC().Format(time.RFC3339))
	}
	return next
}
