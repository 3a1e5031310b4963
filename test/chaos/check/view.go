package check

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/vmpool/vmpool/test/chaos/history"
)

// view is a history with its records sorted by what they are about.
type view struct {
	history.History
	pods  []*life
	byUID map[string]*life
}

// A life is all that is known of one pod. Each list is in the order of time.
type life struct {
	uid, name string
	role      history.Role
	states    []history.Pod
	beats     []history.Beat
}

func (l *life) String() string { return fmt.Sprintf("pod %s (%s)", l.name, l.uid) }

func newView(h history.History) *view {
	v := &view{History: h, byUID: map[string]*life{}}
	of := func(uid string) *life {
		if v.byUID[uid] == nil {
			v.byUID[uid] = &life{uid: uid}
			v.pods = append(v.pods, v.byUID[uid])
		}
		return v.byUID[uid]
	}
	for _, state := range h.Pods {
		pod := of(state.UID)
		pod.name, pod.role, pod.states = state.Name, state.Role, append(pod.states, state)
	}
	// Each host has its own recorder, so beats arrive out of order.
	v.Beats = slices.SortedStableFunc(slices.Values(h.Beats), func(a, b history.Beat) int { return cmp.Compare(a.At, b.At) })
	for _, beat := range v.Beats {
		pod := of(beat.Pod)
		pod.beats = append(pod.beats, beat)
	}
	return v
}

// first returns the pod's first state of some kind. If there is none, its time is Never.
func (l *life) first(is func(history.Pod) bool) history.Pod {
	if i := slices.IndexFunc(l.states, is); i >= 0 {
		return l.states[i]
	}
	return history.Pod{At: history.Never}
}

// stateAt returns what the API showed at a time, and a pod that is Gone if it showed nothing yet.
func (l *life) stateAt(at history.Time) history.Pod {
	state := history.Pod{Gone: true}
	for _, next := range l.states {
		if next.At <= at {
			state = next
		}
	}
	return state
}

// while returns the times in which the pod's state was of some kind.
func (l *life) while(is func(history.Pod) bool) (all spans) {
	for i, state := range l.states {
		if !is(state) {
			continue
		}
		end := history.Never
		if i+1 < len(l.states) {
			end = l.states[i+1].At
		}
		all = append(all, span{state.At, end})
	}
	return all
}

// beatAfter returns the index of the first beat that is later than a time.
func (l *life) beatAfter(at history.Time) int {
	i, _ := slices.BinarySearchFunc(l.beats, at+1, func(b history.Beat, at history.Time) int { return cmp.Compare(b.At, at) })
	return i
}

// hostsDuring returns the hosts that may have had the pod's VM in a span.
func (l *life) hostsDuring(s span) []string {
	var hosts []string
	for i, state := range l.states {
		if state.At <= s.to && (i+1 == len(l.states) || l.states[i+1].At >= s.from) {
			hosts = append(hosts, state.Host, state.MovingTo)
		}
	}
	for _, beat := range l.beats[max(l.beatAfter(s.from)-1, 0):l.beatAfter(s.to)] {
		hosts = append(hosts, beat.Host)
	}
	slices.Sort(hosts)
	return slices.DeleteFunc(slices.Compact(hosts), func(host string) bool { return host == "" })
}

func hits(fault history.Fault, hosts []string) bool {
	return slices.ContainsFunc(fault.Machines, func(machine string) bool { return slices.Contains(hosts, machine) })
}

// faultsOn returns the faults with an effect that were aimed at a pod, or at one of its hosts as a whole.
func (v *view) faultsOn(effect history.Effect, uid string, hosts []string) (faults []history.Fault) {
	for _, fault := range v.Faults {
		if fault.Kind.Has(effect) && (fault.Pod == "" && hits(fault, hosts) || fault.Pod != "" && fault.Pod == uid) {
			faults = append(faults, fault)
		}
	}
	return faults
}

// crashed reports whether a fault may have ended the pod's VM in a span.
func (v *view) crashed(pod *life, s span) bool {
	return slices.ContainsFunc(v.faultsOn(history.Crashes, pod.uid, pod.hostsDuring(s)), func(fault history.Fault) bool {
		return s.overlaps(span{fault.From, fault.To})
	})
}

// comeback is how long a process takes to start and be heard again.
const comeback = 5 * time.Second

// hindered returns the times in which the pool had no leader, or one of the hosts could not obey it.
// A time limit does not run in them.
func (v *view) hindered(except int, hosts ...string) (all spans) {
	for _, fault := range v.Faults {
		switch {
		case fault.ID == except:
		case fault.Kind.Has(history.Leaderless):
			all = append(all, span{fault.From, fault.To + v.Settings.LeaderLease + comeback})
		case fault.Kind.Has(history.Hinders) && hits(fault, hosts):
			all = append(all, span{fault.From, fault.To + comeback})
		}
	}
	return all
}

// noFault is the ID of none.
const noFault = 0

// recovery is how long a pod may take to run again once nothing is in its way. It covers the
// back-off of a VM that has crashed several times.
func (v *view) recovery() time.Duration { return 20*time.Second + v.Settings.Slack }

// aftermath returns the time from a fault's start until the hosts have had a length of time to get over it.
func (v *view) aftermath(fault history.Fault, length time.Duration, hosts ...string) span {
	return span{fault.From, v.hindered(noFault, hosts...).after(fault.To, length)}
}

// happened returns the earliest time at which a change that a watch showed can have been made.
func (v *view) happened(seen history.Time) history.Time {
	earliest := seen
	for _, fault := range v.Faults {
		if fault.Kind.Has(history.Unwatched) && moment(seen).overlaps(span{fault.From, fault.To + v.Settings.Slack}) {
			earliest = min(earliest, fault.From)
		}
	}
	return earliest
}

// census returns that of a stage. If there is none, its time is Never.
func (v *view) census(stage history.Stage) history.Census {
	if i := slices.IndexFunc(v.Censuses, func(c history.Census) bool { return c.Stage == stage }); i >= 0 {
		return v.Censuses[i]
	}
	return history.Census{At: history.Never}
}

// end returns the time up to which the history shows what pods did.
func (v *view) end() history.Time {
	if len(v.Beats) == 0 {
		return 0
	}
	if settled := v.census(history.Settled); settled.At != history.Never {
		return settled.At
	}
	return v.Beats[len(v.Beats)-1].At
}
