package qemu

import (
	"cmp"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/internal/qemu/confine"
)

// CheckCgroups reports why VMs could not be capped with these settings. It changes nothing.
func CheckCgroups(config Config) error {
	node, err := confine.OpenNode(config.Contained)
	if err != nil {
		return err
	}
	defer node.Close()
	_, err = confine.OpenCgroups(node, cmp.Or(config.CgroupParent, DefaultCgroupParent))
	return err
}

// CheckKVM reports why KVM cannot be opened. Only NewLauncher, which boots a guest, shows that it works.
func CheckKVM() error {
	fd, err := unix.Open("/dev/kvm", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("open /dev/kvm: %w", err)
	}
	return unix.Close(fd)
}
