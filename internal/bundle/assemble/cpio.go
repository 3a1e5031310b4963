package assemble

import (
	"bytes"
	"fmt"
)

const (
	cpioDirectory = 0o040000
	cpioFile      = 0o100000
)

// cpio writes the "newc" archive that a kernel unpacks, with every owner and time zero.
type cpio struct {
	content bytes.Buffer
}

func (c *cpio) add(name string, mode int, content []byte) {
	c.content.WriteString("070701")
	// Inode, mode, owner, group, links, time, size, four device numbers, name size, checksum.
	for _, field := range []int{0, mode, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(name) + 1, 0} {
		fmt.Fprintf(&c.content, "%08x", field)
	}
	c.writePadded(append([]byte(name), 0))
	c.writePadded(content)
}

func (c *cpio) writePadded(data []byte) {
	c.content.Write(data)
	c.content.Write(make([]byte, -c.content.Len()&3))
}

func (c *cpio) finish() []byte {
	c.add("TRAILER!!!", 0, nil)
	return c.content.Bytes()
}
