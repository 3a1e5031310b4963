package copies

import hostv1 "github.com/vmpool/vmpool/api/host/v1"

// VolumeNamespace stands for the namespace in the names of volumes' copies, since a PersistentVolume
// has none. No namespace can have this name.
const VolumeNamespace = "(volumes)"

// minVolumeCopies holds whatever the setting, since a volume is copied only to outlive its host.
const minVolumeCopies = 2

// ofVolume reports whether the snapshot is a volume's copy, which has no quota and is never pushed.
func (e *entry) ofVolume() bool {
	return e.name.GetOwnerKind() == hostv1.SnapshotName_OWNER_KIND_VOLUME
}
