package rootfs

import (
	"archive/tar"
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"path"
	"slices"
	"strings"
	"syscall"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
)

const (
	whiteoutPrefix = ".wh."
	opaqueMarker   = ".wh..wh..opq"
	// aufsPrefix starts the names of bookkeeping that old Docker versions left in layers.
	aufsPrefix = ".wh..wh."

	bufferBytes = 256 << 10
	// maxZstdWindow is the most that the zstd program decodes without being told to.
	maxZstdWindow = 128 << 20

	maxDeviceMajor = 1<<12 - 1
	maxDeviceMinor = 1<<20 - 1
)

// Apply lays a tar archive, plain or compressed with gzip or zstd, over the tree.
func (t *Tree) Apply(ctx context.Context, layer io.Reader) error {
	inflated, err := inflate(layer)
	if err != nil {
		return err
	}
	defer inflated.Close()
	t.layer++
	stream := meteredReader{ctx, inflated, &t.budget}
	archive := tar.NewReader(stream)
	for {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			// The compression's checksum comes after the archive's end.
			_, err = io.Copy(io.Discard, stream)
			return err
		}
		if err != nil {
			return err
		}
		if err := t.applyEntry(header, archive); err != nil {
			return fmt.Errorf("entry %.200q: %w", header.Name, err)
		}
	}
}

// inflate goes by the first bytes, because images often give a layer the wrong media type.
func inflate(layer io.Reader) (io.ReadCloser, error) {
	buffered := bufio.NewReaderSize(layer, bufferBytes)
	magic, err := buffered.Peek(4)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	zstdSkippableFrame := len(magic) == 4 && magic[0]&0xf0 == 0x50 && string(magic[1:]) == "\x2a\x4d\x18"
	switch {
	case bytes.HasPrefix(magic, []byte("\x1f\x8b\x08")):
		return gzip.NewReader(buffered)
	case string(magic) == "\x28\xb5\x2f\xfd" || zstdSkippableFrame:
		decoder, err := zstd.NewReader(buffered, zstd.WithDecoderMaxWindow(maxZstdWindow), zstd.WithDecoderConcurrency(1))
		if err != nil {
			return nil, err
		}
		return decoder.IOReadCloser(), nil
	}
	return io.NopCloser(buffered), nil
}

// split returns the directories and the last name of a path. The root's last name is ".".
func split(name string) (parents []string, last string, err error) {
	name = path.Clean(strings.TrimLeft(name, "/"))
	names := strings.Split(name, "/")
	parents, last = names[:len(names)-1], names[len(names)-1]
	if names[0] == ".." {
		return nil, "", ErrEscapes
	}
	if len(name) > maxPathBytes || len(strings.TrimPrefix(last, whiteoutPrefix)) > maxNameBytes {
		return nil, "", syscall.ENAMETOOLONG
	}
	return parents, last, nil
}

func (t *Tree) applyEntry(header *tar.Header, content io.Reader) error {
	parents, name, err := split(header.Name)
	if err != nil {
		return err
	}
	xattrs, xattrBytes, err := readXattrs(header)
	if err != nil {
		return err
	}
	if err := t.budget.spendEntry(len(name) + len(header.Linkname) + xattrBytes); err != nil {
		return err
	}
	inAUFSDirectory := slices.ContainsFunc(parents, func(parent string) bool { return strings.HasPrefix(parent, aufsPrefix) })
	if header.Typeflag == tar.TypeXGlobalHeader || inAUFSDirectory {
		return nil
	}
	if strings.HasPrefix(name, whiteoutPrefix) {
		return t.applyWhiteout(parents, name)
	}
	if name == "." {
		if header.Typeflag != tar.TypeDir {
			return errors.New("the root must be a directory")
		}
		return t.root.setAttributes(header, xattrs)
	}

	parent, err := t.directory(parents, true)
	if err != nil {
		return err
	}
	node, err := t.inodeFor(header, content, parent.children[name])
	if err != nil {
		return err
	}
	// A name may be a slice of a header of a megabyte, which must not stay in memory.
	parent.children[strings.Clone(name)] = &entry{inode: node, layer: t.layer}
	return node.setAttributes(header, xattrs)
}

func (t *Tree) applyWhiteout(parents []string, name string) error {
	hidden := strings.TrimPrefix(name, whiteoutPrefix)
	switch hidden {
	case "", ".":
		return errors.New("whiteout names no file")
	case "..":
		return ErrEscapes
	}
	parent, err := t.directory(parents, name == opaqueMarker)
	switch {
	case errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR):
		// There is nothing to hide.
	case err != nil:
		return err
	case name == opaqueMarker:
		t.hideChildren(parent)
	default:
		t.hide(parent, hidden)
	}
	return nil
}

// inodeFor returns the inode that a header names: a new one, unless the header is a hard link
// or repeats a directory.
func (t *Tree) inodeFor(header *tar.Header, content io.Reader, existing *entry) (*inode, error) {
	switch header.Typeflag {
	case tar.TypeDir:
		if existing != nil && existing.kind == tar.TypeDir {
			return existing.inode, nil
		}
		return newDirectory(), nil
	case tar.TypeReg, tar.TypeGNUSparse, tar.TypeCont:
		if err := t.budget.spend(&t.budget.fileBytes, header.Size); err != nil {
			return nil, err
		}
		node := &inode{kind: tar.TypeReg, offset: t.contentSize, size: header.Size}
		t.contentSize += header.Size
		// Hiding ReadFrom keeps the writer from passing every file straight to a system call.
		_, err := io.CopyBuffer(struct{ io.Writer }{t.contents}, content, t.buffer)
		return node, err
	case tar.TypeLink:
		node, err := t.linkTarget(header.Linkname)
		if err != nil {
			return nil, fmt.Errorf("hard link to %.200q: %w", header.Linkname, err)
		}
		return node, nil
	case tar.TypeSymlink:
		if header.Linkname == "" || len(header.Linkname) > maxPathBytes {
			return nil, fmt.Errorf("symbolic link's target has %d bytes, want 1 to %d", len(header.Linkname), maxPathBytes)
		}
		return &inode{kind: tar.TypeSymlink, target: strings.Clone(header.Linkname)}, nil
	case tar.TypeChar, tar.TypeBlock:
		if uint64(header.Devmajor) > maxDeviceMajor || uint64(header.Devminor) > maxDeviceMinor {
			return nil, fmt.Errorf("device number %d:%d is out of range", header.Devmajor, header.Devminor)
		}
		return &inode{kind: header.Typeflag, major: header.Devmajor, minor: header.Devminor}, nil
	case tar.TypeFifo:
		return &inode{kind: tar.TypeFifo}, nil
	}
	return nil, fmt.Errorf("unknown entry type %q", header.Typeflag)
}

func (t *Tree) linkTarget(target string) (*inode, error) {
	parents, name, err := split(target)
	if err != nil {
		return nil, err
	}
	parent, err := t.directory(parents, false)
	if err != nil {
		return nil, err
	}
	found := parent.children[name]
	switch {
	case name == "." || found != nil && found.kind == tar.TypeDir:
		return nil, syscall.EISDIR
	case found == nil:
		return nil, fs.ErrNotExist
	}
	return found.inode, nil
}

func (n *inode) setAttributes(header *tar.Header, xattrs map[string]string) error {
	if uint64(header.Uid) >= math.MaxUint32 || uint64(header.Gid) >= math.MaxUint32 {
		return fmt.Errorf("owner %d:%d is out of range", header.Uid, header.Gid)
	}
	n.mode, n.uid, n.gid, n.modified = header.Mode&0o7777, header.Uid, header.Gid, header.ModTime
	if header.Typeflag != tar.TypeLink || len(xattrs) > 0 {
		n.xattrs = xattrs
	}
	return nil
}
