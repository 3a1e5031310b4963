package host

import (
	"errors"
	"io/fs"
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
	"github.com/vmpool/vmpool/snapshot"
)

const notRestored = hostv1.VMState_VM_STATE_NOT_RESTORED

func sourceOf(manifest string) *snapshotv1.Source {
	return &snapshotv1.Source{
		Subject: &snapshotv1.Subject{Kind: &snapshotv1.Subject_Manifest{Manifest: manifest}},
		Peers:   []*snapshotv1.PeerAddress{{Host: "host-2"}},
	}
}

func (f *fixture) restore(pod *podv1.Pod, generation uint64, manifest string, fork bool) error {
	return f.request(&hostv1.EnsurePodRequest{Generation: generation, Pod: pod, Restore: &hostv1.Restore{Source: sourceOf(manifest), Fork: fork}})
}

func alwaysPulls() *podv1.Pod {
	pod := testPod(1)
	pod.Containers[0].Image.PullPolicy = podv1.PullPolicy_PULL_POLICY_ALWAYS
	return pod
}

// sleeper returns the manifest and the status of a pod that has restarted once, and of which only
// another host has a snapshot. The image's registry is gone.
func (f *fixture) sleeper() (string, *podv1.Status) {
	f.ensure(alwaysPulls())
	f.change(func() { f.vms["uid-1"].memory = "thoughts"; f.vms["uid-1"].exit("main", 1) })
	manifest := f.suspend(alwaysPulls(), "s1").GetManifest()
	status := f.report("uid-1").Status
	f.push("s1")
	f.remove("uid-1")
	require.NoError(f.t, f.drop(f.nextOrder(), "s1"))
	f.pass(2 * time.Second)
	require.Zero(f.t, f.process.store.Stats().Chunks)
	f.change(func() { f.pulls, f.pullError = nil, errors.New("the registry is gone") })
	f.events()
	return manifest, status
}

func TestAWakeCarriesOnAsThePodWas(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		manifest, before := f.sleeper()
		require.NoError(t, f.restore(alwaysPulls(), 2, manifest, false))
		assert.Equal(t, []string{"Restored"}, f.events())
		vm := f.vms["uid-1"]
		f.change(func() { vm.print("main", "awake") })
		for range 2 {
			f.requireRuns("uid-1")
			f.requireState("uid-1", running, podv1.Phase_PHASE_RUNNING)
			assert.True(t, proto.Equal(before, f.report("uid-1").Status))
			assert.Equal(t, "run 0\nrun 1\nawake\n", f.log("uid-1", 0)+f.log("uid-1", 1))
			f.restart()
		}
		assert.Equal(t, "thoughts", vm.memory)
		assert.Equal(t, []string{"/imported/busybox"}, vm.disks)
		assert.Empty(t, f.pulls)
		assert.Empty(t, f.held(), "a restore makes no copy")
	})
}

func TestForksAreThawedAsThemselves(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(testPod(1))
		held, err := f.capture(f.nextOrder(), "uid-1", "s1")
		require.NoError(t, err)
		for _, fork := range []*podv1.Pod{testPod(2), testPod(3)} {
			require.NoError(t, f.restore(fork, 1, held.Manifest, true))
			f.requireRuns(fork.Uid)
			f.requireState(fork.Uid, running, podv1.Phase_PHASE_RUNNING)
			assert.Equal(t, fork.Network.Address, f.vms[fork.Uid].sync.Pod.Network.Address)
			assert.Zero(t, f.starts[fork.Uid]+f.boots[fork.Uid])
		}
	})
}

func TestARestoreSurvivesAKillAtAnyStepAndRunsOnce(t *testing.T) {
	for steps, killed := 1, true; killed; steps++ {
		withHost(t, func(t *testing.T, f *fixture) {
			manifest, before := f.sleeper()
			f.change(func() { f.process.stepsLeft = steps })
			require.NoError(t, f.restore(alwaysPulls(), 2, manifest, false))
			killed = f.process.stepsLeft == 0
			if f.restart(); f.report("uid-1").VmState == down {
				require.Zero(t, f.thaws["uid-1"])
				require.NoError(t, f.restore(alwaysPulls(), 2, manifest, false))
			}
			f.requireRuns("uid-1")
			require.Equal(t, 1, f.thaws["uid-1"], "killed after %d steps", steps)
			require.True(t, proto.Equal(before, f.report("uid-1").Status))
			require.Equal(t, "run 1\n", f.log("uid-1", 1))
		})
	}
}

func TestARestoredPodThatCrashesBootsOnItsDisk(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		manifest, _ := f.sleeper()
		require.NoError(t, f.restore(alwaysPulls(), 2, manifest, false))
		f.kill()
		f.do(func() { f.vms["uid-1"].die(); f.pullError = nil })
		f.start()
		require.NoError(t, f.restore(alwaysPulls(), 2, manifest, false))
		assert.Equal(t, 1, f.thaws["uid-1"])
		assert.EqualValues(t, 2, f.main("uid-1").RestartCount)
	})
}

func TestAFailedRestoreIsFinalAndFreesThePlacement(t *testing.T) {
	for cause, arrange := range map[string]func(f *fixture, pod *podv1.Pod, manifest *string){
		"fetch it":         func(_ *fixture, _ *podv1.Pod, manifest *string) { *manifest = snapshot.Sum(nil).String() },
		"another CPU":      func(f *fixture, _ *podv1.Pod, _ *string) { f.startError = errors.New("another CPU") },
		"does not answer":  func(f *fixture, _ *podv1.Pod, _ *string) { f.mutedBoot = true },
		"refused to thaw":  func(f *fixture, _ *podv1.Pod, _ *string) { f.refusesThaw = true },
		"namespace other":  func(_ *fixture, pod *podv1.Pod, _ *string) { pod.Namespace = "other" },
		"of another pod":   func(_ *fixture, pod *podv1.Pod, _ *string) { pod.Uid = "uid-2" },
		"the pod's has 2 ": func(_ *fixture, pod *podv1.Pod, _ *string) { pod.Machine.Vcpus = 2 },
	} {
		withHost(t, func(t *testing.T, f *fixture) {
			good, _ := f.sleeper()
			pod, manifest := alwaysPulls(), good
			f.change(func() { arrange(f, pod, &manifest) })
			require.NoError(t, f.restore(pod, 2, manifest, false))
			f.pass(61 * time.Second)
			assert.Equal(t, []string{"FailedRestore"}, f.events())
			f.change(func() { f.startError, f.mutedBoot, f.refusesThaw = nil, false, false })
			for range 2 {
				require.NoError(t, f.restore(proto.CloneOf(pod), 2, good, false))
				f.requireState(pod.Uid, notRestored, podv1.Phase_PHASE_PENDING)
				assert.Contains(t, f.report(pod.Uid).RestoreFailure, cause)
				f.requireAllFreed()
				f.restart()
			}
			require.NoError(t, f.restore(alwaysPulls(), 3, good, false))
			assert.Equal(t, map[string]int{"uid-1": 1}, f.thaws)
		})
	}
}

func TestARefusedThawNeverEndsInAColdBootWhereverHostdIsKilled(t *testing.T) {
	for steps, killed := 6, true; killed; steps++ {
		withHost(t, func(t *testing.T, f *fixture) {
			manifest, _ := f.sleeper()
			f.change(func() { f.process.stepsLeft, f.refusesThaw = steps, true })
			require.NoError(t, f.restore(alwaysPulls(), 2, manifest, false))
			killed = f.process.stepsLeft == 0
			f.restart()
			require.NoError(t, f.restore(alwaysPulls(), 2, manifest, false))
			f.pass(5 * time.Minute)
			require.Equal(t, notRestored, f.report("uid-1").VmState, "killed after %d steps", steps)
			require.Equal(t, 1, f.boots["uid-1"])
		})
	}
}

func TestAWakeReplacesASuspendedPlacementThatWasNotRemoved(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(testPod(1))
		old := f.vms["uid-1"]
		require.NoError(t, f.restore(testPod(1), 2, f.suspend(testPod(1), "s1").GetManifest(), false))
		assert.True(t, old.dead && old.paused)
		f.requireRuns("uid-1")
	})
}

func TestARestoreGivesWayToAStopAndASuspendWaitsForIt(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		manifest, _ := f.sleeper()
		f.change(func() { f.slowFetch = true })
		require.NoError(t, f.restore(testPod(2), 1, manifest, true))
		f.requireState("uid-2", starting, podv1.Phase_PHASE_PENDING)
		f.ensure(stopping(testPod(2), time.Minute))
		f.requireAllFreed()

		restore := &hostv1.Restore{Source: sourceOf(manifest)}
		require.NoError(t, f.request(&hostv1.EnsurePodRequest{Generation: 2, Pod: alwaysPulls(), Restore: restore, Suspend: saveAs("s2")}))
		f.change(func() { f.slowFetch = false })
		assert.NotEmpty(t, f.report("uid-1").Suspension.GetManifest())
		// The status may be waiting for the end of a log, which a paused guest does not send.
		f.pass(30 * time.Second)
		f.requireState("uid-1", running, podv1.Phase_PHASE_RUNNING)
	})
}

func TestARestoreFetchesADamagedChunkAgain(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(testPod(1))
		manifest := f.suspend(testPod(1), "s1").GetManifest()
		f.push("s1")
		f.remove("uid-1")
		f.flipBits()
		require.NoError(t, f.restore(testPod(1), 2, manifest, false))
		f.requireRuns("uid-1")
		f.pass(2 * time.Second)
		assert.Positive(t, f.process.store.Stats().Corrupt)
		assert.Empty(t, f.held()["s1"].Damage)
	})
}

func TestGrantsAndKeysReachTheirUsersAndNotTheDisk(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		manifest, _ := f.sleeper()
		source := sourceOf(manifest)
		source.Artifact = &snapshotv1.Artifact{Key: []byte("the registry's key")}
		shared := []*snapshotv1.Source{{Grant: &snapshotv1.Grant{Signature: []byte("a grant")}}}
		require.NoError(t, f.request(&hostv1.EnsurePodRequest{Generation: 2, Pod: alwaysPulls(), Restore: &hostv1.Restore{Source: source}}))
		require.NoError(t, f.request(&hostv1.EnsurePodRequest{Pod: testPod(2), Shared: shared}))
		assert.Equal(t, [2][]*snapshotv1.Source{shared, shared}, f.shared)

		f.restart()
		assert.Nil(t, f.host.pod("uid-1").worker.Desired().Restore.Source)
		assert.Nil(t, f.host.pod("uid-2").worker.Desired().Shared)
		f.refused(f.restore(testPod(3), 1, "latest", true), hostv1.Refusal_REASON_INVALID)
	})
}

// flipBits damages every chunk in the host's store.
func (f *fixture) flipBits() {
	require.NoError(f.t, filepath.WalkDir(filepath.Join(f.dir, "state/store/chunks"), func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		content, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		content[len(content)/2] ^= 1
		return os.WriteFile(path, content, 0o600)
	}))
}

func TestAHeldPodRunsOnlyOnceItIsReleased(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		manifest, _ := f.sleeper()
		order := func(restore *hostv1.Restore) {
			require.NoError(t, f.request(&hostv1.EnsurePodRequest{Generation: 2, Pod: alwaysPulls(), Restore: restore}))
		}
		for range 2 {
			order(&hostv1.Restore{Source: sourceOf(manifest), Hold: true})
			order(nil)
			f.pass(time.Hour)
			require.True(t, f.report("uid-1").AwaitsRelease)
			require.Zero(t, f.thaws["uid-1"])
			f.restart()
			require.False(t, f.report("uid-1").AwaitsRelease)
		}
		order(&hostv1.Restore{Source: sourceOf(manifest), Hold: true})
		order(&hostv1.Restore{})
		f.requireRuns("uid-1")
		assert.False(t, f.report("uid-1").AwaitsRelease)
		assert.Equal(t, 1, f.thaws["uid-1"])
	})
}
