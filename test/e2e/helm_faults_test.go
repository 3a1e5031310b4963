//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

// startWitness runs a pod with a file in its guest's memory. The function that it returns checks
// that the pod was never disturbed, and that a new pod starts.
func startWitness(e *harness.Env) (pod *corev1.Pod, check func(after string)) {
	pod = e.Start(harness.Pod("witness", "echo started; "+harness.Idle))
	e.WaitExec("witness", "echo remembered > /dev/shm/memory")
	process := e.VMProcess(pod)
	require.NotEmpty(e.T, process)
	return pod, func(after string) {
		e.T.Helper()
		assert.Equal(e.T, "remembered", e.WaitExec("witness", "cat /dev/shm/memory"), after)
		assert.Equal(e.T, "started\n", e.WaitLog("witness", "started"), after)
		assert.Equal(e.T, process, e.VMProcess(pod), after)
		now := e.WaitReady("witness")
		assert.Equal(e.T, pod.Status.PodIP, now.Status.PodIP, after)
		assert.Equal(e.T, pod.Status.ContainerStatuses[0].State, now.Status.ContainerStatuses[0].State, after)

		e.Create(harness.Pod("after-"+after, "true"))
		e.WaitPhase("after-"+after, corev1.PodSucceeded)
	}
}

func TestHelmLosingTheLeaderDisturbsNoVM(t *testing.T) {
	e := harness.Helm(t)
	_, check := startWitness(e)
	waitForLeaderOtherThan := func(old string) {
		e.Eventually("a new leader", func() error {
			leader, err := e.Leader(t.Context(), harness.DefaultPool)
			if err == nil && leader.Name == old {
				return fmt.Errorf("%s still leads", old)
			}
			return err
		})
	}

	for _, verb := range []string{"kill", "stop"} {
		waitForLeaderOtherThan(e.Devcluster("leader", verb))
		replicas, err := e.Controllers(t.Context(), harness.DefaultPool)
		require.NoError(t, err)
		assert.Len(t, replicas, 2, "the old leader is back")
		check(verb)
	}

	frozen := e.Devcluster("leader", "freeze")
	defer harness.Try(harness.DevclusterCommand(e.Dir, "leader", "thaw"))
	waitForLeaderOtherThan(frozen)
	// Until then, the API server would send exec to a replica that accepts and never answers.
	leader, err := e.Leader(t.Context(), harness.DefaultPool)
	require.NoError(t, err)
	e.Eventually("the Node to have the new leader's address", func() error {
		if address := e.PoolNode(harness.DefaultPool).Status.Addresses[0].Address; address != leader.Address.String() {
			return fmt.Errorf("it has %s", address)
		}
		return nil
	})
	check("freeze")
	assert.Equal(t, frozen, e.Devcluster("leader", "thaw"))
	check("thaw")
}

func TestHelmKillingHostdDisturbsNoVM(t *testing.T) {
	e := harness.Helm(t)
	pod, check := startWitness(e)
	host := harness.HostOf(pod)
	before := hostdProcess(e, host)
	require.NotEmpty(t, before)

	e.Devcluster("host", "restart", host)

	assert.NotContains(t, []string{"", before}, hostdProcess(e, host))
	check("restart")
	e.Kubectl("delete", "pod", "witness")
	assert.Empty(t, e.VMProcess(pod), "the new hostd can end the VM that it found")
}

func hostdProcess(e *harness.Env, host string) string {
	for _, process := range e.Processes(host) {
		if filepath.Base(process.Args[0]) == "hostd" && !slices.Contains(process.Args, "gateway") {
			return process.PID
		}
	}
	return ""
}

func TestHelmHostCanBeCutKilledAndRemoved(t *testing.T) {
	e := harness.Helm(t)
	host := e.TemporaryHost(harness.SecondPool)
	machine, err := e.Machine(t.Context(), host)
	require.NoError(t, err)
	waitForReady := func(want bool) {
		e.Eventually(fmt.Sprintf("Ready to be %t on %s", want, host), func() error {
			current, err := e.VMHosts.Get(t.Context(), host, metav1.GetOptions{})
			if err == nil && meta.IsStatusConditionTrue(current.Status.Conditions, v1alpha1.HostReady) != want {
				return fmt.Errorf("its conditions are %v", current.Status.Conditions)
			}
			return err
		})
	}
	reach := func() error {
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
		defer cancel()
		_, err := e.Get(ctx, devcluster.ControlPlane, "http://"+netip.AddrPortFrom(machine.Address, 9811).String()+"/healthz")
		return err
	}
	e.On(host, "sh", "-c", "echo kept > /var/lib/on-disk; echo lost > /run/in-memory")
	hostd := hostdProcess(e, host)

	e.Devcluster("host", "cut", host)
	assert.Error(t, reach())
	assert.Regexp(t, host+` .* on,cut`, e.Devcluster("status"))
	waitForReady(false)
	e.Devcluster("host", "heal", host)
	e.Eventually("the healed host to answer", reach)
	waitForReady(true)
	assert.Equal(t, hostd, hostdProcess(e, host))

	processes, err := e.Path(t.Context(), host, "/proc")
	require.NoError(t, err)
	e.Devcluster("host", "kill", host)
	assert.NoDirExists(t, processes)
	assert.ErrorContains(t, harness.Try(e.CommandOn(host, "true")).Err, host+" is off")
	e.Devcluster("host", "start", host)
	assert.Equal(t, "kept", e.On(host, "sh", "-c", "cat /var/lib/on-disk /run/in-memory 2>/dev/null; true"))
	waitForReady(true)

	e.Devcluster("host", "remove", host)
	assert.NoDirExists(t, filepath.Join(string(e.Dir), "machines", host))
	assert.ErrorContains(t, harness.Try(harness.DevclusterCommand(e.Dir, "host", "start", host)).Err, "there is no host")
}
