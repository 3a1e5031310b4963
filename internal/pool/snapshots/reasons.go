package snapshots

// The reasons of the Ready condition.
const (
	reasonReady = "Ready"
	// reasonDegraded is a snapshot that can be restored, and has fewer copies than it should.
	reasonDegraded = "Degraded"

	reasonCapturing = "Capturing"
	reasonImporting = "Importing"
	reasonCopying   = "Copying"

	reasonPodNotFound     = "PodNotFound"
	reasonPodNotInPool    = "PodNotInPool"
	reasonPodNotRunning   = "PodNotRunning"
	reasonPodEnded        = "PodEnded"
	reasonHostUnreachable = "HostUnreachable"
	reasonCaptureFailed   = "CaptureFailed"
	reasonCopyFailed      = "CopyFailed"
	reasonImportFailed    = "ImportFailed"
	reasonQuotaExceeded   = "QuotaExceeded"
	reasonUnavailable     = "Unavailable"
	reasonLost            = "Lost"
)

// The reasons of the Pushed condition.
const (
	reasonPushed     = "Pushed"
	reasonPushing    = "Pushing"
	reasonPushFailed = "PushFailed"
	reasonImported   = "Imported"
)

// inProgress reports whether a snapshot with that reason gets ready if it is only given time.
func inProgress(reason string) bool {
	return reason == reasonCapturing || reason == reasonImporting || reason == reasonCopying
}
