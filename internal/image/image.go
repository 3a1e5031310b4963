// Package image keeps a host's container images, each as one read-only disk.
package image

import (
	_ "crypto/sha256" // for digests in references
	"errors"
	"fmt"

	"github.com/distribution/reference"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
)

var (
	// ErrInvalidName marks a reference that can't be parsed.
	ErrInvalidName = errors.New("couldn't parse image name")
	// ErrNeverPull marks an image that its pull policy forbids fetching.
	ErrNeverPull = errors.New("is not present with pull policy of Never")
)

// Image is a cached image.
type Image struct {
	// Name is the normalised reference, and ID the repository with the image's digest.
	Name, ID string
	// DiskPath is an immutable file system of type Filesystem, with the image's files in "rootfs".
	DiskPath, Filesystem string
	// DiskDigest is the SHA-256 of the disk, which is the same on every host.
	DiskDigest string
	Config     *guestv1.ImageConfig
	// Size is that of the disk.
	Size int64
	// Downloaded says that the call had to wait for layers.
	Downloaded bool
}

// Normalise spells a reference in full: "nginx" is "docker.io/library/nginx:latest".
// A digest replaces the tag.
func Normalise(name string) (string, error) {
	parsed, err := parse(name)
	if err != nil {
		return "", err
	}
	return parsed.String(), nil
}

func parse(name string) (reference.Named, error) {
	parsed, err := reference.ParseDockerRef(name)
	if err != nil {
		return nil, fmt.Errorf("%w %q: %w", ErrInvalidName, name, err)
	}
	return parsed, nil
}
