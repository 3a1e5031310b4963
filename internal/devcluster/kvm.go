package devcluster

import (
	"bytes"
	"os"
	"path/filepath"

	"github.com/vmpool/vmpool/internal/debs"
)

// A /dev/kvm that runs no guest costs each new host 20 seconds to find out. Once one host has,
// later ones get no such device, until the machine reboots.
const (
	kvmDevice  = "/dev/kvm"
	bootIDFile = "/proc/sys/kernel/random/boot_id"
)

// kvmNote returns the file that says so, and what it holds during this boot.
func kvmNote() (path string, content []byte, err error) {
	cache, err := debs.CacheDir()
	if err != nil {
		return "", nil, err
	}
	content, err = os.ReadFile(bootIDFile)
	return filepath.Join(cache, "kvm-fails"), content, err
}

// noteThatKVMFails ignores errors, which only cost time.
func noteThatKVMFails() {
	if path, content, err := kvmNote(); err == nil && len(uselessDevices()) == 0 {
		_ = os.WriteFile(path, content, 0o644)
	}
}

func uselessDevices() []string {
	path, content, err := kvmNote()
	if noted, _ := os.ReadFile(path); err != nil || !bytes.Equal(noted, content) {
		return nil
	}
	return []string{kvmDevice}
}
