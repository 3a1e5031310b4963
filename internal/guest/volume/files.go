package volume

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// The kubelet's layout, on which programs that watch for changes rely: each version is a directory
// named after its time, ..data links to the current one, and each top-level name links through it.
const (
	dataLink    = "..data"
	newDataLink = "..data_tmp"
)

// writeFiles replaces all of a volume's files in one step.
func writeFiles(dir string, files []*podv1.File, fsGroup *uint32) error {
	version, err := os.MkdirTemp(dir, time.Now().UTC().Format("..2006_01_02_15_04_05."))
	if err != nil {
		return err
	}
	previous, _ := os.Readlink(filepath.Join(dir, dataLink))
	visible, err := writeVersion(version, files, fsGroup)
	if err == nil {
		err = os.Symlink(filepath.Base(version), filepath.Join(dir, newDataLink))
	}
	if err == nil {
		err = os.Rename(filepath.Join(dir, newDataLink), filepath.Join(dir, dataLink))
	}
	if err != nil {
		_ = os.Remove(filepath.Join(dir, newDataLink))
		_ = os.RemoveAll(version)
		return err
	}

	for name := range visible {
		if err := os.Symlink(filepath.Join(dataLink, name), filepath.Join(dir, name)); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
	}
	if previous == "" {
		return nil
	}
	// Only what the last version held: other entries are the mount points of nested volumes.
	entries, err := os.ReadDir(filepath.Join(dir, previous))
	for _, entry := range entries {
		if !visible[entry.Name()] {
			err = errors.Join(err, os.Remove(filepath.Join(dir, entry.Name())))
		}
	}
	return errors.Join(err, os.RemoveAll(filepath.Join(dir, previous)))
}

// writeVersion fills a directory and returns its top-level names.
func writeVersion(dir string, files []*podv1.File, fsGroup *uint32) (map[string]bool, error) {
	dirMode, group, groupBits := fs.FileMode(0o755), -1, fs.FileMode(0)
	if fsGroup != nil {
		dirMode, group, groupBits = dirMode|fs.ModeSetgid, int(*fsGroup), 0o440
	}
	if err := errors.Join(os.Chown(dir, -1, group), os.Chmod(dir, dirMode)); err != nil {
		return nil, err
	}
	visible := map[string]bool{}
	for _, file := range files {
		name := filepath.Clean(file.Path)
		if !filepath.IsLocal(name) || name == "." || strings.HasPrefix(name, "..") {
			return nil, fmt.Errorf("%q is not a valid path for a file in a volume", file.Path)
		}
		top, _, _ := strings.Cut(name, "/")
		visible[top] = true
		path, owner := filepath.Join(dir, name), -1
		if file.Owner != nil {
			owner = int(*file.Owner)
		}
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			return nil, err
		}
		if err := os.WriteFile(path, file.Content, 0o600); err != nil {
			return nil, err
		}
		if err := errors.Join(os.Chown(path, owner, group), os.Chmod(path, fs.FileMode(file.Mode).Perm()|groupBits)); err != nil {
			return nil, err
		}
	}
	return visible, nil
}
