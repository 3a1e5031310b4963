package rootfs

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/binary"
	"io"
	"os"
	"slices"

	"github.com/Microsoft/hcsshim/ext4/tar2ext4"
)

// Sizes and offsets of ext4's structures, as tar2ext4 writes them.
const (
	groupDescriptorBytes = 32
	inodeBitmapAt        = 0x4
	inodeTableAt         = 0x8

	inodeBytes   = 256
	xattrBlockAt = 0x68

	xattrBlockHeadBytes = 32
	xattrEntryHeadBytes = 16
)

func uint32At(structure []byte, at int) int64 {
	return int64(binary.LittleEndian.Uint32(structure[at:]))
}

// repair mends the two places where tar2ext4 departs from the ext4 format.
func repair(disk *os.File) error {
	super, err := tar2ext4.ReadExt4SuperBlockReadSeeker(io.NewSectionReader(disk, 0, blockBytes))
	if err != nil {
		return err
	}
	inodesPerGroup := int64(super.InodesPerGroup)
	descriptors := make([]byte, super.InodesCount/super.InodesPerGroup*groupDescriptorBytes)
	if _, err := disk.ReadAt(descriptors, blockBytes); err != nil {
		return err
	}
	// e2fsck wants the bits past a group's last inode set.
	padding := bytes.Repeat([]byte{0xff}, int(blockBytes-inodesPerGroup/8))
	node := make([]byte, inodeBytes)
	for group := range slices.Chunk(descriptors, groupDescriptorBytes) {
		if _, err := disk.WriteAt(padding, uint32At(group, inodeBitmapAt)*blockBytes+inodesPerGroup/8); err != nil {
			return err
		}
		table := bufio.NewReader(io.NewSectionReader(disk, uint32At(group, inodeTableAt)*blockBytes, inodesPerGroup*inodeBytes))
		for range inodesPerGroup {
			if _, err := io.ReadFull(table, node); err != nil {
				return err
			}
			if block := uint32At(node, xattrBlockAt); block != 0 {
				if err := sortXattrBlock(disk, block*blockBytes); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

// sortXattrBlock orders a block's entries as the kernel's search expects. tar2ext4 sorts them
// with an inconsistent comparison, which leaves some attributes listed but unreadable.
func sortXattrBlock(disk *os.File, offset int64) error {
	block := make([]byte, blockBytes)
	if _, err := disk.ReadAt(block, offset); err != nil {
		return err
	}
	// An entry starts with the length of its name and the index of its namespace.
	var entries [][]byte
	for rest := block[xattrBlockHeadBytes:]; uint32At(rest, 0) != 0; {
		size := xattrEntryHeadBytes + (int(rest[0])+3)&^3
		entries, rest = append(entries, rest[:size]), rest[size:]
	}
	slices.SortFunc(entries, func(a, b []byte) int {
		return cmp.Or(cmp.Compare(a[1], b[1]), cmp.Compare(a[0], b[0]), bytes.Compare(a[xattrEntryHeadBytes:], b[xattrEntryHeadBytes:]))
	})
	_, err := disk.WriteAt(slices.Concat(entries...), offset+xattrBlockHeadBytes)
	return err
}
