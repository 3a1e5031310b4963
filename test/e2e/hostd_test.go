//go:build e2e

package e2e

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/test/e2e/harness"
)

// survivor counts its starts in a file on its writable disk.
func survivor() *corev1.Pod {
	pod := harness.Pod("survivor", "echo >> /data/starts; sync; echo start $(wc -l < /data/starts); "+harness.Idle)
	pod.Spec.RestartPolicy = corev1.RestartPolicyAlways
	pod.Spec.Volumes = []corev1.Volume{{Name: "data", VolumeSource: corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}}}
	pod.Spec.Containers[0].VolumeMounts = []corev1.VolumeMount{{Name: "data", MountPath: "/data"}}
	pod.Spec.Containers[0].ImagePullPolicy = corev1.PullAlways
	return pod
}

func waitRestarted(e *harness.Env, name string, count int32) *corev1.Pod {
	return e.WaitPod(name, fmt.Sprint("to be ready after restart ", count), func(pod *corev1.Pod) bool {
		return pod.Status.ContainerStatuses[0].RestartCount == count && pod.Status.ContainerStatuses[0].Ready
	})
}

func TestALostVMFollowsTheRestartPolicy(t *testing.T) {
	e := harness.Plain(t)
	e.Create(survivor(), harness.Pod("once", "echo started; "+harness.Idle))
	before, once := e.WaitReady("survivor"), e.WaitReady("once")
	e.WaitLog("survivor", "start 1")
	e.WaitLog("once", "started")
	for _, pod := range []*corev1.Pod{before, once} {
		e.On(harness.HostOf(pod), "sh", "-c", "kill -KILL "+e.VMProcess(pod))
	}

	ended := e.WaitPhase("once", corev1.PodFailed).Status.ContainerStatuses[0].State.Terminated
	assert.Equal(t, "137 ContainerStatusUnknown", fmt.Sprint(ended.ExitCode, " ", ended.Reason))
	assert.Equal(t, "started", e.Kubectl("logs", "once"))
	after := waitRestarted(e, "survivor", 1)
	assert.Equal(t, before.Status.PodIP, after.Status.PodIP)
	e.WaitLog("survivor", "start 2")
	assert.Equal(t, "start 1", e.Kubectl("logs", "survivor", "--previous"))

	e.Devcluster("host", "kill", harness.HostOf(after))
	e.Devcluster("host", "start", harness.HostOf(after))
	waitRestarted(e, "survivor", 2)
	e.WaitLog("survivor", "start 3")
	assert.Empty(t, e.VMProcess(once), "a finished pod never runs again")

	// The container may be gone before the exec can answer.
	e.TryKubectl("exec", "survivor", "--", "kill", "1")
	waitRestarted(e, "survivor", 3)
	e.WaitLog("survivor", "start 4")
}

func TestALogStaysWholeWhileHostdIsKilled(t *testing.T) {
	// Enough for one rotation at the default size.
	const batches, perBatch = 12, 1000
	e := harness.Plain(t)
	padding := strings.Repeat("x", 1000)
	pod := e.Start(harness.Pod("counter", fmt.Sprintf(
		`for b in $(seq 0 %d); do until [ $b -lt 3 -o -e /dev/shm/go$((b/3)) ]; do sleep 0.2; done; seq $((b*%d)) $((b*%[2]d+%d)) | sed 's/$/ %s/'; done`,
		batches-1, perBatch, perBatch-1, padding)))
	host := harness.HostOf(pod)
	for round := 1; round < batches/3; round++ {
		e.WaitExec("counter", fmt.Sprint("touch /dev/shm/go", round))
		e.Devcluster("host", "restart", host)
	}
	e.WaitPhase("counter", corev1.PodSucceeded)

	lines := strings.Split(e.Kubectl("logs", "counter", "--follow"), "\n")
	require.Equal(t, batches*perBatch, len(lines))
	for i, line := range lines {
		require.Equal(t, strconv.Itoa(i)+" "+padding, line)
	}
	dir := fmt.Sprintf("/var/log/pods/%s_counter_%s/main", e.Namespace, pod.UID)
	assert.Regexp(t, `^0\.log\n0\.log\.\d{8}-[\d.]+$`, e.On(host, "ls", dir))
	assert.Regexp(t, `^\S+Z stdout F 11999 x+$`, e.On(host, "sh", "-c", "tail -n 1 /var/log/containers/counter_"+e.Namespace+"_main-*.log"))
}
