package pki

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func newAuthority(t *testing.T) *Authority {
	authority, err := NewAuthority("blue")
	require.NoError(t, err)
	return authority
}

func handshake(t *testing.T, client, server *tls.Config) error {
	listener, err := tls.Listen("tcp", "127.0.0.1:0", server)
	require.NoError(t, err)
	defer listener.Close()
	served := make(chan error, 1)
	go func() {
		conn, err := listener.Accept()
		if err == nil {
			defer conn.Close()
			err = conn.(*tls.Conn).Handshake()
		}
		served <- err
	}()
	conn, err := net.Dial("tcp", listener.Addr().String())
	require.NoError(t, err)
	defer conn.Close()
	return errors.Join(tls.Client(conn, client).Handshake(), <-served)
}

func TestHostServesOnlyItsPoolsControllers(t *testing.T) {
	ours, theirs := newAuthority(t), newAuthority(t)
	server := ServerConfig(ours.Own(Host("blue", "a")), Is(ours.Certificate(), Controller("blue")))
	dial := func(own Source) error {
		return handshake(t, ClientConfig(own, Is(ours.Certificate(), Host("blue", "a"))), server)
	}
	require.NoError(t, dial(ours.Own(Controller("blue"))))
	assert.ErrorContains(t, dial(ours.Own(Host("blue", "b"))), `the peer is host "b" of pool "blue", not a controller`)
	assert.ErrorContains(t, dial(ours.Own(Host("blue", "controller"))), "not a controller")
	assert.ErrorContains(t, dial(ours.Own(Controller("green"))), `a controller of pool "green", not`)
	assert.ErrorContains(t, dial(theirs.Own(Controller("blue"))), "not a valid one of this pool")
	assert.ErrorContains(t, dial(ours.Serving("controller")), "not a valid one of this pool")
	assert.ErrorContains(t, dial(nil), "certificate")
}

func TestControllerDialsOnlyTheEnrolledKey(t *testing.T) {
	ca := newAuthority(t)
	enrolled := ca.Own(Host("blue", "a"))
	certificate, err := enrolled()
	require.NoError(t, err)
	client := ClientConfig(ca.Own(Controller("blue")), Is(ca.Certificate(), Host("blue", "a")).WithKey(Fingerprint(certificate.Leaf)))

	require.NoError(t, handshake(t, client, ServerConfig(enrolled, nil)))
	assert.ErrorContains(t, handshake(t, client, ServerConfig(ca.Own(Host("blue", "a")), nil)), "not the enrolled one")
	assert.ErrorContains(t, handshake(t, client, ServerConfig(ca.Own(Host("blue", "b")), nil)), `the peer is host "b"`)
}

func TestShowingTheRightCAProvesNothing(t *testing.T) {
	ours, theirs := newAuthority(t), newAuthority(t)
	check := IsUnder(Fingerprint(ours.Certificate()), Controller("blue"))
	leaf := func(source Source) *x509.Certificate {
		certificate, err := source()
		require.NoError(t, err)
		return certificate.Leaf
	}
	require.NoError(t, check([]*x509.Certificate{leaf(ours.Own(Controller("blue"))), ours.Certificate()}))
	assert.ErrorIs(t, check([]*x509.Certificate{leaf(theirs.Own(Controller("blue"))), theirs.Certificate()}), ErrOtherAuthority)
	assert.Error(t, check([]*x509.Certificate{leaf(theirs.Own(Controller("blue"))), ours.Certificate()}))
	assert.Error(t, check([]*x509.Certificate{leaf(ours.Own(Host("blue", "a"))), ours.Certificate()}))
	assert.Error(t, check([]*x509.Certificate{ours.Certificate()}))
}

func TestExpiredCertificateIsRefused(t *testing.T) {
	ca := newAuthority(t)
	key, err := NewKey()
	require.NoError(t, err)
	expired, err := ca.Issue(Host("blue", "a"), key.Public(), -time.Minute)
	require.NoError(t, err)
	assert.ErrorContains(t, Is(ca.Certificate(), Host("blue", "a"))([]*x509.Certificate{expired}), "expired")
}

func TestServingCertificateCoversItsNamesAndRenews(t *testing.T) {
	ca := newAuthority(t)
	source := ca.Serving("pool.example.svc", "10.0.0.1")
	first, err := source()
	require.NoError(t, err)
	assert.NoError(t, first.Leaf.VerifyHostname("pool.example.svc"))
	assert.NoError(t, first.Leaf.VerifyHostname("10.0.0.1"))

	same, err := source()
	require.NoError(t, err)
	assert.Same(t, first, same)
	first.Leaf.NotAfter = time.Now().Add(time.Hour)
	renewed, err := source()
	require.NoError(t, err)
	assert.NotSame(t, first, renewed)
}

func TestAuthorityRoundTripsAndChecksItsKey(t *testing.T) {
	ca, other := newAuthority(t), newAuthority(t)
	key, err := ca.KeyPEM()
	require.NoError(t, err)
	parsed, err := ParseAuthority(EncodeCertificate(ca.Certificate()), key)
	require.NoError(t, err)
	assert.Equal(t, Fingerprint(ca.Certificate()), Fingerprint(parsed.Certificate()))
	_, err = ParseAuthority(EncodeCertificate(other.Certificate()), key)
	assert.ErrorContains(t, err, "another private key")
}

func TestIdentitySurvivesIssue(t *testing.T) {
	ca := newAuthority(t)
	key, err := NewKey()
	require.NoError(t, err)
	rapid.Check(t, func(t *rapid.T) {
		want := Host(rapid.StringMatching(`[a-z0-9]([a-z0-9-]{0,20}[a-z0-9])?`).Draw(t, "pool"), rapid.StringN(1, 60, -1).Draw(t, "name"))
		certificate, err := ca.Issue(want, key.Public(), time.Hour)
		require.NoError(t, err)
		got, err := IdentityOf(certificate)
		require.NoError(t, err)
		assert.Equal(t, want, got)
	})
}

func TestParseFingerprint(t *testing.T) {
	digits := strings.Repeat("ab", 32)
	for _, text := range []string{"sha256:" + digits, digits, " SHA256:" + strings.ToUpper(digits) + "\r\n"} {
		got, err := ParseFingerprint(text)
		require.NoError(t, err)
		assert.Equal(t, "sha256:"+digits, got)
	}
	for _, text := range []string{"", "sha256:abcd", "md5:" + digits, "SECRETTOKEN"} {
		_, err := ParseFingerprint(text)
		require.Error(t, err)
		assert.NotContains(t, err.Error(), "SECRET")
	}
}

func TestRequestMustBeSignedByItsKey(t *testing.T) {
	key, err := NewKey()
	require.NoError(t, err)
	request, err := NewRequest(key)
	require.NoError(t, err)
	public, err := RequestKey(request)
	require.NoError(t, err)
	assert.Equal(t, key.Public(), public)
	request[len(request)-1] ^= 1
	_, err = RequestKey(request)
	assert.Error(t, err)
}
