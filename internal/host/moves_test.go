package host

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
)

const (
	incoming   = hostv1.VMState_VM_STATE_INCOMING
	handedOver = hostv1.VMState_VM_STATE_HANDED_OVER
	moveFailed = hostv1.MoveReport_STEP_FAILED
)

// withPair runs a test on two hosts, of which the first runs a pod.
func withPair(t *testing.T, test func(t *testing.T, source, target *fixture)) {
	withHost(t, func(t *testing.T, source *fixture) {
		target := newFixture(t)
		defer target.close()
		source.change(func() { source.name, source.neighbour = "host-1", target.world })
		target.change(func() { target.name, target.neighbour = "host-2", source.world })
		source.ensure(testPod(1))
		source.change(func() { source.vms["uid-1"].memory = "thoughts" })
		test(t, source, target)
	})
}

func (f *fixture) expect(generation, sourceGeneration uint64, sourceHost string) error {
	return f.request(&hostv1.EnsurePodRequest{Generation: generation, Pod: testPod(1), Incoming: &hostv1.Incoming{
		Generation: sourceGeneration,
		Source: &snapshotv1.Source{
			Subject: &snapshotv1.Subject{Kind: &snapshotv1.Subject_MovingPod{MovingPod: "uid-1"}},
			Peers:   []*snapshotv1.PeerAddress{{Host: sourceHost}},
		},
	}})
}

func (f *fixture) moveTo(generation, targetGeneration uint64) error {
	to := &hostv1.MoveTo{Generation: targetGeneration, Target: &snapshotv1.PeerAddress{Host: f.neighbour.name, Address: "192.0.2.2:7443"}}
	return f.request(&hostv1.EnsurePodRequest{Generation: generation, Pod: testPod(1), MoveTo: to})
}

func move(source, target *fixture, from, to uint64) {
	source.t.Helper()
	require.NoError(source.t, target.expect(to, from, source.name))
	require.NoError(source.t, source.moveTo(from, to))
}

func (f *fixture) runsPod() (runs bool) {
	f.do(func() { vm := f.vms["uid-1"]; runs = vm != nil && !vm.dead && !vm.paused })
	return runs
}

// requireStayed checks a move that has failed, once both hosts have had time to clear up.
func requireStayed(source, target *fixture, cause string) {
	t := source.t
	t.Helper()
	source.pass(time.Minute)
	report := source.report("uid-1")
	require.Equal(t, moveFailed, report.Move.GetStep())
	require.Contains(t, report.Move.Failure, cause)
	source.requireState("uid-1", running, podv1.Phase_PHASE_RUNNING)
	source.requireRuns("uid-1")
	require.False(t, source.diverted)
	require.Empty(t, target.vms)
	require.Empty(t, target.taps)
	require.Zero(t, target.unplugs)
}

func TestAPodMovesBackAndForthAsItWas(t *testing.T) {
	withPair(t, func(t *testing.T, source, target *fixture) {
		source.change(func() { source.vms["uid-1"].exit("main", 1) })
		before, want := source.report("uid-1").Status, "run 1\n"
		for generation := uint64(1); generation < 4; generation++ {
			vm := source.vms["uid-1"]
			source.change(func() { source.slowSend, target.pullError = true, errors.New("the registry is gone") })
			move(source, target, generation, generation+1)
			assert.Equal(t, incoming, target.report("uid-1").VmState)
			assert.True(t, target.standby)
			source.change(func() { vm.print("main", "early") })
			source.pass(2 * time.Second)
			source.change(func() { vm.holdsLogs, source.slowSend = true, false; vm.print("main", "unread") })
			want += "early\nunread\n"
			source.pass(time.Second)

			report := source.report("uid-1")
			require.Equal(t, handedOver, report.VmState)
			assert.True(t, report.Move.Throttled && report.Move.SentBytes == 3 && report.Move.Pause != nil, "%v", report.Move)
			assert.Subset(t, source.events(), []string{"MoveCopying", "MoveThrottled"})
			assert.True(t, vm.dead && vm.paused && source.diverted)
			target.requireState("uid-1", running, podv1.Phase_PHASE_RUNNING)
			assert.True(t, proto.Equal(before, target.report("uid-1").Status))
			assert.Equal(t, "thoughts", target.vms["uid-1"].memory)
			assert.Len(t, target.connections.GetConnections(), 1)
			assert.Len(t, target.frames.GetFrames(), 1)
			assert.Equal(t, "run 0\n"+want, target.log("uid-1", 0)+target.log("uid-1", 1))
			if generation == 1 {
				require.NoError(t, source.tryRemove("uid-1", generation))
				source.requireAllFreed()
			}
			source, target = target, source
		}
		assert.Zero(t, source.unplugs+target.unplugs)
		assert.Equal(t, 1, source.boots["uid-1"]+target.boots["uid-1"])
	})
}

func TestAKillOfEitherHostAtAnyStepLeavesOneCopyRunning(t *testing.T) {
	for _, victimName := range []string{"source", "target"} {
		outcomes := map[hostv1.MoveReport_Step]int{}
		for steps, killed := 1, true; killed; steps++ {
			withPair(t, func(t *testing.T, source, target *fixture) {
				where := fmt.Sprintf("the %s was killed after %d steps", victimName, steps)
				victim := map[string]*fixture{"source": source, "target": target}[victimName]
				victim.change(func() { victim.process.stepsLeft = steps })
				move(source, target, 1, 2)
				source.pass(300 * time.Millisecond)
				killed = victim.process.stepsLeft == 0
				require.False(t, source.runsPod() && target.runsPod(), where)
				victim.restart()
				require.False(t, source.runsPod() && target.runsPod(), where)

				// The leader says nothing more, so the two hosts settle it alone.
				source.pass(time.Minute)
				step := source.report("uid-1").Move.GetStep()
				if outcomes[step]++; step == moveFailed {
					require.NoError(t, source.moveTo(1, 2))
					requireStayed(source, target, "")
					return
				}
				require.Equal(t, handedOver, source.report("uid-1").VmState, where)
				require.Empty(t, source.vms, where)
				require.True(t, source.diverted && !target.standby && target.connections != nil, where)
				target.requireRuns("uid-1")
				target.requireState("uid-1", running, podv1.Phase_PHASE_RUNNING)
				require.Zero(t, target.main("uid-1").RestartCount, where)
				require.Equal(t, "run 0\n", target.log("uid-1", 0), where)
			})
		}
		assert.Len(t, outcomes, 2, victimName)
	}
}

// inDoubt leaves the source dead just after its commit, and the target without its proof.
func inDoubt(t *testing.T, test func(t *testing.T, source, target *fixture)) {
	withPair(t, func(t *testing.T, source, target *fixture) {
		// No count of steps would do: the guest's Sync runs beside the move, and may miss the pause.
		source.change(func() {
			source.process.isLastStep = func() bool {
				pods, err := source.host.records.Pods()
				return err == nil && len(pods) == 1 && pods[0].Departure.HandedOver
			}
		})
		move(source, target, 1, 2)
		require.Zero(t, source.process.stepsLeft)
		source.kill()
		defer source.start()
		test(t, source, target)
	})
}

func TestATargetInDoubtWaitsForTheLeadersProof(t *testing.T) {
	inDoubt(t, func(t *testing.T, _, target *fixture) {
		for range 2 {
			target.pass(10 * time.Minute)
			require.NoError(t, target.expect(2, 1, "host-1"))
			require.Equal(t, incoming, target.report("uid-1").VmState)
			require.True(t, target.vms["uid-1"].paused && !target.vms["uid-1"].dead)
			target.restart()
		}
		require.NoError(t, target.send(target.nextOrder(), 2, testPod(1)))
		target.requireRuns("uid-1")
		target.requireState("uid-1", running, podv1.Phase_PHASE_RUNNING)
	})
}

func TestATargetThatFindsItsVMRunningNeedsNoProof(t *testing.T) {
	inDoubt(t, func(_ *testing.T, _, target *fixture) {
		target.kill()
		target.do(func() { target.vms["uid-1"].paused = false })
		target.start()
		target.requireState("uid-1", running, podv1.Phase_PHASE_RUNNING)
	})
}

func TestATargetThatLosesPowerAfterTheCommitBootsOnThePodsDisk(t *testing.T) {
	inDoubt(t, func(t *testing.T, _, target *fixture) {
		target.kill()
		target.do(target.vms["uid-1"].die)
		target.start()
		require.NoError(t, target.send(target.nextOrder(), 2, testPod(1)))
		target.requireRuns("uid-1")
		assert.EqualValues(t, 1, target.main("uid-1").RestartCount)
	})
}

func TestAMoveThatFailsLeavesThePodOnItsSource(t *testing.T) {
	for cause, harm := range map[string]func(source, target *fixture){
		"cancelled": func(source, _ *fixture) { source.ensure(testPod(1)) },
		"no space": func(_, target *fixture) {
			target.change(func() { target.receiveError, target.slowLoad = errors.New("no space"), false })
		},
		"did not reach": func(_, _ *fixture) {},
		"the target":    func(_, target *fixture) { require.NoError(t, target.tryRemove("uid-1", 2)) },
	} {
		withPair(t, func(t *testing.T, source, target *fixture) {
			target.change(func() { target.slowLoad = true })
			move(source, target, 1, 2)
			require.True(t, source.vms["uid-1"].paused && source.diverted)
			harm(source, target)
			requireStayed(source, target, cause)

			target.change(func() { target.receiveError, target.slowLoad = nil, false })
			move(source, target, 1, 3)
			target.requireRuns("uid-1")
		})
	}
}

func TestATargetTakesOnlyTheMoveThatItExpects(t *testing.T) {
	for _, arrange := range []func(target *fixture) error{
		func(*fixture) error { return nil },
		func(target *fixture) error { return target.expect(3, 1, "host-3") },
		func(target *fixture) error { return target.expect(3, 2, "host-1") },
		func(target *fixture) error { return target.expect(4, 1, "host-1") },
	} {
		withPair(t, func(t *testing.T, source, target *fixture) {
			require.NoError(t, arrange(target))
			require.NoError(t, source.moveTo(1, 3))
			requireStayed(source, target, "expects no placement 3")
		})
	}
}

func TestOrdersThatCouldMakeASecondCopyOrLoseTheFirstAreRefused(t *testing.T) {
	withPair(t, func(t *testing.T, source, target *fixture) {
		target.refused(target.moveTo(1, 2), hostv1.Refusal_REASON_STALE_PLACEMENT)
		source.refused(source.expect(2, 1, "host-1"), hostv1.Refusal_REASON_INVALID)
		source.refused(source.moveTo(1, 1), hostv1.Refusal_REASON_INVALID)
		target.refused(target.expect(2, 2, "host-1"), hostv1.Refusal_REASON_INVALID)
		source.requireRuns("uid-1")

		require.NoError(t, target.expect(3, 1, "host-1"))
		require.NoError(t, target.send(target.nextOrder(), 3, testPod(1)))
		assert.Equal(t, notRestored, target.report("uid-1").VmState)
		assert.Zero(t, target.boots["uid-1"])
	})
}

func TestMovesAndSavesKeepOutOfEachOthersWay(t *testing.T) {
	withPair(t, func(t *testing.T, source, target *fixture) {
		source.change(func() { source.slowSend = true })
		move(source, target, 1, 2)
		_, err := source.capture(source.nextOrder(), "uid-1", "s1")
		assert.ErrorContains(t, err, "being moved")
		source.ensure(testPod(1))

		manifest := source.suspend(testPod(1), "s2").GetManifest()
		to := &hostv1.MoveTo{Generation: 3, Target: &snapshotv1.PeerAddress{Host: "host-2", Address: "192.0.2.2:7443"}}
		require.NoError(t, source.request(&hostv1.EnsurePodRequest{Pod: testPod(1), MoveTo: to, Suspend: saveAs("s2")}))
		assert.Contains(t, source.report("uid-1").Move.Failure, "asleep")
		assert.Equal(t, manifest, source.report("uid-1").Suspension.GetManifest())
		assert.True(t, source.vms["uid-1"].paused)
	})
}

func TestAFollowerIsSentOnToTheTarget(t *testing.T) {
	withPair(t, func(t *testing.T, source, target *fixture) {
		request := &hostv1.ReadLogRequest{Uid: "uid-1", Container: "main", Follow: true}
		call, ended := newPipe[hostv1.ReadLogRequest, hostv1.ReadLogResponse](t.Context()), make(chan error, 1)
		go func() { ended <- source.host.ReadLog(request, call) }()
		cursor := (<-call.sent).Cursor
		require.NoError(t, target.expect(2, 1, "host-1"))
		_, err := target.readLog(request)
		assert.ErrorContains(t, err, "yet to arrive")

		require.NoError(t, source.moveTo(1, 2))
		assert.ErrorContains(t, <-ended, "has moved")
		target.change(func() { target.vms["uid-1"].print("main", "from here") })
		target.pass(time.Second)
		text, err := target.readLog(&hostv1.ReadLogRequest{Uid: "uid-1", Container: "main", After: &cursor})
		require.NoError(t, err)
		assert.Equal(t, "from here\n", text)
	})
}

func TestADamagedTargetDoesNotPassForThePodsHost(t *testing.T) {
	for _, record := range []string{"desired", "progress"} {
		withPair(t, func(t *testing.T, source, target *fixture) {
			target.change(func() { target.slowLoad = true })
			move(source, target, 1, 2)
			target.kill()
			require.NoError(t, os.Truncate(filepath.Join(target.dir, "state/pods/uid-1", record), 30))
			target.start()
			assert.Equal(t, incoming, target.report("uid-1").VmState, record)
			require.NoError(t, target.tryRemove("uid-1", 2))
			assert.Empty(t, target.taps)
			requireStayed(source, target, "the target")
		})
	}
}
