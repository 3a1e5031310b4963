//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

// hostileScripts are run by privileged pods, by name.
var hostileScripts = map[string]string{
	"hangs":  `echo 0 > /proc/sys/kernel/panic; echo c > /proc/sysrq-trigger`,
	"floods": `exec yes flood > /dev/ttyS0`,
	"forks":  `bomb() { bomb | bomb & sleep inf; }; bomb`,
	// The port has one user at a time, and the agent exits if it loses it. So a core dump's handler,
	// which sees the whole VM, first puts the agent in a frozen cgroup.
	"babbles": `set -e; mkdir /sys/fs/cgroup/held; echo 1 > /sys/fs/cgroup/held/cgroup.freeze
echo 'echo 1 > /sys/fs/cgroup/pod/held/cgroup.procs' > /hold
echo '|/proc/%P/root/bin/busybox sh /proc/%P/root/hold' > /proc/sys/kernel/core_pattern
echo 1 > /proc/sys/kernel/core_pipe_limit; sh -c 'kill -QUIT $$; kill -SEGV $$' || true
until [ $(grep -c ' 1$' /sys/fs/cgroup/held/cgroup.events) = 2 ]; do sleep 0.1; done
cd /sys/bus/virtio/drivers/virtio_console; device=$(echo virtio*); echo $device > unbind; echo $device > bind
mkdir /devices; mount -t devtmpfs none /devices
while sleep 0.1; do cat /dev/urandom > $(ls /devices/vport*) || true; done`,
}

func TestAHostileGuestHarmsOnlyItsOwnPod(t *testing.T) {
	e := harness.Plain(t)
	host := e.Hosts(harness.DefaultPool, 1)[0]
	create := func(name, script string, privileged bool) {
		pod := harness.Pod(name, script)
		pod.Annotations = map[string]string{api.AnnotationHostSelector: onlyHost(host)}
		pod.Labels = map[string]string{"hostile": fmt.Sprint(privileged)}
		pod.Spec.Containers[0].SecurityContext = &corev1.SecurityContext{Privileged: &privileged}
		if name == "forks" {
			// Under emulation, filling the default memory with processes takes a minute.
			pod.Spec.Containers[0].Resources.Limits = corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("48Mi")}
		}
		e.Create(pod)
	}
	create("neighbour", harness.Idle, false)
	for name, script := range hostileScripts {
		// A connection sets it off, since an exec might never get its answer.
		create(name, "nc -l -p 9 -e true; "+script, true)
	}
	neighbour, hostile := e.WaitReady("neighbour"), map[string]*corev1.Pod{}
	for name := range hostileScripts {
		hostile[name] = e.WaitReady(name)
		// Outside a VM, these scripts would strike the machine that runs the test.
		require.NotEmpty(t, e.VMProcess(hostile[name]), "the VM that %s", name)
	}
	reconnects := func() float64 { return e.HostMetric(host, "vmpool_host_guest_reconnects_total", nil) }
	hostd, neighbourVM, reconnectsBefore := hostdProcess(e, host), e.VMProcess(neighbour), reconnects()
	var triggers strings.Builder
	for _, pod := range hostile {
		fmt.Fprintf(&triggers, "until nc %s 9 -e true; do sleep 0.1; done\n", pod.Status.PodIP)
	}
	e.Exec("neighbour", triggers.String())

	awaitConsole(e, hostile["hangs"], "Kernel panic")
	awaitConsole(e, hostile["floods"], strings.Repeat("flood\r\n", 1000))
	e.Eventually("hostd to end a session", func() error {
		if reconnects() == reconnectsBefore {
			return errors.New("it has ended none")
		}
		return nil
	})
	assert.Equal(t, "OOMKilled", e.WaitPhase("forks", corev1.PodFailed).Status.ContainerStatuses[0].State.Terminated.Reason)

	assertNeighbourAnswers := func(word string) {
		t.Helper()
		assert.Equal(t, word, e.Exec("neighbour", "echo "+word+" | tee /proc/1/fd/1"))
		e.WaitLog("neighbour", word)
	}
	assertNeighbourAnswers("during")
	for _, name := range []string{"hangs", "floods", "babbles"} {
		require.NotEmpty(t, e.VMProcess(hostile[name]), "the VM that %s", name)
	}
	e.Kubectl("delete", "pods", "--selector=hostile=true", "--grace-period=1", "--timeout="+harness.Patience.String())
	for name, pod := range hostile {
		assert.Empty(t, e.VMProcess(pod), "the VM that %s", name)
	}
	assertNeighbourAnswers("after")
	assert.Equal(t, hostd, hostdProcess(e, host))
	assert.Equal(t, neighbourVM, e.VMProcess(neighbour))
	assert.Equal(t, neighbour.Status.Conditions, e.GetPod("neighbour").Status.Conditions)
}

// awaitConsole returns once what the host keeps of a guest's console, which is bounded, has a text.
func awaitConsole(e *harness.Env, pod *corev1.Pod, text string) {
	e.T.Helper()
	path, err := e.Path(e.T.Context(), harness.HostOf(pod), fmt.Sprintf("%s/vms/%s/console.log", devcluster.HostStateDir, pod.UID))
	require.NoError(e.T, err)
	e.Eventually(fmt.Sprintf("%.20q on the console of pod %s", text, pod.Name), func() error {
		console, err := os.ReadFile(path)
		require.LessOrEqual(e.T, len(console), 128<<10)
		if err == nil && !strings.Contains(string(console), text) {
			err = fmt.Errorf("it ends in %q", console[max(0, len(console)-500):])
		}
		return err
	})
}
