//go:build e2e

package e2e

import (
	"context"
	"crypto/sha256"
	"debug/elf"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/stretchr/testify/require"

	"github.com/vmpool/vmpool/internal/debs"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/internal/devcluster/images"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

// debianImage is busybox with some files of Debian's packages, and the libraries that they need.
type debianImage struct {
	Name string
	// Packages and Files that don't exist are taken to be for other releases.
	Packages []string
	// Files are glob patterns.
	Files []string
	// Extra stands in for what the packages' install scripts would make.
	Extra []images.File
}

// push builds the image, unless it is cached, and returns its reference.
func (d debianImage) push(e *harness.Env) string {
	ctx := e.T.Context()
	packages, err := withLibraryPackages(ctx, d.Packages)
	require.NoError(e.T, err)
	root, err := debs.Unpack(ctx, packages...)
	require.NoError(e.T, err)
	key := sha256.Sum256(fmt.Append(nil, root, d))
	cached, err := debs.Cached(ctx, fmt.Sprintf("e2e-layers/%s-%.8x", d.Name, key), func(dir string) error {
		return d.writeLayer(root, filepath.Join(dir, "layer.tar.gz"))
	})
	require.NoError(e.T, err)

	layer, err := tarball.LayerFromFile(filepath.Join(cached, "layer.tar.gz"))
	require.NoError(e.T, err)
	busybox, err := images.Busybox(ctx)
	require.NoError(e.T, err)
	image, err := mutate.AppendLayers(busybox, layer)
	require.NoError(e.T, err)
	reference := devcluster.Registry + "/debian/" + d.Name + ":1"
	require.NoError(e.T, e.Push(ctx, reference, image))
	return reference
}

// withLibraryPackages returns those of the packages that this release has, and the libraries that
// they depend on. The C library is left to this machine, whose loader goes with it.
func withLibraryPackages(ctx context.Context, wanted []string) (packages []string, err error) {
	// One call for the whole graph, since each takes apt seconds.
	list := exec.CommandContext(ctx, "apt-cache", append([]string{"depends", "--recurse", "--important"}, wanted...)...)
	list.Env = append(os.Environ(), "LC_ALL=C")
	listing, err := list.Output()
	if err != nil {
		return nil, fmt.Errorf("apt-cache depends %s: %w", wanted, err)
	}
	dependencies, current := map[string][]string{}, ""
	for line := range strings.Lines(string(listing)) {
		if !strings.HasPrefix(line, " ") {
			current = strings.TrimSpace(line)
			dependencies[current] = nil
		} else if _, name, found := strings.Cut(line, "Depends: "); found {
			dependencies[current] = append(dependencies[current], strings.TrimSpace(name))
		}
	}
	for wanted = slices.Clone(wanted); len(wanted) > 0; wanted = wanted[1:] {
		needs, exists := dependencies[wanted[0]]
		if !exists || slices.Contains(packages, wanted[0]) {
			continue
		}
		packages = append(packages, wanted[0])
		for _, name := range needs {
			if strings.HasPrefix(name, "lib") && name != "libc6" {
				wanted = append(wanted, name)
			}
		}
	}
	return packages, nil
}

func (d debianImage) writeLayer(root, path string) error {
	sources := map[string]string{}
	for _, pattern := range d.Files {
		matches, err := filepath.Glob(filepath.Join(root, pattern))
		if err != nil {
			return err
		}
		for _, match := range matches {
			sources[strings.TrimPrefix(match, root)] = match
			program, err := elf.Open(match)
			if err != nil {
				continue
			}
			_ = program.Close()
			libraries, err := debs.Libraries(match, root)
			if err != nil {
				return err
			}
			for _, library := range libraries {
				sources[library.Path] = library.Source
			}
		}
	}
	files := slices.Clone(d.Extra)
	for _, name := range slices.Sorted(maps.Keys(sources)) {
		content, err := os.ReadFile(sources[name])
		if err != nil {
			return err
		}
		files = append(files, images.File{Path: name, Content: content})
	}
	image, err := images.Extend(empty.Image, nil, files...)
	if err != nil {
		return err
	}
	layers, err := image.Layers()
	if err != nil {
		return err
	}
	compressed, err := layers[0].Compressed()
	if err != nil {
		return err
	}
	content, err := io.ReadAll(compressed)
	if err != nil {
		return err
	}
	return os.WriteFile(path, content, 0o644)
}
