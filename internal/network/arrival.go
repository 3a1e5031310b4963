package network

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"

	"github.com/vishvananda/netlink"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/network/conntrack"
)

// unroutedAlias marks a tap whose pod's traffic goes to another host, so that no repair, by this
// process or the next, gives it a route.
const unroutedAlias = "the pod is on another host"

// Standby is Plug for a pod that still runs on another host. Nothing reaches the tap until Attract.
func (n *Network) Standby(address netip.Addr, policy *podv1.NetworkPolicy) (*os.File, error) {
	return n.plug(address, policy, unroutedAlias)
}

// Attract takes over a pod's connections and routes it to its tap, where frames wait for the VM.
// Release undoes it. Repeating it without connections is harmless.
func (n *Network) Attract(address netip.Addr, connections *hostv1.Connections) error {
	flows, err := parseConnections(connections, address)
	if err != nil {
		return err
	}
	if err := n.Deliver(address, &hostv1.Frames{Frames: [][]byte{decoy()}}); err != nil {
		return err
	}
	return n.claim(address, masqueradeHere(flows, address))
}

// claim makes this the host that has a pod's traffic.
func (n *Network) claim(address netip.Addr, flows []conntrack.Flow) error {
	tap, err := findTap(address)
	if err != nil {
		return err
	}
	table, err := conntrack.Open()
	if err != nil {
		return err
	}
	defer table.Close()
	translations := translationsOf(flows, address)
	var socket packetSocket
	if len(translations) > 0 {
		if socket, err = openPacketSocket(tap.Attrs().Index, toGuest); err != nil {
			return err
		}
		defer socket.close()
	}
	n.tapRoutes.Lock()
	err = errors.Join(n.routeToTap(tap, address), netlink.LinkSetAlias(tap, ""))
	n.tapRoutes.Unlock()
	if err != nil {
		return fmt.Errorf("route %s to its tap: %w", address, err)
	}
	for _, flow := range flows {
		// One failure must not cost a pod that stays its other connections.
		err = cmp.Or(err, adopt(table, flow, address))
	}
	if len(translations) == 0 {
		return err
	}
	frames, readErr := socket.recorded()
	if replies := translateReplies(frames, translations); len(replies) > 0 {
		socket.send(replies)
		err = cmp.Or(err, forgetRaces(table, translations))
	}
	return errors.Join(err, readErr)
}

// Deliver queues for a VM the frames that its last host has already translated and let through.
func (n *Network) Deliver(address netip.Addr, frames *hostv1.Frames) error {
	if len(frames.GetFrames()) == 0 {
		return nil
	}
	tap, err := findTap(address)
	if err != nil {
		return err
	}
	if err := trackOpenings(address, frames.Frames); err != nil {
		return err
	}
	socket, err := openPacketSocket(tap.Attrs().Index, nil)
	if err != nil {
		return err
	}
	defer socket.close()
	if lost := socket.send(frames.Frames); lost > 0 {
		n.log.Warn("A moved pod's tap did not take all of its frames", "address", address, "lost", lost, "of", len(frames.Frames))
	}
	return nil
}

// trackOpenings adds the connections that were opened after the source had listed them. The pod's
// answers would otherwise be dropped.
func trackOpenings(address netip.Addr, frames [][]byte) error {
	opened := map[conntrack.Flow]bool{}
	for _, frame := range frames {
		if flow, ok := openedBy(frame, address); ok {
			opened[flow] = true
		}
	}
	if len(opened) == 0 {
		return nil
	}
	table, err := conntrack.Open()
	if err != nil {
		return err
	}
	defer table.Close()
	for flow := range opened {
		if err := table.Add(flow); err != nil && !errors.Is(err, conntrack.ErrClash) {
			return err
		}
	}
	return nil
}
