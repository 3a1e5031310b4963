//go:build e2e

package e2e

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

// scaleIn is a host that is about to be taken away. All other hosts of its pool are cordoned.
type scaleIn struct {
	*harness.Env
	host string
}

func isolateHost(e *harness.Env, host string) scaleIn {
	s := scaleIn{Env: e, host: host}
	hosts, err := e.VMHosts.List(e.T.Context(), metav1.ListOptions{})
	require.NoError(e.T, err)
	for _, other := range hosts.Items {
		if other.Spec.Pool == harness.DefaultPool && other.Name != host {
			s.setSpec(other.Name, "unschedulable", true)
			s.awaitState(other.Name, "Ready,Cordoned")
			e.T.Cleanup(func() { s.setSpec(other.Name, "unschedulable", false) })
		}
	}
	return s
}

func (s scaleIn) setSpec(host, field string, value bool) {
	s.Kubectl("patch", "vmhost", host, "--type=merge", fmt.Sprintf(`--patch={"spec":{%q:%t}}`, field, value))
}

func (s scaleIn) awaitState(host, state string) {
	s.T.Helper()
	awaitOutput(s.Env, "<"+state+">", "get", "vmhost", host, "--output=jsonpath=<{.status.summary.state}>")
}

func (s scaleIn) vmHost() *v1alpha1.VMHost {
	host, err := s.VMHosts.Get(s.T.Context(), s.host, metav1.GetOptions{})
	require.NoError(s.T, err)
	return host
}

// startProtected runs a pod on the host, under a budget that allows no eviction. It has nowhere to
// move to, and the host is set to evict such pods.
func (s scaleIn) startProtected() {
	s.T.Helper()
	s.setSpec(s.host, "forceDrain", true)
	pod := harness.Pod("protected", harness.Idle)
	pod.Labels = map[string]string{"app": "protected"}
	require.Equal(s.T, s.host, harness.HostOf(s.Start(pod)))
	s.Kubectl("create", "poddisruptionbudget", "keep", "--selector=app=protected", "--min-available=1")
}

// awaitBlockedThenAllow sees the drain stop at the budget, checks that much, and removes the budget.
func (s scaleIn) awaitBlockedThenAllow(check func()) {
	s.T.Helper()
	awaitOutput(s.Env, "disruption budget keep", "get", "vmhost", s.host, `--output=jsonpath={.status.conditions[?(@.type=="Drained")].message}`)
	assert.Equal(s.T, "alive", s.WaitExec("protected", "echo alive"))
	assert.Nil(s.T, s.GetPod("protected").DeletionTimestamp)
	check()
	s.Kubectl("delete", "poddisruptionbudget", "keep")
	s.WaitGone("protected")
}

func TestVMHostIsCordonedDrainedAndDeleted(t *testing.T) {
	e := harness.Plain(t)
	s := isolateHost(e, e.TemporaryHost(harness.DefaultPool))
	s.startProtected()

	s.setSpec(s.host, "unschedulable", true)
	s.awaitState(s.host, "Ready,Cordoned")
	e.Create(harness.Pod("waiting", harness.Idle))
	awaitHeld(e, "waiting", "NoHostFits", "cordoned")

	s.setSpec(s.host, "drain", true)
	s.setSpec(s.host, "unschedulable", false)
	s.awaitBlockedThenAllow(func() {})
	s.awaitState(s.host, "Ready,Drained")
	assert.Empty(t, harness.HostOf(e.GetPod("waiting")))

	s.setSpec(s.host, "drain", false)
	assert.Equal(t, s.host, harness.HostOf(e.WaitReady("waiting")))

	e.Kubectl("delete", "vmhost", s.host)
	failed := e.WaitPhase("waiting", corev1.PodFailed)
	assert.Equal(t, "HostRemoved", failed.Status.Reason)
	assert.Equal(t, corev1.ConditionTrue, harness.Condition(failed, corev1.DisruptionTarget).Status)
	assert.Contains(t, e.TryKubectl("logs", "waiting").Stderr+e.TryKubectl("logs", "waiting").Stdout, "not in the pool")
}
