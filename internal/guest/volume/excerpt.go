package volume

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"google.golang.org/protobuf/proto"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// excerptRoot is the name that the subPath has in its excerpt.
const excerptRoot = "content"

// Excerpt is a copy of a subPath of a volume of files, for one mount. As on a kubelet, it does not
// follow the volume's updates. Unlike a mount of the volume's own files, it can be rewritten in
// place for a fork, which reaches every mount namespace and open descriptor.
type Excerpt struct {
	mu      sync.Mutex
	dir     string // empty once removed
	written []*podv1.File
}

// NewExcerpt returns nil if the mount is not of some of a volume's files.
func (s *Set) NewExcerpt(mount *podv1.Mount, fsGroup *uint32) (*Excerpt, error) {
	files := s.filesUnder(mount)
	if len(files) == 0 {
		return nil, nil
	}
	// No volume's name has a dot.
	dir, err := os.MkdirTemp(s.memoryDir, "excerpt.")
	if err != nil {
		return nil, err
	}
	excerpt := &Excerpt{dir: dir}
	if err := excerpt.write(files, fsGroup); err != nil {
		return nil, errors.Join(err, excerpt.Remove())
	}
	return excerpt, nil
}

// Rewrite gives an excerpt what its volume now has for a mount.
func (s *Set) Rewrite(excerpt *Excerpt, mount *podv1.Mount, fsGroup *uint32) error {
	return excerpt.write(s.filesUnder(mount), fsGroup)
}

func (s *Set) filesUnder(mount *podv1.Mount) (files []*podv1.File) {
	made, subPath := s.made[mount.Volume], filepath.Clean(mount.SubPath)
	if made == nil || subPath == "." || checkSubPath(mount.SubPath) != nil {
		return nil
	}
	for _, file := range made.written.GetFiles() {
		for _, path := range []string{filepath.Clean(file.Path), filepath.Join(dataLink, file.Path)} {
			if rest, ok := strings.CutPrefix(path+"/", subPath+"/"); ok {
				files = append(files, &podv1.File{Path: filepath.Join(excerptRoot, rest), Content: file.Content, Mode: file.Mode, Owner: file.Owner})
			}
		}
	}
	return files
}

func (e *Excerpt) write(files []*podv1.File, fsGroup *uint32) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.dir == "" || slices.EqualFunc(e.written, files, func(a, b *podv1.File) bool { return proto.Equal(a, b) }) {
		return nil
	}
	for _, old := range e.written {
		if slices.ContainsFunc(files, func(file *podv1.File) bool { return file.Path == old.Path }) {
			continue
		}
		// Emptied first, since a mount keeps a file that has lost its name.
		path := filepath.Join(e.dir, old.Path)
		if err := errors.Join(os.Truncate(path, 0), os.Remove(path)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	if _, err := writeVersion(e.dir, files, fsGroup); err != nil {
		return err
	}
	e.written = files
	return nil
}

// Path is the file or directory to mount.
func (e *Excerpt) Path() string {
	e.mu.Lock()
	defer e.mu.Unlock()
	return filepath.Join(e.dir, excerptRoot)
}

// Remove may be called at any time, and more than once.
func (e *Excerpt) Remove() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	dir := e.dir
	e.dir, e.written = "", nil
	return os.RemoveAll(dir)
}
