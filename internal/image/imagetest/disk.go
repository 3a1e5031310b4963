// Package imagetest makes layers, images, registries and disks for tests.
package imagetest

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/vmpool/vmpool/internal/image/rootfs"
)

// Filesystem is the type of the disks that Disk makes.
const Filesystem = rootfs.Filesystem

// Disk returns the path of an image disk that holds the files of dir, owned by root.
// It is removed when the test ends.
func Disk(t testing.TB, dir string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "image.ext4")
	require.NoError(t, WriteDisk(dir, path))
	return path
}

// WriteDisk is Disk for a fixture that outlives one test.
func WriteDisk(dir, path string) error {
	layer, err := DirectoryLayer(dir)
	if err != nil {
		return err
	}
	tree, err := rootfs.New(filepath.Dir(path), rootfs.Limits{Bytes: int64(len(layer)), Entries: len(layer)})
	if err != nil {
		return err
	}
	defer tree.Close()
	if err := tree.Apply(context.Background(), bytes.NewReader(layer)); err != nil {
		return err
	}
	disk, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o644)
	if err != nil {
		return err
	}
	return errors.Join(tree.WriteDisk(context.Background(), disk), disk.Close())
}

// DirectoryLayer returns a tar archive of the files below dir, owned by root.
func DirectoryLayer(dir string) ([]byte, error) {
	var layer bytes.Buffer
	archive := tar.NewWriter(&layer)
	files := os.DirFS(dir)
	err := fs.WalkDir(files, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || name == "." {
			return err
		}
		info, err := entry.Info()
		if err != nil {
			return err
		}
		var target string
		var content []byte
		if entry.Type() == fs.ModeSymlink {
			target, err = fs.ReadLink(files, name)
		} else if entry.Type().IsRegular() {
			content, err = fs.ReadFile(files, name)
		}
		if err != nil {
			return err
		}
		header, err := tar.FileInfoHeader(info, target)
		if err != nil {
			return err
		}
		header.Name, header.Uid, header.Gid, header.Uname, header.Gname = name, 0, 0, "", ""
		if err := archive.WriteHeader(header); err != nil {
			return err
		}
		_, err = archive.Write(content)
		return err
	})
	if err = errors.Join(err, archive.Close()); err != nil {
		return nil, err
	}
	return layer.Bytes(), nil
}
