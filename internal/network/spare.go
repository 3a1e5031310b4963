package network

import (
	"crypto/rand"
	"fmt"
	"net/netip"
	"os"

	"github.com/vishvananda/netlink"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// sparePrefix starts the name of a tap that belongs to no address yet. It is under tapPrefix, so
// the guards hold for it even if something on the machine brings it up.
const sparePrefix = tapPrefix + "-"

// A Spare is the tap of a VM that waits for a pod. It is down, and so leads nowhere.
type Spare struct{ name string }

// NewSpare makes a tap that lasts as long as some process has the file open.
func NewSpare() (Spare, *os.File, error) {
	spare := Spare{sparePrefix + rand.Text()[:8]}
	tap, err := openTap(spare.name)
	if err != nil {
		return Spare{}, nil, fmt.Errorf("make tap %s: %w", spare.name, err)
	}
	return spare, tap, nil
}

// PlugSpare is Plug for a VM that has its tap already.
func (n *Network) PlugSpare(spare Spare, address netip.Addr, policy *podv1.NetworkPolicy) error {
	if err := forgetEarlierPod(address); err != nil {
		return err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if err := n.makeWay(address, policy); err != nil {
		return err
	}
	link, err := netlink.LinkByName(spare.name)
	if err == nil {
		err = netlink.LinkSetName(link, tapName(address))
	}
	if err == nil {
		link.Attrs().Name = tapName(address)
		err = n.configureTap(link, address)
	}
	if err != nil {
		return fmt.Errorf("turn tap %s into %s: %w", spare.name, tapName(address), err)
	}
	return nil
}
