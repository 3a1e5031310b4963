package enrol

import (
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	enrolmentv1 "github.com/vmpool/vmpool/api/enrolment/v1"
	"github.com/vmpool/vmpool/internal/atomicfile"
	"github.com/vmpool/vmpool/internal/pki"
)

const (
	credentialsFile = "credentials.json"
	// joiningKeyFile holds the key of a Join until it is answered, so that a retry after a crash
	// shows the same key and is not taken for another machine.
	joiningKeyFile = "joining.key"
	formatVersion  = 1
)

// credentials are what a pool has granted to this host.
type credentials struct {
	key         crypto.Signer
	certificate *x509.Certificate
	ca          *x509.Certificate
	gossipKey   []byte
	seeds       []string
}

type storedCredentials struct {
	Version     int      `json:"version"`
	Key         string   `json:"key"`
	Certificate string   `json:"certificate"`
	CA          string   `json:"ca"`
	GossipKey   []byte   `json:"gossipKey"`
	Seeds       []string `json:"seeds"`
}

func (c *credentials) source() (*tls.Certificate, error) {
	return &tls.Certificate{Certificate: [][]byte{c.certificate.Raw}, PrivateKey: c.key, Leaf: c.certificate}, nil
}

// accept checks a controller's answer, so that a bad one never replaces working credentials.
func accept(granted *enrolmentv1.Credentials, key crypto.Signer, caFingerprint string, host pki.Identity) (*credentials, error) {
	certificate, err := x509.ParseCertificate(granted.GetCertificate())
	if err != nil {
		return nil, err
	}
	ca, err := x509.ParseCertificate(granted.GetCaCertificate())
	if err != nil {
		return nil, err
	}
	if err := pki.IsUnder(caFingerprint, host)([]*x509.Certificate{certificate, ca}); err != nil {
		return nil, err
	}
	if err := pki.CheckPair(certificate, key); err != nil {
		return nil, err
	}
	if len(granted.GetGossipKey()) == 0 {
		return nil, errors.New("there is no gossip key")
	}
	return &credentials{key: key, certificate: certificate, ca: ca, gossipKey: granted.GetGossipKey(), seeds: granted.GetGossipSeeds()}, nil
}

// loadCredentials returns nil for a host that has never joined.
func loadCredentials(dir string) (*credentials, error) {
	path := filepath.Join(dir, credentialsFile)
	content, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	loaded, err := parseCredentials(content)
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", path, err)
	}
	return loaded, nil
}

func parseCredentials(content []byte) (*credentials, error) {
	var stored storedCredentials
	err := json.Unmarshal(content, &stored)
	if stored.Version > formatVersion {
		return nil, fmt.Errorf("its format is version %d, and this hostd reads version %d: upgrade hostd", stored.Version, formatVersion)
	}
	if err == nil {
		key, keyErr := pki.ParseKey([]byte(stored.Key))
		certificate, certificateErr := pki.ParseCertificate([]byte(stored.Certificate))
		ca, caErr := pki.ParseCertificate([]byte(stored.CA))
		if err = errors.Join(keyErr, certificateErr, caErr); err == nil {
			return &credentials{key: key, certificate: certificate, ca: ca, gossipKey: stored.GossipKey, seeds: stored.Seeds}, nil
		}
	}
	return nil, fmt.Errorf("it is damaged; to join again, delete it and this host's VMHost: %w", err)
}

func (c *credentials) save(dir string) error {
	key, err := pki.EncodeKey(c.key)
	if err != nil {
		return err
	}
	content, err := json.MarshalIndent(storedCredentials{
		Version:     formatVersion,
		Key:         string(key),
		Certificate: string(pki.EncodeCertificate(c.certificate)),
		CA:          string(pki.EncodeCertificate(c.ca)),
		GossipKey:   c.gossipKey,
		Seeds:       c.seeds,
	}, "", "  ")
	if err != nil {
		return err
	}
	if err := atomicfile.Write(filepath.Join(dir, credentialsFile), content, 0o600); err != nil {
		return err
	}
	if err := os.Remove(filepath.Join(dir, joiningKeyFile)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// joiningKey returns the key of an unanswered Join, or stores a new one.
func joiningKey(dir string) (crypto.Signer, error) {
	path := filepath.Join(dir, joiningKeyFile)
	encoded, err := os.ReadFile(path)
	if err == nil {
		key, err := pki.ParseKey(encoded)
		if err != nil {
			return nil, fmt.Errorf("read %s: %w", path, err)
		}
		return key, nil
	} else if !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	key, err := pki.NewKey()
	if err != nil {
		return nil, err
	}
	if encoded, err = pki.EncodeKey(key); err != nil {
		return nil, err
	}
	return key, atomicfile.Write(path, encoded, 0o600)
}
