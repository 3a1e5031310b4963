package api

// VolumeDriver is the CSI driver's name in the PersistentVolumes of every pool. No such program runs.
const VolumeDriver = "vmpool.io"

// Provisioner returns what a StorageClass names to have its claims provisioned by a pool.
func Provisioner(pool string) string { return VolumeDriver + "/" + pool }

// Annotations of a pool's PersistentVolumes. Those also have LabelPool, and AnnotationHost names the
// host that has the newest disk.
const (
	// AnnotationVolumeRecord is the pool's only record of where a volume's data is.
	AnnotationVolumeRecord = "vmpool.io/record"
	// AnnotationAcceptOlder, set by an operator, lets a lost volume go on from what its value names.
	AnnotationAcceptOlder = "vmpool.io/accept-older"

	// The pool writes these for people, and never reads them. AnnotationVolumeCopies lists the hosts
	// that answer and hold the last copy, and AnnotationVolumeCopied says when that was begun.
	AnnotationVolumeState   = "vmpool.io/state"
	AnnotationVolumeMessage = "vmpool.io/message"
	AnnotationVolumeCopies  = "vmpool.io/copies"
	AnnotationVolumeCopied  = "vmpool.io/copied-at"
)

// FinalizerVolume keeps a PersistentVolume until its data is deleted.
const FinalizerVolume = "vmpool.io/volume-data"
