package system

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	"github.com/vmpool/vmpool/internal/guest/spawn"
)

// RenewNetwork changes only what differs between two descriptions, so that what a pod has done to
// its own network stays. After an error it may be called again.
func RenewNetwork(before, after *guestv1.Prepare) error {
	moved := after.Address != before.Address
	if before.Address == "" || after.Gateway != before.Gateway || after.GatewayMac != before.GatewayMac {
		if err := ConfigureNetwork(after); err != nil {
			return err
		}
	} else if !moved && after.Mtu == before.Mtu {
		return nil
	}
	link, err := netlink.LinkByName(Interface)
	if err != nil {
		return fmt.Errorf("find %s: %w", Interface, err)
	}
	if after.Mtu != 0 && after.Mtu != before.Mtu {
		if err := netlink.LinkSetMTU(link, int(after.Mtu)); err != nil {
			return fmt.Errorf("set the MTU to %d: %w", after.Mtu, err)
		}
	}
	if !moved || before.Address == "" {
		return nil
	}
	address := net.ParseIP(after.Address).To4()
	if address == nil {
		return fmt.Errorf("%q is not an IPv4 address", after.Address)
	}
	// The new one first: a device loses its routes with its last address.
	if err := netlink.AddrReplace(link, hostAddress(address)); err != nil {
		return fmt.Errorf("set the address: %w", err)
	}
	if err := netlink.AddrDel(link, hostAddress(net.ParseIP(before.Address).To4())); err != nil && !errors.Is(err, unix.EADDRNOTAVAIL) {
		return fmt.Errorf("remove the address %s: %w", before.Address, err)
	}
	return nil
}

func hostAddress(address net.IP) *netlink.Addr {
	return &netlink.Addr{IPNet: &net.IPNet{IP: address, Mask: net.CIDRMask(32, 32)}}
}

// Rename gives the VM a host name, and with it every UTS namespace of a process that still has the
// VM's old one. A namespace with a name of its own, such as a nested container's, keeps that.
func Rename(before, after string) error {
	const own = "/proc/self/ns/uts"
	current := hostname()
	if err := SetHostname(after); err != nil {
		return err
	}
	shared, err := os.Readlink(own)
	if err != nil {
		return err
	}
	processes, err := os.ReadDir("/proc")
	if err != nil {
		return err
	}
	seen := map[string]bool{shared: true}
	for _, process := range processes {
		if first := process.Name()[0]; first < '0' || first > '9' {
			continue
		}
		path := filepath.Join("/proc", process.Name(), "ns/uts")
		// A process that has ended has no namespaces.
		if namespace, err := os.Readlink(path); err == nil && !seen[namespace] {
			seen[namespace] = true
			if err := renameNamespace(path, after, before, current); err != nil && !errors.Is(err, os.ErrNotExist) {
				return err
			}
		}
	}
	return nil
}

func renameNamespace(path, name string, oldNames ...string) error {
	namespace, err := os.Open(path)
	if err != nil {
		return err
	}
	defer namespace.Close()
	return spawn.OnThread(func() error {
		if err := unix.Setns(int(namespace.Fd()), unix.CLONE_NEWUTS); err != nil {
			return os.NewSyscallError("setns", err)
		}
		if !slices.Contains(oldNames, hostname()) {
			return nil
		}
		return SetHostname(name)
	})
}

func hostname() string {
	var name unix.Utsname
	_ = unix.Uname(&name) // fails only for a bad pointer
	return unix.ByteSliceToString(name.Nodename[:])
}

// SetHostname names the calling thread's UTS namespace.
func SetHostname(name string) error {
	if err := unix.Sethostname([]byte(name)); err != nil {
		return fmt.Errorf("set the host name to %q: %w", name, err)
	}
	return nil
}
