package network

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"

	"github.com/vmpool/vmpool/internal/ctxtime"
)

const (
	probeInterval = 500 * time.Millisecond
	// probeMisses is how many probes in a row a gateway may leave unanswered.
	probeMisses = 4
)

// uplinks are the machines that can pass this host's traffic on to other pools. A host that is
// those pools' gateway itself needs none.
func uplinks(t *topology) []netip.Addr {
	if t.self.relays || len(t.otherRanges) == 0 {
		return nil
	}
	return t.addresses(func(p peer) bool { return p.relays })
}

// keepUplink stays with the current gateway if it still is one, and else draws one, to share the load.
func keepUplink(t *topology, current netip.Addr) netip.Addr {
	candidates := uplinks(t)
	switch {
	case len(candidates) == 0:
		return netip.Addr{}
	case slices.Contains(candidates, current):
		return current
	}
	return candidates[rand.IntN(len(candidates))]
}

// watchUplink moves on from a gateway that has gone silent. It needs no controller to do so.
func (n *Network) watchUplink(ctx context.Context) {
	misses := 0
	for ctxtime.Sleep(ctx, probeInterval) {
		n.mu.Lock()
		uplink, t := n.uplink, n.topology
		n.mu.Unlock()
		if !uplink.IsValid() || t == nil {
			continue
		}
		// Through the overlay, so that it also fails when only that is broken.
		err := ping(overlayName(t.vni), t.self.address, uplink, probeInterval)
		if misses++; err == nil {
			misses = 0
		}
		if misses >= probeMisses {
			misses = 0
			n.leaveUplink(uplink, err)
		}
	}
}

func (n *Network) leaveUplink(silent netip.Addr, cause error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	candidates := uplinks(n.topology)
	if n.uplink != silent || len(candidates) < 2 {
		return
	}
	n.uplink = candidates[(slices.Index(candidates, silent)+1)%len(candidates)]
	n.metrics.uplinks.Inc()
	n.log.Warn("A gateway is silent, so using the next", "silent", silent, "next", n.uplink, "err", cause)
	if _, err := n.syncOverlay(); err != nil {
		n.log.Error("Could not change the gateway", "err", err)
	}
}

func ping(device string, from, to netip.Addr, timeout time.Duration) error {
	link, err := net.InterfaceByName(device)
	if err != nil {
		return err
	}
	conn, err := icmp.ListenPacket("ip4:icmp", from.String())
	if err != nil {
		return err
	}
	defer conn.Close()
	id := rand.IntN(1 << 16)
	request, err := (&icmp.Message{Type: ipv4.ICMPTypeEcho, Body: &icmp.Echo{ID: id}}).Marshal(nil)
	if err != nil {
		return err
	}
	if err := conn.SetDeadline(time.Now().Add(timeout)); err != nil {
		return err
	}
	if _, err := conn.IPv4PacketConn().WriteTo(request, &ipv4.ControlMessage{IfIndex: link.Index, Src: from.AsSlice()}, &net.IPAddr{IP: to.AsSlice()}); err != nil {
		return err
	}
	buffer := make([]byte, 1500)
	for {
		size, sender, err := conn.ReadFrom(buffer)
		if err != nil {
			return fmt.Errorf("no answer to a ping: %w", err)
		}
		if reply, err := icmp.ParseMessage(ipv4.ICMPTypeEchoReply.Protocol(), buffer[:size]); err == nil && reply.Type == ipv4.ICMPTypeEchoReply {
			if echo, ok := reply.Body.(*icmp.Echo); ok && echo.ID == id && sender.String() == to.String() {
				return nil
			}
		}
	}
}
