//go:build integration

package guest_test

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/timestamppb"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/guestlink"
	"github.com/vmpool/vmpool/internal/qemu"
)

func every(action *podv1.Action, failures uint32) *podv1.Probe {
	return &podv1.Probe{Action: action, Period: seconds(1), Timeout: seconds(100), FailureThreshold: failures}
}

func TestStartAndStopOrder(t *testing.T) {
	note := func(text string) string { return "echo " + text + " >> /work/order" }
	serve := func(name, signal string) string {
		return "trap '" + note(name+"-down") + "; cat /work/order; exit 0' " + signal + "; " + note(name+"-up") + "; sleep 9999 & wait"
	}
	isUp := func(name string) string { return "grep -q " + name + "-up /work/order" }
	p := newPod(t, always,
		shell("a", serve("a", "TERM"), asSidecar, withWork, &podv1.Container{
			StartupProbe: every(command(isUp("a")), 999), PreStop: &podv1.Action{Kind: &podv1.Action_Sleep{Sleep: seconds(1)}},
		}),
		shell("init", note("init"), asInit, withWork),
		shell("b", serve("b", "USR1"), asSidecar, withWork, &podv1.Container{
			StopSignal: "SIGUSR1", PostStart: command("until " + isUp("b") + "; do sleep 0.1; done; " + note("post-start")),
		}),
		shell("main", serve("main", "QUIT"), withWork, &podv1.Container{
			PreStop: command(note("pre-stop")), ReadinessProbe: every(command(isUp("main")), 1),
		}),
	)
	p.configs["main"] = &guestv1.ImageConfig{StopSignal: "QUIT"}
	p.spec.Volumes = []*podv1.Volume{workVolume}
	p.sync()
	p.awaitContainer("main", "ready", (*podv1.ContainerStatus).GetReady)
	p.spec.Stop = &podv1.Stop{GracePeriod: seconds(200)}
	p.sync()
	assert.Equal(t, podv1.Phase_PHASE_SUCCEEDED, p.awaitEnd().Phase)
	assert.Equal(t, lines("a-up", "init", "b-up", "post-start", "main-up", "pre-stop", "main-down", "b-down", "a-down"), p.log("a"))
	p.awaitEvent("Killing", "Stopping container main")
}

func TestRestarts(t *testing.T) {
	p := newPod(t, onFailure,
		shell("crasher", `ls /scratch; touch /scratch; echo run >> /work/runs; wc -l < /work/runs; exit 3`, withWork),
		shell("changed", idle),
		shell("hooked", idle, &podv1.Container{PostStart: command("exit 1"), StopSignal: "SIGKILL"}),
	)
	p.spec.Volumes = []*podv1.Volume{workVolume}
	p.sync()
	crasher := p.awaitWaiting("crasher", "CrashLoopBackOff")
	assert.EqualValues(t, 3, crasher.LastTermination.ExitCode)
	assert.Equal(t, lines("ls: /scratch: No such file or directory", "2"), p.logUntil("crasher", 1, ""), "each run has a new layer and the same volumes")
	p.awaitEvent("BackOff", "Back-off restarting failed container crasher in pod test_ns(u1)")
	p.awaitEvent("FailedPostStartHook", "PostStartHook failed")
	p.awaitWaiting("hooked", "CrashLoopBackOff")

	p.sh("changed", "until pidof sleep; do :; done")
	p.spec.Containers[1].Image.Reference = "busybox:2"
	p.sync()
	changed := p.awaitContainer("changed", "restarted", func(c *podv1.ContainerStatus) bool { return c.RestartCount == 1 && c.GetRunning() != nil })
	assert.Equal(t, "busybox:2", changed.Image)
	assert.Equal(t, "Completed", changed.LastTermination.Reason)

	p.sh("changed", "echo seen > /marker")
	p.spec.Containers = append(p.spec.Containers,
		shell("debug", `cat /proc/1/root/marker`, asEphemeral, &podv1.Container{TargetContainer: "changed"}))
	p.sync()
	assert.Equal(t, "seen\n", p.log("debug"))
}

func TestProbes(t *testing.T) {
	http := &podv1.Action{Kind: &podv1.Action_Http{Http: &podv1.Action_HTTP{Port: 80, Path: "/ready"}}}
	tcp := &podv1.Action{Kind: &podv1.Action_Tcp{Tcp: &podv1.Action_TCP{Port: 80}}}
	liveness := every(command("! ls /tmp/sick"), 1)
	liveness.GracePeriod = seconds(1)
	p := newPod(t, always,
		shell("web", `exec httpd -f -h /tmp`, &podv1.Container{StartupProbe: every(tcp, 999), ReadinessProbe: every(http, 1), LivenessProbe: liveness}),
		shell("slow", idle, &podv1.Container{ReadinessProbe: &podv1.Probe{Action: command("sleep 8888"), Period: seconds(999)}}),
	)
	p.sync()
	p.awaitEvent("Unhealthy", "Readiness probe failed: HTTP probe failed with statuscode: 404")
	p.sh("web", "touch /tmp/ready")
	p.awaitContainer("web", "ready", (*podv1.ContainerStatus).GetReady)
	p.sh("web", "rm /tmp/ready")
	p.awaitContainer("web", "not ready", func(c *podv1.ContainerStatus) bool { return !c.Ready })
	p.sh("web", "touch /tmp/sick")
	web := p.awaitContainer("web", "restarted", func(c *podv1.ContainerStatus) bool { return c.RestartCount == 1 })
	assert.EqualValues(t, 137, web.LastTermination.ExitCode)
	p.awaitEvent("Unhealthy", "Liveness probe failed: /tmp/sick")
	p.awaitEvent("Killing", "Container web failed liveness probe, will be restarted")

	p.awaitEvent("Unhealthy", `command timed out: "sh -c sleep 8888" timed out after 1s`)
	p.sh("slow", `while ps -o args | grep -q '^sleep 8888'; do sleep 0.1; done`)
}

func TestPodRunsWithNoHost(t *testing.T) {
	p := newPod(t, onFailure,
		shell("init", `sleep 1`, asInit),
		shell("main", `[ -e /work/once ] || { touch /work/once; exit 1; }; echo second; echo '<0>restarted' > /dev/kmsg; `+idle,
			withWork, privileged),
	)
	p.spec.Volumes = []*podv1.Volume{workVolume}
	p.sync()
	require.NoError(t, p.link.Close())
	require.Eventually(t, func() bool { return strings.Contains(p.vm.ConsoleTail(), "restarted") }, patience, 100*time.Millisecond)
	p.connect()
	assert.Equal(t, "second\n", p.logUntil("main", 1, "second"))

	p.spec.Deadline, p.spec.GracePeriod = timestamppb.New(time.Now().Add(time.Second)), seconds(1)
	p.sync()
	status := p.awaitEnd()
	assert.Equal(t, []any{podv1.Phase_PHASE_FAILED, "DeadlineExceeded"}, []any{status.Phase, status.Reason})
}

func TestPodGoesOnAfterItsVMCrashed(t *testing.T) {
	t.Parallel()
	machine, image := qemu.Spec{Dir: t.TempDir()}, busyboxDisk(t)
	boot := func() *pod {
		p := bootPod(t, machine, image, always,
			shell("init", `echo init >> /work/history`, asInit, withWork),
			shell("main", `cat /work/history; sync; echo up; `+idle, withWork))
		p.spec.Volumes = []*podv1.Volume{workVolume}
		return p
	}
	p := boot()
	p.sync()
	p.logUntil("main", 0, "up")
	p.awaitRunning("main")
	previous := p.await("a status", func(*podv1.Status) bool { return true })
	require.NoError(t, p.vm.Kill())
	statusOf(previous, "main").State = &podv1.ContainerStatus_Terminated{Terminated: &podv1.Terminated{ExitCode: 137, Reason: "ContainerStatusUnknown"}}

	p = boot()
	desired := p.desired()
	desired.Previous = previous
	require.NoError(t, p.link.Sync(p.ctx, desired))
	assert.Equal(t, lines("init", "init", "up"), p.logUntil("main", 1, "up"))
	main := p.awaitContainer("main", "running", func(c *podv1.ContainerStatus) bool { return c.GetRunning() != nil })
	assert.Equal(t, "ContainerStatusUnknown", main.LastTermination.Reason)
	assert.Empty(t, p.log("main"), "the first run's log went with its VM")

	desired.Pod.Uid = "another"
	var refusal *guestlink.Error
	require.ErrorAs(t, p.link.Sync(p.ctx, desired), &refusal)
	assert.Equal(t, guestv1.Error_CODE_INVALID, refusal.Code)
}

func TestADescriptionFromALaterRelease(t *testing.T) {
	p := newPod(t, always, shell("main", idle), shell("newer", idle))
	unknown := []byte{15 << 3, 1}
	p.spec.Containers[1].Image.ProtoReflect().SetUnknown(unknown)
	p.sync()
	p.awaitRunning("main")
	assert.Contains(t, p.awaitWaiting("newer", "CreateContainerConfigError").GetWaiting().Message, "vmpool.pod.v1.Image#15")
	p.awaitEvent("AgentTooOld", "vmpool.pod.v1.Image#15")

	target := execTarget("main", false, false, "true")
	target.ProtoReflect().SetUnknown(unknown)
	_, err := collect(p.open(target))
	assert.ErrorContains(t, err, "vmpool.pod.v1.StreamTarget#15")

	p.spec.Network.ProtoReflect().SetUnknown(unknown)
	p.sync()
	p.awaitEvent("AgentTooOld", "vmpool.pod.v1.Network#15")
	assert.Equal(t, "on\n", p.sh("main", "echo on"))
	p.spec.Stop = &podv1.Stop{GracePeriod: seconds(1)}
	p.sync()
	p.awaitEnd()
}
