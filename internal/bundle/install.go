package bundle

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sync/errgroup"

	"github.com/vmpool/vmpool/internal/atomicfile"
)

// Install returns the bundle's copy at <store>/<digest>, making it first unless a whole one is
// there. The copy shares no inode with the original, so an upgrade in place cannot reach a VM.
func (b *Bundle) Install(store string) (*Bundle, error) {
	installed := *b
	installed.Dir = filepath.Join(store, b.Digest)
	if installed.Whole() {
		return &installed, nil
	}
	if err := b.CopyTo(installed.Dir); err != nil {
		return nil, fmt.Errorf("install the VM bundle from %s: %w", b.Dir, err)
	}
	return &installed, nil
}

// Opener opens one of a bundle's files, or its manifest.
type Opener func(name string) (io.ReadCloser, error)

// maxManifestBytes is a hundred times what a manifest takes.
const maxManifestBytes = 1 << 20

// InstallFrom is Install for the bundle of this digest, whose files are somewhere else than in a
// directory. It opens none if a whole copy is there.
func InstallFrom(store, digest string, open Opener) (*Bundle, error) {
	if decoded, err := hex.DecodeString(digest); err != nil || len(decoded) != sha256.Size {
		return nil, fmt.Errorf("%.80q is not the digest of a bundle", digest)
	}
	dir := filepath.Join(store, digest)
	if b, err := Open(dir); err == nil && b.Digest == digest && b.Whole() {
		return b, nil
	}
	manifest, err := open(ManifestFile)
	if err != nil {
		return nil, err
	}
	defer manifest.Close()
	encoded, err := io.ReadAll(io.LimitReader(manifest, maxManifestBytes))
	if err != nil {
		return nil, err
	}
	b, err := parse(dir, encoded)
	if err != nil {
		return nil, err
	}
	if b.Digest != digest {
		return nil, fmt.Errorf("the bundle's manifest has the digest %s, not %s", b.Digest, digest)
	}
	return b, b.copyTo(dir, open)
}

// Whole reports whether the manifest is in place and every file is there in its full size.
func (b *Bundle) Whole() bool {
	if stored, err := Open(b.Dir); err != nil || stored.Digest != b.Digest {
		return false
	}
	for _, file := range b.Files {
		if info, err := os.Stat(b.Path(file.Path)); err != nil || info.Size() != file.Size {
			return false
		}
	}
	return true
}

// Verify reads every file, and reports whether this still is the bundle of that digest.
func (b *Bundle) Verify(digest string) error {
	if b.Digest != digest {
		return fmt.Errorf("%s has the digest %s, not %s", b.Path(ManifestFile), b.Digest, digest)
	}
	for _, file := range b.Files {
		found, err := Describe(b.Dir, file.Path)
		if err != nil {
			return err
		}
		if found.SHA256 != file.SHA256 {
			return fmt.Errorf("%s does not match its digest in the manifest", b.Path(file.Path))
		}
	}
	return nil
}

// CopyTo replaces dir with a durable, read-only copy, and checks each file against its digest.
func (b *Bundle) CopyTo(dir string) error {
	return b.copyTo(dir, func(name string) (io.ReadCloser, error) { return os.Open(b.Path(name)) })
}

func (b *Bundle) copyTo(dir string, open Opener) error {
	if err := os.MkdirAll(filepath.Dir(dir), 0o755); err != nil {
		return err
	}
	partial, err := os.MkdirTemp(filepath.Dir(dir), filepath.Base(dir)+".partial")
	if err != nil {
		return err
	}
	defer os.RemoveAll(partial)

	var group errgroup.Group
	group.SetLimit(8)
	for _, file := range b.Files {
		group.Go(func() error { return b.copyFile(file, open, filepath.Join(partial, file.Path)) })
	}
	if err := errors.Join(group.Wait(), atomicfile.Write(filepath.Join(partial, ManifestFile), b.encoded, 0o444)); err != nil {
		return err
	}
	err = filepath.WalkDir(partial, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() {
			return err
		}
		// Whatever the umask, QEMU's user must be able to enter.
		return errors.Join(os.Chmod(path, 0o755), atomicfile.Sync(path))
	})
	if err != nil {
		return err
	}
	if err := os.RemoveAll(dir); err != nil {
		return err
	}
	return atomicfile.Rename(partial, dir)
}

func (b *Bundle) copyFile(file File, open Opener, to string) error {
	source, err := open(file.Path)
	if err != nil {
		return err
	}
	defer source.Close()
	if err := os.MkdirAll(filepath.Dir(to), 0o755); err != nil {
		return err
	}
	target, err := os.Create(to)
	if err != nil {
		return err
	}
	defer target.Close()
	hash := sha256.New()
	if _, err := io.Copy(io.MultiWriter(target, hash), io.LimitReader(source, file.Size+1)); err != nil {
		return err
	}
	if hex.EncodeToString(hash.Sum(nil)) != file.SHA256 {
		return fmt.Errorf("%s does not match its digest in the manifest", b.Path(file.Path))
	}
	mode := fs.FileMode(0o444)
	if file.Executable {
		mode = 0o555
	}
	return errors.Join(target.Chmod(mode), target.Sync())
}
