package autoscale

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"pgregory.net/rapid"

	"github.com/vmpool/vmpool/scheduler"
)

var oneRemoval = []string{"ScalingIn", "ScaledIn", "HostRemoved"}

func pods(count int, memoryGiB int64) (made []tenant) {
	for i := range count {
		made = append(made, podOf(fmt.Sprintf("%dGi-%d", memoryGiB, i), memoryGiB))
	}
	return made
}

func TestHowManyHostsAreNeeded(t *testing.T) {
	apart := pods(3, 1)
	for _, pod := range apart {
		pod.request.Pod.Rules.AntiAffinity = []scheduler.Term{{Key: corev1.LabelHostname, Pods: labels.SelectorFromSet(pod.request.Pod.Labels), Namespaces: []string{"team"}}}
	}
	picky := podOf("picky", 1)
	picky.request.Selector = labels.SelectorFromSet(labels.Set{"gpu": "yes"})

	for name, test := range map[string]struct {
		hosts, min, headroom int
		waiting              []tenant
		needed, unfit        int
		short                bool
	}{
		"pods that fit":                     {hosts: 1, waiting: pods(8, 1), needed: 1},
		"one pod more":                      {hosts: 1, waiting: pods(9, 1), needed: 2},
		"room in total is not room":         {hosts: 1, waiting: pods(3, 5), needed: 3},
		"headroom":                          {hosts: 1, headroom: 25, waiting: pods(7, 1), needed: 2},
		"exactly the headroom":              {hosts: 1, headroom: 25, waiting: pods(6, 1), needed: 1},
		"anti-affinity":                     {hosts: 1, waiting: apart, needed: 3},
		"too large for any host":            {hosts: 1, min: 1, waiting: pods(2, 9), needed: 1, unfit: 2},
		"a selector that no new host meets": {hosts: 1, min: 1, waiting: []tenant{picky}, needed: 1, unfit: 1},
		"the most":                          {hosts: 1, waiting: pods(9, 8), needed: 5, short: true},
		"the least":                         {hosts: 1, min: 3, needed: 3},
		"nothing to run":                    {hosts: 4, needed: 0},
		"the first host is a probe":         {hosts: 0, waiting: pods(9, 8), needed: 1},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, ByMachine, test.hosts)
			w.Min, w.Headroom, w.waiting = test.min, test.headroom, test.waiting
			w.scale()
			assert.Equal(t, test.needed, w.last.needed)
			assert.Len(t, w.last.estimate.unfit, test.unfit)
			assert.Equal(t, test.short, w.last.estimate.short)
		})
	}
}

func TestABurstIsAskedForOnce(t *testing.T) {
	eachRemoval(t, func(t *testing.T, removal Removal) {
		w := newWorld(t, removal, 1)
		w.waiting = pods(6, 4)
		assert.Equal(t, []string{"ScaledOut"}, w.run(10*time.Minute))
		assert.Equal(t, 3, w.replicas)
		assert.Empty(t, w.waiting)
	})
}

func TestAPoolAtZeroRemembersWhatFits(t *testing.T) {
	w := newWorld(t, ByMachine, 1)
	w.Min = 0
	assert.Equal(t, oneRemoval, w.run(3*time.Minute))
	w.waiting = pods(1, 9)
	assert.Empty(t, w.run(time.Minute))
	w.waiting = pods(2, 8)
	assert.Equal(t, []string{"ScaledOut"}, w.run(time.Minute))
	assert.Equal(t, 2, w.replicas)
}

func TestAStartingOrRestartingHostIsCountedOn(t *testing.T) {
	w := newWorld(t, ByMachine, 1)
	w.waiting, w.hosts[0].Ready = append(pods(1, 4), podOf("huge", 9)), false
	assert.Empty(t, w.run(w.JoinTimeout-time.Second), "it is starting")
	w.hosts[0].Ready = true
	w.run(time.Second)
	w.waiting, w.hosts[0].Ready = pods(1, 2), false
	assert.Empty(t, w.run(outageGrace))
	assert.Equal(t, []string{"ScaledOut"}, w.run(time.Minute))
}

func TestAnOperatorsDrainGetsRoomAndKeepsItsHost(t *testing.T) {
	w := newWorld(t, ByMachine, 1)
	w.put("vm-0", podOf("a", 4))
	w.hosts[0].held, w.hosts[0].draining = true, true
	assert.Equal(t, []string{"ScaledOut"}, w.run(10*time.Minute))
	assert.Len(t, w.host("vm-1").tenants, 1)
}

// halfEmpty has three hosts, of which the middle one is the emptiest, and pods for two.
func halfEmpty(t require.TestingT, removal Removal) *world {
	w := newWorld(t, removal, 3)
	w.put("vm-0", podOf("a", 5))
	w.put("vm-1", podOf("b", 1))
	w.put("vm-2", podOf("c", 4))
	return w
}

func TestTheDrainedHostIsTheOneThatGoes(t *testing.T) {
	eachRemoval(t, func(t *testing.T, removal Removal) {
		for _, trouble := range []bool{false, true} {
			w := halfEmpty(t, removal)
			w.forgetful, w.flaky = trouble, trouble
			assert.Empty(t, w.run(w.Hold), "the hold")
			assert.Equal(t, oneRemoval, w.run(20*time.Minute))
			assert.Equal(t, 2, w.replicas)
			assert.Equal(t, map[bool][]string{true: {"vm-0", "vm-1"}, false: {"vm-0", "vm-2"}}[removal == ByOrdinal], w.hostNames())
		}
	})
}

func TestWhatKeepsAHost(t *testing.T) {
	for name, change := range map[string]func(*world){
		"the least":                func(w *world) { w.Min = 3 },
		"headroom":                 func(w *world) { w.Headroom = 50 },
		"a target that only grows": func(w *world) { w.Removal = Never },
		"a host that is silent":    func(w *world) { w.hosts[0].Ready = false },
		"another's mark":           func(w *world) { w.machines[0].marked = true },
		"a rollout":                func(w *world) { w.deaf = true; w.addMachine() },
		"pods that cannot move": func(w *world) {
			for i, h := range w.hosts {
				h.Platform = scheduler.Platform{CPUModel: fmt.Sprint(i)}
				h.tenants[0].request.Platform = h.Platform
			}
		},
		"the copies of snapshots": func(w *world) {
			w.observer = &observer{Settings: w.Settings, copies: 3}
			w.hosts[0].snapshots = 1
		},
	} {
		t.Run(name, func(t *testing.T) {
			w := halfEmpty(t, ByMachine)
			change(w)
			assert.Empty(t, w.run(3*w.Hold))
		})
	}
}

func TestALullShorterThanTheHoldRemovesNothing(t *testing.T) {
	w := halfEmpty(t, ByMachine)
	for range 5 {
		assert.Empty(t, w.run(w.Hold/2))
		large := podOf("large", 7)
		w.put("vm-1", large)
		assert.Empty(t, w.run(time.Second))
		w.take(w.host("vm-1"), large)
	}
}

func TestADrainIsCalledOff(t *testing.T) {
	w := halfEmpty(t, ByMachine)
	w.stuck = true
	require.Equal(t, []string{"ScalingIn"}, w.run(w.Hold+time.Second))
	w.waiting = pods(1, 7)
	assert.Equal(t, []string{reasonCalledOff}, w.run(time.Minute), "when the host is needed")
	assert.Empty(t, w.waiting)

	w = halfEmpty(t, ByOrdinal)
	w.stuck = true
	assert.Equal(t, []string{"ScalingIn", reasonCalledOff}, w.run(2*w.JoinTimeout+w.Hold), "when it is stuck, and for a while")
	assert.False(t, w.hosts[2].Cordoned)
}

func TestATargetThatRemovesNothingIsLoweredOnce(t *testing.T) {
	eachRemoval(t, func(t *testing.T, removal Removal) {
		w := halfEmpty(t, removal)
		w.deaf = true
		assert.Equal(t, []string{"ScalingIn", "ScaledIn"}, w.run(20*time.Minute))
		require.Len(t, w.last.removed, 1)
		assert.Greater(t, w.last.removed[0].age, w.JoinTimeout)
		w.deaf = false
		assert.Equal(t, []string{"HostRemoved"}, w.run(time.Minute))
	})
}

// lose gives the last host up, and has its pods replaced.
func (w *world) lose() *sighting {
	h := w.hosts[len(w.hosts)-1]
	h.Ready, h.unreachable, h.givenUp = false, true, true
	for _, t := range h.tenants {
		w.take(h, t)
		w.waiting = append(w.waiting, t)
	}
	return h
}

func TestAHostThatIsGivenUpIsMadeUpForAtOnceButStays(t *testing.T) {
	w := newWorld(t, ByMachine, 2)
	w.waiting = pods(2, 8)
	w.run(time.Second)
	w.lose()
	assert.Equal(t, []string{"ScaledOut"}, w.run(2*patience))
	assert.Empty(t, w.run(time.Hour), "it may come back with its disk")
	assert.Empty(t, w.waiting)
}

func TestADeadHostIsReplacedAlsoAtTheLimit(t *testing.T) {
	eachRemoval(t, func(t *testing.T, removal Removal) {
		w := newWorld(t, removal, 2)
		w.Max, w.waiting = 2, pods(2, 8)
		w.run(time.Second)
		dead := w.lose()
		dead.dead, dead.held = true, true
		assert.Empty(t, w.run(time.Hour), "a cordoned host stays")
		dead.held = false
		assert.Equal(t, []string{"RemovingDeadHost", "ScaledIn", "HostRemoved", "ScaledOut"}, w.run(5*time.Minute))
		assert.NotContains(t, w.hosts, dead)
		assert.Empty(t, w.waiting)
	})
}

func TestAMachineThatNeverJoins(t *testing.T) {
	eachRemoval(t, func(t *testing.T, removal Removal) {
		w := newWorld(t, removal, 1)
		w.broken, w.waiting = true, pods(2, 8)
		assert.Equal(t, []string{"ScaledOut"}, w.run(w.JoinTimeout))
		if removal == ByAnnotation {
			assert.Empty(t, w.run(time.Hour), "it cannot be told from the others")
			assert.Len(t, w.last.overdue, 1)
			return
		}
		assert.Equal(t, []string{"MachineAbandoned", "ScaledOut"}, w.run(2*time.Minute))
		if removal == ByMachine {
			assert.Equal(t, "vm-2", w.machines[1].name, "the machine is a new one")
		}
	})
}

func TestAHostThatNeverBecomesReadyIsNotAskedForAgain(t *testing.T) {
	w := newWorld(t, ByMachine, 2)
	w.waiting, w.hosts[1].Ready, w.hosts[1].empty = pods(2, 8), false, true
	assert.Empty(t, w.run(time.Hour))
	assert.Equal(t, []string{"vm-1"}, w.last.unready)
}

func TestAHostIsSpareIfItsPodsCanLeaveInSomeOrder(t *testing.T) {
	w := newWorld(t, ByOrdinal, 2)
	web, db := podOf("web", 2), podOf("db", 1)
	db.request.Pod.Labels = map[string]string{"app": "db"}
	web.request.Pod.Rules.Affinity = []scheduler.Term{{Key: corev1.LabelHostname, Pods: labels.SelectorFromSet(db.request.Pod.Labels), Namespaces: []string{"team"}}}
	w.put("vm-1", db)
	w.put("vm-1", web)
	w.scale()
	assert.Equal(t, []string{"vm-1"}, w.last.estimate.spare)
}

func TestAMachineThatMayHaveJoinedUnderAnotherNameStays(t *testing.T) {
	w := newWorld(t, ByMachine, 1)
	w.broken, w.waiting = true, pods(2, 8)
	w.run(time.Minute)
	w.addHost("disguised")
	assert.Empty(t, w.run(time.Hour))
	assert.Len(t, w.last.overdue, 1)
}

func TestAnyLoadIsServedAndNoPodIsOnAHostThatGoes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		w := newWorld(t, rapid.SampledFrom([]Removal{ByMachine, ByOrdinal, ByAnnotation}).Draw(t, "removal"), 1)
		w.Max, w.Hold, w.Headroom = 30, 10*time.Second, rapid.SampledFrom([]int{0, 20}).Draw(t, "headroom")
		w.forgetful, w.flaky = rapid.Bool().Draw(t, "forgetful"), rapid.Bool().Draw(t, "flaky")
		for round := range 4 {
			for i, size := range rapid.SliceOfN(rapid.Int64Range(1, 8), 0, 3).Draw(t, "arrivals") {
				w.waiting = append(w.waiting, podOf(fmt.Sprint(round, "-", i), size))
			}
			for _, h := range w.hosts {
				if len(h.tenants) > 0 && rapid.Bool().Draw(t, "ends") {
					w.take(h, h.tenants[0])
				}
			}
			w.run(time.Duration(rapid.IntRange(1, 40).Draw(t, "seconds")) * time.Second)
		}
		for tries := 0; len(w.run(time.Minute)) > 0; tries++ {
			require.Less(t, tries, 15, "the pool never comes to rest")
		}
		require.Empty(t, w.waiting)
		require.Equal(t, w.last.needed, w.replicas)
		require.Len(t, w.hosts, w.replicas)
	})
}

func TestWhichUnboundPodsCount(t *testing.T) {
	const full = "0/2 nodes are available: 1 Insufficient memory, 1 node(s) didn't match Pod's node affinity/selector."
	bySelector := corev1.PodSpec{NodeSelector: map[string]string{"vmpool.io/pool": "blue"}}
	byAffinity := corev1.PodSpec{Affinity: &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
		RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{
			MatchExpressions: []corev1.NodeSelectorRequirement{{Key: "vmpool.io/pool", Operator: corev1.NodeSelectorOpIn, Values: []string{"blue"}}},
		}}},
	}}}
	counts := func(spec corev1.PodSpec, pool, message string) bool {
		unscheduled := corev1.PodCondition{Type: corev1.PodScheduled, Reason: corev1.PodReasonUnschedulable, Message: message}
		return lacksRoomOnNode(&corev1.Pod{Spec: spec, Status: corev1.PodStatus{Conditions: []corev1.PodCondition{unscheduled}}}, pool)
	}
	assert.True(t, counts(bySelector, "blue", full))
	assert.True(t, counts(byAffinity, "blue", "0/1 nodes are available: 1 Too many pods."))
	assert.False(t, counts(bySelector, "red", full))
	assert.False(t, counts(byAffinity, "red", full))
	assert.False(t, counts(corev1.PodSpec{}, "blue", full))
	assert.False(t, counts(bySelector, "blue", "0/1 nodes are available: pod has unbound immediate PersistentVolumeClaims."))
	assert.False(t, counts(bySelector, "blue", "0/1 nodes are available: 1 Insufficient nvidia.com/gpu."))
}
