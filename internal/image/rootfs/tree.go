// Package rootfs flattens image layers into one read-only ext4 disk.
//
// Layers are applied to a tree in memory, and file contents go to one nameless scratch file,
// so no path in a layer ever reaches the host's file system.
package rootfs

import (
	"archive/tar"
	"bufio"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"syscall"
	"time"
)

var (
	// ErrEscapes marks an entry that points outside the image's root.
	ErrEscapes = errors.New("path escapes the image's root")
	// ErrTooLarge marks an image that passes a limit.
	ErrTooLarge = errors.New("image is too large")
)

// Linux's own limits on names.
const (
	maxNameBytes = 255
	maxPathBytes = 4095
	maxSymlinks  = 40
)

// Limits bound what the layers of one image may hold together.
type Limits struct {
	// Bytes bounds the inflated layers. Holes in sparse files count.
	Bytes int64
	// Entries bounds the files, directories, links and whiteouts, and with that the memory used.
	Entries int
}

// Tree is a file system under construction. After an error it can only be closed.
type Tree struct {
	root   *entry
	layer  int
	budget budget

	scratch     *os.File
	contents    *bufio.Writer
	contentSize int64
	buffer      []byte
}

// entry is a name in a directory. Hard links are entries that share an inode.
type entry struct {
	*inode
	// layer is the last one that wrote this name or a name below it. Whiteouts spare their own layer.
	layer int
}

type inode struct {
	kind         byte // a tar type flag
	mode         int64
	uid, gid     int
	modified     time.Time
	xattrs       map[string]string
	offset, size int64 // of a regular file's content in the scratch file
	target       string
	major, minor int64
	children     map[string]*entry
}

// New returns an empty tree that keeps file contents in scratchDir until it is closed.
func New(scratchDir string, limits Limits) (*Tree, error) {
	scratch, err := os.CreateTemp(scratchDir, "contents")
	if err != nil {
		return nil, err
	}
	if err := os.Remove(scratch.Name()); err != nil {
		return nil, errors.Join(err, scratch.Close())
	}
	return &Tree{
		root:     &entry{inode: newDirectory()},
		budget:   budget{limits: limits},
		scratch:  scratch,
		contents: bufio.NewWriterSize(scratch, bufferBytes),
		buffer:   make([]byte, bufferBytes),
	}, nil
}

// Close frees the scratch file.
func (t *Tree) Close() error { return t.scratch.Close() }

func newDirectory() *inode {
	return &inode{kind: tar.TypeDir, mode: 0o755, modified: time.Unix(0, 0), children: map[string]*entry{}}
}

// directory follows names from the root as the kernel would inside the container.
// With create set it makes missing directories, and marks the path as written by this layer.
func (t *Tree) directory(names []string, create bool) (*inode, error) {
	type step struct {
		*entry
		pathBytes int
	}
	trail := []step{{entry: t.root}}
	for followed := 0; len(names) > 0; {
		name, here := names[0], trail[len(trail)-1]
		names = names[1:]
		switch name {
		case "", ".":
			continue
		case "..":
			if len(trail) == 1 {
				return nil, fmt.Errorf("%w through a symbolic link", ErrEscapes)
			}
			trail = trail[:len(trail)-1]
			continue
		}
		pathBytes := here.pathBytes + 1 + len(name)
		if len(name) > maxNameBytes || pathBytes > maxPathBytes {
			return nil, syscall.ENAMETOOLONG
		}
		next := here.children[name]
		if next == nil {
			if !create {
				return nil, fs.ErrNotExist
			}
			if err := t.budget.spendEntry(len(name)); err != nil {
				return nil, err
			}
			next = &entry{inode: newDirectory()}
			here.children[strings.Clone(name)] = next
		}
		switch next.kind {
		case tar.TypeDir:
			trail = append(trail, step{next, pathBytes})
		case tar.TypeSymlink:
			if followed++; followed > maxSymlinks {
				return nil, syscall.ELOOP
			}
			if strings.HasPrefix(next.target, "/") {
				trail = trail[:1]
			}
			names = append(strings.Split(next.target, "/"), names...)
		default:
			return nil, syscall.ENOTDIR
		}
	}
	if create {
		for _, passed := range trail {
			passed.layer = t.layer
		}
	}
	return trail[len(trail)-1].inode, nil
}

// hide removes what earlier layers put at a name, and keeps what this layer put there.
func (t *Tree) hide(parent *inode, name string) {
	found := parent.children[name]
	switch {
	case found == nil:
	case found.layer < t.layer:
		delete(parent.children, name)
	default:
		t.hideChildren(found.inode)
	}
}

func (t *Tree) hideChildren(parent *inode) {
	for name := range parent.children {
		t.hide(parent, name)
	}
}
