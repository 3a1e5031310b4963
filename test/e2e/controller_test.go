//go:build e2e

package e2e

import (
	"fmt"
	"net/netip"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

// awaitOutput repeats a kubectl command until its output contains a text.
func awaitOutput(e *harness.Env, text string, args ...string) {
	e.T.Helper()
	e.Eventually(fmt.Sprintf("%q from kubectl %s", text, strings.Join(args, " ")), func() error {
		result := e.TryKubectl(args...)
		if result.Err == nil && !strings.Contains(result.Stdout, text) {
			return fmt.Errorf("it prints %q", result.Stdout)
		}
		return result.Err
	})
}

// awaitHeld waits for the message too, since the first may count a host that was not ready for a moment.
func awaitHeld(e *harness.Env, name, reason, messagePattern string) {
	e.T.Helper()
	e.WaitPod(name, "to be held as "+reason+": "+messagePattern, func(pod *corev1.Pod) bool {
		return harness.Condition(pod, api.ConditionPlaced).Reason == reason && regexp.MustCompile(messagePattern).MatchString(pod.Status.Message)
	})
}

func TestHeldPodsSayWhyAndStillEnd(t *testing.T) {
	t.Parallel()
	e := harness.Plain(t)
	picky := harness.Pod("picky", "true")
	picky.Annotations = map[string]string{api.AnnotationHostSelector: "rack=nowhere", api.AnnotationHost: e.Hosts(harness.DefaultPool, 1)[0]}
	greedy := harness.Pod("greedy", "true")
	greedy.Spec.HostPID = true
	e.Create(picky, greedy)

	awaitHeld(e, "picky", "NoHostFits", `^0/\d+ hosts: \d+ (does|do) not match the host selector$`)
	awaitOutput(e, "match the host selector", "events", "--for=pod/picky")
	awaitOutput(e, "hostPID", "events", "--for=pod/greedy")

	e.Kubectl("patch", "pod", "greedy", `--patch={"spec":{"activeDeadlineSeconds":1}}`)
	assert.Equal(t, "DeadlineExceeded", e.WaitPhase("greedy", corev1.PodFailed).Status.Reason)
	// Longer than the test waits, so the pod goes because it has no VM.
	e.Kubectl("delete", "pod", "picky", "--grace-period=3600", "--wait=false")
	e.WaitGone("picky")
}

func TestANewTermSurvivesADeletedLeaseAndRewritesNothing(t *testing.T) {
	e := harness.Plain(t)
	system, name := e.In(devcluster.Namespace), api.NodeName(harness.DefaultPool)
	epoch := func() uint64 {
		value, err := strconv.ParseUint(system.Kubectl("get", "configmap", name+"-epoch", "--output=jsonpath={.data.epoch}"), 10, 64)
		require.NoError(t, err)
		return value
	}
	before, firstEpoch := e.Start(harness.Pod("before", harness.Idle)), epoch()

	system.Kubectl("delete", "lease", name)
	awaitOutput(system, "_", "get", "lease", name, "--output=jsonpath={.spec.holderIdentity}")
	e.Devcluster("leader", "stop")
	after := e.Start(harness.Pod("after", harness.Idle))

	assert.Greater(t, epoch(), firstEpoch)
	assert.NotEqual(t, before.Status.PodIP, after.Status.PodIP)
	assert.Equal(t, before.ResourceVersion, e.GetPod("before").ResourceVersion)

	e.Eventually("the leader alone to report the pods, and every replica to be ready", func() error {
		replicas, err := e.Controllers(t.Context(), harness.DefaultPool)
		require.NoError(t, err)
		leaders := 0
		for _, replica := range replicas {
			url := "http://" + netip.AddrPortFrom(replica.Address, 9810).String()
			if ready, err := e.Get(t.Context(), devcluster.ControlPlane, url+"/readyz"); ready != "ok\n" {
				return fmt.Errorf("%s is not ready: %q, %w", replica.Name, ready, err)
			}
			metrics, err := e.Get(t.Context(), devcluster.ControlPlane, url+"/metrics")
			if err != nil {
				return err
			}
			if strings.Contains(metrics, "\nvmpool_pods_placed ") {
				leaders++
			}
		}
		if leaders != 1 {
			return fmt.Errorf("%d replicas report them", leaders)
		}
		return nil
	})
}
