package check

import (
	"maps"
	"slices"

	"github.com/vmpool/vmpool/test/chaos/history"
)

// The rules of promise 6.
const (
	Unconverged Rule = "promise 6: status converges"
	Leaked      Rule = "promise 6: nothing leaks"
)

// spareGoroutines is how many more than at the start a program may have, as for idle connections.
const spareGoroutines = 30

func convergence(v *view) (found findings) {
	for _, stage := range []history.Stage{history.Fresh, history.Settled, history.Emptied} {
		if census := v.census(stage); census.At == history.Never {
			found.add(Unconverged, v.end(), "the run ended before the stage %q", stage)
		} else {
			found = append(found, atRest(v, census)...)
		}
	}
	return found
}

// AtRest returns what All would hold against a census, so that a run can wait until there is nothing.
func AtRest(h history.History, census history.Census) []Violation { return atRest(newView(h), census) }

func atRest(v *view, census history.Census) findings {
	then := history.History{
		Pods:      until(v.Pods, func(p history.Pod) bool { return p.At > census.At }),
		Hosts:     until(v.Hosts, func(h history.Host) bool { return h.At > census.At }),
		Snapshots: until(v.Snapshots, func(s history.Snapshot) bool { return s.At > census.At }),
		Samples:   until(v.Samples, func(s history.Sample) bool { return s.At > census.At }),
	}
	found := slices.Concat(podsAtRest(v, then, census.At), hostsAtRest(then, census.At))
	for _, snapshot := range then.SnapshotsNow() {
		// With these there is no pod left to save.
		hopeless := snapshot.Reason == "PodNotFound" || snapshot.Reason == "PodEnded" || snapshot.Reason == "Lost"
		if census.Stage == history.Emptied || snapshot.Reason != "Ready" && !hopeless {
			found.add(Unconverged, census.At, "VMSnapshot %s is %q with %d copies", snapshot.Name, snapshot.Reason, snapshot.Copies)
		}
	}
	if census.Stage == history.Emptied {
		for _, pod := range then.PodsNow() {
			found.addFor(v.byUID[pod.UID], Unconverged, census.At, "is still there")
		}
		found = append(found, leaks(v.census(history.Fresh), census)...)
	}
	return found
}

func until[T any](records []T, later func(T) bool) []T {
	return slices.DeleteFunc(slices.Clone(records), later)
}

// podsAtRest holds each pod's status against what it really does. None is asleep by then.
func podsAtRest(v *view, then history.History, at history.Time) (found findings) {
	addresses := map[string]string{}
	for _, state := range then.PodsNow() {
		pod := v.byUID[state.UID]
		var last history.Beat
		if next := pod.beatAfter(at); next > 0 {
			last = pod.beats[next-1]
		}
		switch {
		case state.Deleting:
			found.addFor(pod, Unconverged, at, "is still Terminating on %q", state.Host)
		case state.Ended(), state.Reason == "SnapshotLost":
		case !state.Ready || state.MovingTo != "" || state.Sleep != "" || pod.role == history.Once || pod.role == history.Retried:
			found.addFor(pod, Unconverged, at, "is not at rest: %+v", state)
		case at-last.At > v.longestGap() || last.Host != state.Host || last.From.String() != state.Address:
			found.addFor(pod, Unconverged, at, "is Ready on %s as %s, but its last beat came from %q as %s at %s",
				state.Host, state.Address, last.Host, last.From, history.Stamp(last.At))
		case addresses[state.Address] != "":
			found.addFor(pod, Unconverged, at, "has the address %s, as has pod %s", state.Address, addresses[state.Address])
		default:
			addresses[state.Address] = state.Name
		}
	}
	return found
}

func hostsAtRest(then history.History, at history.Time) (found findings) {
	placed := map[string][]string{}
	for _, pod := range then.PodsNow() {
		if !pod.Ended() {
			placed[pod.Host] = append(placed[pod.Host], pod.UID)
		}
	}
	for _, host := range then.HostsNow() {
		if !host.Ready || host.Leased != "Witnessed" || host.Pods != int64(len(placed[host.Name])) {
			found.add(Unconverged, at, "%s has %d pods placed on it, and its status is %+v", host.Name, len(placed[host.Name]), host)
		}
	}
	for _, sample := range history.Latest(then.Samples, func(s history.Sample) string { return s.Host }) {
		for i, vm := range sample.VMs {
			twice := slices.ContainsFunc(sample.VMs[:i], func(other history.VM) bool { return other.Pod == vm.Pod })
			if twice || !slices.Contains(placed[sample.Host], vm.Pod) {
				found = append(found, Violation{Leaked, at, vm.Pod, sample.Host + " has a spare QEMU of pod " + vm.Pod})
			}
		}
	}
	return found
}

func leaks(fresh, emptied history.Census) (found findings) {
	usual := map[string]int{}
	for _, machine := range fresh.Machines {
		usual[machine.Program] = max(usual[machine.Program], machine.Goroutines)
	}
	for _, machine := range emptied.Machines {
		if machine.Error != "" {
			found.add(Unconverged, emptied.At, "%s cannot be counted: %s", machine.Name, machine.Error)
		}
		for _, kind := range slices.Sorted(maps.Keys(machine.Holds)) {
			if held := machine.Holds[kind]; len(held) > 0 {
				found.add(Leaked, emptied.At, "%s still has %s, %d in all: %v", machine.Name, kind, len(held), held[:min(len(held), 5)])
			}
		}
		if machine.Goroutines > usual[machine.Program]+spareGoroutines {
			found.add(Leaked, emptied.At, "the %s on %s has %d goroutines, and had %d at the start", machine.Program, machine.Name, machine.Goroutines, usual[machine.Program])
		}
	}
	return found
}
