package release

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote"
)

// Registry is where images go. Credentials come from Docker's or Podman's configuration.
type Registry struct {
	// Prefix is the registry and path, such as registry.example.com/vmpool.
	Prefix string
	Tag    string
	// CAFile holds more CAs to trust.
	CAFile string
	// Insecure allows plain HTTP.
	Insecure bool
}

// Reference returns the name that an image gets in the registry.
func (r Registry) Reference(image string) (name.Tag, error) {
	if r.Prefix == "" || strings.Contains(r.Prefix, "://") {
		return name.Tag{}, errors.New("name a registry, without a scheme, such as registry.example.com/vmpool")
	}
	// Strictness keeps a prefix without a host from meaning Docker Hub.
	options := []name.Option{name.StrictValidation}
	if r.Insecure {
		options = append(options, name.Insecure)
	}
	tag, err := name.NewTag(strings.TrimSuffix(r.Prefix, "/")+"/"+image+":"+r.Tag, options...)
	if err != nil {
		return name.Tag{}, fmt.Errorf("registry %q and tag %q do not make a name like registry.example.com/vmpool/%s:1.2.3: %w", r.Prefix, r.Tag, image, err)
	}
	return tag, nil
}

// Push uploads an image and returns its reference with its digest.
func (r Registry) Push(ctx context.Context, image Image) (string, error) {
	tag, err := r.Reference(image.Name)
	if err != nil {
		return "", err
	}
	transport, err := r.transport()
	if err != nil {
		return "", err
	}
	err = remote.Write(tag, image.Image, remote.WithContext(ctx), remote.WithTransport(transport), remote.WithAuthFromKeychain(authn.DefaultKeychain))
	if err != nil {
		return "", fmt.Errorf("push %s: %w", tag, err)
	}
	digest, err := image.Digest()
	return tag.String() + "@" + digest.String(), err
}

func (r Registry) transport() (http.RoundTripper, error) {
	if r.CAFile == "" {
		return remote.DefaultTransport, nil
	}
	extra, err := os.ReadFile(r.CAFile)
	if err != nil {
		return nil, err
	}
	roots, err := x509.SystemCertPool()
	if err != nil {
		return nil, err
	}
	if !roots.AppendCertsFromPEM(extra) {
		return nil, fmt.Errorf("%s holds no certificate in PEM", r.CAFile)
	}
	return &http.Transport{Proxy: http.ProxyFromEnvironment, TLSClientConfig: &tls.Config{RootCAs: roots}}, nil
}
