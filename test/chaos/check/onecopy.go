package check

import "github.com/vmpool/vmpool/test/chaos/history"

// The rules of promise 1.
const (
	TwoCopies    Rule = "promise 1: one copy of a pod"
	RolledBack   Rule = "promise 1: no state is rolled back"
	BesideItself Rule = "promise 1: a replacement does not run beside its predecessor"
)

func oneCopy(v *view) (found findings) {
	named := map[string][]*life{}
	for _, pod := range v.pods {
		found = append(found, oneLine(pod)...)
		if pod.role != history.Member || len(pod.beats) == 0 {
			continue
		}
		for _, earlier := range named[pod.name] {
			if last, first := earlier.beats[len(earlier.beats)-1], pod.beats[0]; last.At >= first.At {
				found.addFor(earlier, BesideItself, first.At, "ran on %s until %s, after its replacement %s had started on %s",
					last.Host, history.Stamp(last.At), pod.uid, first.Host)
			}
		}
		named[pod.name] = append(named[pod.name], pod)
	}
	return found
}

// oneLine returns the first place at which a pod's beats do not follow from each other.
func oneLine(pod *life) (found findings) {
	leftVMs, leftRuns := map[int]bool{}, map[uint64]bool{}
	for i := 1; i < len(pod.beats) && len(found) == 0; i++ {
		before, beat := pod.beats[i-1], pod.beats[i]
		switch {
		case leftVMs[beat.VM] || leftRuns[beat.Run]:
			found.addFor(pod, TwoCopies, beat.At, "ran again in VM %d on %s, after VM %d on %s had taken over", beat.VM, beat.Host, before.VM, before.Host)
		case beat.Run == before.Run && beat.Count <= before.Count:
			found.addFor(pod, RolledBack, beat.At, "sent beat %d from VM %d on %s, after beat %d from VM %d on %s",
				beat.Count, beat.VM, beat.Host, before.Count, before.VM, before.Host)
		case beat.Run != before.Run && beat.Starts != 0 && beat.Starts <= before.Starts:
			found.addFor(pod, RolledBack, beat.At, "lost a flushed write: start %d on %s follows start %d on %s", beat.Starts, beat.Host, before.Starts, before.Host)
		}
		leftVMs[before.VM] = beat.VM != before.VM
		leftRuns[before.Run] = beat.Run != before.Run
	}
	return found
}
