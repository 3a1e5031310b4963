//go:build chaos

package chaos

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/internal/pool/leases"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

// TestOutageThatCannotBeFenced has the silences in which the pool must not give pods up by itself.
func TestOutageThatCannotBeFenced(t *testing.T) {
	// A host that can be fenced is given up well within this.
	const longEnough = 5 * leases.DefaultDuration / 2
	s := &stricken{Env: harness.Private(t, "--hosts=0", "--controllers=1"), pool: harness.DefaultPool}
	startOn := func(host string) *corev1.Pod {
		pod := harness.Pod("on-"+host, harness.Idle)
		pod.Annotations = map[string]string{api.AnnotationHostSelector: corev1.LabelHostname + "=" + host}
		s.pods = []*corev1.Pod{s.Start(pod)}
		return s.pods[0]
	}
	s.addHosts(2, leases.ReasonUnfenced)

	t.Run("in a pool of two only the operator gives a pod up", func(t *testing.T) {
		s.Env = s.For(t)
		host := s.hosts[0]
		pod := startOn(host)
		require.NoError(t, s.CutHost(t.Context(), host))
		s.awaitLeases(leases.ReasonSilent, host)
		s.endure(longEnough, func() {})
		assert.Equal(t, corev1.ConditionFalse, harness.Condition(s.now(pod), corev1.PodReady).Status)
		s.assertNeverPaused()

		s.Kubectl("patch", "vmhost", host, "--type=merge", `--patch={"spec":{"dead":true}}`)
		failed := s.WaitPhase(pod.Name, corev1.PodFailed)
		assert.Equal(t, "HostDead", failed.Status.Reason)
		assert.Equal(t, corev1.ConditionTrue, harness.Condition(failed, corev1.DisruptionTarget).Status)

		require.NoError(t, s.HealAll(t.Context()))
		s.Kubectl("patch", "vmhost", host, "--type=merge", `--patch={"spec":{"dead":false}}`)
		s.awaitLeases(leases.ReasonUnfenced, host)
		assert.Empty(t, s.vms())
	})

	t.Run("a blind leader fails no pod and says so", func(t *testing.T) {
		s.Env = s.For(t)
		// The leader loses three of five hosts. One is cut off from all, and the others renew their leases with witnesses.
		s.addHosts(3, leases.ReasonWitnessed)
		lost := s.hosts[1]
		paused := startOn(lost)
		running := startOn(s.hosts[2])
		_, err := s.Partition(t.Context(), devcluster.Partition{From: []string{"controller-1"}, To: s.hosts[1:4]})
		require.NoError(t, err)
		require.NoError(t, s.CutHost(t.Context(), lost))
		s.awaitLeases(leases.ReasonLeaderBlind, lost)
		s.endure(longEnough, func() { require.Equal(t, corev1.PodRunning, s.now(paused).Status.Phase) })
		assert.True(t, s.vms()[paused.UID].Stopped)
		assert.Contains(t, s.Kubectl("events", "--all-namespaces", "--for=node/"+api.NodeName(s.pool)), "The leader has lost sight of 3 of 5 hosts, and gives up no pods")

		require.NoError(t, s.HealAll(t.Context()))
		s.pods = []*corev1.Pod{paused, running}
		s.awaitRestored()
		assert.False(t, s.vms()[paused.UID].Stopped)
	})
}
