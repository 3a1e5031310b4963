package diskimage

import (
	"encoding/binary"
	"fmt"
	"os"
)

const (
	clusterBits  = 16
	clusterBytes = 1 << clusterBits
	// Each entry of the L1 table leads to a cluster of 8-byte entries, each for a cluster.
	bytesPerL1Entry = clusterBytes / 8 * clusterBytes
	// maxOverlayBytes is well within what one cluster of refcount table covers.
	maxOverlayBytes = 15 << 40
)

// The first clusters of an overlay.
const (
	refcountTableCluster = 1 + iota
	refcountBlockCluster
	l1Cluster
)

// WriteOverlay makes an empty file a qcow2 disk with nothing of its own. It names no base, which
// QEMU is given as an open file.
func WriteOverlay(file *os.File, size int64) error {
	if size <= 0 || size > maxOverlayBytes || size%sectorBytes != 0 {
		return fmt.Errorf("no overlay can have %d bytes", size)
	}
	l1Entries := (size + bytesPerL1Entry - 1) / bytesPerL1Entry
	h := header{
		Magic: qcow2Magic, Version: 3, ClusterBits: clusterBits, Size: uint64(size),
		L1Entries: uint32(l1Entries), L1Offset: l1Cluster * clusterBytes,
		RefcountTableOffset: refcountTableCluster * clusterBytes, RefcountTableClusters: 1, RefcountOrder: 4,
	}
	h.HeaderBytes = uint32(binary.Size(h))
	head, err := binary.Append(nil, binary.BigEndian, h)
	if err != nil {
		return err
	}
	clusters := l1Cluster + (l1Entries*8+clusterBytes-1)/clusterBytes
	var refcounts []byte
	for range clusters {
		refcounts = binary.BigEndian.AppendUint16(refcounts, 1)
	}
	table := binary.BigEndian.AppendUint64(nil, refcountBlockCluster*clusterBytes)
	for cluster, content := range [][]byte{head, table, refcounts} {
		if _, err := file.WriteAt(content, int64(cluster)*clusterBytes); err != nil {
			return err
		}
	}
	return file.Truncate(clusters * clusterBytes)
}
