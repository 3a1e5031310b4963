package host

import (
	"errors"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

func nameOf(id string) *hostv1.SnapshotName {
	return &hostv1.SnapshotName{Id: id, Namespace: "default"}
}

func saveAs(id string) *hostv1.Save {
	return &hostv1.Save{Name: nameOf(id), SpecDigests: map[string]string{"containers": "digest"}}
}

func (f *fixture) request(request *hostv1.EnsurePodRequest) error {
	request.Order, request.Generation = f.nextOrder(), max(request.Generation, 1)
	_, err := f.host.EnsurePod(f.t.Context(), request)
	f.settle()
	return err
}

func (f *fixture) suspend(pod *podv1.Pod, id string) *hostv1.Suspension {
	f.t.Helper()
	require.NoError(f.t, f.request(&hostv1.EnsurePodRequest{Pod: pod, Suspend: saveAs(id)}))
	return f.report(pod.Uid).Suspension
}

func (f *fixture) requireRuns(uid string) {
	f.t.Helper()
	vm := f.vms[uid]
	require.False(f.t, vm.dead || vm.paused || vm.frozen, "dead %t, paused %t, frozen %t", vm.dead, vm.paused, vm.frozen)
}

// exec opens a stream, and returns it with the channel that gets the call's outcome.
func (f *fixture) exec(uid string) (*pipe[hostv1.StreamRequest, podv1.StreamOutput], chan error) {
	call, ended := newPipe[hostv1.StreamRequest, podv1.StreamOutput](f.t.Context()), make(chan error, 1)
	target := &podv1.StreamTarget{Kind: &podv1.StreamTarget_Exec_{Exec: &podv1.StreamTarget_Exec{Container: "main"}}}
	call.requests <- &hostv1.StreamRequest{Kind: &hostv1.StreamRequest_Open_{Open: &hostv1.StreamRequest_Open{Uid: uid, Target: target}}}
	go func() { ended <- f.host.Stream(call) }()
	f.settle()
	return call, ended
}

func TestASuspendedVMStaysPausedUntilTheOrderIsWithdrawn(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(testPod(1))
		vm := f.vms["uid-1"]
		manifest := f.suspend(testPod(1), "s1").GetManifest()
		require.NotEmpty(t, manifest)
		held := f.held()["s1"]
		assert.Equal(t, manifest, held.Manifest)
		assert.Equal(t, "uid-1", held.Origin.PodUid)
		assert.Equal(t, saveAs("s1").SpecDigests, held.Origin.SpecDigests)
		assert.Positive(t, held.StoredBytes)

		for range 2 {
			f.pass(10 * time.Minute)
			require.True(t, vm.paused && !vm.dead)
			assert.Equal(t, manifest, f.report("uid-1").Suspension.GetManifest())
			_, ended := f.exec("uid-1")
			assert.ErrorContains(t, <-ended, "asleep")
			f.restart()
		}

		reply, err := f.host.EnsurePod(t.Context(), &hostv1.EnsurePodRequest{Order: f.nextOrder(), Generation: 1, Pod: testPod(1)})
		require.NoError(t, err)
		assert.Nil(t, reply.Report.Suspension)
		f.settle()
		f.requireRuns("uid-1")
		assert.Equal(t, 1, f.starts["uid-1"])
	})
}

func TestASnapshotIsNotTheSuspensionsOnceTheVMHasRun(t *testing.T) {
	for _, forgets := range []bool{false, true} {
		withHost(t, func(t *testing.T, f *fixture) {
			f.ensure(testPod(1))
			first := f.suspend(testPod(1), "s1").GetManifest()
			f.ensure(testPod(1))
			if f.kill(); forgets {
				require.NoError(t, os.Remove(filepath.Join(f.dir, "state/pods/uid-1/suspension")))
			}
			f.start()
			assert.NotEmpty(t, f.suspend(testPod(1), "s1").GetFailure())
			f.requireRuns("uid-1")

			f.change(func() { f.vms["uid-1"].memory = "later" })
			second := f.suspend(testPod(1), "s2").GetManifest()
			assert.NotEmpty(t, second)
			assert.NotEqual(t, first, second)
		})
	}
}

func TestADroppedCopyDoesNotWakeASuspendedVM(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(testPod(1))
		manifest := f.suspend(testPod(1), "s1").GetManifest()
		require.NoError(t, f.drop(f.nextOrder(), "s1"))
		f.restart()
		assert.Equal(t, manifest, f.suspend(testPod(1), "s1").GetManifest())
		assert.True(t, f.vms["uid-1"].paused)
	})
}

func TestASuspensionAndItsWithdrawalSurviveAKillAtAnyStep(t *testing.T) {
	for steps, killed := 1, true; killed; steps++ {
		withHost(t, func(t *testing.T, f *fixture) {
			killed = false
			revive := func() {
				if f.process.stepsLeft == 0 {
					killed = true
					f.restart()
				}
			}
			f.ensure(testPod(1))
			f.change(func() { f.process.stepsLeft = steps })
			f.suspend(testPod(1), "s1")
			revive()
			manifest := f.report("uid-1").Suspension.GetManifest()
			require.NotEmpty(t, manifest, "killed after %d steps", steps)
			require.Equal(t, manifest, f.held()["s1"].GetManifest())
			require.True(t, f.vms["uid-1"].paused)

			f.ensure(testPod(1))
			revive()
			f.requireRuns("uid-1")
			require.Nil(t, f.report("uid-1").Suspension)
			require.Equal(t, 1, f.boots["uid-1"])
		})
	}
}

func TestAFailedSaveLeavesThePodRunning(t *testing.T) {
	for cause, arrange := range map[string]func(*fixture){
		"no space left":           func(f *fixture) { f.putError = syscall.ENOSPC },
		"bad sector":              func(f *fixture) { f.putError = errors.New("bad sector") },
		"snapshot-min-free keeps": func(f *fixture) { f.freeBytes = 100 << 20 },
		"did not freeze the pod":  func(f *fixture) { f.vms["uid-1"].ignoresFreeze = true },
		"200Mi is free, and snapsho": func(f *fixture) {
			f.slowPut = true
			time.AfterFunc(time.Second, func() { f.do(func() { f.freeBytes = 200 << 20 }) })
		},
	} {
		withHost(t, func(t *testing.T, f *fixture) {
			f.ensure(testPod(1))
			f.change(func() { arrange(f) })
			f.suspend(testPod(1), "s1")
			f.pass(61 * time.Second)
			assert.Contains(t, f.report("uid-1").Suspension.GetFailure(), cause)
			f.requireRuns("uid-1")
			assert.Empty(t, f.held())
			assert.Zero(t, f.process.store.Stats().Chunks)

			f.change(func() {
				f.putError, f.slowPut, f.freeBytes, f.vms["uid-1"].ignoresFreeze = nil, false, 10<<30, false
			})
			f.restart()
			assert.Contains(t, f.suspend(testPod(1), "s1").GetFailure(), cause)
			assert.NotEmpty(t, f.suspend(testPod(1), "s2").GetManifest())
		})
	}
}

func TestAWithdrawalCutsASaveShort(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(testPod(1))
		f.change(func() { f.slowPut = true })
		assert.Nil(t, f.suspend(testPod(1), "s1"))
		require.True(t, f.vms["uid-1"].paused)
		f.ensure(testPod(1))
		f.requireRuns("uid-1")
		assert.Empty(t, f.held())
	})
}

func TestASaveWaitsForLogsButNotForEver(t *testing.T) {
	for _, delivers := range []bool{true, false} {
		withHost(t, func(t *testing.T, f *fixture) {
			f.ensure(testPod(1))
			vm := f.vms["uid-1"]
			f.change(func() { vm.holdsLogs = true; vm.print("main", "last words") })
			assert.Nil(t, f.suspend(testPod(1), "s1"))
			f.change(func() { vm.holdsLogs = !delivers })
			f.pass(10 * time.Second)
			manifest := f.report("uid-1").Suspension.GetManifest()
			f.remove("uid-1")
			text, err := f.readLog(&hostv1.ReadLogRequest{SnapshotId: "s1", Container: "main", Follow: true})
			require.NoError(t, err)
			assert.Equal(t, map[bool]string{true: "run 0\nlast words\n", false: "run 0\n"}[delivers], text)

			require.NoError(t, f.restore(testPod(1), 2, manifest, false))
			assert.Equal(t, "run 0\nlast words\n", f.log("uid-1", 0))
		})
	}
}

func TestAVMThatDiesOnceSavedIsNotRebootedOrFailed(t *testing.T) {
	for _, policy := range []podv1.RestartPolicy{podv1.RestartPolicy_RESTART_POLICY_ALWAYS, never} {
		withHost(t, func(t *testing.T, f *fixture) {
			pod := func() *podv1.Pod { p := testPod(1); p.RestartPolicy = policy; return p }
			f.ensure(pod())
			manifest := f.suspend(pod(), "s1").GetManifest()
			f.change(f.vms["uid-1"].die)
			for range 2 {
				f.pass(time.Minute)
				assert.Equal(t, manifest, f.suspend(pod(), "s1").GetManifest())
				assert.NotNil(t, f.main("uid-1").GetRunning())
				require.Equal(t, 1, f.boots["uid-1"])
				f.restart()
			}
			f.ensure(pod())
			if policy == never {
				f.requireState("uid-1", gone, podv1.Phase_PHASE_FAILED)
			} else {
				f.requireRuns("uid-1")
				assert.EqualValues(t, 1, f.main("uid-1").RestartCount)
			}
		})
	}
}

func TestAVMThatDiesInMidSaveFailsItAndWaitsForTheLeader(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(testPod(1))
		f.change(func() { f.slowCapture = true })
		f.suspend(testPod(1), "s1")
		f.change(f.vms["uid-1"].die)
		f.pass(time.Minute)
		assert.Contains(t, f.report("uid-1").Suspension.GetFailure(), "the VM was lost")
		assert.Equal(t, 1, f.boots["uid-1"])
		f.ensure(testPod(1))
		f.requireRuns("uid-1")
	})
}

func TestAPodThatHasNotStartedIsNotSaved(t *testing.T) {
	for cause, arrange := range map[string]func(*fixture){
		"no running VM":            func(f *fixture) { f.slowStart = true },
		"yet to start a container": func(f *fixture) { f.slowPull = true },
	} {
		withHost(t, func(t *testing.T, f *fixture) {
			f.change(func() { arrange(f) })
			f.ensure(testPod(1))
			assert.Contains(t, f.suspend(testPod(1), "s1").GetFailure(), cause)
			_, err := f.capture(f.nextOrder(), "uid-1", "s2")
			assert.ErrorContains(t, err, cause)
		})
	}
}

func TestAStopEndsASuspendedPod(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(testPod(1))
		f.suspend(testPod(1), "s1")
		f.suspend(stopping(testPod(1), time.Second), "s1")
		f.pass(12 * time.Second)
		f.requireAllFreed()
		assert.NotEmpty(t, f.report("uid-1").Suspension.GetFailure())
	})
}

func TestACaptureKeepsExecsOpenHoweverLongItsPause(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(testPod(1))
		vm := f.vms["uid-1"]
		call, ended := f.exec("uid-1")
		f.change(func() { f.slowCapture, f.slowPut = true, true })
		captured := make(chan *hostv1.SnapshotReport, 2)
		for range 2 {
			order := f.nextOrder()
			go func() {
				report, err := f.capture(order, "uid-1", "s1")
				assert.NoError(t, err)
				captured <- report
			}()
		}
		f.pass(4 * time.Minute)
		require.True(t, vm.paused && !vm.dead)
		f.change(func() { f.slowCapture = false })
		f.requireRuns("uid-1")
		assert.Empty(t, captured, "the pod runs before its capture is stored")
		f.change(func() { f.slowPut = false })
		assert.Same(t, <-captured, <-captured)
		assert.Equal(t, 1, vm.session)
		close(call.requests)
		require.NoError(t, <-ended)

		f.remove("uid-1")
		again, err := f.capture(f.nextOrder(), "uid-1", "s1")
		require.NoError(t, err)
		assert.Equal(t, f.held()["s1"].Manifest, again.Manifest)
	})
}

func TestAKillAtAnyStepOfACaptureLeavesThePodRunning(t *testing.T) {
	for steps, killed := 1, true; killed; steps++ {
		withHost(t, func(t *testing.T, f *fixture) {
			f.ensure(testPod(1))
			f.change(func() { f.process.stepsLeft = steps })
			host, order := f.host, f.nextOrder()
			go func() {
				_, _ = host.CapturePod(t.Context(), &hostv1.CapturePodRequest{Order: order, Uid: "uid-1", Generation: 1, Save: saveAs("s1")})
			}()
			f.settle()
			killed = f.process.stepsLeft == 0
			f.restart()
			f.requireRuns("uid-1")
			_, err := f.capture(f.nextOrder(), "uid-1", "s1")
			require.NoError(t, err, "killed after %d steps", steps)
			f.requireRuns("uid-1")
		})
	}
}

func TestAGuestThatDoesNotThawIsAskedAgainAndThenGivenUp(t *testing.T) {
	for _, relents := range []bool{true, false} {
		withHost(t, func(t *testing.T, f *fixture) {
			f.ensure(testPod(1))
			vm := f.vms["uid-1"]
			f.change(func() { f.refusesThaw = true })
			_, err := f.capture(f.nextOrder(), "uid-1", "s1")
			require.NoError(t, err)
			f.pass(time.Minute)
			require.True(t, vm.frozen && !vm.dead)
			assert.Contains(t, f.events(), "FailedThaw")
			f.change(func() { f.refusesThaw = !relents })
			f.pass(3 * time.Minute)
			assert.Equal(t, !relents, vm.dead)
			f.requireRuns("uid-1")
		})
	}
}

func TestASaveThatIsMalformedOrOfAnotherPlacementIsRefused(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(testPod(1))
		for _, name := range []*hostv1.SnapshotName{nil, nameOf("../x"), {Id: "s1"}, {Id: "s1", Namespace: "other"}} {
			save := &hostv1.Save{Name: name}
			f.refused(f.request(&hostv1.EnsurePodRequest{Pod: testPod(1), Suspend: save}), hostv1.Refusal_REASON_INVALID)
			_, err := f.host.CapturePod(t.Context(), &hostv1.CapturePodRequest{Order: f.nextOrder(), Uid: "uid-1", Generation: 1, Save: save})
			f.refused(err, hostv1.Refusal_REASON_INVALID)
		}
		_, err := f.host.CapturePod(t.Context(), &hostv1.CapturePodRequest{Order: f.nextOrder(), Uid: "uid-1", Generation: 2, Save: saveAs("s1")})
		f.refused(err, hostv1.Refusal_REASON_STALE_PLACEMENT)

		f.suspend(testPod(1), "s1")
		_, err = f.capture(f.nextOrder(), "uid-1", "s2")
		assert.Equal(t, codes.FailedPrecondition, status.Code(err))
		assert.ErrorContains(t, err, "asleep")
	})
}
