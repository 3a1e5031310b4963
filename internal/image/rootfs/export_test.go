package rootfs

import "io"

// WriteArchive lets tests read a tree without mounting a disk.
func (t *Tree) WriteArchive(out io.Writer) error { return t.writeArchive(out) }
