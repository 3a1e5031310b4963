package check

import (
	"slices"
	"strings"
	"time"

	"github.com/vmpool/vmpool/test/chaos/history"
)

// The rules of promise 5.
const (
	Overcommitted Rule = "promise 5: no host is given more than it offers"
	RanAgain      Rule = "promise 5: a finished pod never runs again"
	SnapshotLost  Rule = "promise 5: a durable snapshot survives the loss of a host"
	NotAFork      Rule = "promise 5: a fork goes on from its snapshot"
)

// qemuMiB is the least that a host is charged for a VM beyond its RAM.
const qemuMiB = 80

func keeping(v *view) (found findings) {
	for _, sample := range v.Samples {
		var used int64
		for _, vm := range sample.VMs {
			used += vm.MemoryMiB + qemuMiB
		}
		if used > v.Settings.OfferedMiB {
			found.add(Overcommitted, sample.At, "%s has %d VMs that take %d MiB, and offers %d", sample.Host, len(sample.VMs), used, v.Settings.OfferedMiB)
		}
	}
	for _, pod := range v.pods {
		found = slices.Concat(found, finishing(pod), forking(v, pod))
		var copies []copyCount
		for _, state := range pod.states {
			copies = append(copies, copyCount{state.At, state.Copies, state.Reason == "SnapshotLost"})
		}
		if at, lost := v.lostTooEasily(copies); lost {
			found.addFor(pod, SnapshotLost, at, "has lost the snapshot that it sleeps on")
		}
	}
	for _, latest := range history.Latest(v.Snapshots, func(s history.Snapshot) string { return s.Name }) {
		var copies []copyCount
		for _, state := range v.Snapshots {
			if state.Name == latest.Name && (state.Ready || len(copies) > 0) {
				copies = append(copies, copyCount{state.At, state.Copies, state.Reason == "Lost"})
			}
		}
		if at, lost := v.lostTooEasily(copies); lost {
			found.add(SnapshotLost, at, "VMSnapshot %s was Ready, and is Lost", latest.Name)
		}
	}
	return found
}

func finishing(pod *life) (found findings) {
	ended := pod.first(history.Pod.Ended)
	if undone := pod.first(func(p history.Pod) bool { return p.At > ended.At && p.Phase != ended.Phase }); undone.At != history.Never {
		found.addFor(pod, RanAgain, undone.At, "went from %s to %s", ended.Phase, undone.Phase)
	}
	if next := pod.beatAfter(ended.At); ended.Phase == "Succeeded" && next < len(pod.beats) {
		found.addFor(pod, RanAgain, pod.beats[next].At, "ran on %s, although the API had shown it Succeeded at %s", pod.beats[next].Host, history.Stamp(ended.At))
	}
	if second := slices.IndexFunc(pod.beats, func(b history.Beat) bool { return b.Run != pod.beats[0].Run }); pod.role == history.Once && second >= 0 {
		found.addFor(pod, RanAgain, pod.beats[second].At, "started a second time on %s under restartPolicy Never", pod.beats[second].Host)
	}
	return found
}

func forking(v *view, pod *life) (found findings) {
	if pod.role != history.Forked || len(pod.beats) == 0 {
		return nil
	}
	snapshot := slices.IndexFunc(v.Snapshots, func(s history.Snapshot) bool { return s.Name == pod.states[0].Origin })
	first := pod.beats[0]
	if snapshot < 0 {
		found.addFor(pod, NotAFork, first.At, "runs on %s, and its VMSnapshot never existed", first.Host)
		return found
	}
	origin := v.byUID[v.Snapshots[snapshot].Pod]
	if slices.ContainsFunc(origin.beats, func(b history.Beat) bool { return b.Run == first.Run }) {
		return nil
	}
	// The origin may have been saved between two of its processes.
	if before := (span{0, first.At}); !v.crashed(pod, span{pod.states[0].At, first.At}) && !v.crashed(origin, before) {
		found.addFor(pod, NotAFork, first.At, "runs a process on %s that %s never had", first.Host, origin)
	}
	return found
}

// A copyCount is what the API said of a snapshot at a time.
type copyCount struct {
	at     history.Time
	copies int
	lost   bool
}

// lostTooEasily finds a loss that fewer than two destroyed copies explain.
func (v *view) lostTooEasily(states []copyCount) (history.Time, bool) {
	// noticeLimit is how long the API may go on counting a copy that is gone.
	const noticeLimit = 10 * time.Second
	loss := slices.IndexFunc(states, func(c copyCount) bool { return c.lost })
	if loss < 0 {
		return 0, false
	}
	whole := states[0].at
	for i, state := range states[:loss] {
		if state.copies >= 2 {
			whole = states[i+1].at
		}
	}
	destroyed := 0
	for _, fault := range v.Faults {
		takesCopies := fault.Kind == history.HostLoss || fault.Kind == history.DamagedRecord && strings.HasPrefix(fault.Detail, "snapshots/")
		if takesCopies && v.aftermath(fault, noticeLimit).overlaps(span{whole, states[loss].at}) {
			destroyed++
		}
	}
	return states[loss].at, destroyed < 2
}
