package release

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/vmpool/vmpool/internal/debs"
)

// Image is one of the chart's images.
type Image struct {
	// Name is the last part of its repository: "pool", "hostd" or "gateway".
	Name string
	v1.Image
}

// Images builds the images of the controller, hostd and the gateway. None has a shell or a base image.
func (in Inputs) Images(ctx context.Context) ([]Image, error) {
	roots, err := publicRoots(ctx)
	if err != nil {
		return nil, err
	}
	return in.images(roots)
}

func (in Inputs) images(roots []byte) ([]Image, error) {
	vms, err := in.bundleTree()
	if err != nil {
		return nil, err
	}
	base := tree{
		"etc/ssl/certs/ca-certificates.crt": {text: roots, mode: modeData},
		"etc/passwd":                        {text: []byte("root:x:0:0::/:/sbin/nologin\nvmpool:x:65532:65532::/:/sbin/nologin\n"), mode: modeData},
		"etc/group":                         {text: []byte("root:x:0:\nvmpool:x:65532:\n"), mode: modeData},
		"usr/share/doc/vmpool/copyright":    {source: in.Licence, mode: modeData},
	}
	pool, err := in.image("pool", in.Pool, "65532:65532", base)
	if err != nil {
		return nil, err
	}
	// The bundle has its own layer, so that nodes fetch it again only when it changes.
	hostd, err := in.image("hostd", in.Hostd, "0:0", base, vms.under("usr"))
	if err != nil {
		return nil, err
	}
	// A gateway is hostd without QEMU.
	gateway, err := in.image("hostd", in.Hostd, "0:0", base)
	if err != nil {
		return nil, err
	}
	gateway.Name = "gateway"
	return []Image{pool, hostd, gateway}, nil
}

func (in Inputs) image(name, program, user string, below ...tree) (Image, error) {
	arch, err := architecture(program)
	if err != nil {
		return Image{}, err
	}
	image, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{
		OS:           "linux",
		Architecture: arch,
		Created:      v1.Time{Time: builtAt},
		RootFS:       v1.RootFS{Type: "layers"},
		Config: v1.Config{
			Entrypoint: []string{"/usr/bin/" + name},
			Env:        []string{"PATH=/usr/bin"},
			User:       user,
			Labels: map[string]string{
				"org.opencontainers.image.title":   "vmpool " + name,
				"org.opencontainers.image.version": in.Version,
				"org.opencontainers.image.source":  "https://github.com/vmpool/vmpool",
			},
		},
	})
	if err != nil {
		return Image{}, err
	}
	image = mutate.ConfigMediaType(mutate.MediaType(image, types.OCIManifestSchema1), types.OCIConfigJSON)
	for _, files := range append(below, tree{"usr/bin/" + name: {source: program, mode: modeProgram}}) {
		var compressed bytes.Buffer
		if err := files.writeTarGz(&compressed); err != nil {
			return Image{}, err
		}
		open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(compressed.Bytes())), nil }
		layer, err := tarball.LayerFromOpener(open, tarball.WithMediaType(types.OCILayer))
		if err != nil {
			return Image{}, err
		}
		if image, err = mutate.AppendLayers(image, layer); err != nil {
			return Image{}, err
		}
	}
	return Image{Name: name, Image: image}, nil
}

// publicRoots come from the distribution's package and not from this machine's trust store,
// whose private CAs must not be shipped.
func publicRoots(ctx context.Context) ([]byte, error) {
	root, err := debs.Unpack(ctx, "ca-certificates")
	if err != nil {
		return nil, fmt.Errorf("fetch the public CAs: %w", err)
	}
	dir := filepath.Join(root, "usr/share/ca-certificates/mozilla")
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	var roots []byte
	for _, entry := range entries {
		certificate, err := os.ReadFile(filepath.Join(dir, entry.Name()))
		if err != nil {
			return nil, err
		}
		roots = append(append(roots, bytes.TrimSpace(certificate)...), '\n')
	}
	if len(roots) == 0 {
		return nil, errors.New("the package ca-certificates holds no certificates")
	}
	return roots, nil
}
