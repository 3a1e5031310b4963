package rootfs

import (
	"archive/tar"
	"bufio"
	"context"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/Microsoft/hcsshim/ext4/tar2ext4"
)

const (
	// Filesystem is the type of every disk.
	Filesystem = "ext4"
	// Directory holds the image's files on a disk, which keeps lost+found out of containers.
	Directory = "rootfs"

	blockBytes = 4096
	// maxDiskBytes only sizes the table of block groups. It is fixed so that a disk's bytes do
	// not depend on a host's limits.
	maxDiskBytes = 1 << 40
)

// WriteDisk writes the tree to an empty file. The same tree always gives the same bytes.
func (t *Tree) WriteDisk(ctx context.Context, disk *os.File) error {
	reader, writer := io.Pipe()
	defer context.AfterFunc(ctx, func() { writer.CloseWithError(ctx.Err()) })()
	archived := make(chan struct{})
	go func() {
		defer close(archived)
		writer.CloseWithError(t.writeArchive(writer))
	}()
	err := tar2ext4.ConvertTarToExt4(bufio.NewReaderSize(reader, bufferBytes), disk, tar2ext4.MaximumDiskSize(maxDiskBytes))
	_ = reader.Close()
	<-archived
	if err == nil {
		err = repair(disk)
	}
	if err != nil {
		return fmt.Errorf("write the image's disk: %w", err)
	}
	return nil
}

// writeArchive writes the tree as one tar archive, parents first and in name order.
func (t *Tree) writeArchive(out io.Writer) error {
	if err := t.contents.Flush(); err != nil {
		return err
	}
	buffered := bufio.NewWriterSize(out, bufferBytes)
	archive := archiver{
		out:       tar.NewWriter(buffered),
		contents:  t.scratch,
		buffer:    t.buffer,
		firstSeen: map[*inode]*location{},
	}
	if err := archive.add(&location{name: Directory}, Directory, t.root.inode); err != nil {
		return err
	}
	if err := archive.out.Close(); err != nil {
		return err
	}
	return buffered.Flush()
}

// location is a path that shares its directories with others, so that deep trees cost little memory.
type location struct {
	parent *location
	name   string
}

func (l *location) path() string {
	var names []string
	for ; l != nil; l = l.parent {
		names = append(names, l.name)
	}
	slices.Reverse(names)
	return strings.Join(names, "/")
}

type archiver struct {
	out       *tar.Writer
	contents  io.ReaderAt
	buffer    []byte
	firstSeen map[*inode]*location
}

func (a *archiver) add(at *location, path string, node *inode) error {
	if first, linked := a.firstSeen[node]; linked {
		return a.out.WriteHeader(&tar.Header{Typeflag: tar.TypeLink, Name: path, Linkname: first.path(), Format: tar.FormatPAX})
	}
	a.firstSeen[node] = at
	modified := ext4Time(node.modified)
	header := &tar.Header{
		Typeflag: node.kind, Name: path, Linkname: node.target, Size: node.size,
		Mode: node.mode, Uid: node.uid, Gid: node.gid, Devmajor: node.major, Devminor: node.minor,
		ModTime: modified, AccessTime: modified, ChangeTime: modified,
		Format: tar.FormatPAX, PAXRecords: map[string]string{},
	}
	for name, value := range node.xattrs {
		header.PAXRecords[paxXattrPrefix+name] = value
	}
	if err := a.out.WriteHeader(header); err != nil {
		return fmt.Errorf("%.200q: %w", path, err)
	}
	if _, err := io.CopyBuffer(a.out, io.NewSectionReader(a.contents, node.offset, node.size), a.buffer); err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(node.children)) {
		if err := a.add(&location{at, name}, path+"/"+name, node.children[name].inode); err != nil {
			return err
		}
	}
	return nil
}

// ext4Time returns what to give tar2ext4 so that the kernel reads t. The kernel takes the low
// 32 bits of the seconds as signed, which tar2ext4 does not allow for after 2038.
func ext4Time(t time.Time) time.Time {
	const signBit, last = 1 << 31, 0x37fffffff
	seconds := min(max(t.Unix(), 0), last)
	return time.Unix(seconds+(seconds&signBit)<<1, int64(t.Nanosecond()))
}
