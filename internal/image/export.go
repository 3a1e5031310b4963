package image

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/image/rootfs"
	"github.com/vmpool/vmpool/snapshot"
)

const (
	// diskFile is the one file in a disk's manifest.
	diskFile = "disk"
	// pinPrefix and a disk's digest name the pin that keeps its compressed form while it is cached.
	pinPrefix = "image-"
)

var errNoSnapshots = errors.New("the image store was opened without a snapshot store")

// Export puts a cached disk into the snapshot store, and holds it in the lease. The same disk gives
// the same manifest on every host. Only the first call for a disk reads it.
func (s *Store) Export(ctx context.Context, lease *snapshot.Lease, diskPath string) (*snapshotv1.Dependency, error) {
	disk := strings.Replace(strings.TrimSuffix(filepath.Base(diskPath), "."+rootfs.Filesystem), "-", ":", 1)
	if !s.hasDisk(disk) {
		return nil, fmt.Errorf("%s is not a disk of the image cache", diskPath)
	}
	return s.export(ctx, lease, disk)
}

// Offer exports the disk that a dependency names, if it is cached, so that it need not be fetched.
func (s *Store) Offer(ctx context.Context, lease *snapshot.Lease, dependency *snapshotv1.Dependency) error {
	if dependency.GetKind() != snapshotv1.Kind_KIND_IMAGE || !s.hasDisk(dependency.GetId()) {
		return nil
	}
	_, err := s.export(ctx, lease, dependency.GetId())
	return err
}

func (s *Store) hasDisk(disk string) bool {
	_, found := s.index.Load().Disks[disk]
	return found
}

func (s *Store) export(ctx context.Context, lease *snapshot.Lease, disk string) (*snapshotv1.Dependency, error) {
	if s.config.Snapshots == nil {
		return nil, errNoSnapshots
	}
	defer s.await(disk)()
	manifest, _, err := s.exports.do(ctx, disk, func(ctx context.Context) (snapshot.Digest, error) { return s.compress(ctx, disk) })
	if err == nil {
		err = lease.Hold(manifest)
	}
	if err != nil {
		return nil, fmt.Errorf("store the image disk %s: %w", disk, err)
	}
	return &snapshotv1.Dependency{Kind: snapshotv1.Kind_KIND_IMAGE, Id: disk, Manifest: manifest.String()}, nil
}

// compress returns a disk's pinned manifest, having made it if it was not whole.
func (s *Store) compress(ctx context.Context, disk string) (manifest snapshot.Digest, err error) {
	snapshots := s.config.Snapshots
	for _, pin := range snapshots.Pins() {
		if pin.Name == pinPrefix+disk && pin.Err == nil && snapshots.Check(pin.Manifest) == nil {
			return pin.Manifest, nil
		}
	}
	// No host would import a disk that has decayed, so nothing may come to depend on it.
	if err := verifyDisk(s.diskPath(disk), disk); err != nil {
		return manifest, err
	}
	lease := snapshots.Begin()
	defer lease.Close()
	file, err := lease.PutPath(ctx, diskFile, s.diskPath(disk))
	if err != nil {
		return manifest, err
	}
	if manifest, err = lease.Commit(&snapshotv1.Manifest{Kind: snapshotv1.Kind_KIND_IMAGE, Files: []*snapshotv1.File{file}}); err != nil {
		return manifest, err
	}
	return manifest, snapshots.Pin(pinPrefix+disk, manifest, nil)
}

func verifyDisk(path, want string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	got, _, err := v1.SHA256(file)
	if err == nil && got.String() != want {
		return fmt.Errorf("its content has the digest %s", got)
	}
	return err
}

// Import returns the path of the disk that a dependency names, and pins it for owner until Release.
// Unless the disk is cached, the caller must hold its manifest in the snapshot store. The disk gets
// no name, so no other pod gains access to it.
func (s *Store) Import(ctx context.Context, owner string, dependency *snapshotv1.Dependency) (diskPath string, err error) {
	disk := dependency.GetId()
	defer s.await(disk)()
	for attempt := 1; ; attempt++ {
		if err = s.importDisk(ctx, dependency); err == nil {
			s.changing.Lock()
			err = s.pinDisk(owner, disk)
			s.changing.Unlock()
		}
		if err == nil {
			return s.diskPath(disk), nil
		}
		if !errors.Is(err, errGone) || attempt == 2 {
			return "", fmt.Errorf("import the image disk %.80s: %w", disk, err)
		}
	}
}

func (s *Store) importDisk(ctx context.Context, dependency *snapshotv1.Dependency) error {
	// The ID becomes a file's name.
	_, badID := snapshot.ParseDigest(dependency.GetId())
	manifest, badManifest := snapshot.ParseDigest(dependency.GetManifest())
	switch err := errors.Join(badID, badManifest); {
	case err != nil:
		return err
	case s.hasDisk(dependency.GetId()):
		return nil
	case s.config.Snapshots == nil:
		return errNoSnapshots
	}
	_, _, err := s.imports.do(ctx, dependency.GetId()+" "+manifest.String(), func(ctx context.Context) (struct{}, error) {
		err := s.extract(ctx, dependency.GetId(), manifest)
		if errors.Is(err, syscall.ENOSPC) {
			if freed, _ := s.collect(everythingUnused); freed > 0 {
				err = s.extract(ctx, dependency.GetId(), manifest)
			}
		}
		return struct{}{}, err
	})
	return err
}

func (s *Store) extract(ctx context.Context, disk string, manifest snapshot.Digest) error {
	dir, err := os.MkdirTemp(s.path(scratchDir), "import")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	path := filepath.Join(dir, diskFile)
	if err := s.config.Snapshots.ExtractPath(ctx, manifest, diskFile, path); err != nil {
		return err
	}
	if err := verifyDisk(path, disk); err != nil {
		return err
	}
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err := errors.Join(err, file.Chmod(0o444), file.Sync()); err != nil {
		return err
	}
	if err := s.add(path, disk, info.Size(), func(*index) {}); err != nil {
		return err
	}
	s.requestCollection()
	return s.config.Snapshots.Pin(pinPrefix+disk, manifest, nil)
}

// pinDisk returns errGone if the disk is not there. The caller holds s.changing.
func (s *Store) pinDisk(owner, disk string) error {
	current := s.index.Load()
	record, found := current.Disks[disk]
	if !found {
		return errGone
	}
	intact, err := s.intact(disk, record)
	if err != nil {
		return err
	}
	if !intact {
		edited := current.clone()
		edited.forget(disk)
		return errors.Join(errGone, s.commit(edited))
	}
	if slices.Contains(current.Pins[owner], disk) {
		return nil
	}
	edited := current.clone()
	edited.Pins[owner] = slices.Concat(edited.Pins[owner], []string{disk})
	edited.touch(disk, s.now())
	return s.commit(edited)
}

// unpinRemoved lets the snapshot store drop the compressed form of disks that have left the cache.
// A pin that can't be followed goes too, since it stops all collection there and can be made again.
func (s *Store) unpinRemoved() (err error) {
	snapshots := s.config.Snapshots
	if snapshots == nil {
		return nil
	}
	for _, pin := range snapshots.Pins() {
		disk, ours := strings.CutPrefix(pin.Name, pinPrefix)
		if !ours {
			continue
		}
		if _, unreadable := snapshots.ManifestBytes(pin.Manifest); unreadable != nil || !s.hasDisk(disk) {
			err = errors.Join(err, snapshots.Unpin(pin.Name))
		}
	}
	return err
}
