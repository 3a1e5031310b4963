package system

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// OpenAt opens a path under dir, with the kernel confining its links as resolve says.
func OpenAt(dir, path string, flags, resolve uint64) (*os.File, error) {
	parent, err := unix.Open(dir, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: dir, Err: err}
	}
	defer unix.Close(parent)
	how := &unix.OpenHow{Flags: flags | unix.O_CLOEXEC, Resolve: resolve | unix.RESOLVE_NO_MAGICLINKS}
	fd, err := unix.Openat2(parent, path, how)
	// The kernel gives up when any rename or mount races with a "..".
	for tries := 0; errors.Is(err, unix.EAGAIN) && tries < 100; tries++ {
		fd, err = unix.Openat2(parent, path, how)
	}
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}

// FilesystemUsage describes the file system that holds path. It is all zero if there is none.
func FilesystemUsage(path string) *podv1.FilesystemUsage {
	var stat unix.Statfs_t
	_ = unix.Statfs(path, &stat)
	block := uint64(stat.Bsize)
	return &podv1.FilesystemUsage{
		UsedBytes:      (stat.Blocks - stat.Bfree) * block,
		AvailableBytes: stat.Bavail * block,
		CapacityBytes:  stat.Blocks * block,
		InodesUsed:     stat.Files - stat.Ffree,
	}
}

// TreeUsage adds up a directory as du -x does, passing over files that vanish meanwhile.
func TreeUsage(dir string) (bytes, inodes uint64) {
	var device uint64
	linked := map[uint64]bool{}
	_ = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, _ error) error {
		var stat syscall.Stat_t
		found := syscall.Lstat(path, &stat) == nil && entry != nil
		if path == dir {
			device = stat.Dev
		}
		switch {
		case !found || linked[stat.Ino]:
		case stat.Dev != device && entry.IsDir():
			return fs.SkipDir
		case stat.Dev == device:
			if stat.Nlink > 1 && !entry.IsDir() {
				linked[stat.Ino] = true
			}
			bytes += uint64(stat.Blocks) * 512
			inodes++
		}
		return nil
	})
	return bytes, inodes
}
