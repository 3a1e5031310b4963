package registry

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"

	"github.com/vmpool/vmpool/snapshot"
)

const (
	keyBytes   = 32
	keyIDBytes = 8
	nonceBytes = 12
	// sealOverhead is a nonce and an authentication tag.
	sealOverhead = nonceBytes + 16
	// keyContext begins the HKDF context of every key.
	keyContext = "vmpool snapshot v1 "
)

// DeriveKey returns the key of one namespace's artifacts. The pool's key must have at least 32
// random bytes.
func DeriveKey(poolKey []byte, namespace string) ([]byte, error) {
	if len(poolKey) < keyBytes {
		return nil, fmt.Errorf("the snapshot key has %d bytes, and needs at least %d", len(poolKey), keyBytes)
	}
	if namespace == "" {
		return nil, errors.New("a snapshot's key needs a namespace")
	}
	return hkdf.Key(sha256.New, poolKey, nil, keyContext+"namespace "+namespace, keyBytes)
}

func checkKey(key []byte) error {
	if len(key) != keyBytes {
		return fmt.Errorf("the artifact's key has %d bytes, not %d", len(key), keyBytes)
	}
	return nil
}

// keyID is stored in the clear, to tell a wrong key from a damaged artifact.
func keyID(key []byte) (string, error) {
	id, err := hkdf.Expand(sha256.New, key, keyContext+"id", keyIDBytes)
	return hex.EncodeToString(id), err
}

// A sealer encrypts with AES-256-GCM. Its nonce is a MAC of what it seals, so the same content
// gives the same blob and a registry stores it once, while different contents share no nonce.
type sealer struct {
	aead     cipher.AEAD
	nonceKey []byte
}

func contentsSealer(key []byte) (*sealer, error) { return newSealer(key, "contents") }

// partSealer has a key for each manifest, which keeps the messages under one key few.
func partSealer(key []byte, manifest snapshot.Digest) (*sealer, error) {
	return newSealer(key, "part "+manifest.String())
}

func newSealer(key []byte, scope string) (*sealer, error) {
	keys, err := hkdf.Expand(sha256.New, key, keyContext+scope, 2*keyBytes)
	if err != nil {
		return nil, err
	}
	block, err := aes.NewCipher(keys[:keyBytes])
	if err != nil {
		return nil, err
	}
	aead, err := cipher.NewGCM(block)
	if err != nil {
		return nil, err
	}
	return &sealer{aead: aead, nonceKey: keys[keyBytes:]}, nil
}

// seal binds plain to a label: a chunk's digest, or nothing for the one other message of a scope.
func (s *sealer) seal(label, plain []byte) []byte {
	mac := hmac.New(sha256.New, s.nonceKey)
	mac.Write(binary.BigEndian.AppendUint32(nil, uint32(len(label))))
	mac.Write(label)
	mac.Write(plain)
	nonce := mac.Sum(nil)[:nonceBytes]
	return s.aead.Seal(append(make([]byte, 0, len(plain)+sealOverhead), nonce...), nonce, plain, label)
}

// open overwrites sealed.
func (s *sealer) open(label, sealed []byte) ([]byte, error) {
	if len(sealed) < sealOverhead {
		return nil, ErrDamaged
	}
	nonce, rest := sealed[:nonceBytes], sealed[nonceBytes:]
	plain, err := s.aead.Open(rest[:0], nonce, rest, label)
	if err != nil {
		return nil, ErrDamaged
	}
	return plain, nil
}
