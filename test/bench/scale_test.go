//go:build e2e

package bench

import (
	"flag"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

var (
	scaleHosts = flag.Int("scale-hosts", 1000, "simulated hosts in the large pool")
	scalePods  = flag.Int("scale-pods", 20000, "pods that the large pool is given, and the null kubelet too")
	scaleTurns = flag.Int("scale-turns", 2, "batches in which each gets them")
	smallHosts = flag.Int("scale-small-hosts", 100, "hosts of the pool that the leader's CPU is compared with, or 0 for none")
)

func TestLargePool(t *testing.T) {
	podsPerHost := (*scalePods + *scaleHosts - 1) / *scaleHosts
	var small leaderCost
	if *smallHosts > 0 {
		t.Run("small", func(t *testing.T) {
			p := startSimulatedPool(t, *smallHosts, podsPerHost+1)
			small = p.leaderCost(p.takeTurn(byRuntimeClass, *smallHosts*podsPerHost))
		})
	}
	// The one spare place on each host leaves the pool nearly full, where refusals would show.
	p := startSimulatedPool(t, *scaleHosts, podsPerHost+1)
	size := fmt.Sprintf("%d pods on %d hosts", *scalePods, *scaleHosts)

	// The pool and the null kubelet take turns, so that both meet the same machine and an equally full cluster.
	t.Run("starts", func(t *testing.T) {
		p.Env = p.For(t)
		onNullKubelet := startNullKubelet(p.Env, *scalePods)
		var ours, reference turn
		for range *scaleTurns {
			reference = reference.add(p.takeTurn(onNullKubelet, *scalePods / *scaleTurns))
			p.profileCPU("starting", p.leader(), 10*time.Second)
			ours = ours.add(p.takeTurn(byRuntimeClass, *scalePods / *scaleTurns))
		}
		t.Logf("the pool: %v", ours)
		t.Logf("the null kubelet: %v", reference)
		report(t, figure{name: "pods Ready, to " + size, unit: perSecond, ours: sample{ours.rate()}, reference: sample{reference.rate()}, atLeast: 0.6})
		report(t, figure{name: "writes of a pod, bound to Ready", unit: plainNumber, ours: sample{ours.podWrites / float64(ours.pods)}, atMost: 2})
		report(t, figure{name: "placements that a host refused", unit: percent, ours: sample{p.refusedShare()}})
		report(t, figure{name: "leader's peak memory", unit: mebibytes, ours: sample{p.peakMemory(p.leader())}, atMost: 1024})
		if large := p.leaderCost(ours); small.perPod != nil {
			against := fmt.Sprintf(", %d hosts against %d", *scaleHosts, *smallHosts)
			report(t, figure{name: "leader's CPU per pod" + against, unit: milliseconds, ours: large.perPod, reference: small.perPod, atMost: 1.5})
			report(t, figure{name: "the same, less its CPU at rest", unit: milliseconds, ours: large.perPodAboveRest, reference: small.perPodAboveRest})
			report(t, figure{name: "leader's share of a core at rest" + against, unit: percent, ours: large.atRest, reference: small.atRest})
		}
	})
	t.Run("takeover", func(t *testing.T) {
		p.Env = p.For(t)
		if missing := *scalePods - p.podsPlaced; missing > 0 {
			p.takeTurn(byRuntimeClass, missing)
		}
		p.saveProfile("heap", p.leader(), "heap")
		t.Logf("the old leader has had at most %.0f MiB", p.peakMemory(p.leader())/mebibytes.size)
		took, rewritten := p.takeOver(*scalePods)
		report(t, figure{name: "lease won to next pod placed, with " + size, unit: seconds, ours: sample{float64(took)}, atMost: 3})
		report(t, figure{name: "new leader's peak memory", unit: mebibytes, ours: sample{p.peakMemory(p.leader())}, atMost: 1024})
		report(t, figure{name: "statuses that the new leader rewrote", unit: plainNumber, ours: sample{float64(len(rewritten))}})
		assert.Empty(t, rewritten[:min(len(rewritten), 10)], "the new leader has rewritten statuses, such as these")

		began := time.Now()
		p.addHosts(1)
		report(t, figure{name: "one more host, start to Ready with witnesses", unit: seconds, ours: sample{float64(time.Since(began))}})
	})
}

// leaderCost is the leader's use of the processors.
type leaderCost struct{ perPod, perPodAboveRest, atRest sample }

// leaderCost sets the leader's CPU in some turns beside what it takes only to keep its hosts.
func (p *simulatedPool) leaderCost(turns turn) leaderCost {
	const window = 5 * time.Second
	p.awaitRest()
	p.profileCPU("resting", p.leader(), window)
	before := p.processorTimes()
	time.Sleep(window)
	resting := p.processorTimes().since(before)
	p.T.Logf("%s at rest: %v", window, resting)
	share, used, pods := float64(resting[programLeader])/float64(window), float64(turns.cpu[programLeader]), float64(turns.pods)
	return leaderCost{perPod: sample{used / pods}, perPodAboveRest: sample{(used - share*float64(turns.took)) / pods}, atRest: sample{share}}
}
