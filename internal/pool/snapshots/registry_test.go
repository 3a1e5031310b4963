package snapshots

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/vmpool/vmpool/internal/pool/copies"
)

func TestAnArtifactHasTheNamespacesKeyAndStaysInThePoolsRegistry(t *testing.T) {
	kube := fake.NewSimpleClientset(&corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{Namespace: "system", Name: "login"}, Type: corev1.SecretTypeDockerConfigJson,
		Data: map[string][]byte{corev1.DockerConfigJsonKey: []byte(`{"auths":{"registry.invalid":{"username":"u","password":"p"}}}`)},
	})
	settings, key := RegistrySettings{Repository: "registry.invalid/snapshots", Secret: "login"}, bytes.Repeat([]byte("k"), keyBytes)
	registry := NewRegistry(settings, key, kube.CoreV1().Secrets("system"))
	first, err := registry.Artifact(t.Context(), "one", registry.Reference("s-1"))
	require.NoError(t, err)
	assert.Equal(t, "registry.invalid/snapshots:s-1", first.GetReference())
	assert.Equal(t, "p", first.GetCredentials()[0].GetPassword())
	second, err := registry.Artifact(t.Context(), "two", "registry.invalid/another/pools:s-2")
	require.NoError(t, err)
	assert.NotEqual(t, first.GetKey(), second.GetKey())

	for _, reference := range []string{"other.invalid/snapshots:s", "registry.invalid.other.invalid/snapshots:s", "registry.invalid:8080/snapshots:s"} {
		_, err = registry.Artifact(t.Context(), "one", reference)
		assert.ErrorContains(t, err, "not in the pool's snapshot registry")
		assert.ErrorIs(t, registry.Delete(t.Context(), "one", reference), copies.ErrUndeletable)
	}
	settings.Secret = "absent"
	_, err = NewRegistry(settings, key, kube.CoreV1().Secrets("system")).Artifact(t.Context(), "one", first.GetReference())
	assert.ErrorContains(t, err, "Secret absent")
}

func TestTheKeyIsMadeOnceAndASuppliedOneNever(t *testing.T) {
	secrets := fake.NewSimpleClientset().CoreV1().Secrets("system")
	made, err := LoadKey(t.Context(), secrets, "blue", "")
	require.NoError(t, err)
	again, err := LoadKey(t.Context(), secrets, "blue", "")
	require.NoError(t, err)
	assert.Equal(t, made, again)

	_, err = LoadKey(t.Context(), secrets, "green", "copied")
	assert.ErrorContains(t, err, "not found")
	for name, key := range map[string]string{"copied": string(made) + "\n", "short": "secret"} {
		_, err = secrets.Create(t.Context(), &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: name}, Data: map[string][]byte{"key": []byte(key)}}, metav1.CreateOptions{})
		require.NoError(t, err)
	}
	copied, err := LoadKey(t.Context(), secrets, "green", "copied")
	require.NoError(t, err)
	assert.Equal(t, made, copied)
	_, err = LoadKey(t.Context(), secrets, "green", "short")
	assert.ErrorContains(t, err, "at least 32")
}
