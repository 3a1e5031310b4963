package registry

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
)

// Delete removes an artifact's OCI manifest, and leaves its blobs to the registry's garbage
// collection. It needs no key. An artifact that is absent counts as deleted, and anything that is
// no snapshot is left alone.
func Delete(ctx context.Context, artifact *snapshotv1.Artifact) error {
	repository, err := openRepository(artifact, stallTimeout)
	if err != nil {
		return err
	}
	defer repository.close()
	err = repository.withLogins(func(login authn.Authenticator) error { return repository.delete(ctx, login) })
	switch {
	case err == nil, errors.Is(err, ErrNotFound):
		return nil
	case hasStatus(err, http.StatusMethodNotAllowed):
		err = ErrDeleteDisabled
	}
	return fmt.Errorf("delete %s: %w", artifact.GetReference(), err)
}

func (r *repository) delete(ctx context.Context, login authn.Authenticator) error {
	downloader, err := r.login(ctx, login)
	if err != nil {
		return err
	}
	// Most registries delete only by digest.
	content, digest, err := downloader.manifest(ctx, r.reference)
	if err != nil {
		return err
	}
	if _, err := parseOCIManifest(content); err != nil {
		return err
	}
	err = remote.Delete(digest, remote.WithContext(ctx), remote.WithTransport(r.transport), remote.WithAuth(login), remote.WithUserAgent(userAgent))
	if hasStatus(err, http.StatusNotFound) {
		return ErrNotFound
	}
	return err
}
