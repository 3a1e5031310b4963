package pki

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/sha256"
	"crypto/x509"
	"encoding/hex"
	"encoding/pem"
	"errors"
	"fmt"
	"strings"
)

const fingerprintPrefix = "sha256:"

// NewKey returns a fresh private key.
func NewKey() (crypto.Signer, error) {
	return ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
}

// EncodeKey returns a private key as PEM.
func EncodeKey(key crypto.Signer) ([]byte, error) {
	der, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return nil, fmt.Errorf("encode private key: %w", err)
	}
	return pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}), nil
}

// ParseKey reads what EncodeKey wrote.
func ParseKey(encoded []byte) (crypto.Signer, error) {
	block, _ := pem.Decode(encoded)
	if block == nil {
		return nil, errors.New("the private key is not PEM")
	}
	parsed, err := x509.ParsePKCS8PrivateKey(block.Bytes)
	if err != nil {
		return nil, fmt.Errorf("parse private key: %w", err)
	}
	key, ok := parsed.(crypto.Signer)
	if !ok {
		return nil, fmt.Errorf("a private key of type %T cannot sign", parsed)
	}
	return key, nil
}

// EncodeCertificate returns a certificate as PEM.
func EncodeCertificate(certificate *x509.Certificate) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate.Raw})
}

// ParseCertificate reads what EncodeCertificate wrote.
func ParseCertificate(encoded []byte) (*x509.Certificate, error) {
	block, _ := pem.Decode(encoded)
	if block == nil {
		return nil, errors.New("the certificate is not PEM")
	}
	return x509.ParseCertificate(block.Bytes)
}

// CheckPair reports whether a certificate is for the given private key.
func CheckPair(certificate *x509.Certificate, key crypto.Signer) error {
	public, ok := key.Public().(interface{ Equal(crypto.PublicKey) bool })
	if !ok || !public.Equal(certificate.PublicKey) {
		return errors.New("the certificate is for another private key")
	}
	return nil
}

// Fingerprint names a certificate's public key, so it stays the same when the certificate is renewed.
func Fingerprint(certificate *x509.Certificate) string {
	sum := sha256.Sum256(certificate.RawSubjectPublicKeyInfo)
	return fingerprintPrefix + hex.EncodeToString(sum[:])
}

// ParseFingerprint checks a fingerprint that a person typed and returns it as Fingerprint would.
func ParseFingerprint(text string) (string, error) {
	digits := strings.TrimPrefix(strings.ToLower(strings.TrimSpace(text)), fingerprintPrefix)
	if sum, err := hex.DecodeString(digits); err != nil || len(sum) != sha256.Size {
		// The text is not repeated: a common slip is to paste the join token here.
		return "", errors.New(`a fingerprint is "sha256:" and 64 hexadecimal digits`)
	}
	return fingerprintPrefix + digits, nil
}

// NewRequest returns a PKCS #10 request, in DER, that proves possession of the key.
func NewRequest(key crypto.Signer) ([]byte, error) {
	return x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{}, key)
}

// RequestKey verifies a PKCS #10 request and returns its key. Whatever else it asks for is ignored.
func RequestKey(der []byte) (crypto.PublicKey, error) {
	request, err := x509.ParseCertificateRequest(der)
	if err != nil {
		return nil, fmt.Errorf("parse certificate request: %w", err)
	}
	if request.PublicKeyAlgorithm != x509.ECDSA && request.PublicKeyAlgorithm != x509.Ed25519 {
		return nil, fmt.Errorf("the certificate request has a %s key; use ECDSA or Ed25519", request.PublicKeyAlgorithm)
	}
	if err := request.CheckSignature(); err != nil {
		return nil, fmt.Errorf("check certificate request: %w", err)
	}
	return request.PublicKey, nil
}
