package snapshots

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/hex"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/vmpool/vmpool/api"
)

const (
	entryKey = "key"
	keyBytes = 32
)

// KeySecret returns the name of the Secret that a pool makes for its snapshot key.
func KeySecret(pool string) string { return api.NodeName(pool) + "-snapshot-key" }

// LoadKey reads the key that encrypts the pool's snapshots in a registry. Unless a Secret is
// supplied, it makes one at the pool's first start. Of replicas that race, the first wins.
func LoadKey(ctx context.Context, secrets typedcorev1.SecretInterface, pool, supplied string) ([]byte, error) {
	name := supplied
	if name == "" {
		name = KeySecret(pool)
	}
	secret, err := secrets.Get(ctx, name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) && supplied == "" {
		secret, err = secrets.Create(ctx, newKeySecret(pool), metav1.CreateOptions{})
		if apierrors.IsAlreadyExists(err) {
			secret, err = secrets.Get(ctx, name, metav1.GetOptions{})
		}
	}
	if err != nil {
		return nil, fmt.Errorf("load the snapshot key from Secret %s: %w", name, err)
	}
	// A key that is copied through a file or a shell gains and loses newlines.
	key := bytes.TrimSpace(secret.Data[entryKey])
	if len(key) < keyBytes {
		return nil, fmt.Errorf("the entry %q of Secret %s has %d bytes besides white space, and a snapshot key is text of at least %d, as from `openssl rand -hex 32`", entryKey, name, len(key), keyBytes)
	}
	return key, nil
}

// newKeySecret names no owner, so that the Secret outlives an uninstall.
func newKeySecret(pool string) *corev1.Secret {
	random := make([]byte, keyBytes)
	rand.Read(random)
	return &corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{Name: KeySecret(pool), Labels: map[string]string{api.LabelPool: pool}},
		Immutable:  new(true),
		Data:       map[string][]byte{entryKey: []byte(hex.EncodeToString(random))},
	}
}
