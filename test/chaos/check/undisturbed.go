package check

import (
	"slices"
	"time"

	"github.com/vmpool/vmpool/test/chaos/history"
)

// The rules of promise 2. Faults of the controllers, the API server and hostd excuse none of these.
const (
	Paused     Rule = "promise 2: no VM pauses without cause"
	Restarted  Rule = "promise 2: no pod restarts without cause"
	Failed     Rule = "promise 2: no pod fails without cause"
	Evicted    Rule = "promise 2: no pod is evicted"
	NoDelivery Rule = "promise 2: traffic between pods goes on"
)

func undisturbed(v *view) (found findings) {
	for _, pod := range v.pods {
		if len(pod.beats) > 0 {
			found = slices.Concat(found, pauses(v, pod), restarts(v, pod), ending(v, pod))
		}
	}
	return slices.Concat(found, stops(v), traffic(v))
}

// longestGap is how long a running pod may go without a beat.
func (v *view) longestGap() time.Duration { return time.Second + v.Settings.Slack/2 }

func pauses(v *view, pod *life) (found findings) {
	leaving := pod.first(func(p history.Pod) bool { return p.Deleting || p.Gone || p.Ended() })
	end := min(v.happened(leaving.At), v.end())
	for i, beat := range pod.beats {
		gap := span{beat.At, end}
		if i+1 < len(pod.beats) {
			gap.to = min(pod.beats[i+1].At, end)
		}
		if beat.Last || gap.to-gap.from <= v.longestGap() {
			continue
		}
		hosts := pod.hostsDuring(gap)
		excused := slices.Concat(v.mayBeFenced(hosts...), v.handled(pod, hosts))
		for _, fault := range v.faultsOn(history.Crashes|history.Freezes|history.Destroys, pod.uid, hosts) {
			if fault.Pod != "" {
				excused = append(excused, v.aftermath(fault, v.recovery(), hosts...))
			}
		}
		for _, bare := range excused.gaps(gap) {
			if bare.to-bare.from > v.longestGap() {
				found.addFor(pod, Paused, bare.from, "on %s sent nothing from %s to %s, and nothing excuses %s to %s", beat.Host,
					history.Stamp(gap.from), history.Stamp(gap.to), history.Stamp(bare.from), history.Stamp(bare.to))
			}
		}
	}
	return found
}

// handled returns the times in which the pod was being moved, saved or kept asleep. Those steps pause
// it, for longer if a fault interrupts them.
func (v *view) handled(pod *life, hosts []string) (all spans) {
	steps := pod.while(func(p history.Pod) bool { return p.MovingTo != "" || p.WantsSleep || p.Sleep != "" })
	saving := map[string]int{}
	for _, snapshot := range v.Snapshots {
		if snapshot.Pod != pod.uid {
			continue
		}
		if _, seen := saving[snapshot.Name]; !seen {
			saving[snapshot.Name], steps = len(steps), append(steps, span{snapshot.At, history.Never})
		}
		if step := &steps[saving[snapshot.Name]]; snapshot.Ready || snapshot.Gone {
			step.to = min(step.to, snapshot.At)
		}
	}
	hindered := v.hindered(noFault, hosts...)
	for _, step := range steps {
		all = append(all, span{v.happened(step.from), hindered.after(step.to, comeback)})
	}
	return all
}

// mayBeFenced returns the times in which one of the hosts may have lost its lease, or not yet have
// got over that: it was silenced, or it had no leader while most of the others were.
func (v *view) mayBeFenced(hosts ...string) spans { return v.unleased(v.recovery(), hosts) }

// mayBeGivenUp leaves out of those times the ones in which every silence was shorter than a lease.
func (v *view) mayBeGivenUp(hosts ...string) spans {
	var long spans
	for _, silence := range v.unleased(comeback, hosts).joined() {
		if silence.to-silence.from >= v.Settings.HostLease+comeback {
			long = append(long, silence)
		}
	}
	for _, fault := range v.faultsOn(history.Silences, "", hosts) {
		if fault.Kind == history.DeclaredDead || fault.Kind == history.HostLoss {
			long = append(long, span{fault.From, fault.To})
		}
	}
	return slices.DeleteFunc(v.mayBeFenced(hosts...), func(s span) bool { return !long.overlap(s) })
}

// unleased is mayBeFenced for hosts that take that long to get over a silence.
func (v *view) unleased(recovery time.Duration, hosts []string) (all spans) {
	var silent []history.Fault
	for _, fault := range v.Faults {
		switch {
		case fault.Kind == history.Stall, fault.Kind.Has(history.Silences) && hits(fault, hosts):
			all = append(all, v.aftermath(fault, recovery, hosts...))
		case fault.Kind.Has(history.Unkeeps) && hits(fault, hosts):
			all = append(all, v.aftermath(fault, comeback, hosts...))
		case fault.Kind.Has(history.Silences):
			// A host that comes back under another name or address is no witness until the leader says so.
			if fault.Kind == history.NewAddress || fault.Kind == history.HostLoss || fault.Kind == history.DeclaredDead {
				fault.To = v.aftermath(fault, comeback, fault.Machines...).to
			}
			fault.To += comeback
			silent = append(silent, fault)
		}
	}
	leaderless := v.hindered(noFault, hosts...)
	for _, latest := range silent {
		others, until := map[string]bool{}, history.Never
		for _, fault := range silent {
			if fault.From <= latest.From && latest.From <= fault.To {
				others[fault.Machines[0]], until = true, min(until, fault.To)
			}
		}
		if len(others) > sparableWitnesses && leaderless.overlap(span{latest.From, until}) {
			all = append(all, span{latest.From, leaderless.after(until, recovery)})
		}
	}
	return all
}

// sparableWitnesses is how many of its four a host can do without.
const sparableWitnesses = 2

// stops finds a keeper's pause however short it is, if a sample met it.
func stops(v *view) (found findings) {
	reported := map[string]bool{}
	for _, sample := range v.Samples {
		for _, vm := range sample.VMs {
			if vm.Stopped && !reported[sample.Host] && !v.mayBeFenced(sample.Host).overlap(moment(sample.At)) {
				reported[sample.Host] = true
				found = append(found, Violation{Paused, sample.At, vm.Pod, "the QEMU of pod " + vm.Pod + " is stopped on " + sample.Host + ", which has no reason to lack its lease"})
			}
		}
	}
	return found
}

func restarts(v *view, pod *life) (found findings) {
	for i := 1; i < len(pod.beats); i++ {
		if before, beat := pod.beats[i-1], pod.beats[i]; beat.Run != before.Run && !v.crashed(pod, span{before.At, beat.At}) {
			found.addFor(pod, Restarted, beat.At, "started afresh on %s, after a last beat on %s at %s", beat.Host, before.Host, history.Stamp(before.At))
		}
	}
	return found
}

func ending(v *view, pod *life) (found findings) {
	state := pod.first(func(p history.Pod) bool { return p.Deleting || p.Gone || p.Ended() })
	asked := slices.ContainsFunc(v.Orders, func(order history.Order) bool {
		return order.Action == history.Delete && order.Pod == pod.uid && order.At <= state.At
	})
	if state.At == history.Never || asked || state.Phase == "Succeeded" {
		return nil
	}
	last := pod.beats[max(pod.beatAfter(state.At)-1, 0)]
	silence := span{min(last.At, state.At), state.At}
	hosts := pod.hostsDuring(silence)
	damaged := slices.ContainsFunc(v.faultsOn(history.Destroys, pod.uid, nil), func(fault history.Fault) bool { return fault.From <= state.At })
	switch givenUp := v.mayBeGivenUp(hosts...).overlap(silence); {
	case damaged, pod.role == history.Once && v.crashed(pod, silence):
	// The StatefulSet deletes a failed pod at once, so after an outage the watch may show only that.
	case givenUp && (state.Ended() || v.happened(state.At) < state.At):
	case state.Ended():
		found.addFor(pod, Failed, state.At, "on %s failed as %q", last.Host, state.Reason)
	default:
		found.addFor(pod, Evicted, state.At, "on %s was deleted, and not by the workload", last.Host)
	}
	return found
}
