package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/host/worker"
	"github.com/vmpool/vmpool/snapshot"
)

// images has every image already.
type images struct{}

func (images) Pull(_ context.Context, _ string, image *podv1.Image, _ []*snapshotv1.Source, _ func()) (worker.Pulled, error) {
	id := fmt.Sprintf("%s@sha256:%x", image.Reference, sha256.Sum256([]byte(image.Reference)))
	return worker.Pulled{Name: image.Reference, ID: id, DiskPath: "/" + id, Config: &guestv1.ImageConfig{}}, nil
}

func (images) Export(context.Context, *snapshot.Lease, string) (*snapshotv1.Dependency, error) {
	return nil, errors.ErrUnsupported
}

func (images) Import(context.Context, string, *snapshotv1.Dependency) (string, error) {
	return "", errors.ErrUnsupported
}

func (images) Release(string) error { return nil }
