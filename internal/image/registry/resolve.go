package registry

import (
	"context"
	"errors"
	"fmt"
	"iter"

	"github.com/distribution/reference"
	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// Source is an endpoint that has answered for an image, and so has granted access to it.
type Source struct {
	// Digest is that of the manifest or index that the reference names.
	Digest string
	// Credential is the one that was accepted, or nil if none was sent.
	Credential *podv1.RegistryCredential

	repository   name.Repository
	puller       *remote.Puller
	descriptor   *remote.Descriptor
	architecture string
}

// Sources asks the mirrors and then the registry for an image, and yields each one's answer.
// The registry gets each credential in turn. Mirrors get none, since they were not issued for them.
func (c *Client) Sources(ctx context.Context, image reference.Named, credentials []*podv1.RegistryCredential) iter.Seq2[*Source, error] {
	return func(yield func(*Source, error) bool) {
		endpoints, err := c.endpoints(image)
		if err != nil {
			yield(nil, err)
			return
		}
		for _, endpoint := range endpoints {
			offered := credentials
			if endpoint.mirror || len(offered) == 0 {
				offered = []*podv1.RegistryCredential{nil}
			}
			for _, credential := range offered {
				source, err := c.resolve(ctx, endpoint, image, credential)
				if err != nil && endpoint.mirror {
					err = fmt.Errorf("mirror %s: %w", endpoint.repository.RegistryStr(), err)
				}
				if !yield(source, err) || ctx.Err() != nil {
					return
				}
				if errors.Is(err, ErrStalled) {
					break
				}
			}
		}
	}
}

func (c *Client) resolve(ctx context.Context, endpoint endpoint, image reference.Named, credential *podv1.RegistryCredential) (*Source, error) {
	var target name.Reference
	switch image := image.(type) {
	case reference.Digested:
		target = endpoint.repository.Digest(image.Digest().String())
	case reference.Tagged:
		target = endpoint.repository.Tag(image.Tag())
	default:
		return nil, fmt.Errorf("%s has neither tag nor digest", image)
	}
	auth := authn.Anonymous
	if credential != nil {
		auth = authn.FromConfig(authn.AuthConfig{
			Username:      credential.GetUsername(),
			Password:      credential.GetPassword(),
			IdentityToken: credential.GetIdentityToken(),
			RegistryToken: credential.GetRegistryToken(),
		})
	}
	puller, err := remote.NewPuller(remote.WithTransport(endpoint.transport), remote.WithAuth(auth), remote.WithUserAgent("vmpool"))
	if err != nil {
		return nil, err
	}
	descriptor, err := puller.Get(ctx, target)
	if err != nil {
		return nil, err
	}
	return &Source{
		Digest:       descriptor.Digest.String(),
		Credential:   credential,
		repository:   endpoint.repository,
		puller:       puller,
		descriptor:   descriptor,
		architecture: c.config.Architecture,
	}, nil
}
