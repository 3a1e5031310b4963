package check

import (
	"maps"
	"slices"

	"github.com/vmpool/vmpool/test/chaos/history"
)

// Idle is broken by a run in which too little happened to show anything.
const Idle Rule = "the run does enough"

// Shortfall returns the feats that have happened less often than the settings ask.
func Shortfall(h history.History) []Violation { return activity(newView(h)) }

func activity(v *view) (found findings) {
	done := feats(v)
	for _, feat := range slices.Sorted(maps.Keys(v.Settings.Least)) {
		if least := v.Settings.Least[feat]; done[feat] < least {
			found.add(Idle, v.end(), "%s: %d, and it takes %d", feat, done[feat], least)
		}
	}
	return found
}

func feats(v *view) map[history.Feat]int {
	done := map[history.Feat]int{history.FeatDelivery: len(deliveries(v))}
	count := func(feat history.Feat, happened bool) {
		if happened {
			done[feat]++
		}
	}
	for _, fault := range v.Faults {
		count(history.FeatFault, fault.Kind != history.Stall && fault.Began != history.Never)
	}
	drained := map[string]bool{}
	for _, host := range v.Hosts {
		count(history.FeatDrain, host.Drained && !drained[host.Name])
		drained[host.Name] = host.Drained
	}
	members := map[string]bool{}
	for _, pod := range v.pods {
		if len(pod.beats) == 0 {
			continue
		}
		leaving := pod.first(func(p history.Pod) bool { return p.Deleting || p.Ended() })
		count(history.FeatStart, true)
		count(history.FeatFork, pod.role == history.Forked)
		count(history.FeatFinish, leaving.Phase == "Succeeded" && !leaving.Deleting)
		count(history.FeatGiveUp, leaving.Phase == "Failed" && leaving.Disrupted)
		count(history.FeatDelete, leaving.Deleting && leaving.At < v.end())
		count(history.FeatReplacement, members[pod.name])
		members[pod.name] = pod.role == history.Member
		asleep := pod.while(func(p history.Pod) bool { return p.Sleep != "" })
		for i := 1; i < len(pod.beats); i++ {
			if before, beat := pod.beats[i-1], pod.beats[i]; beat.VM != before.VM && beat.Run == before.Run {
				slept := asleep.overlap(span{before.At, beat.At})
				count(history.FeatWake, slept)
				count(history.FeatMove, !slept)
			}
		}
	}
	return done
}
