//go:build !amd64

package qemu

// readTSC is never reached here: NewLauncher refuses a bundle of another architecture first.
func readTSC() uint64 { return 0 }
