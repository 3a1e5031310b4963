package container

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	securejoin "github.com/cyphar/filepath-securejoin"
	"golang.org/x/sys/unix"
)

// copyFromImage makes dir a copy of what the image has at one of its VOLUME paths.
func copyFromImage(imageRoot, path, dir string) error {
	source, err := securejoin.SecureJoin(imageRoot, path)
	if err != nil {
		return err
	}
	if _, err := os.Lstat(source); errors.Is(err, fs.ErrNotExist) {
		return os.Mkdir(dir, 0o755)
	}
	return copyEntry(source, dir, map[uint64]string{})
}

// copyEntry keeps owners, modes, times, extended attributes and, through copies, hard links.
func copyEntry(source, target string, copies map[uint64]string) error {
	var stat unix.Stat_t
	if err := unix.Lstat(source, &stat); err != nil {
		return err
	}
	kind := stat.Mode & unix.S_IFMT
	if kind != unix.S_IFDIR && stat.Nlink > 1 {
		if first, ok := copies[stat.Ino]; ok {
			return os.Link(first, target)
		}
		copies[stat.Ino] = target
	}
	var err error
	switch kind {
	case unix.S_IFDIR:
		err = copyDirectory(source, target, copies)
	case unix.S_IFREG:
		err = copyContent(source, target)
	case unix.S_IFLNK:
		var destination string
		if destination, err = os.Readlink(source); err == nil {
			err = os.Symlink(destination, target)
		}
	default:
		err = unix.Mknod(target, stat.Mode, int(stat.Rdev))
	}
	if err != nil {
		return err
	}
	if err := copyOwnerAndMode(&stat, target); err != nil {
		return err
	}
	return errors.Join(copyAttributes(source, target),
		unix.UtimesNanoAt(unix.AT_FDCWD, target, []unix.Timespec{stat.Atim, stat.Mtim}, unix.AT_SYMLINK_NOFOLLOW))
}

func copyOwnerAndMode(stat *unix.Stat_t, target string) error {
	if err := os.Lchown(target, int(stat.Uid), int(stat.Gid)); err != nil || stat.Mode&unix.S_IFMT == unix.S_IFLNK {
		return err
	}
	return unix.Chmod(target, stat.Mode&^unix.S_IFMT)
}

func copyDirectory(source, target string, copies map[uint64]string) error {
	entries, err := os.ReadDir(source)
	if err != nil {
		return err
	}
	if err := os.Mkdir(target, 0o700); err != nil {
		return err
	}
	for _, entry := range entries {
		if err := copyEntry(filepath.Join(source, entry.Name()), filepath.Join(target, entry.Name()), copies); err != nil {
			return err
		}
	}
	return nil
}

func copyContent(source, target string) error {
	from, err := os.Open(source)
	if err != nil {
		return err
	}
	defer from.Close()
	to, err := os.OpenFile(target, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = io.Copy(to, from)
	return errors.Join(err, to.Close())
}

func copyAttributes(source, target string) error {
	const maxSize = 64 << 10 // the kernel's, for a list and for a value
	if size, _ := unix.Llistxattr(source, nil); size <= 0 {
		return nil
	}
	buffer := make([]byte, maxSize)
	size, err := unix.Llistxattr(source, buffer)
	if err != nil {
		return err
	}
	for name := range strings.SplitSeq(strings.TrimSuffix(string(buffer[:size]), "\x00"), "\x00") {
		if size, err = unix.Lgetxattr(source, name, buffer); err == nil {
			err = unix.Lsetxattr(target, name, buffer[:size], 0)
		}
		if err != nil {
			return fmt.Errorf("copy the attribute %s of %s: %w", name, source, err)
		}
	}
	return nil
}
