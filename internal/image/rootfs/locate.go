package rootfs

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/Microsoft/hcsshim/ext4/tar2ext4"
)

// DiskDirectory is where an image keeps a machine's disk, by the containerDisk convention.
const DiskDirectory = "disk"

// More of ext4's layout, as tar2ext4 writes it.
const (
	rootInode            = 2
	sizeAt, sizeHighAt   = 0x4, 0x6c
	extentsAt            = 0x28
	extentBytes          = 12
	typeRegular, typeDir = 1, 2
	maxDirectoryBytes    = 1 << 20
)

// LocateDisk returns the place, in a disk from WriteDisk, of the one file in the image's /disk.
// There each file is in one piece, so it can be used where it lies.
func LocateDisk(disk io.ReaderAt) (offset, size int64, err error) {
	super, err := tar2ext4.ReadExt4SuperBlockReadSeeker(io.NewSectionReader(disk, 0, blockBytes))
	if err != nil {
		return 0, 0, err
	}
	f := finder{disk, max(int64(super.InodesPerGroup), 1)}
	directory := int64(rootInode)
	for _, name := range []string{Directory, DiskDirectory} {
		children, err := f.list(directory, typeDir)
		if err != nil {
			return 0, 0, err
		}
		if directory = children[name]; directory == 0 {
			return 0, 0, errors.New("the image has no directory /disk, where a full VM's disk must be")
		}
	}
	files, err := f.list(directory, typeRegular)
	if err != nil {
		return 0, 0, err
	}
	names := slices.Sorted(maps.Keys(files))
	if len(names) != 1 {
		return 0, 0, fmt.Errorf("the image's /disk must have one file, and has %d: %.64q", len(names), names[:min(len(names), 4)])
	}
	return f.place(files[names[0]])
}

type finder struct {
	disk           io.ReaderAt
	inodesPerGroup int64
}

func (f finder) read(offset, size int64) ([]byte, error) {
	data := make([]byte, size)
	_, err := f.disk.ReadAt(data, offset)
	return data, err
}

// place returns where an inode's content begins, and its size.
func (f finder) place(number int64) (offset, size int64, err error) {
	group, err := f.read(blockBytes+(number-1)/f.inodesPerGroup*groupDescriptorBytes, groupDescriptorBytes)
	if err != nil {
		return 0, 0, err
	}
	node, err := f.read(uint32At(group, inodeTableAt)*blockBytes+(number-1)%f.inodesPerGroup*inodeBytes, inodeBytes)
	if err != nil {
		return 0, 0, err
	}
	// A header as long as an entry comes first. A large file has one level of index above its extents.
	extents := node[extentsAt:]
	if depth := binary.LittleEndian.Uint16(extents[6:]); depth > 0 {
		if extents, err = f.read(uint32At(extents, extentBytes+4)*blockBytes, 2*extentBytes); err != nil {
			return 0, 0, err
		}
	}
	return uint32At(extents, extentBytes+8) * blockBytes, uint32At(node, sizeHighAt)<<32 | uint32At(node, sizeAt), nil
}

// list returns the inodes of a directory's entries of one type.
func (f finder) list(directory int64, kind byte) (map[string]int64, error) {
	offset, size, err := f.place(directory)
	if err != nil {
		return nil, err
	}
	if size < 0 || size > maxDirectoryBytes {
		return nil, errors.New("the image has too many files to be a disk's")
	}
	entries, err := f.read(offset, size)
	if err != nil {
		return nil, err
	}
	const headBytes = 8
	found := map[string]int64{}
	for len(entries) >= headBytes {
		length, nameEnd := int(binary.LittleEndian.Uint16(entries[4:])), headBytes+int(entries[6])
		if length < nameEnd || length > len(entries) {
			return nil, errors.New("a directory of the image is damaged")
		}
		if number := uint32At(entries, 0); number != 0 && entries[7] == kind {
			found[string(entries[headBytes:nameEnd])] = number
		}
		entries = entries[length:]
	}
	return found, nil
}
