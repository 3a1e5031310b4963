// Package servingcert supplies the certificate with which one replica serves the kubelet API:
// from files, from a Kubernetes certificate signing request, or signed by itself.
package servingcert

import (
	"cmp"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/client-go/kubernetes"
)

// selfSignedLife outlasts the process, which makes a new certificate each time it starts.
const selfSignedLife = 10 * 365 * 24 * time.Hour

// Config chooses where the certificate comes from. With no choice it is self-signed.
type Config struct {
	Client   kubernetes.Interface
	NodeName string
	// Address is this replica's own, at which the API server dials it while it leads.
	Address netip.Addr
	// CertFile and KeyFile are read again whenever they change.
	CertFile, KeyFile string
	// RequestCSR asks the cluster's kubelet-serving signer. ApproveCSR approves that request too.
	RequestCSR, ApproveCSR bool
	Logger                 *slog.Logger
	Registerer             prometheus.Registerer
}

// Source holds the current certificate.
type Source struct {
	config  Config
	current atomic.Pointer[tls.Certificate]
}

// Start returns a Source that has a certificate at once and keeps it fresh until ctx ends. While
// a signing request waits, the certificate is self-signed.
func Start(ctx context.Context, config Config) (*Source, error) {
	config.Logger = cmp.Or(config.Logger, slog.Default())
	if err := config.validate(); err != nil {
		return nil, err
	}
	s := &Source{config: config}
	first := s.signSelf
	if config.CertFile != "" {
		first = s.loadFiles
	}
	if err := first(); err != nil {
		return nil, err
	}
	if config.Registerer != nil {
		expiry := prometheus.NewGaugeFunc(prometheus.GaugeOpts{
			Name: "vmpool_kubelet_certificate_expiry_timestamp_seconds",
			Help: "When the kubelet API's serving certificate expires, in Unix time.",
		}, func() float64 { return float64(s.current.Load().Leaf.NotAfter.Unix()) })
		if err := config.Registerer.Register(expiry); err != nil {
			return nil, fmt.Errorf("register the serving certificate's metric: %w", err)
		}
	}
	if config.CertFile != "" {
		go s.followFiles(ctx)
	} else if config.RequestCSR {
		go s.keepSigned(ctx)
	}
	return s, nil
}

func (c Config) validate() error {
	switch {
	case (c.CertFile == "") != (c.KeyFile == ""):
		return errors.New("--tls-cert-file and --tls-private-key-file must be given together")
	case c.CertFile != "" && c.RequestCSR:
		return errors.New("give either --tls-cert-file or --serving-csr, not both")
	case c.ApproveCSR && !c.RequestCSR:
		return errors.New("--approve-serving-csr needs --serving-csr")
	case !c.Address.IsValid():
		return errors.New("the serving certificate needs this controller's --address")
	}
	return nil
}

// GetCertificate suits tls.Config.
func (s *Source) GetCertificate(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	return s.current.Load(), nil
}

func (s *Source) signSelf() error {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return err
	}
	now := time.Now()
	template := &x509.Certificate{
		Subject:     pkix.Name{CommonName: s.config.NodeName},
		NotBefore:   now.Add(-time.Hour),
		NotAfter:    now.Add(selfSignedLife),
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
		IPAddresses: []net.IP{s.config.Address.AsSlice()},
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return fmt.Errorf("sign a serving certificate: %w", err)
	}
	leaf, err := x509.ParseCertificate(der)
	if err != nil {
		return err
	}
	s.current.Store(&tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: leaf})
	return nil
}
