package network

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/vishvananda/netlink"
	"google.golang.org/protobuf/proto"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/network/conntrack"
)

// Departure is the source's side of a move's pause. Its methods are called in the order in which
// they are declared, by one goroutine at a time.
type Departure struct {
	network         *Network
	address, target netip.Addr
	tap, overlay    netlink.Link
	table           *conntrack.Table
	recorder        packetSocket
	// listed is the pod's flows from before the pause. They hold for as long as changes is empty.
	listed  []conntrack.Flow
	changes packetSocket
	closing sync.Once
	// translations are the flows that Divert makes plain.
	translations []conntrack.Flow
}

// Depart is called just before a VM is paused to move to the host with the address target. It
// changes nothing, and records from now on what reaches the VM's tap: a paused QEMU takes a frame
// from its tap, and leaves it out of its state.
func (n *Network) Depart(address, target netip.Addr) (_ *Departure, err error) {
	n.mu.Lock()
	t := n.topology
	n.mu.Unlock()
	if t == nil || !t.hasPeer(target) {
		return nil, fmt.Errorf("this host has no route to the host %s", target)
	}
	d := &Departure{network: n, address: address, target: target}
	if d.overlay, err = netlink.LinkByName(overlayName(t.vni)); err != nil {
		return nil, fmt.Errorf("find %s: %w", overlayName(t.vni), err)
	}
	if d.tap, err = findTap(address); err != nil {
		return nil, err
	}
	// The file is from an earlier attempt.
	if err := n.store.remove(translationsFile(address)); err != nil {
		return nil, err
	}
	if d.table, err = conntrack.Open(); err != nil {
		return nil, err
	}
	if d.changes, err = openPacketSocket(d.tap.Attrs().Index, flowChanges); err != nil {
		d.table.Close()
		return nil, err
	}
	// A listing walks all of the kernel's buckets, which most pauses can be spared.
	if d.listed, err = d.table.Of(address); err == nil {
		// This comes last, since the VM gets twice what is recorded before its pause.
		d.recorder, err = openPacketSocket(d.tap.Attrs().Index, toGuest)
	}
	if err != nil {
		d.changes.close()
		d.table.Close()
		return nil, err
	}
	return d, nil
}

// Connections returns, once the VM is paused, what the target's Attract takes.
func (d *Departure) Connections() (*hostv1.Connections, error) {
	// A handshake ends with a plain ACK, which changes does not see.
	opening := slices.ContainsFunc(d.listed, func(flow conntrack.Flow) bool { return flow.State == conntrack.SynReceived })
	if opening || !d.changes.isEmpty() {
		var err error
		if d.listed, err = d.table.Of(d.address); err != nil {
			return nil, err
		}
	}
	live, err := fit(portable(d.listed, d.address), maxConnections)
	if err != nil {
		return nil, err
	}
	d.translations = translationsOf(live, d.address)
	return connectionsMessage(live), nil
}

// Divert sends the pod's traffic to the target, whose Attract has returned, until Undivert or
// Release. That outlasts the VM and this process. It returns what the target's Deliver takes.
func (d *Departure) Divert() (*hostv1.Frames, error) {
	n := d.network
	if len(d.translations) > 0 {
		if err := n.store.keepTranslations(d.address, d.translations); err != nil {
			return nil, fmt.Errorf("store the pod's Service connections: %w", err)
		}
	}
	for _, flow := range d.translations {
		if err := adopt(d.table, flow.Plain(), d.address, flow); err != nil {
			return nil, err
		}
	}
	n.tapRoutes.Lock()
	err := netlink.LinkSetAlias(d.tap, unroutedAlias)
	if err == nil {
		err = netlink.RouteReplace(&netlink.Route{
			Dst: ipNet(single(d.address)), Gw: d.target.AsSlice(), Src: n.config.Address.AsSlice(),
			LinkIndex: d.overlay.Attrs().Index, Flags: int(netlink.FLAG_ONLINK), Protocol: routeProtocol,
		})
	}
	n.tapRoutes.Unlock()
	if err != nil {
		return nil, fmt.Errorf("route %s to %s: %w", d.address, d.target, err)
	}
	frames, err := d.recorder.recorded()
	translateReplies(frames, d.translations)
	return &hostv1.Frames{Frames: frames}, err
}

// Close stops the recording, and undoes nothing. It may be repeated.
func (d *Departure) Close() {
	d.closing.Do(func() {
		d.recorder.close()
		d.changes.close()
		d.table.Close()
	})
}

// Undivert gives a VM that stays its traffic back, however far a Divert has come, in this process
// or an earlier one. What went to the target meanwhile is lost. Repeating it is harmless.
func (n *Network) Undivert(address netip.Addr) error {
	translations, readErr := n.store.translations(address)
	if readErr != nil {
		n.log.Warn("A pod that stays has lost its connections to Services", "address", address, "err", readErr)
	}
	if err := n.claim(address, translations); err != nil {
		return err
	}
	return n.store.remove(translationsFile(address))
}

// Release is Unplug for a pod that runs on another host: one that has moved away, or has not come
// after all. Its connections with this machine and the pods on it go on. Repeating it is harmless.
func (n *Network) Release(address netip.Addr) error {
	if err := n.detach(address); err != nil {
		return err
	}
	taps, err := listTaps()
	if err != nil {
		return err
	}
	here := []netip.Prefix{single(n.config.Address)}
	n.mu.Lock()
	if n.topology != nil {
		here = append(here, n.topology.self.clusterPrefixes...)
	}
	n.mu.Unlock()
	table, err := conntrack.Open()
	if err != nil {
		return err
	}
	defer table.Close()
	return disown(table, address, func(other netip.Addr) bool {
		return taps[other] != nil || slices.ContainsFunc(here, func(prefix netip.Prefix) bool { return prefix.Contains(other) })
	})
}

// isDiversion finds a route that Divert has put in the place of a tap's.
func isDiversion(route netlink.Route) bool {
	return route.Protocol == routeProtocol && route.Gw != nil && route.Priority < overlayMetric
}

func removeDiversion(address netip.Addr) error {
	routes, err := listRoutes()
	for _, route := range routes {
		if isDiversion(route) && prefixOf(route.Dst) == single(address) {
			err = errors.Join(err, netlink.RouteDel(&route))
		}
	}
	return err
}

func translationsFile(address netip.Addr) string { return "translations-" + address.String() }

// keepTranslations does not flush: the pod is paused, and a power cut would end it anyway.
func (s store) keepTranslations(address netip.Addr, flows []conntrack.Flow) error {
	message := connectionsMessage(flows)
	message.FormatVersion = storeFormat
	content, err := proto.Marshal(message)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(s.dir, translationsFile(address)), content, 0o600)
}

func (s store) translations(address netip.Addr) ([]conntrack.Flow, error) {
	content, err := os.ReadFile(filepath.Join(s.dir, translationsFile(address)))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	var message hostv1.Connections
	if err := proto.Unmarshal(content, &message); err != nil {
		return nil, err
	}
	if message.FormatVersion > storeFormat {
		return nil, errNewerFormat
	}
	flows, err := parseConnections(&message, address)
	if err != nil {
		return nil, err
	}
	return flows, nil
}
