package pki

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"time"
)

// Check decides whether a peer's certificates, leaf first, are acceptable.
type Check func(chain []*x509.Certificate) error

// Verify returns the identity in a peer's leaf certificate, if the CA signed it and it is valid
// at the given time.
func Verify(ca, leaf *x509.Certificate, at time.Time) (Identity, error) {
	roots := x509.NewCertPool()
	roots.AddCert(ca)
	_, err := leaf.Verify(x509.VerifyOptions{Roots: roots, CurrentTime: at, KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}})
	if err != nil {
		return Identity{}, fmt.Errorf("the peer's certificate is not a valid one of this pool: %w", err)
	}
	return IdentityOf(leaf)
}

// Is accepts only the given identity, certified by the CA.
func Is(ca *x509.Certificate, want Identity) Check {
	return func(chain []*x509.Certificate) error {
		if len(chain) == 0 {
			return errors.New("the peer showed no certificate")
		}
		got, err := Verify(ca, chain[0], time.Now())
		if err != nil {
			return err
		}
		if got != want {
			return fmt.Errorf("the peer is %s, not %s", got, want)
		}
		return nil
	}
}

// WithKey narrows a check to the one key with the given fingerprint.
func (check Check) WithKey(fingerprint string) Check {
	return func(chain []*x509.Certificate) error {
		if err := check(chain); err != nil {
			return err
		}
		if got := Fingerprint(chain[0]); got != fingerprint {
			return fmt.Errorf("the peer's key %s is not the enrolled one, %s", got, fingerprint)
		}
		return nil
	}
}

// ErrOtherAuthority means that a server's CA is not the one with the expected fingerprint.
var ErrOtherAuthority = errors.New("the server's CA does not have the given fingerprint")

// IsUnder is Is for a caller that knows only the fingerprint of the CA, which the peer must send.
func IsUnder(caFingerprint string, want Identity) Check {
	return func(chain []*x509.Certificate) error {
		index := slices.IndexFunc(chain, func(c *x509.Certificate) bool { return Fingerprint(c) == caFingerprint })
		if index < 0 {
			return ErrOtherAuthority
		}
		return Is(chain[index], want)(chain)
	}
}

// ClientConfig dials servers that pass the check. Without a source the client is anonymous.
func ClientConfig(own Source, server Check) *tls.Config {
	config := &tls.Config{
		MinVersion: tls.VersionTLS13,
		// Peers are known by identity, not by address: VerifyConnection replaces the usual check.
		InsecureSkipVerify: true,
		VerifyConnection:   func(state tls.ConnectionState) error { return server(state.PeerCertificates) },
	}
	if own != nil {
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return own() }
	}
	return config
}

// ServerConfig serves clients that pass the check. Without a check it serves everyone, and its
// handlers must verify the certificates of those who showed one.
func ServerConfig(own Source, client Check) *tls.Config {
	config := &tls.Config{
		MinVersion:             tls.VersionTLS13,
		GetCertificate:         func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return own() },
		ClientAuth:             tls.RequestClientCert,
		SessionTicketsDisabled: true,
	}
	if client != nil {
		config.ClientAuth = tls.RequireAnyClientCert
		config.VerifyConnection = func(state tls.ConnectionState) error { return client(state.PeerCertificates) }
	}
	return config
}
