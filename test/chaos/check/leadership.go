package check

import (
	"cmp"
	"slices"
	"time"

	"github.com/vmpool/vmpool/test/chaos/history"
)

// The rules of promise 3.
const (
	NoSuccessor Rule = "promise 3: another replica takes over in time"
	StaleWrite  Rule = "promise 3: a deposed leader changes nothing"
	Regressed   Rule = "promise 3: a placement's generation never falls"
)

func leadership(v *view) (found findings) {
	for _, fault := range v.Faults {
		limit, applies := v.handoverLimit(fault.Kind)
		if !applies {
			continue
		}
		deadline := v.hindered(fault.ID).after(fault.Began, limit+v.Settings.Slack)
		// One that thaws or is heard again sooner may go on leading.
		gone := fault.Kind == history.LeaderStop || fault.Kind == history.LeaderKill || fault.Healing > deadline
		if gone && deadline < v.end() && v.succession(fault) > deadline {
			found.add(NoSuccessor, deadline, "nobody has taken the Lease after %s", fault)
		}
	}
	for _, pod := range v.pods {
		for i := 1; i < len(pod.states); i++ {
			if before, state := pod.states[i-1], pod.states[i]; state.Host != "" && state.Generation < before.Generation {
				found.addFor(pod, Regressed, state.At, "went from generation %d to %d on %s", before.Generation, state.Generation, state.Host)
			}
		}
	}
	return append(found, staleWrites(v)...)
}

func (v *view) handoverLimit(kind history.Kind) (time.Duration, bool) {
	crash := kind == history.LeaderKill || kind == history.LeaderFreeze || kind == history.LeaderCut
	if crash {
		return v.Settings.LeaderLease + 2*time.Second, true
	}
	return time.Second, kind == history.LeaderStop
}

// succession returns when the Lease first had another holder than at a fault's start.
func (v *view) succession(fault history.Fault) history.Time {
	var old string
	for _, leader := range v.Leaders {
		if leader.At <= fault.From {
			old = leader.Holder
		} else if leader.Holder != "" && leader.Holder != old {
			return leader.At
		}
	}
	return history.Never
}

// staleWrites finds writes that the API server received after another replica had written the Lease.
func staleWrites(v *view) (found findings) {
	// Until a leader notices that its Lease is deleted, there can be two.
	var twoLeaders spans
	for _, fault := range v.Faults {
		if fault.Kind == history.LeaseDelete {
			twoLeaders = append(twoLeaders, span{fault.From, fault.To + v.Settings.LeaderLease + v.Settings.Slack})
		}
	}
	lastOwn, reported := map[string]history.Write{}, map[string]history.Time{}
	for _, write := range slices.SortedStableFunc(slices.Values(v.Writes), func(a, b history.Write) int { return cmp.Compare(a.At, b.At) }) {
		if write.Resource == history.Election {
			lastOwn[write.Replica] = write
			continue
		}
		own := lastOwn[write.Replica]
		for _, other := range lastOwn {
			if other.At > own.Done && other.Done < write.At && reported[write.Replica] <= own.Done && !twoLeaders.overlap(moment(write.At)) {
				reported[write.Replica] = write.At
				found.add(StaleWrite, write.At, "%s wrote %s %s, although %s had written the Lease at %s",
					write.Replica, write.Resource, write.Name, other.Replica, history.Stamp(other.Done))
			}
		}
	}
	return found
}
