package release

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"time"

	"github.com/klauspost/compress/gzip"

	"github.com/vmpool/vmpool/internal/atomicfile"
)

const (
	modeData    = 0o644
	modeProgram = 0o755
)

// builtAt is every archived file's time, so that the same inputs give the same bytes.
var builtAt = time.Date(2000, time.January, 1, 0, 0, 0, 0, time.UTC)

// file is the content of the file at source or, if there is none, text.
type file struct {
	source string
	text   []byte
	mode   fs.FileMode
}

func (f file) open() (content io.ReadCloser, size int64, err error) {
	if f.source == "" {
		return io.NopCloser(bytes.NewReader(f.text)), int64(len(f.text)), nil
	}
	info, err := os.Stat(f.source)
	if err != nil {
		return nil, 0, err
	}
	content, err = os.Open(f.source)
	return content, info.Size(), err
}

// tree is a set of files by relative, slash-separated path. Images, archives and installs are all
// written from one.
type tree map[string]file

// under returns the tree moved into a directory.
func (t tree) under(dir string) tree {
	moved := tree{}
	for name, file := range t {
		moved[path.Join(dir, name)] = file
	}
	return moved
}

// dirs returns every directory that the files lie in, parents first.
func (t tree) dirs() []string {
	dirs := map[string]bool{}
	for name := range t {
		for dir := path.Dir(name); dir != "."; dir = path.Dir(dir) {
			dirs[dir] = true
		}
	}
	return slices.Sorted(maps.Keys(dirs))
}

func (t tree) size() (int64, error) {
	var total int64
	for _, file := range t {
		content, size, err := file.open()
		if err != nil {
			return 0, err
		}
		total += size
		content.Close()
	}
	return total, nil
}

// writeTarGz archives the files as root's.
func (t tree) writeTarGz(out io.Writer) error {
	compressed := gzip.NewWriter(out)
	archive := tar.NewWriter(compressed)
	for _, dir := range t.dirs() {
		if err := archive.WriteHeader(&tar.Header{Typeflag: tar.TypeDir, Name: dir + "/", Mode: modeProgram, ModTime: builtAt}); err != nil {
			return err
		}
	}
	for _, name := range slices.Sorted(maps.Keys(t)) {
		content, size, err := t[name].open()
		if err != nil {
			return err
		}
		if err = archive.WriteHeader(&tar.Header{Name: name, Size: size, Mode: int64(t[name].mode), ModTime: builtAt}); err == nil {
			_, err = io.Copy(archive, content)
		}
		if err = errors.Join(err, content.Close()); err != nil {
			return fmt.Errorf("archive %s: %w", name, err)
		}
	}
	return errors.Join(archive.Close(), compressed.Close())
}

// writeDir copies the files into root. Each is replaced whole, so a running program is unharmed.
func (t tree) writeDir(root string) error {
	for _, dir := range append([]string{"."}, t.dirs()...) {
		if err := makeDir(filepath.Join(root, dir)); err != nil {
			return err
		}
	}
	for name, file := range t {
		err := writeFile(filepath.Join(root, name), file.mode, func(out io.Writer) error {
			content, _, err := file.open()
			if err != nil {
				return err
			}
			defer content.Close()
			_, err = io.Copy(out, content)
			return err
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// makeDir makes a directory that everyone can read whatever the umask, and leaves an existing one as it is.
func makeDir(dir string) error {
	if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := os.MkdirAll(dir, modeProgram); err != nil {
		return err
	}
	return os.Chmod(dir, modeProgram)
}

// writeFile leaves either the whole new file or the old one.
func writeFile(target string, mode fs.FileMode, fill func(io.Writer) error) error {
	temp, err := os.CreateTemp(filepath.Dir(target), ".partial-*")
	if err != nil {
		return fmt.Errorf("write %s: %w", target, err)
	}
	defer os.Remove(temp.Name())
	if err = errors.Join(fill(temp), temp.Chmod(mode), temp.Sync(), temp.Close()); err == nil {
		err = atomicfile.Rename(temp.Name(), target)
	}
	if err != nil {
		return fmt.Errorf("write %s: %w", target, err)
	}
	return nil
}
