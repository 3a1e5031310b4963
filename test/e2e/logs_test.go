//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/test/e2e/harness"
)

func TestLogOptions(t *testing.T) {
	t.Parallel()
	e := harness.Plain(t)
	pod := harness.Pod("talker", `[ -e /state/ran ] || { touch /state/ran; echo first run; exit 1; }
		echo one; sleep 2; echo two; echo three; until [ -e /state/go ]; do sleep 0.2; done; printf last`)
	pod.Spec.RestartPolicy = corev1.RestartPolicyOnFailure
	pod.Spec.Volumes = []corev1.Volume{{Name: "state", VolumeSource: corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}}}
	pod.Spec.Containers[0].VolumeMounts = []corev1.VolumeMount{{Name: "state", MountPath: "/state"}}
	e.Create(pod)
	e.Eventually("the second run's log", func() error {
		if log := e.TryKubectl("logs", "talker").Stdout; log != "one\ntwo\nthree\n" {
			return fmt.Errorf("it is %q", log)
		}
		return nil
	})
	logs := func(options ...string) string { return e.Kubectl(append([]string{"logs", "talker"}, options...)...) }

	assert.Equal(t, "first run", logs("--previous"))
	assert.Equal(t, "two\nthree", logs("--tail=2"))
	assert.Empty(t, logs("--tail=0"))
	assert.Equal(t, "one\ntw", logs("--limit-bytes=6"))
	assert.Equal(t, "one\ntwo\nthree", logs("--since=1h"))
	stamp, text, _ := strings.Cut(logs("--timestamps", "--tail=2"), " ")
	written, err := time.Parse(time.RFC3339Nano, stamp)
	require.NoError(t, err)
	assert.Regexp(t, `^two\n\S+Z three$`, text)
	assert.Equal(t, "two\nthree", logs("--since-time="+written.Format(time.RFC3339)))

	follower := startKubectl(e, nil, "logs", "talker", "--follow", "--tail=1")
	follower.await("three\n")
	// The container's end may cut the command short.
	e.TryKubectl("exec", "talker", "--", "touch", "/state/go")
	require.NoError(t, follower.cmd.Wait())
	assert.Equal(t, "three\nlast", follower.String())
}

func TestALogFloodIsRotatedAndSparesItsNeighbour(t *testing.T) {
	e := harness.Plain(t)
	flood := harness.Pod("flood", `until [ -e /go ]; do sleep 0.2; done; exec yes `+strings.Repeat("x", 999))
	flood.Spec.TerminationGracePeriodSeconds = new(int64(1))
	flood = e.Start(flood)
	host := harness.HostOf(flood)
	// Pods spread, so one of the first few joins the flood on its host.
	neighbour := &corev1.Pod{}
	for i := 0; harness.HostOf(neighbour) != host; i++ {
		neighbour = e.Start(harness.Pod(fmt.Sprint("neighbour-", i), `trap 'exit 0' TERM; i=0; while sleep 0.2; do echo $((i += 1)); done`))
	}
	follower := startKubectl(e, nil, "logs", neighbour.Name, "--follow")
	e.Exec("flood", "touch /go")

	// A reader that never reads must hold up nobody else either.
	stalled := e.KubectlCommand("logs", "flood", "--follow")
	_, err := stalled.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, stalled.Start())
	defer func() { _, _ = stalled.Process.Kill(), stalled.Wait() }()

	const maxFiles, maxFileBytes = 5, 10 << 20
	dir, err := e.Path(t.Context(), host, fmt.Sprintf("/var/log/pods/%s_flood_%s/main", e.Namespace, flood.UID))
	require.NoError(t, err)
	seen := map[string]bool{}
	e.Eventually("more log files than are kept", func() error {
		files, err := os.ReadDir(dir)
		var total int64
		for _, file := range files {
			if info, err := file.Info(); err == nil {
				seen[file.Name()], total = true, total+info.Size()
			}
		}
		// One file more may be caught in mid-rotation.
		require.LessOrEqual(t, total, int64((maxFiles+1)*maxFileBytes))
		if err == nil && len(seen) <= maxFiles+1 {
			return fmt.Errorf("only %d so far", len(seen))
		}
		return err
	})
	e.Eventually("a line in the CRI format", func() error {
		content, err := os.ReadFile(filepath.Join(dir, "0.log"))
		line, _, whole := strings.Cut(string(content), "\n")
		if !whole {
			return fmt.Errorf("no line yet: %w", err)
		}
		assert.Regexp(t, `^\d{4}-\S+Z stdout F x{999}$`, line)
		return nil
	})

	assert.Equal(t, strings.Repeat("x", 999), e.Kubectl("logs", "flood", "--tail=1"))
	assert.Equal(t, "alive", e.Exec("flood", "echo alive"))
	assert.Equal(t, "alive", e.Exec(neighbour.Name, "echo alive"))
	lines := strings.Fields(e.Kubectl("logs", neighbour.Name))
	for i, line := range lines {
		require.Equal(t, fmt.Sprint(i+1), line, "the neighbour has lost a line")
	}
	follower.await(fmt.Sprintf("\n%d\n", len(lines)+1))
	e.Kubectl("delete", "pod", "flood")
}
