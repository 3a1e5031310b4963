package network

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/network/conntrack"
)

const (
	// maxConnections keeps the message under 3.5 MB.
	maxConnections = 50_000
	// clashAttempts allows for packets that make a new flow in the place of one just deleted.
	// A sender soon stops when the pod is paused.
	clashAttempts = 200
)

// A connection is translated on the host of the pod that began it, and nowhere else. Its other
// end's host tracks it plainly. So when that pod moves, the translation goes with it, and the hosts
// that it joins and leaves each swap one form for the other.
//
// A swap and a change of route can't be one step. A translated reply that went to another host
// would be lost, so the swap is always made while the route leads to the local tap, and the replies
// that get there untranslated are recorded and translated afterwards. The guest answers the
// untranslated one with a refusal that fits no connection, and is dropped.

// isMasqueraded reports whether a pod's flow leaves under an address of its host's.
func isMasqueraded(flow conntrack.Flow, pod netip.Addr) bool {
	seenAs := flow.Reply.Destination.Addr()
	return flow.Original.Source.Addr() == pod && seenAs != pod && seenAs.String() != Gateway
}

// leavesPlainFlow reports whether a host that a pod is not on must track the flow in another form.
func leavesPlainFlow(flow conntrack.Flow, pod netip.Addr) bool {
	return flow.Original.Source.Addr() == pod && flow.Reply.Destination.Addr() == pod && flow.Translated()
}

// isOthersTranslation finds a flow that reaches a pod through a Service or NodePort on this machine.
func isOthersTranslation(flow conntrack.Flow, pod netip.Addr) bool {
	return flow.Original.Source.Addr() != pod && flow.Redirected()
}

// portable returns a pod's live flows as its next host is to have them.
func portable(flows []conntrack.Flow, pod netip.Addr) (live []conntrack.Flow) {
	for _, flow := range flows {
		if flow.State == conntrack.TimeWait || flow.State == conntrack.Closed {
			continue
		}
		if flow.Original.Source.Addr() != pod {
			flow = flow.Plain()
		}
		live = append(live, flow)
	}
	return live
}

// fit leaves out what a pod can have any number of at no cost, so that it can't pin itself to its
// host by accident: first flows without an answer, then UDP ones.
func fit(flows []conntrack.Flow, limit int) ([]conntrack.Flow, error) {
	for _, expendable := range []func(conntrack.Flow) bool{
		func(flow conntrack.Flow) bool { return !flow.Answered },
		func(flow conntrack.Flow) bool { return flow.Protocol == unix.IPPROTO_UDP },
	} {
		excess := len(flows) - limit
		flows = slices.DeleteFunc(flows, func(flow conntrack.Flow) bool {
			drop := excess > 0 && expendable(flow)
			if drop {
				excess--
			}
			return drop
		})
	}
	if len(flows) > limit {
		return nil, fmt.Errorf("the pod has %d TCP connections, and a move takes at most %d", len(flows), limit)
	}
	return flows, nil
}

func connectionsMessage(flows []conntrack.Flow) *hostv1.Connections {
	direction := func(t conntrack.Tuple) *hostv1.Connection_Direction {
		return &hostv1.Connection_Direction{
			Source: binary.BigEndian.Uint32(t.Source.Addr().AsSlice()), SourcePort: uint32(t.Source.Port()),
			Destination: binary.BigEndian.Uint32(t.Destination.Addr().AsSlice()), DestinationPort: uint32(t.Destination.Port()),
		}
	}
	return &hostv1.Connections{Connections: each(flows, func(f conntrack.Flow) *hostv1.Connection {
		return &hostv1.Connection{
			Protocol: uint32(f.Protocol), Original: direction(f.Original), Reply: direction(f.Reply),
			Answered: f.Answered, TimeoutSeconds: f.TimeoutSeconds, TcpState: uint32(f.State),
		}
	})}
}

// parseConnections takes only what portable can have returned, so that no other pod is affected.
func parseConnections(message *hostv1.Connections, pod netip.Addr) ([]conntrack.Flow, error) {
	if count := len(message.GetConnections()); count > maxConnections {
		return nil, fmt.Errorf("%w: %d connections, and the limit is %d", ErrInvalid, count, maxConnections)
	}
	var p parser
	end := func(address, port uint32) netip.AddrPort {
		return netip.AddrPortFrom(addressOf(binary.BigEndian.AppendUint32(nil, address)), p.port(port))
	}
	tuple := func(d *hostv1.Connection_Direction) conntrack.Tuple {
		return conntrack.Tuple{Source: end(d.GetSource(), d.GetSourcePort()), Destination: end(d.GetDestination(), d.GetDestinationPort())}
	}
	flows := each(message.GetConnections(), func(c *hostv1.Connection) conntrack.Flow {
		flow := conntrack.Flow{
			Protocol: uint8(c.GetProtocol()), Original: tuple(c.GetOriginal()), Reply: tuple(c.GetReply()),
			Answered: c.GetAnswered(), TimeoutSeconds: max(c.GetTimeoutSeconds(), 1), State: conntrack.State(c.GetTcpState()),
		}
		if c.GetProtocol() != unix.IPPROTO_TCP && c.GetProtocol() != unix.IPPROTO_UDP || c.GetTcpState() > uint32(conntrack.LastState) {
			p.fail("a connection has the protocol %d and the state %d", c.GetProtocol(), c.GetTcpState())
		}
		if flow.Original.Source.Addr() != pod && (flow.Original.Destination.Addr() != pod || flow.Translated()) {
			p.fail("the connection from %s to %s is not one of %s", flow.Original.Source, flow.Original.Destination, pod)
		}
		return flow
	})
	return flows, p.err
}

// translationsOf returns the flows that leave a plain one behind.
func translationsOf(flows []conntrack.Flow, pod netip.Addr) []conntrack.Flow {
	return slices.DeleteFunc(slices.Clone(flows), func(flow conntrack.Flow) bool { return !leavesPlainFlow(flow, pod) })
}

// adopt makes the table have a pod's flow, in the place of any that are known to be in its way.
func adopt(table *conntrack.Table, flow conntrack.Flow, pod netip.Addr, known ...conntrack.Flow) error {
	if err := table.Add(flow, known...); !errors.Is(err, conntrack.ErrClash) {
		return err
	}
	return replace(table, flow, pod)
}

// replace puts a pod's flow in the place of those that it clashes with, unless they serve as well.
func replace(table *conntrack.Table, flow conntrack.Flow, pod netip.Addr) (err error) {
	for range clashAttempts {
		var holders []conntrack.Flow
		for _, tuple := range []conntrack.Tuple{flow.Original, flow.Reply} {
			holder, found, err := table.Find(flow.Protocol, tuple)
			switch {
			case err != nil:
				return err
			case !found:
				continue
			case isOthersTranslation(holder, pod):
				return nil
			case holder.Original == flow.Original && holder.Reply == flow.Reply, holder.Original == flow.Reply && holder.Reply == flow.Original:
				if refreshed, err := table.Refresh(flow); refreshed || err != nil {
					return err
				}
			}
			// The loser of a race is found by one direction only.
			holders = append(holders, conntrack.Flow{Protocol: flow.Protocol, Original: tuple})
		}
		if err = table.Add(flow, holders...); !errors.Is(err, conntrack.ErrClash) {
			break
		}
	}
	return err
}

// forgetRaces removes what the kernel keeps for a second of a UDP reply that raced with its
// translation. The guest's "port unreachable" for the untranslated reply would fit that.
func forgetRaces(table *conntrack.Table, translations []conntrack.Flow) error {
	for _, flow := range translations {
		if flow.Protocol != unix.IPPROTO_UDP {
			continue
		}
		loser, found, err := table.Find(flow.Protocol, flow.Reply.Reverse())
		if found && loser.Original == flow.Reply {
			err = table.Delete(flow.Plain())
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// masqueradeHere gives masqueraded flows this machine's address. A UDP flow may survive that, and
// a TCP connection is reset at its next packet. Left out, either could be taken for one that came
// from outside, and then never be masqueraded again.
func masqueradeHere(flows []conntrack.Flow, pod netip.Addr) (kept []conntrack.Flow) {
	sources := map[netip.Addr]netip.Addr{}
	for _, flow := range flows {
		if remote := flow.Reply.Source.Addr(); isMasqueraded(flow, pod) {
			if _, known := sources[remote]; !known {
				sources[remote] = sourceToward(remote)
			}
			flow.Reply.Destination = netip.AddrPortFrom(sources[remote], 0)
		}
		if flow.Reply.Destination.IsValid() {
			kept = append(kept, flow)
		}
	}
	return kept
}

// sourceToward returns an invalid address if there is no route.
func sourceToward(remote netip.Addr) netip.Addr {
	routes, err := netlink.RouteGet(remote.AsSlice())
	if err != nil || len(routes) == 0 {
		return netip.Addr{}
	}
	return addressOf(routes[0].Src)
}

// forgetEarlierPod removes what a pod that had this address, and has moved away, left here. The
// next must not inherit it, and so pass its policy.
func forgetEarlierPod(address netip.Addr) error {
	table, err := conntrack.Open()
	if err != nil {
		return err
	}
	defer table.Close()
	flows, err := table.Of(address)
	for _, flow := range flows {
		err = errors.Join(err, table.Delete(flow))
	}
	return err
}

// disown keeps, of a pod that runs elsewhere, only what the other end of a connection needs here.
func disown(table *conntrack.Table, pod netip.Addr, isHere func(netip.Addr) bool) error {
	flows, err := table.Of(pod)
	for _, flow := range flows {
		other := flow.Original.Source.Addr()
		if other == pod {
			other = flow.Reply.Source.Addr()
		}
		switch {
		case isOthersTranslation(flow, pod):
		case !isHere(other) || isMasqueraded(flow, pod):
			err = errors.Join(err, table.Delete(flow))
		case leavesPlainFlow(flow, pod):
			err = errors.Join(err, adopt(table, flow.Plain(), pod, flow))
		}
	}
	return err
}
