// Package registry keeps snapshots in an OCI registry, as artifacts that are encrypted and
// authenticated. docs/snapshot-transfer.md gives their format.
package registry

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
	"github.com/google/go-containerregistry/pkg/v1/types"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
)

var (
	// ErrNotFound means that the registry has nothing under the artifact's reference.
	ErrNotFound = errors.New("the registry has no such artifact")
	// ErrWrongKey means that the artifact was sealed with another key.
	ErrWrongKey = errors.New("the artifact was encrypted with another snapshot key, or for another namespace")
	// ErrDamaged means that the registry served something other than what was pushed.
	ErrDamaged = errors.New("the artifact is damaged or was tampered with")
	// ErrDeleteDisabled means that the registry deletes nothing.
	ErrDeleteDisabled = errors.New("the registry does not allow deletion")
)

const userAgent = "vmpool"

// CheckArtifact says what is wrong with an artifact's reference or CA certificates. It does no I/O
// with the registry.
func CheckArtifact(artifact *snapshotv1.Artifact) error {
	_, err := openRepository(artifact, stallTimeout)
	return err
}

// A repository is the way to one artifact.
type repository struct {
	reference name.Reference
	transport *guardedTransport
	logins    []authn.Authenticator
}

func openRepository(artifact *snapshotv1.Artifact, stall time.Duration) (*repository, error) {
	// Strict, so that a slip never sends a snapshot to Docker Hub or to the tag "latest".
	options := []name.Option{name.StrictValidation}
	if artifact.GetPlainHttp() {
		options = append(options, name.Insecure)
	}
	reference, err := name.ParseReference(artifact.GetReference(), options...)
	if err != nil {
		return nil, fmt.Errorf("artifact %q is not REGISTRY/REPOSITORY with a tag or a digest", artifact.GetReference())
	}
	r := &repository{reference: reference}
	if r.transport, err = newTransport(artifact, reference.Context().RegistryStr(), stall); err != nil {
		return nil, err
	}
	for _, credential := range artifact.GetCredentials() {
		r.logins = append(r.logins, authn.FromConfig(authn.AuthConfig{
			Username: credential.GetUsername(), Password: credential.GetPassword(),
			IdentityToken: credential.GetIdentityToken(), RegistryToken: credential.GetRegistryToken(),
		}))
	}
	if len(r.logins) == 0 {
		r.logins = append(r.logins, authn.Anonymous)
	}
	return r, nil
}

func (r *repository) close() { r.transport.CloseIdleConnections() }

// withLogins calls try with each credential in turn, until one is not refused.
func (r *repository) withLogins(try func(authn.Authenticator) error) (err error) {
	for _, login := range r.logins {
		if err = try(login); !hasStatus(err, http.StatusUnauthorized, http.StatusForbidden) {
			return err
		}
	}
	if r.logins[0] == authn.Anonymous {
		return fmt.Errorf("the registry needs credentials, and none are set: %w", err)
	}
	return fmt.Errorf("the registry refused the credentials: %w", err)
}

func hasStatus(err error, statuses ...int) bool {
	answer, ok := errors.AsType[*transport.Error](err)
	return ok && slices.Contains(statuses, answer.StatusCode)
}

// A downloader makes its own requests, since the library can neither ask for a range of a blob nor
// bound a manifest tightly.
type downloader struct {
	repository name.Repository
	client     *http.Client
}

func (r *repository) login(ctx context.Context, login authn.Authenticator) (*downloader, error) {
	repository := r.reference.Context()
	inner := transport.NewUserAgent(transport.NewRetry(r.transport, transport.WithRetryStatusCodes(
		http.StatusTooManyRequests, http.StatusInternalServerError, http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout,
	)), userAgent)
	authorised, err := transport.NewWithContext(ctx, repository.Registry, login, inner, []string{repository.Scope(transport.PullScope)})
	if err != nil {
		return nil, err
	}
	return &downloader{repository: repository, client: &http.Client{Transport: authorised}}, nil
}

func (d *downloader) get(ctx context.Context, path string, header http.Header) (*http.Response, error) {
	address := fmt.Sprintf("%s://%s/v2/%s/%s", d.repository.Scheme(), d.repository.RegistryStr(), d.repository.RepositoryStr(), path)
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return nil, err
	}
	request.Header = header
	response, err := d.client.Do(request)
	if err != nil {
		return nil, err
	}
	if err := transport.CheckError(response, http.StatusOK, http.StatusPartialContent); err != nil {
		_ = response.Body.Close()
		return nil, err
	}
	return response, nil
}

// whole downloads something small.
func (d *downloader) whole(ctx context.Context, path string, header http.Header, limit int64) ([]byte, error) {
	response, err := d.get(ctx, path, header)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	content, err := io.ReadAll(io.LimitReader(response.Body, limit+1))
	if err == nil && int64(len(content)) > limit {
		return nil, fmt.Errorf("%w: %s has more than %d bytes", ErrDamaged, path, limit)
	}
	return content, err
}

// manifest returns an OCI manifest and its digest.
func (d *downloader) manifest(ctx context.Context, reference name.Reference) ([]byte, name.Digest, error) {
	// Images are accepted too, so that a reference to one is reported as that, and not as absent.
	accept := http.Header{"Accept": {
		string(types.OCIManifestSchema1), string(types.OCIImageIndex), string(types.DockerManifestSchema2), string(types.DockerManifestList),
	}}
	content, err := d.whole(ctx, "manifests/"+reference.Identifier(), accept, maxOCIManifestBytes)
	if hasStatus(err, http.StatusNotFound) {
		err = ErrNotFound
	}
	if err != nil {
		return nil, name.Digest{}, err
	}
	digest := d.repository.Digest(hashOf(content).String())
	if pinned, ok := reference.(name.Digest); ok && pinned.DigestStr() != digest.DigestStr() {
		return nil, name.Digest{}, fmt.Errorf("%w: its manifest does not match its digest", ErrDamaged)
	}
	return content, digest, nil
}

func (d *downloader) blob(ctx context.Context, hash v1.Hash, limit int64) ([]byte, error) {
	content, err := d.whole(ctx, "blobs/"+hash.String(), http.Header{}, limit)
	if err == nil && hashOf(content) != hash {
		return nil, fmt.Errorf("%w: blob %s does not match its digest", ErrDamaged, hash)
	}
	return content, explainMissingBlob(err, hash)
}

// blobFrom returns a blob's content from offset on. Only length bytes of it may be read.
func (d *downloader) blobFrom(ctx context.Context, hash v1.Hash, offset, length int64) (io.ReadCloser, error) {
	response, err := d.get(ctx, "blobs/"+hash.String(), http.Header{"Range": {fmt.Sprintf("bytes=%d-%d", offset, offset+length-1)}})
	if err != nil {
		return nil, explainMissingBlob(err, hash)
	}
	// A registry is free to ignore the range.
	if response.StatusCode == http.StatusOK {
		if _, err := io.CopyN(io.Discard, response.Body, offset); err != nil {
			_ = response.Body.Close()
			return nil, fmt.Errorf("read blob %s: %w", hash, err)
		}
	}
	return response.Body, nil
}

func explainMissingBlob(err error, hash v1.Hash) error {
	if hasStatus(err, http.StatusNotFound, http.StatusRequestedRangeNotSatisfiable) {
		return fmt.Errorf("%w: blob %s is missing or cut short", ErrDamaged, hash)
	}
	return err
}

func hashOf(content []byte) v1.Hash {
	sum := sha256.Sum256(content)
	return toHash(sum[:])
}

func toHash(sum []byte) v1.Hash { return v1.Hash{Algorithm: "sha256", Hex: hex.EncodeToString(sum)} }
