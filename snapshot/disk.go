package snapshot

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// disk is every change that the store makes to its files, so that tests can fail any of them and
// take back what was not synced.
type disk interface {
	write(path string, content []byte) error
	// sync takes a file or a directory.
	sync(path string) error
	rename(from, to string) error
	remove(path string) error
}

type osDisk struct{}

func (osDisk) write(path string, content []byte) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	if _, err = f.Write(content); err == nil {
		// Only a hint: with the writing under way, the syncs of a commit share one journal entry.
		_ = unix.SyncFileRange(int(f.Fd()), 0, 0, unix.SYNC_FILE_RANGE_WRITE)
	}
	return errors.Join(err, f.Close())
}

func (osDisk) sync(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(f.Sync(), f.Close())
}

func (osDisk) rename(from, to string) error { return os.Rename(from, to) }

func (osDisk) remove(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// replace gives path its content, whole or not at all. The caller syncs the directory.
func (s *Store) replace(path string, content []byte) error {
	temp := s.tempPath()
	err := s.disk.write(temp, content)
	if err == nil {
		err = s.disk.sync(temp)
	}
	if err == nil {
		err = s.disk.rename(temp, path)
	}
	if err != nil {
		return errors.Join(asFull(err), s.disk.remove(temp))
	}
	return nil
}

func (s *Store) syncDir(name string) error { return asFull(s.disk.sync(filepath.Join(s.dir, name))) }

// list returns the digests that name files in one of the store's directories.
func (s *Store) list(dir string) ([]Digest, error) {
	entries, err := os.ReadDir(filepath.Join(s.dir, dir))
	var digests []Digest
	for _, entry := range entries {
		if d, ok := parseHex(entry.Name()); ok {
			digests = append(digests, d)
		}
	}
	return digests, err
}

// sizeOf returns a file's size, and whether it exists.
func sizeOf(path string) (int64, bool, error) {
	info, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) {
		return 0, false, nil
	}
	if err != nil {
		return 0, false, err
	}
	return info.Size(), true, nil
}
