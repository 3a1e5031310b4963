package fullvm

import (
	"context"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/host/worker"
	"github.com/vmpool/vmpool/internal/qemu"
)

func readyInThirdRun() *podv1.Status {
	return &podv1.Status{Phase: podv1.Phase_PHASE_RUNNING, Initialized: true, Containers: []*podv1.ContainerStatus{{
		Name: "main", RestartCount: 2, Ready: true, Started: true, Image: "name", ImageId: "id",
		State:           &podv1.ContainerStatus_Running{Running: &podv1.Running{StartedAt: timestamppb.New(time.Now().Add(-time.Hour))}},
		LastTermination: &podv1.Terminated{Reason: "Completed", Run: 1},
	}}}
}

func inBubble(t *testing.T, pod *podv1.Pod, test func(*testing.T, *bench)) {
	synctest.Test(t, func(t *testing.T) { test(t, newBench(t, pod, readyInThirdRun())) })
}

func TestAVMThatArrivesKeepsItsStatusAndIsReadyWhileItAnswers(t *testing.T) {
	inBubble(t, testPod(), func(t *testing.T, b *bench) {
		status, _ := b.after(0)
		assert.True(t, proto.Equal(readyInThirdRun(), status), status)
		b.pc.silent.Store(true)
		_, main := b.after(time.Minute)
		assert.False(t, main.Ready)
		b.pc.silent.Store(false)
		_, main = b.after(3 * time.Second)
		assert.True(t, main.Ready)
		assert.Zero(t, b.pc.powerUps.Load())
	})
}

func TestNothingPowersUpAVMThatHasBeenSentOrPaused(t *testing.T) {
	for name, hold := range map[string]func(*testing.T, worker.VM){
		"paused": func(t *testing.T, vm worker.VM) { require.NoError(t, vm.Pause(t.Context())) },
		"sent": func(t *testing.T, vm worker.VM) {
			send(t, vm, func() {})
		},
	} {
		inBubble(t, testPod(), func(t *testing.T, b *bench) {
			hold(t, b.vm)
			b.pc.off <- qemu.PoweredOff
			_, main := b.after(time.Hour)
			assert.Zero(t, b.pc.powerUps.Load(), name)
			assert.NotNil(t, main.GetRunning(), "its status stands still too")

			require.NoError(t, b.vm.Resume(t.Context()))
			_, main = b.after(time.Second)
			assert.EqualValues(t, 1, b.pc.powerUps.Load(), name)
			assert.EqualValues(t, 3, main.RestartCount)
			assert.Equal(t, "docker.io/library/debian@sha256:ff", main.ImageId)
		})
	}
}

func send(t *testing.T, vm worker.VM, meanwhile func()) {
	sender, _, err := vm.Offer(t.Context(), nil)
	require.NoError(t, err)
	_, err = sender.Send(t.Context(), nil, worker.SendHooks{
		Progress: func(int64, int64, bool) { meanwhile() }, BeforePause: func(context.Context) error { return nil },
	})
	require.NoError(t, err)
}

func TestAVMThatPowersOffInMidMoveIsReportedButNotRestarted(t *testing.T) {
	inBubble(t, testPod(), func(t *testing.T, b *bench) {
		send(t, b.vm, func() {
			b.pc.off <- qemu.PoweredOff
			_, main := b.after(time.Hour)
			assert.NotNil(t, main.GetTerminated())
		})
		b.after(time.Hour)
		assert.Zero(t, b.pc.powerUps.Load())
	})
}

func TestARestoredVMStaysPausedUntilItIsThawed(t *testing.T) {
	pc := &fakePC{dir: t.TempDir()}
	vm := NewHost(pc, slog.New(slog.DiscardHandler), prometheus.NewRegistry()).Adopt(pc, true)
	defer vm.Detach()
	require.NoError(t, vm.Resume(t.Context()))
	guest, err := vm.Connect(t.Context(), readyInThirdRun)
	require.NoError(t, err)
	hello, err := guest.Hello(t.Context())
	require.NoError(t, err)
	assert.True(t, hello.Frozen)
	assert.Zero(t, pc.resumes.Load(), "the leader has yet to release it")

	require.NoError(t, guest.Thaw(t.Context(), &guestv1.Thaw{}))
	assert.EqualValues(t, 1, pc.resumes.Load())
}

func TestAStopPressesTheButtonUntilTheGracePeriodEnds(t *testing.T) {
	inBubble(t, testPod(), func(t *testing.T, b *bench) {
		stopped := testPod()
		stopped.Stop = &podv1.Stop{GracePeriod: durationpb.New(22 * time.Second)}
		b.describe(stopped)
		b.after(21 * time.Second)
		assert.EqualValues(t, []int64{5, 0}, []int64{b.pc.presses.Load(), b.pc.cuts.Load()})
		status, main := b.after(time.Minute)
		assert.EqualValues(t, []int64{5, 1, 0}, []int64{b.pc.presses.Load(), b.pc.cuts.Load(), b.pc.powerUps.Load()})
		assert.Equal(t, podv1.Phase_PHASE_FAILED, status.Phase)
		assert.EqualValues(t, 137, main.GetTerminated().GetExitCode())
	})
}

func TestAVMThatTheKeeperHasPausedFailsNoProbe(t *testing.T) {
	pod := testPod()
	pod.Containers[0].LivenessProbe = &podv1.Probe{Action: &podv1.Action{Kind: &podv1.Action_Tcp{Tcp: &podv1.Action_TCP{Port: 22}}}}
	inBubble(t, pod, func(t *testing.T, b *bench) {
		b.pc.stopped.Store(true)
		b.after(time.Hour)
		assert.Zero(t, b.pc.presses.Load())
		b.pc.stopped.Store(false)
		b.after(35 * time.Second)
		assert.Positive(t, b.pc.presses.Load())
	})
}

func TestAnotherImageDoesNotTouchTheVM(t *testing.T) {
	inBubble(t, testPod(), func(t *testing.T, b *bench) {
		changed := testPod()
		changed.Containers[0].Image.Reference = "debian:13"
		b.describe(changed)
		_, main := b.after(time.Hour)
		assert.True(t, main.Ready)
		assert.Zero(t, b.pc.presses.Load())
		assert.Equal(t, []string{"ImageNotChanged"}, b.reasons)
	})
}

func TestTheConsoleGoesOnFromWhatTheHostHasStored(t *testing.T) {
	inBubble(t, testPod(), func(t *testing.T, b *bench) {
		b.pc.say([]byte("up\r\nlogin: "))
		b.pc.off <- qemu.PoweredOff
		const stored = 5000
		var texts []string
		next := uint64(stored)
		require.NoError(t, b.guest.ReadLog(t.Context(), &guestv1.ReadLog{Container: "main", Run: 2, Offset: stored}, func(chunk *guestv1.LogChunk) error {
			assert.Equal(t, next, chunk.Offset)
			next += uint64(len(chunk.Lines))
			for line := range strings.Lines(string(chunk.Lines)) {
				texts = append(texts, strings.SplitN(line, " ", 2)[1])
			}
			return nil
		}))
		assert.Equal(t, []string{"stdout F up\n", "stdout P login: \n"}, texts)
		assert.NoError(t, b.guest.ReadLog(t.Context(), &guestv1.ReadLog{Container: "main", Run: 1}, nil), "an earlier run has no more")
	})
}
