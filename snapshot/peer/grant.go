// Package peer moves the content of a snapshot store from host to host. A host serves another
// only what a controller has granted to it.
package peer

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/api/strict"
)

const (
	// grantContext keeps a grant's signature apart from all else that a controller's key signs.
	grantContext = "vmpool grant v1\x00"
	// clockSkew is how long a grant is honoured past its expiry, for hosts whose clocks are ahead.
	clockSkew = 15 * time.Minute
)

// Trust tells the members of a pool by their certificates.
type Trust interface {
	// CheckController accepts only a valid certificate of one of the pool's controllers.
	CheckController(*x509.Certificate) error
	// HostName returns the name of the pool's host that a valid certificate belongs to.
	HostName(*x509.Certificate) (string, error)
}

// Sign lets one host read one subject from its peers until the given time. The controller's
// certificate must have an ECDSA key.
func Sign(controller *tls.Certificate, subject *snapshotv1.Subject, grantee string, expires time.Time) (*snapshotv1.Grant, error) {
	if subject.GetKind() == nil || grantee == "" {
		return nil, errors.New("a grant needs a subject and a grantee")
	}
	key, ok := controller.PrivateKey.(*ecdsa.PrivateKey)
	if !ok || len(controller.Certificate) == 0 {
		return nil, errors.New("signing a grant takes a certificate with an ECDSA key")
	}
	claims, err := proto.Marshal(&snapshotv1.GrantClaims{Subject: subject, Grantee: grantee, Expires: timestamppb.New(expires)})
	if err != nil {
		return nil, fmt.Errorf("encode the grant: %w", err)
	}
	signature, err := key.Sign(rand.Reader, signedHash(claims), crypto.SHA256)
	if err != nil {
		return nil, fmt.Errorf("sign the grant: %w", err)
	}
	return &snapshotv1.Grant{Claims: claims, Signature: signature, Certificate: controller.Certificate[0]}, nil
}

func signedHash(claims []byte) []byte {
	sum := sha256.Sum256(append([]byte(grantContext), claims...))
	return sum[:]
}

// checkGrant returns the claims of a grant that a controller gave to the caller and that is in force.
func checkGrant(trust Trust, grant *snapshotv1.Grant, caller string, now time.Time) (*snapshotv1.GrantClaims, error) {
	if grant == nil {
		return nil, errors.New("no grant was shown")
	}
	signer, err := x509.ParseCertificate(grant.GetCertificate())
	if err == nil {
		err = trust.CheckController(signer)
	}
	if err != nil {
		return nil, fmt.Errorf("the grant is not from a controller of this pool: %w", err)
	}
	key, ok := signer.PublicKey.(*ecdsa.PublicKey)
	if !ok || !ecdsa.VerifyASN1(key, signedHash(grant.GetClaims()), grant.GetSignature()) {
		return nil, errors.New("the grant's signature does not match")
	}
	claims := &snapshotv1.GrantClaims{}
	if err := proto.Unmarshal(grant.GetClaims(), claims); err != nil {
		return nil, fmt.Errorf("parse the grant: %w", err)
	}
	// What a later leader has added may be a restriction.
	if err := strict.Check(claims); err != nil {
		return nil, fmt.Errorf("the serving host is too old for the grant: %w", err)
	}
	if claims.GetGrantee() != caller {
		return nil, fmt.Errorf("the grant is for host %q, not %q", claims.GetGrantee(), caller)
	}
	return claims, checkExpiry(claims, now)
}

func checkExpiry(claims *snapshotv1.GrantClaims, now time.Time) error {
	if expires := claims.GetExpires().AsTime(); now.After(expires.Add(clockSkew)) {
		return fmt.Errorf("the grant expired at %s, and the serving host's clock reads %s", expires.Format(time.RFC3339), now.UTC().Format(time.RFC3339))
	}
	return nil
}
