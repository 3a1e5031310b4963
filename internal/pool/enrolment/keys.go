// Package enrolment keeps a pool's keys and join tokens in Secrets, and admits hosts with them.
package enrolment

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/pki"
)

// The entries of the keys Secret.
const (
	entryVersion       = "version"
	entryCACertificate = "ca.crt"
	entryCAKey         = "ca.key"
	entryGossipKey     = "gossip-key"
)

const (
	keysVersion    = "1"
	gossipKeyBytes = 32
)

// KeysSecret returns the name of the Secret with a pool's CA and gossip key.
func KeysSecret(pool string) string { return api.NodeName(pool) + "-keys" }

// Keys are the secrets that all controllers of a pool share.
type Keys struct {
	pool       string
	namespace  string
	secrets    typedcorev1.SecretInterface
	authority  *pki.Authority
	controller pki.Source
	gossipKey  []byte
}

// LoadKeys reads the pool's keys, and makes them if this is its first start. Replicas may race:
// the first to create the Secret wins and the others read it.
func LoadKeys(ctx context.Context, kube kubernetes.Interface, namespace, pool string) (*Keys, error) {
	secrets, name := kube.CoreV1().Secrets(namespace), KeysSecret(pool)
	secret, err := secrets.Get(ctx, name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		if secret, err = newKeysSecret(pool); err != nil {
			return nil, err
		}
		secret, err = secrets.Create(ctx, secret, metav1.CreateOptions{})
		if apierrors.IsAlreadyExists(err) {
			secret, err = secrets.Get(ctx, name, metav1.GetOptions{})
		}
	}
	if err != nil {
		return nil, fmt.Errorf("load Secret %s/%s: %w", namespace, name, err)
	}
	keys := &Keys{pool: pool, namespace: namespace, secrets: secrets}
	if err := keys.parse(secret.Data); err != nil {
		return nil, fmt.Errorf("read Secret %s/%s: %w", namespace, name, err)
	}
	return keys, nil
}

func newKeysSecret(pool string) (*corev1.Secret, error) {
	authority, err := pki.NewAuthority(pool)
	if err != nil {
		return nil, err
	}
	caKey, err := authority.KeyPEM()
	if err != nil {
		return nil, err
	}
	gossipKey := make([]byte, gossipKeyBytes)
	rand.Read(gossipKey)
	return &corev1.Secret{
		ObjectMeta: secretMeta(KeysSecret(pool), pool),
		Immutable:  new(true),
		Data: map[string][]byte{
			entryVersion:       []byte(keysVersion),
			entryCACertificate: pki.EncodeCertificate(authority.Certificate()),
			entryCAKey:         caKey,
			entryGossipKey:     gossipKey,
		},
	}, nil
}

// secretMeta names no owner, so that the Secret outlives an uninstall.
func secretMeta(name, pool string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Name: name, Labels: map[string]string{api.LabelPool: pool}}
}

func (k *Keys) parse(data map[string][]byte) error {
	if version := string(data[entryVersion]); version != keysVersion {
		return fmt.Errorf("its format is version %q, and this build reads version %s", version, keysVersion)
	}
	authority, err := pki.ParseAuthority(data[entryCACertificate], data[entryCAKey])
	if err != nil {
		return fmt.Errorf("%s and %s: %w", entryCACertificate, entryCAKey, err)
	}
	if size := len(data[entryGossipKey]); size != gossipKeyBytes {
		return fmt.Errorf("%s has %d bytes, not %d", entryGossipKey, size, gossipKeyBytes)
	}
	k.authority, k.controller, k.gossipKey = authority, authority.Own(pki.Controller(k.pool)), data[entryGossipKey]
	return nil
}

// GossipKey returns the key that encrypts the pool's gossip.
func (k *Keys) GossipKey() []byte { return k.gossipKey }

// Authority returns the pool's CA.
func (k *Keys) Authority() *pki.Authority { return k.authority }

// CAPEM returns the certificate of the pool's CA.
func (k *Keys) CAPEM() []byte { return pki.EncodeCertificate(k.authority.Certificate()) }

// CAFingerprint returns what a joining host knows the pool by.
func (k *Keys) CAFingerprint() string { return pki.Fingerprint(k.authority.Certificate()) }

// HostTLS returns the configuration for dialling one host, given its VMHost's name and
// spec.enrolment.keyFingerprint. Close its connections when that fingerprint changes or goes.
func (k *Keys) HostTLS(name, keyFingerprint string) *tls.Config {
	return pki.ClientConfig(k.controller, pki.Is(k.authority.Certificate(), pki.Host(k.pool, name)).WithKey(keyFingerprint))
}

// ServingCertificate returns a tls.Config.GetCertificate for the given DNS names and IP
// addresses. Its certificates are signed by the pool's CA and renew themselves.
func (k *Keys) ServingCertificate(names ...string) func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	source := k.authority.Serving(names...)
	return func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return source() }
}
