package gateways

import (
	"context"
	"log/slog"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/pki"
)

const (
	certificateLifetime = 30 * 24 * time.Hour
	checkInterval       = 10 * time.Minute
	retryInterval       = 2 * time.Second
)

// SecretName returns the name of the Secret that a pool's gateways mount.
func SecretName(pool string) string { return api.NodeName(pool) + "-gateway" }

// KeepSecret keeps a certificate for the gateways in their Secret until ctx ends. They get no join
// token, so a node that runs one can read the pool's routes and nothing else.
func (s *Server) KeepSecret(ctx context.Context, log *slog.Logger) {
	for {
		wait := checkInterval
		if err := s.renewSecret(ctx, time.Now()); err != nil && ctx.Err() == nil {
			log.Warn("Could not renew the gateways' certificate", "err", err)
			wait = retryInterval
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(wait):
		}
	}
}

func (s *Server) renewSecret(ctx context.Context, now time.Time) error {
	pool, ca := s.config.Pool, s.config.Authority.Certificate()
	secrets := s.config.Kube.CoreV1().Secrets(s.config.Namespace)
	secret, err := secrets.Get(ctx, SecretName(pool), metav1.GetOptions{})
	missing := apierrors.IsNotFound(err)
	if missing {
		secret = &corev1.Secret{
			ObjectMeta: metav1.ObjectMeta{Name: SecretName(pool), Labels: map[string]string{api.LabelPool: pool}},
			Type:       corev1.SecretTypeTLS,
		}
	} else if err != nil {
		return err
	}
	if current, err := pki.ParseCertificate(secret.Data[corev1.TLSCertKey]); err == nil {
		if _, err := pki.Verify(ca, current, now.Add(certificateLifetime/2)); err == nil {
			return nil
		}
	}

	key, err := pki.NewKey()
	if err != nil {
		return err
	}
	certificate, err := s.config.Authority.Issue(pki.Gateway(pool), key.Public(), certificateLifetime)
	if err != nil {
		return err
	}
	keyPEM, err := pki.EncodeKey(key)
	if err != nil {
		return err
	}
	secret.Data = map[string][]byte{
		corev1.TLSCertKey: pki.EncodeCertificate(certificate), corev1.TLSPrivateKeyKey: keyPEM,
		corev1.ServiceAccountRootCAKey: pki.EncodeCertificate(ca),
	}
	if missing {
		_, err = secrets.Create(ctx, secret, metav1.CreateOptions{})
	} else {
		_, err = secrets.Update(ctx, secret, metav1.UpdateOptions{})
	}
	return err
}
