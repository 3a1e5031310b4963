package servingcert

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	cryptorand "crypto/rand"
	"crypto/tls"
	"crypto/x509/pkix"
	"fmt"
	"math/rand/v2"
	"net"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/certificate/csr"
	"k8s.io/client-go/util/keyutil"

	"github.com/vmpool/vmpool/internal/ctxtime"
)

const (
	minRetry = time.Second
	maxRetry = 5 * time.Minute
	// signingTimeout matches the day after which Kubernetes deletes a request that still waits.
	signingTimeout = 24 * time.Hour
)

// keepSigned renews between 70 and 90 per cent of the way through a certificate's life.
func (s *Source) keepSigned(ctx context.Context) {
	retry := minRetry
	for {
		certificate, err := s.request(ctx)
		if ctx.Err() != nil {
			return
		}
		pause := retry
		if err != nil {
			s.config.Logger.Warn("Cannot get a serving certificate; trying again", "in", retry, "error", err)
			retry = min(2*retry, maxRetry)
		} else {
			s.current.Store(certificate)
			leaf := certificate.Leaf
			s.config.Logger.Info("Got a serving certificate", "expires", leaf.NotAfter)
			age := time.Duration(float64(leaf.NotAfter.Sub(leaf.NotBefore)) * (0.7 + 0.2*rand.Float64()))
			pause, retry = max(time.Until(leaf.NotBefore.Add(age)), time.Minute), minRetry
		}
		if !ctxtime.Sleep(ctx, pause) {
			return
		}
	}
}

// request makes a new key, which never leaves memory, and has it certified for our address.
func (s *Source) request(ctx context.Context) (*tls.Certificate, error) {
	ctx, cancel := context.WithTimeout(ctx, signingTimeout)
	defer cancel()
	key, err := ecdsa.GenerateKey(elliptic.P256(), cryptorand.Reader)
	if err != nil {
		return nil, err
	}
	// The signer accepts no other subject.
	subject := &pkix.Name{CommonName: "system:node:" + s.config.NodeName, Organization: []string{"system:nodes"}}
	requestPEM, err := certutil.MakeCSR(key, subject, nil, []net.IP{s.config.Address.AsSlice()})
	if err != nil {
		return nil, err
	}
	requests := s.config.Client.CertificatesV1().CertificateSigningRequests()
	created, err := requests.Create(ctx, &certificatesv1.CertificateSigningRequest{
		ObjectMeta: metav1.ObjectMeta{GenerateName: s.config.NodeName + "-"},
		Spec: certificatesv1.CertificateSigningRequestSpec{
			Request:    requestPEM,
			SignerName: certificatesv1.KubeletServingSignerName,
			Usages:     []certificatesv1.KeyUsage{certificatesv1.UsageDigitalSignature, certificatesv1.UsageServerAuth},
		},
	}, metav1.CreateOptions{})
	if err != nil {
		return nil, fmt.Errorf("create a signing request: %w", err)
	}

	if s.config.ApproveCSR {
		// Only the object that Create returned is approved: its UID and version are preconditions.
		created.Status.Conditions = append(created.Status.Conditions, certificatesv1.CertificateSigningRequestCondition{
			Type:    certificatesv1.CertificateApproved,
			Status:  corev1.ConditionTrue,
			Reason:  "OwnRequest",
			Message: "Approved by the vmpool controller that made it",
		})
		if _, err := requests.UpdateApproval(ctx, created.Name, created, metav1.UpdateOptions{}); err != nil {
			return nil, fmt.Errorf("approve the signing request %s: %w", created.Name, err)
		}
	} else {
		s.config.Logger.Info("The serving certificate waits for approval", "command", "kubectl certificate approve "+created.Name)
	}

	certificatePEM, err := csr.WaitForCertificate(ctx, s.config.Client, created.Name, created.UID)
	if err != nil {
		return nil, fmt.Errorf("wait for the signing request %s: %w", created.Name, err)
	}
	keyPEM, err := keyutil.MarshalPrivateKeyToPEM(key)
	if err != nil {
		return nil, err
	}
	certificate, err := tls.X509KeyPair(certificatePEM, keyPEM)
	if err != nil {
		return nil, fmt.Errorf("read the certificate of %s: %w", created.Name, err)
	}
	return &certificate, nil
}
