// Package diskimage checks the disks that full VMs boot from, and makes their overlays. It reads
// only headers: the rest of a user's disk is left to QEMU, in its jail.
package diskimage

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
)

// Format is QEMU's name for the format of a disk.
type Format string

// The formats that a disk can have.
const (
	Raw   Format = "raw"
	QCOW2 Format = "qcow2"
)

const (
	sectorBytes = 512
	qcow2Magic  = 0x514649fb
	// externalData is a bit of header.IncompatibleFeatures.
	externalData = 1 << 2
)

// header begins a qcow2 file. Version 2 has it only up to SnapshotsOffset.
type header struct {
	Magic, Version                  uint32
	BackingOffset                   uint64
	BackingBytes, ClusterBits       uint32
	Size                            uint64
	Encryption, L1Entries           uint32
	L1Offset, RefcountTableOffset   uint64
	RefcountTableClusters, Snapshot uint32
	SnapshotsOffset                 uint64

	IncompatibleFeatures, CompatibleFeatures, AutoclearFeatures uint64
	RefcountOrder, HeaderBytes                                  uint32
}

// Inspect returns a disk's format and the size that a guest sees, or why it cannot be booted.
func Inspect(disk *io.SectionReader) (Format, int64, error) {
	first := make([]byte, sectorBytes)
	if _, err := disk.ReadAt(first, 0); errors.Is(err, io.EOF) {
		return "", 0, fmt.Errorf("the disk has only %d bytes", disk.Size())
	} else if err != nil {
		return "", 0, err
	}
	var h header
	if _, err := binary.Decode(first, binary.BigEndian, &h); err != nil {
		return "", 0, err
	}
	switch {
	case h.Magic != qcow2Magic && string(first[sectorBytes-2:]) != "\x55\xaa":
		return "", 0, errors.New("the disk is neither qcow2 nor raw with a boot sector or a partition table; decompress or convert it first")
	case h.Magic != qcow2Magic:
		return Raw, disk.Size(), nil
	case h.Version != 2 && h.Version != 3:
		return "", 0, fmt.Errorf("the disk is qcow of version %d, and only 2 and 3 are read", h.Version)
	case h.BackingOffset != 0:
		return "", 0, errors.New("the disk names a backing file; make it whole with `qemu-img convert`")
	case h.Version == 3 && h.IncompatibleFeatures&externalData != 0:
		return "", 0, errors.New("the disk names an external data file; make it whole with `qemu-img convert`")
	case h.Encryption != 0:
		return "", 0, errors.New("the disk is encrypted")
	case h.Size == 0 || h.Size >= 1<<62:
		return "", 0, fmt.Errorf("the disk claims a size of %d bytes", h.Size)
	}
	return QCOW2, int64(h.Size), nil
}
