package system

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"sync"
	"time"
	"unsafe"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
)

// Interface is the VM's only network device.
const Interface = "eth0"

// SetClock sets the wall clock, which in a clone is behind by the template's age.
func SetClock(now time.Time) error {
	spec := unix.NsecToTimespec(now.UnixNano())
	return os.NewSyscallError("clock_settime", unix.ClockSettime(unix.CLOCK_REALTIME, &spec))
}

// Reseed makes the kernel's random numbers differ from those of every other clone.
func Reseed(seed []byte) error {
	random, err := unix.Open("/dev/urandom", unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("open /dev/urandom: %w", err)
	}
	defer unix.Close(random)
	// struct rand_pool_info: bits of entropy, length, bytes.
	info := binary.NativeEndian.AppendUint32(nil, uint32(8*len(seed)))
	info = append(binary.NativeEndian.AppendUint32(info, uint32(len(seed))), seed...)
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(random), unix.RNDADDENTROPY, uintptr(unsafe.Pointer(&info[0]))); errno != 0 {
		return fmt.Errorf("add the random seed: %w", errno)
	}
	if err := unix.IoctlSetInt(random, unix.RNDRESEEDCRNG, 0); err != nil {
		return fmt.Errorf("reseed the kernel's generator: %w", err)
	}
	return nil
}

func raiseLoopback() error {
	loopback, err := netlink.LinkByName("lo")
	if err != nil {
		return fmt.Errorf("find the loopback device: %w", err)
	}
	return netlink.LinkSetUp(loopback)
}

// bootInterface is looked up once, for the template.
var bootInterface = sync.OnceValues(func() (netlink.Link, error) {
	link, err := netlink.LinkByName(Interface)
	if err != nil {
		return nil, fmt.Errorf("find %s: %w", Interface, err)
	}
	return link, nil
})

func raiseInterface() error {
	link, err := bootInterface()
	if err != nil {
		return err
	}
	// No host carries IPv6, so a link-local address would only cost every VM its announcements.
	if err := SetSysctl("net.ipv6.conf."+Interface+".disable_ipv6", "1"); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := netlink.LinkSetUp(link); err != nil {
		return fmt.Errorf("bring %s up: %w", Interface, err)
	}
	return nil
}

// ConfigureNetwork gives the VM its address and a default route. The gateway's MAC is fixed, so
// the first packet waits for no ARP, here or on any host that the VM moves to.
func ConfigureNetwork(prepare *guestv1.Prepare) error {
	address, gateway := net.ParseIP(prepare.Address).To4(), net.ParseIP(prepare.Gateway).To4()
	if address == nil || gateway == nil {
		return fmt.Errorf("address %q and gateway %q must both be IPv4 addresses", prepare.Address, prepare.Gateway)
	}
	gatewayMAC, err := net.ParseMAC(prepare.GatewayMac)
	if err != nil {
		return fmt.Errorf("the gateway's MAC: %w", err)
	}
	kernel, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	defer kernel.Close()
	link, err := bootInterface()
	if err != nil {
		return err
	}
	if prepare.Mtu != 0 {
		if err := kernel.LinkSetMTU(link, int(prepare.Mtu)); err != nil {
			return fmt.Errorf("set the MTU to %d: %w", prepare.Mtu, err)
		}
	}
	if err := kernel.AddrReplace(link, hostAddress(address)); err != nil {
		return fmt.Errorf("set the address: %w", err)
	}
	index := link.Attrs().Index
	if err := kernel.NeighSet(&netlink.Neigh{LinkIndex: index, State: netlink.NUD_PERMANENT, IP: gateway, HardwareAddr: gatewayMAC}); err != nil {
		return fmt.Errorf("set the gateway's MAC: %w", err)
	}
	if err := kernel.RouteReplace(&netlink.Route{LinkIndex: index, Gw: gateway, Flags: int(netlink.FLAG_ONLINK)}); err != nil {
		return fmt.Errorf("set the default route: %w", err)
	}
	return nil
}

// UnconfigureNetwork undoes ConfigureNetwork. The route and the gateway's MAC go with the address.
func UnconfigureNetwork(prepare *guestv1.Prepare) error {
	link, err := bootInterface()
	if err == nil {
		err = netlink.AddrDel(link, hostAddress(net.ParseIP(prepare.Address).To4()))
	}
	if err != nil {
		return fmt.Errorf("remove the address: %w", err)
	}
	return nil
}
