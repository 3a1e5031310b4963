package rootfs

import (
	"archive/tar"
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
)

const paxXattrPrefix = "SCHILY.xattr."

// readXattrs returns the attributes to keep, as ext4 stores them, and their size in memory.
// The trusted namespace is dropped, because it would give orders to the guest's overlayfs,
// and so are namespaces that Linux does not have.
func readXattrs(header *tar.Header) (xattrs map[string]string, bytes int, err error) {
	const mapEntryBytes = 64
	for key, value := range header.PAXRecords {
		name, isXattr := strings.CutPrefix(key, paxXattrPrefix)
		namespace, rest, _ := strings.Cut(name, ".")
		switch {
		case !isXattr || rest == "":
			continue
		case len(name) > maxNameBytes:
			return nil, 0, fmt.Errorf("the name of extended attribute %.40q is too long", name)
		case name == "system.posix_acl_access" || name == "system.posix_acl_default":
			if value, err = ext4ACL(value); err != nil {
				return nil, 0, fmt.Errorf("%s: %w", name, err)
			}
		case namespace != "user" && namespace != "security":
			continue
		}
		if xattrs == nil {
			xattrs = map[string]string{}
		}
		xattrs[strings.Clone(name)] = strings.Clone(value)
		bytes += len(name) + len(value) + mapEntryBytes
	}
	return xattrs, bytes, nil
}

// ext4ACL converts an access control list from the form of getxattr(2) to the one on disk,
// which has another version and stores an ID only for named users and groups.
func ext4ACL(value string) (string, error) {
	const namedUser, namedGroup = 0x02, 0x08
	entries, known := strings.CutPrefix(value, "\x02\x00\x00\x00")
	if !known || len(entries)%8 != 0 {
		return "", fmt.Errorf("malformed access control list of %d bytes", len(value))
	}
	converted := []byte{1, 0, 0, 0}
	for entry := range slices.Chunk([]byte(entries), 8) {
		if tag := binary.LittleEndian.Uint16(entry); tag != namedUser && tag != namedGroup {
			entry = entry[:4]
		}
		converted = append(converted, entry...)
	}
	return string(converted), nil
}
