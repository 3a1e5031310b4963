package host

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/timestamppb"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/host/worker"
)

func oneShot() *podv1.Pod {
	pod := testPod(1)
	pod.RestartPolicy = never
	return pod
}

func TestAFinishedPodKeepsItsLogAndNeverRunsAgain(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(oneShot())
		f.change(func() { f.vms["uid-1"].exit("main", 3) })
		f.requireAllFreed()
		f.restart()
		f.ensure(oneShot())
		f.requireState("uid-1", gone, podv1.Phase_PHASE_FAILED)
		assert.EqualValues(t, 3, f.main("uid-1").GetTerminated().ExitCode)
		assert.Equal(t, "run 0\n", f.log("uid-1", 0))

		f.remove("uid-1")
		f.refused(f.send(f.nextOrder(), 2, oneShot()), hostv1.Refusal_REASON_STALE_PLACEMENT)
		assert.Equal(t, 1, f.boots["uid-1"])
	})
}

func TestAFinishedPodsSecretsLeaveTheDisk(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		withSecret := func() *podv1.Pod {
			pod := oneShot()
			pod.Containers[0].Env = []*podv1.EnvVar{{Name: "PASSWORD", Value: []byte("hush")}}
			return pod
		}
		stored := func() []*podv1.EnvVar {
			pods, err := f.host.records.Pods()
			require.NoError(t, err)
			return pods[0].Desired.Pod.Message.Containers[0].Env
		}
		f.ensure(withSecret())
		assert.NotEmpty(t, stored())
		f.change(func() { f.vms["uid-1"].exit("main", 0) })
		assert.Empty(t, stored())
		f.ensure(withSecret())
		assert.Empty(t, stored())
	})
}

func TestAKillAtAnyStepLosesAndRepeatsNothing(t *testing.T) {
	for steps, killed := 1, true; killed; steps++ {
		withHost(t, func(t *testing.T, f *fixture) {
			killed = false
			revive := func() {
				if f.process.stepsLeft == 0 {
					killed = true
					f.restart()
					_ = f.send(f.nextOrder(), 1, oneShot())
				}
			}
			f.change(func() { f.process.stepsLeft = steps })
			f.ensure(oneShot())
			revive()
			f.requireState("uid-1", running, podv1.Phase_PHASE_RUNNING)
			f.change(func() { f.vms["uid-1"].print("main", "last words"); f.vms["uid-1"].exit("main", 0) })
			revive()
			f.requireState("uid-1", gone, podv1.Phase_PHASE_SUCCEEDED)
			f.requireAllFreed()
			require.Equal(t, "run 0\nlast words\n", f.log("uid-1", 0), "killed after %d steps", steps)
			require.Equal(t, 1, f.starts["uid-1"])
			require.Equal(t, 1, f.boots["uid-1"])
		})
	}
}

func TestARemovalSurvivesAKillAtAnyStep(t *testing.T) {
	for steps := range 5 {
		withHost(t, func(t *testing.T, f *fixture) {
			f.ensure(testPod(1))
			f.change(func() { f.process.stepsLeft = steps })
			_ = f.tryRemove("uid-1", 1)
			f.restart()
			f.requireAllFreed()
			assert.Nil(t, f.report("uid-1"))
			for _, dir := range []string{"pods", "state/pods"} {
				left, err := os.ReadDir(filepath.Join(f.dir, dir))
				require.NoError(t, err)
				assert.Empty(t, left)
			}
		})
	}
}

func TestARestartNeedsNoRegistryAndDisturbsNoVM(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		pod := testPod(1)
		pod.Containers[0].Image.PullPolicy = podv1.PullPolicy_PULL_POLICY_ALWAYS
		f.ensure(pod)
		f.kill()
		f.do(func() { f.vms["uid-1"].print("main", "while hostd was down") })
		f.start()
		f.requireState("uid-1", running, podv1.Phase_PHASE_RUNNING)
		assert.Equal(t, "run 0\nwhile hostd was down\n", f.log("uid-1", 0))
		assert.Len(t, f.pulls, 1)
		assert.Equal(t, 1, f.starts["uid-1"])
	})
}

func TestACrashedVMFollowsTheRestartPolicy(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(oneShot())
		f.ensure(testPod(2))
		f.change(func() { f.vms["uid-1"].die(); f.vms["uid-2"].die() })
		f.requireState("uid-1", gone, podv1.Phase_PHASE_FAILED)
		f.requireState("uid-2", starting, podv1.Phase_PHASE_RUNNING)
		for _, uid := range []string{"uid-1", "uid-2"} {
			assert.Equal(t, "ContainerStatusUnknown", f.main(uid).GetTerminated().GetReason())
			assert.False(t, f.main(uid).Ready)
		}
		f.pass(time.Second)
		f.requireState("uid-2", running, podv1.Phase_PHASE_RUNNING)
		assert.EqualValues(t, 137, f.main("uid-2").LastTermination.ExitCode)
		assert.Equal(t, "run 0\nrun 1\n", f.log("uid-2", 0)+f.log("uid-2", 1))

		f.change(func() { f.vms["uid-2"].die() })
		f.pass(time.Second)
		assert.Equal(t, 2, f.boots["uid-2"], "the second reboot waits longer")
		f.pass(time.Second)
		assert.Equal(t, 3, f.boots["uid-2"])
	})
}

func TestAVMFoundAliveRebootsWithoutTheLeader(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(testPod(1))
		f.restart()
		f.change(func() { f.vms["uid-1"].die() })
		f.pass(time.Second)
		f.requireState("uid-1", running, podv1.Phase_PHASE_RUNNING)
		assert.Equal(t, 2, f.boots["uid-1"])
	})
}

func TestAVMFoundDeadWaitsForTheLeader(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(oneShot())
		f.ensure(testPod(2))
		f.kill()
		f.do(func() { f.vms["uid-1"].die(); f.vms["uid-2"].die() })
		f.start()
		f.restart()
		f.pass(time.Hour)
		f.requireState("uid-1", gone, podv1.Phase_PHASE_FAILED)
		f.requireState("uid-2", down, podv1.Phase_PHASE_RUNNING)
		f.ensure(testPod(2))
		f.requireState("uid-2", running, podv1.Phase_PHASE_RUNNING)
		assert.EqualValues(t, 1, f.main("uid-2").RestartCount)
	})
}

func TestAVMThatRanNothingIsReplacedUnderAnyPolicy(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.change(func() { f.startError, f.mutedBoot = errors.New("out of memory"), true })
		f.ensure(oneShot())
		assert.Contains(t, f.events(), "FailedCreatePodSandBox")
		f.change(func() { f.startError = nil })
		f.pass(time.Minute)
		f.change(func() { f.mutedBoot = false })
		f.pass(5 * time.Minute)
		f.requireState("uid-1", running, podv1.Phase_PHASE_RUNNING)
		assert.Equal(t, 2, f.boots["uid-1"])
	})
}

func TestAPodEndsAtOnceBeforeItsGuestCanRunAnything(t *testing.T) {
	for name, obstruct := range map[string]func(*world){
		"start": func(w *world) { w.slowStart = true },
		"guest": func(w *world) { w.mutedBoot = true },
		"pull":  func(w *world) { w.slowPull = true },
		"retry": func(w *world) { w.startError = errors.New("no") },
	} {
		t.Run(name, func(t *testing.T) {
			withHost(t, func(t *testing.T, f *fixture) {
				f.change(func() { obstruct(f.world) })
				timed := testPod(2)
				timed.Deadline = timestamppb.New(time.Now().Add(10 * time.Second))
				f.ensure(timed)
				f.ensure(testPod(1))
				f.ensure(stopping(testPod(1), time.Hour))
				f.requireState("uid-1", gone, podv1.Phase_PHASE_FAILED)
				f.pass(10 * time.Second)
				assert.Equal(t, "DeadlineExceeded", f.report("uid-2").Status.Reason)
				f.requireAllFreed()
			})
		})
	}
}

func TestAGuestThatIgnoresAStopIsKilledAfterTheGracePeriod(t *testing.T) {
	for _, hung := range []bool{false, true} {
		withHost(t, func(t *testing.T, f *fixture) {
			f.ensure(testPod(1))
			f.change(func() { f.vms["uid-1"].ignoresStop, f.vms["uid-1"].hung = true, hung })
			f.ensure(stopping(testPod(1), time.Hour))
			f.ensure(stopping(testPod(1), 30*time.Second))
			f.pass(39 * time.Second)
			f.requireState("uid-1", running, podv1.Phase_PHASE_RUNNING)
			f.pass(time.Second)
			f.requireState("uid-1", gone, podv1.Phase_PHASE_FAILED)
			f.requireAllFreed()
		})
	}
}

func TestAGracePeriodCutToThePastStillLeavesTheMargin(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(testPod(1))
		f.change(func() { f.vms["uid-1"].ignoresStop = true })
		f.ensure(stopping(testPod(1), time.Hour))
		f.pass(time.Minute)
		f.ensure(stopping(testPod(1), time.Second))
		f.pass(9 * time.Second)
		f.requireState("uid-1", running, podv1.Phase_PHASE_RUNNING)
		f.pass(time.Second)
		f.requireAllFreed()
	})
}

func TestABrokenSessionIsResumedAndAHungGuestReplaced(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(testPod(1))
		f.change(func() { f.vms["uid-1"].session++; f.vms["uid-1"].print("main", "between sessions") })
		f.pass(time.Second)
		assert.Equal(t, "run 0\nbetween sessions\n", f.log("uid-1", 0))

		f.change(func() { f.vms["uid-1"].hung = true })
		f.pass(2 * time.Minute)
		f.change(func() { f.vms["uid-1"].hung = false })
		f.pass(time.Hour)
		assert.Equal(t, 1, f.boots["uid-1"])

		f.change(func() { f.vms["uid-1"].hung = true })
		f.pass(4 * time.Minute)
		assert.Equal(t, 2, f.boots["uid-1"])
		assert.Contains(t, f.events(), "VMFailed")
	})
}

func TestPullsBackOffAsTheKubeletsDo(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.change(func() { f.pullError = errors.New("manifest unknown") })
		f.ensure(testPod(1))
		assert.Equal(t, "ErrImagePull", f.main("uid-1").GetWaiting().GetReason())
		f.pass(6 * time.Second)
		assert.Equal(t, "ImagePullBackOff", f.main("uid-1").GetWaiting().GetReason())
		assert.Equal(t, []string{"Pulling", "Failed", "Failed", "BackOff", "Failed"}, f.events())
		f.pass(16 * time.Minute)
		var gaps []time.Duration
		for i := 1; i < len(f.pulls); i++ {
			gaps = append(gaps, f.pulls[i].Sub(f.pulls[i-1]))
		}
		assert.Equal(t, "[10s 20s 40s 1m20s 2m40s 5m0s 5m0s]", fmt.Sprint(gaps))

		f.change(func() { f.pullError = nil })
		withSecret := testPod(1)
		withSecret.Containers[0].Image.Credentials = []*podv1.RegistryCredential{{Password: "secret"}}
		f.ensure(withSecret)
		assert.NotNil(t, f.main("uid-1").GetRunning(), "new credentials are tried at once")
		assert.Empty(t, f.vms["uid-1"].sync.Pod.Containers[0].Image.Credentials)
	})
}

func TestPullErrorsKeepTheirReasons(t *testing.T) {
	for reason, err := range map[string]error{"InvalidImageName": worker.ErrInvalidImageName, "ErrImageNeverPull": worker.ErrNeverPull} {
		withHost(t, func(t *testing.T, f *fixture) {
			f.change(func() { f.pullError = err })
			f.ensure(testPod(1))
			f.pass(time.Minute)
			assert.Equal(t, reason, f.main("uid-1").GetWaiting().GetReason())
		})
	}
}

func TestPullPolicyAlwaysHoldsARestartForItsPull(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		pod := testPod(1)
		pod.Containers[0].Image.PullPolicy = podv1.PullPolicy_PULL_POLICY_ALWAYS
		f.ensure(pod)
		f.change(func() { f.slowPull = true; f.vms["uid-1"].exit("main", 1) })
		assert.Equal(t, 1, f.starts["uid-1"])
		f.change(func() { f.slowPull = false })
		assert.Equal(t, 2, f.starts["uid-1"])
		assert.Len(t, f.pulls, 2)

		for range 100 {
			f.change(func() { f.vms["uid-1"].exit("main", 1) })
			f.pass(time.Second)
		}
		assert.LessOrEqual(t, len(f.pulls), 51, "a guest cannot hammer the registry")
	})
}

func TestChangesReachTheGuestAndTheNetwork(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		pod := testPod(1)
		files := &podv1.Files{Files: []*podv1.File{{Path: "token", Content: []byte("kept")}}}
		pod.Volumes = []*podv1.Volume{{Name: "secret", Source: &podv1.Volume_Files{Files: files}}}
		pod.Network.Resolver = &podv1.Resolver{InheritFromHost: true, Nameservers: []string{"192.0.2.54"}}
		f.ensure(pod)

		files.Files, files.KeepCurrent = nil, true
		pod.Machine.MemoryBytes *= 2
		pod.Network.Policy = &podv1.NetworkPolicy{Ingress: &podv1.Allowance{}}
		pod.Containers[0].Image.Reference = "busybox:2"
		pod.Containers = append(pod.Containers, &podv1.Container{Name: "debug", Kind: podv1.ContainerKind_CONTAINER_KIND_EPHEMERAL, Image: &podv1.Image{Reference: "tools"}})
		f.ensure(pod)

		sync := f.vms["uid-1"].sync
		assert.Equal(t, "busybox:2", sync.Images["main"].GetDisk().GetName())
		assert.Equal(t, "tools", sync.Images["debug"].GetDisk().GetName())
		assert.Equal(t, "kept", string(sync.Pod.Volumes[0].GetFiles().Files[0].Content))
		assert.Equal(t, []string{"192.0.2.53", "192.0.2.54"}, sync.Pod.Network.Resolver.Nameservers)
		assert.EqualValues(t, 256<<20, sync.Pod.Machine.MemoryBytes)
		assert.Nil(t, sync.Pod.Network.Policy)
		assert.NotNil(t, f.taps[netip.MustParseAddr("10.208.0.1")].GetIngress())
	})
}
