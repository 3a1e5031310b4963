// Package volume keeps the pod's volumes as directories that containers mount.
package volume

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/guest/system"
)

// ErrNoContent is the error for a volume whose sources the leader has never been able to read.
var ErrNoContent = errors.New("the volume has no content yet")

// Set is the pod's volumes. Path may be called at any time, the rest by one goroutine.
type Set struct {
	diskDir, memoryDir string
	made               map[string]*directory
	// unclaimed are volumes of a fork's original that are still to be removed.
	unclaimed []*directory
}

// directory is a volume that has been made.
type directory struct {
	// These differ only between Bequeath and Settle.
	path, wanted string
	onDisk       bool
	written      *podv1.Files
}

// NewSet keeps disk volumes under diskDir, where they outlive a crash of the VM, and mounts the
// others under memoryDir.
func NewSet(diskDir, memoryDir string) *Set {
	return &Set{diskDir: diskDir, memoryDir: memoryDir, made: map[string]*directory{}}
}

// OnDisk reports whether a volume takes space on the writable disk.
func OnDisk(volume *podv1.Volume) bool {
	return volume.GetEmptyDir() != nil && !volume.GetEmptyDir().InMemory
}

// Path is a volume's directory.
func (s *Set) Path(volume *podv1.Volume) string {
	if OnDisk(volume) {
		return filepath.Join(s.diskDir, volume.Name)
	}
	return filepath.Join(s.memoryDir, volume.Name)
}

// Usable reports whether containers may start with the volume, be its content current or not.
func (s *Set) Usable(volume *podv1.Volume) bool {
	made := s.made[volume.Name]
	return made != nil && (volume.GetFiles() == nil || made.written != nil)
}

// Ensure makes a volume, or brings its files up to date.
func (s *Set) Ensure(volume *podv1.Volume, fsGroup *uint32) error {
	made := s.made[volume.Name]
	if made == nil {
		if err := s.create(volume, fsGroup); err != nil {
			return err
		}
		made = &directory{path: s.Path(volume), wanted: s.Path(volume), onDisk: OnDisk(volume)}
		s.made[volume.Name] = made
	}
	files, written := volume.GetFiles(), made.written
	switch {
	case files == nil:
		return nil
	case files.KeepCurrent && written == nil:
		return ErrNoContent
	case files.KeepCurrent || written != nil && proto.Equal(files, written):
		return nil
	}
	if err := writeFiles(s.Path(volume), files.Files, fsGroup); err != nil {
		return err
	}
	made.written = files
	return nil
}

func (s *Set) create(volume *podv1.Volume, fsGroup *uint32) error {
	if volume.Source == nil {
		return errors.New("the guest agent does not know this kind of volume")
	}
	dir, mode := s.Path(volume), fs.ModePerm
	if OnDisk(volume) {
		if _, err := os.Stat(dir); err == nil {
			return nil // the pod's containers may have changed its mode before the VM crashed
		}
		if err := os.MkdirAll(dir, mode); err != nil {
			return err
		}
	} else {
		options := "size=100%"
		if limit := volume.GetEmptyDir().GetSizeLimitBytes(); limit > 0 {
			options = fmt.Sprintf("size=%d", limit)
		}
		if err := system.Mount("tmpfs", dir, "tmpfs", 0, options); err != nil {
			return err
		}
		// Shared, like the writable disk, for the mounts that ask for propagation.
		if err := system.Mount("", dir, "", unix.MS_SHARED, ""); err != nil {
			return err
		}
		mode |= fs.ModeSticky
	}
	if fsGroup != nil {
		if err := os.Chown(dir, -1, int(*fsGroup)); err != nil {
			return err
		}
		mode |= fs.ModeSetgid
	}
	return os.Chmod(dir, mode)
}

// OpenSubPath opens, for mounting, a path in a volume's directory, and makes it a directory if it
// is missing. Whatever links containers have put there, the result lies inside the volume.
func OpenSubPath(dir, subPath string) (*os.File, error) {
	if err := checkSubPath(subPath); err != nil {
		return nil, err
	}
	subPath = filepath.Clean(subPath)
	file, err := openBeneath(dir, subPath)
	if !errors.Is(err, fs.ErrNotExist) {
		return file, err
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	top, err := root.Stat(".")
	if err != nil {
		return nil, err
	}
	path := ""
	for name := range strings.SplitSeq(subPath, "/") {
		path = filepath.Join(path, name)
		if err = root.Mkdir(path, 0o700); err == nil {
			err = root.Chmod(path, top.Mode())
		}
		if err != nil && !errors.Is(err, fs.ErrExist) {
			return nil, err
		}
	}
	return openBeneath(dir, subPath)
}

func checkSubPath(subPath string) error {
	if filepath.IsAbs(subPath) || slices.Contains(strings.Split(subPath, "/"), "..") {
		return fmt.Errorf("%q must be relative and must not contain '..'", subPath)
	}
	return nil
}

func openBeneath(dir, path string) (*os.File, error) {
	file, err := system.OpenAt(dir, path, unix.O_PATH, unix.RESOLVE_BENEATH)
	if errors.Is(err, unix.EXDEV) {
		return nil, fmt.Errorf("%q leads out of the volume", path)
	}
	return file, err
}
