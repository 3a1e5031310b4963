package snapshots

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/pool/copies"
	"github.com/vmpool/vmpool/kubelet/translate"
	"github.com/vmpool/vmpool/snapshot/registry"
)

// secretLifetime is how soon a change of the registry's credentials takes effect.
const secretLifetime = 5 * time.Second

// RegistrySettings are the operator's. Without a repository the pool has no registry.
type RegistrySettings struct {
	// Repository is such as registry.example.com/team/snapshots.
	Repository string
	// Secret names a kubernetes.io/dockerconfigjson Secret in the pool's namespace.
	Secret    string
	CAFile    string
	PlainHTTP bool
}

// Check says what is wrong with the settings, without asking the registry.
func (s RegistrySettings) Check() error {
	if s.Repository == "" {
		if s != (RegistrySettings{}) {
			return errors.New("the snapshot registry has settings, but no repository")
		}
		return nil
	}
	host, path, _ := strings.Cut(s.Repository, "/")
	if host == "" || path == "" || strings.ContainsAny(path, ":@") || registry.CheckArtifact(&snapshotv1.Artifact{Reference: s.Repository + ":tag"}) != nil {
		return fmt.Errorf("the snapshot registry %q is not REGISTRY/REPOSITORY, without a scheme or a tag", s.Repository)
	}
	_, err := s.artifact(s.Repository + ":tag")
	return err
}

// artifact reads the CA file each time, so that it can be replaced.
func (s RegistrySettings) artifact(reference string) (artifact *snapshotv1.Artifact, err error) {
	artifact = &snapshotv1.Artifact{Reference: reference, PlainHttp: s.PlainHTTP}
	if s.CAFile != "" {
		if artifact.CaCertificates, err = os.ReadFile(s.CAFile); err != nil {
			return nil, fmt.Errorf("read the snapshot registry's CA: %w", err)
		}
	}
	return artifact, registry.CheckArtifact(artifact)
}

// Registry implements copies.Registry. It is safe for concurrent use.
type Registry struct {
	settings RegistrySettings
	key      []byte
	secrets  typedcorev1.SecretInterface

	mu     sync.Mutex
	secret *corev1.Secret
	readAt time.Time
}

// NewRegistry takes the pool's snapshot key, and the Secrets of the pool's namespace.
func NewRegistry(settings RegistrySettings, key []byte, secrets typedcorev1.SecretInterface) *Registry {
	return &Registry{settings: settings, key: key, secrets: secrets}
}

// Reference tags a snapshot with its ID.
func (r *Registry) Reference(id string) string { return r.settings.Repository + ":" + id }

// Artifact refuses any other registry than the pool's, so that no user can point the hosts, or the
// pool's credentials, at a server of their choosing.
func (r *Registry) Artifact(ctx context.Context, namespace, reference string) (*snapshotv1.Artifact, error) {
	if err := r.checkHost(reference); err != nil {
		return nil, err
	}
	artifact, err := r.settings.artifact(reference)
	if err != nil {
		return nil, err
	}
	if artifact.Key, err = registry.DeriveKey(r.key, namespace); err != nil {
		return nil, err
	}
	if r.settings.Secret == "" {
		return artifact, nil
	}
	secret, err := r.credentials(ctx)
	if err == nil {
		artifact.Credentials, err = translate.RegistryCredentials(secret, reference)
	}
	if err != nil {
		// Not wrapped: a missing Secret must not pass for a missing VMSnapshot.
		return nil, fmt.Errorf("the snapshot registry's Secret %s: %s", r.settings.Secret, err.Error())
	}
	if len(artifact.Credentials) == 0 {
		return nil, fmt.Errorf("the snapshot registry's Secret %s has no credentials for %s", r.settings.Secret, reference)
	}
	return artifact, nil
}

func (r *Registry) checkHost(reference string) error {
	if host, _, _ := strings.Cut(r.settings.Repository, "/"); !strings.HasPrefix(reference, host+"/") {
		return fmt.Errorf("it is not in the pool's snapshot registry, %s", host)
	}
	return nil
}

func (r *Registry) credentials(ctx context.Context) (*corev1.Secret, error) {
	r.mu.Lock()
	secret, fresh := r.secret, time.Since(r.readAt) < secretLifetime
	r.mu.Unlock()
	if fresh {
		return secret, nil
	}
	secret, err := r.secrets.Get(ctx, r.settings.Secret, metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.secret, r.readAt = secret, time.Now()
	return secret, nil
}

// Delete fails with copies.ErrUndeletable when another try is of no use.
func (r *Registry) Delete(ctx context.Context, namespace, reference string) error {
	if err := r.checkHost(reference); err != nil {
		return fmt.Errorf("%s %w: %w", reference, copies.ErrUndeletable, err)
	}
	artifact, err := r.Artifact(ctx, namespace, reference)
	if err != nil {
		return err
	}
	if err = registry.Delete(ctx, artifact); errors.Is(err, registry.ErrDeleteDisabled) {
		return fmt.Errorf("%s %w: %w", reference, copies.ErrUndeletable, registry.ErrDeleteDisabled)
	}
	return err
}
