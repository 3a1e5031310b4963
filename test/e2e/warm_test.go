//go:build e2e

package e2e

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

func TestAPodInAWarmVMMovesAndSleepsLikeAnyOther(t *testing.T) {
	e := harness.Plain(t)
	hosts := e.Hosts(harness.DefaultPool, 2)
	// This empties the stock of the sizes of earlier tests.
	require.NoError(t, e.RestartHost(t.Context(), hosts[0]))
	first := e.Start(smallPodOn(hosts[0], "first", "echo hello > /tmp/index.html; httpd -p 80 -h /tmp; "+harness.Idle))
	e.WaitStocked(hosts[0], 1)
	pod := e.Start(smallPodOn(hosts[0], "warm", harness.Idle))
	require.Contains(t, e.On(hosts[0], "cat", "/proc/"+e.VMProcess(pod)+"/cmdline"), "guest=warm")
	e.Exec(pod.Name, "echo kept > /file")
	assertWhole := func() {
		assert.Equal(t, "warm\nkept\nhello", e.WaitExec(pod.Name, "hostname; cat /file; wget -q -O - "+first.Status.PodIP))
	}
	assertWhole()

	e.Move(pod.Name, hosts[1])
	assertWhole()

	for _, asleep := range []bool{true, false} {
		e.Kubectl("annotate", "--overwrite", "pod", pod.Name, fmt.Sprint(api.AnnotationHibernate, "=", asleep))
		e.WaitPod(pod.Name, fmt.Sprint("to be hibernated: ", asleep), func(pod *corev1.Pod) bool {
			return (harness.Condition(pod, api.ConditionHibernated).Status == corev1.ConditionTrue) == asleep
		})
	}
	e.WaitReady(pod.Name)
	assertWhole()
}
