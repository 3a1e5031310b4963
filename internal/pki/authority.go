package pki

import (
	"crypto"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"
)

const (
	authorityLifetime = 30 * 365 * 24 * time.Hour
	// ownLifetime is that of the certificates which a controller issues to itself.
	ownLifetime = 7 * 24 * time.Hour
	// clockSkew backdates every certificate, for peers whose clocks are behind.
	clockSkew = time.Hour
)

// Authority is the CA of one pool.
type Authority struct {
	certificate *x509.Certificate
	key         crypto.Signer
}

// NewAuthority makes a CA with a fresh key.
func NewAuthority(pool string) (*Authority, error) {
	key, err := NewKey()
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject:               pkix.Name{Organization: []string{"vmpool"}, CommonName: "CA of pool " + pool},
		KeyUsage:              x509.KeyUsageCertSign,
		IsCA:                  true,
		BasicConstraintsValid: true,
		MaxPathLenZero:        true,
	}
	certificate, err := (&Authority{certificate: template, key: key}).sign(template, key.Public(), authorityLifetime)
	if err != nil {
		return nil, err
	}
	return &Authority{certificate: certificate, key: key}, nil
}

// ParseAuthority reads a CA from its certificate and key in PEM.
func ParseAuthority(certificatePEM, keyPEM []byte) (*Authority, error) {
	certificate, err := ParseCertificate(certificatePEM)
	if err != nil {
		return nil, err
	}
	if !certificate.IsCA {
		return nil, errors.New("the certificate is not a CA's")
	}
	key, err := ParseKey(keyPEM)
	if err != nil {
		return nil, err
	}
	if err := CheckPair(certificate, key); err != nil {
		return nil, err
	}
	return &Authority{certificate: certificate, key: key}, nil
}

// Certificate returns the CA's own certificate.
func (a *Authority) Certificate() *x509.Certificate { return a.certificate }

// KeyPEM returns the CA's private key.
func (a *Authority) KeyPEM() ([]byte, error) { return EncodeKey(a.key) }

// Issue certifies that a key belongs to an identity.
func (a *Authority) Issue(identity Identity, key crypto.PublicKey, lifetime time.Duration) (*x509.Certificate, error) {
	return a.sign(identityTemplate(identity), key, lifetime)
}

// Source returns the current certificate of a TLS peer.
type Source func() (*tls.Certificate, error)

// Own returns a source of certificates for an identity, renewed as they age.
func (a *Authority) Own(identity Identity) Source {
	return a.renewing(identityTemplate(identity))
}

// Serving returns a source of certificates for an HTTPS server with the given DNS names and IP
// addresses. They carry no identity, so they are of no use towards a controller or a host.
func (a *Authority) Serving(names ...string) Source {
	template := &x509.Certificate{
		Subject:     pkix.Name{Organization: []string{"vmpool"}, CommonName: "server"},
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	for _, name := range names {
		if address := net.ParseIP(name); address != nil {
			template.IPAddresses = append(template.IPAddresses, address)
		} else {
			template.DNSNames = append(template.DNSNames, name)
		}
	}
	return a.renewing(template)
}

func (a *Authority) renewing(template *x509.Certificate) Source {
	var (
		mutex   sync.Mutex
		current *tls.Certificate
	)
	return func() (*tls.Certificate, error) {
		mutex.Lock()
		defer mutex.Unlock()
		if current != nil && time.Until(current.Leaf.NotAfter) > ownLifetime/2 {
			return current, nil
		}
		key, err := NewKey()
		if err != nil {
			return nil, err
		}
		leaf, err := a.sign(template, key.Public(), ownLifetime)
		if err != nil {
			return nil, err
		}
		// The CA travels with the leaf, since a joining host knows only its fingerprint.
		current = &tls.Certificate{Certificate: [][]byte{leaf.Raw, a.certificate.Raw}, PrivateKey: key, Leaf: leaf}
		return current, nil
	}
}

func (a *Authority) sign(template *x509.Certificate, key crypto.PublicKey, lifetime time.Duration) (*x509.Certificate, error) {
	now := time.Now()
	template.NotBefore, template.NotAfter = now.Add(-clockSkew), now.Add(lifetime)
	der, err := x509.CreateCertificate(rand.Reader, template, a.certificate, key, a.key)
	if err != nil {
		return nil, fmt.Errorf("sign certificate: %w", err)
	}
	return x509.ParseCertificate(der)
}

func identityTemplate(identity Identity) *x509.Certificate {
	template := &x509.Certificate{
		Subject:     pkix.Name{Organization: []string{"vmpool"}, CommonName: string(identity.Role)},
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}
	template.URIs = append(template.URIs, identity.uri())
	return template
}
