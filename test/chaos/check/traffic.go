package check

import (
	"net/netip"
	"slices"
	"time"

	"github.com/vmpool/vmpool/test/chaos/beat"
	"github.com/vmpool/vmpool/test/chaos/history"
)

// A delivery is a beat that reached an address.
type delivery struct {
	to netip.Addr
	id beat.ID
}

func deliveries(v *view) map[delivery]bool {
	all := map[delivery]bool{}
	for _, receiver := range v.Beats {
		for _, id := range receiver.Heard {
			all[delivery{receiver.From, id}] = true
		}
	}
	return all
}

// A path is the way from one VM to another, once a beat has taken it.
type path struct {
	// lost are the times of the beats that went missing in a row.
	lost     []history.Time
	reported bool
}

// mostLost is how many beats in a row may go missing on a path.
const mostLost = 2

// traffic finds paths that worked, and then lost beats while both VMs ran.
func traffic(v *view) (found findings) {
	delivered, paths := deliveries(v), map[[2]int]*path{}
	// latest is the last beat from each address.
	latest := map[netip.Addr]history.Beat{}
	for _, sent := range v.Beats {
		latest[sent.From] = sent
		receiver, known := latest[sent.To]
		key := [2]int{sent.VM, receiver.VM}
		way := paths[key]
		switch {
		case !known:
		case delivered[delivery{sent.To, beat.ID{From: sent.From, Count: sent.Count}}]:
			paths[key] = &path{}
		case way == nil || way.reported:
		case !v.listening(receiver, sent.At) || v.mayBeLost(sent, receiver):
			way.lost = nil
		default:
			if way.lost = append(way.lost, sent.At); len(way.lost) > mostLost {
				way.reported = true
				found.addFor(v.byUID[sent.Pod], NoDelivery, way.lost[0], "on %s sent %d beats up to %s that %s on %s never got",
					sent.Host, len(way.lost), history.Stamp(sent.At), v.byUID[receiver.Pod], receiver.Host)
			}
		}
	}
	return found
}

// listening reports whether the VM that sent a beat was running at a later time, and for a while after.
func (v *view) listening(last history.Beat, at history.Time) bool {
	const while = 2 * time.Second
	pod := v.byUID[last.Pod]
	next := pod.beatAfter(at + while)
	return at-last.At < while && next < len(pod.beats) && pod.beats[next].VM == last.VM && pod.beats[next].Run == last.Run
}

// mayBeLost reports whether a host was off the network, or the routes had yet to follow the receiver.
func (v *view) mayBeLost(sent, receiver history.Beat) bool {
	hosts := []string{sent.Host, receiver.Host}
	var excused spans
	for _, fault := range v.faultsOn(history.Silences, "", hosts) {
		excused = append(excused, v.aftermath(fault, comeback, hosts...))
	}
	return slices.Concat(excused, v.handled(v.byUID[receiver.Pod], hosts)).overlap(moment(sent.At))
}
