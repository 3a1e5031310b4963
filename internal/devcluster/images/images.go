// Package images builds the small OCI images of the dev cluster and its tests.
package images

import (
	"archive/tar"
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"runtime"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"github.com/vmpool/vmpool/internal/debs"
)

// A File is an entry of a layer: a directory if Path ends in a slash, else a symbolic link if Link
// is set, else a regular file. Missing parent directories are added.
type File struct {
	Path    string
	Content []byte
	Link    string
	// Mode is 0o755 if not set.
	Mode int64
}

// Extend returns base with one more layer, and with its configuration changed by configure, if not nil.
func Extend(base v1.Image, configure func(*v1.Config), files ...File) (v1.Image, error) {
	file, err := base.ConfigFile()
	if err != nil {
		return nil, err
	}
	file = file.DeepCopy()
	file.OS, file.Architecture = "linux", runtime.GOARCH
	if configure != nil {
		configure(&file.Config)
	}
	image, err := mutate.ConfigFile(base, file)
	if err != nil || len(files) == 0 {
		return image, err
	}
	layer, err := newLayer(files)
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(image, layer)
}

func newLayer(files []File) (v1.Layer, error) {
	var compressed bytes.Buffer
	zipper, err := gzip.NewWriterLevel(&compressed, gzip.BestSpeed)
	if err != nil {
		return nil, err
	}
	archive, written := tar.NewWriter(zipper), map[string]bool{".": true}
	var add func(File) error
	add = func(file File) error {
		name := path.Clean(strings.TrimPrefix(file.Path, "/"))
		if parent := path.Dir(name); !written[parent] {
			if err := add(File{Path: parent + "/"}); err != nil {
				return err
			}
		}
		written[name] = true
		header := &tar.Header{Name: name, Mode: cmp.Or(file.Mode, 0o755), Size: int64(len(file.Content)), Typeflag: tar.TypeReg}
		if strings.HasSuffix(file.Path, "/") {
			header.Typeflag, header.Name = tar.TypeDir, name+"/"
		} else if file.Link != "" {
			header.Typeflag, header.Linkname = tar.TypeSymlink, file.Link
		}
		if err := archive.WriteHeader(header); err != nil {
			return err
		}
		_, err := archive.Write(file.Content)
		return err
	}
	for _, file := range files {
		if err := add(file); err != nil {
			return nil, fmt.Errorf("add %s to a layer: %w", file.Path, err)
		}
	}
	if err := cmp.Or(archive.Close(), zipper.Close()); err != nil {
		return nil, err
	}
	return tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(compressed.Bytes())), nil })
}

// Busybox returns Debian's static busybox with its applets in /bin, running as root.
func Busybox(ctx context.Context) (v1.Image, error) {
	root, err := debs.Unpack(ctx, "busybox-static")
	if err != nil {
		return nil, err
	}
	program := filepath.Join(root, "usr/bin/busybox")
	if _, err := os.Stat(program); err != nil {
		program = filepath.Join(root, "bin/busybox")
	}
	content, err := os.ReadFile(program)
	if err != nil {
		return nil, err
	}
	applets, err := exec.CommandContext(ctx, program, "--list").Output()
	if err != nil {
		return nil, fmt.Errorf("list busybox's applets: %w", err)
	}
	files := []File{
		{Path: "bin/busybox", Content: content},
		{Path: "tmp/", Mode: 0o1777},
		{Path: "root/", Mode: 0o700},
		{Path: "etc/passwd", Mode: 0o644, Content: []byte("root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n")},
		{Path: "etc/group", Mode: 0o644, Content: []byte("root:x:0:\nnogroup:x:65534:\n")},
	}
	for applet := range strings.FieldsSeq(string(applets)) {
		if applet != "busybox" {
			files = append(files, File{Path: "bin/" + applet, Link: "busybox"})
		}
	}
	return Extend(empty.Image, func(config *v1.Config) {
		config.Cmd = []string{"sh"}
		config.Env = []string{"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
	}, files...)
}

// Pause returns the image of the process that holds an ordinary pod's namespaces and reaps its orphans.
func Pause(busybox v1.Image) (v1.Image, error) {
	return Extend(busybox, func(config *v1.Config) {
		config.User, config.Cmd = "65535:65535", nil
		config.Entrypoint = []string{"/bin/sh", "-c", "trap '' CHLD; exec /bin/sleep inf"}
	})
}
