package check

import (
	"slices"
	"time"

	"github.com/vmpool/vmpool/test/chaos/history"
)

// The rules of promise 4.
const (
	StillReady    Rule = "promise 4: a silent host's pods turn not Ready"
	NotFenced     Rule = "promise 4: a host that is cut off pauses its pods"
	NotGivenUp    Rule = "promise 4: a silent host's pods are given up in time"
	GivenUpEarly  Rule = "promise 4: a host is given up only after its lease"
	NotDisrupted  Rule = "promise 4: a pod that is given up has DisruptionTarget"
	RanAfterwards Rule = "promise 4: a pod that is given up or deleted runs no more"
)

const (
	notReadyLimit = 10 * time.Second
	// pauseLimit is counted from the end of the lease, and is within the shortest margin that a leader waits.
	pauseLimit = 3 * time.Second
	// giveUpLimit is counted from the end of the lease. With the default lease they make 60 s.
	giveUpLimit = 40 * time.Second
)

func fencing(v *view) (found findings) {
	for _, fault := range v.Faults {
		if fault.Kind.Has(history.Isolates) {
			found = slices.Concat(found, pausing(v, fault), givingUp(v, fault))
		}
	}
	leases := map[string]string{}
	for _, host := range v.Hosts {
		if host.Lease == "Expired" && leases[host.Name] != "Expired" && !v.mayExpire(host) {
			found.add(GivenUpEarly, host.At, "the lease of %s is Expired, and no fault has silenced it for that long", host.Name)
		}
		leases[host.Name] = host.Lease
	}
	for _, pod := range v.pods {
		over := pod.first(func(p history.Pod) bool { return p.Phase == "Failed" || p.Gone })
		if next := pod.beatAfter(over.At); next < len(pod.beats) {
			found.addFor(pod, RanAfterwards, pod.beats[next].At, "ran on %s, although the API had shown it failed or gone at %s", pod.beats[next].Host, history.Stamp(over.At))
		}
		// A server has no way to fail by itself.
		if over.Phase == "Failed" && pod.role != history.Once && !over.Deleting && !over.Gone && !over.Disrupted {
			found.addFor(pod, NotDisrupted, over.At, "failed as %q", over.Reason)
		}
	}
	return found
}

func pausing(v *view, fault history.Fault) (found findings) {
	paused := span{fault.Began + v.Settings.HostLease + pauseLimit, fault.Healing}
	for _, beat := range v.Beats {
		if beat.Host == fault.Machines[0] && paused.from < beat.At && beat.At < paused.to {
			found.addFor(v.byUID[beat.Pod], NotFenced, beat.At, "still ran %s after the start of %s", history.Stamp(beat.At-fault.Began), fault)
			break
		}
	}
	return found
}

func givingUp(v *view, fault history.Fault) (found findings) {
	host, hindered := fault.Machines[0], v.hindered(fault.ID)
	notReady := hindered.after(fault.Began, notReadyLimit+v.Settings.Slack)
	// Giving up takes most of the witnesses. One other silent host leaves enough, and two may not.
	var silent spans
	for _, other := range v.Faults {
		if other.ID != fault.ID && other.Kind.Has(history.Silences) {
			s := v.aftermath(other, comeback)
			for _, earlier := range silent {
				if earlier.overlaps(s) {
					hindered = append(hindered, span{max(s.from, earlier.from), min(s.to, earlier.to)})
				}
			}
			silent = append(silent, s)
		}
	}
	givenUp := hindered.after(fault.Began, v.Settings.HostLease+giveUpLimit+v.Settings.Slack)
	lasted := func(until history.Time) bool { return until < min(fault.Healing, v.end()) }
	for _, pod := range v.pods {
		if state := pod.stateAt(notReady); lasted(notReady) && state.Host == host && state.Ready && !state.Gone {
			found.addFor(pod, StillReady, notReady, "is still Ready during %s", fault)
		}
		if state := pod.stateAt(givenUp); lasted(givenUp) && state.Host == host && !state.Ended() && !state.Gone {
			found.addFor(pod, NotGivenUp, givenUp, "is still %s during %s", state.Phase, fault)
		}
	}
	return found
}

// mayExpire reports whether the host was declared dead, or was silenced at least a lease ago and has
// not had the time to come back.
func (v *view) mayExpire(host history.Host) bool {
	for _, fault := range v.faultsOn(history.Silences, "", []string{host.Name}) {
		declared := fault.Kind == history.DeclaredDead || fault.Kind == history.HostLoss
		if declared && v.aftermath(fault, comeback).overlaps(moment(host.At)) {
			return true
		}
	}
	return slices.ContainsFunc(v.mayBeGivenUp(host.Name), func(silence span) bool {
		return silence.from+v.Settings.HostLease <= host.At && v.happened(host.At) <= silence.to
	})
}
