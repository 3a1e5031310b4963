//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"slices"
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

// scaledPool is the second pool, whose pods can run only on the hosts of its MachineDeployment.
type scaledPool struct {
	*harness.Env
	system     *harness.Env
	deployment string
	fixed      []string
}

func scaleSecondPool(e *harness.Env, controllerArgs ...string) scaledPool {
	s := scaledPool{
		Env: e, system: e.In(devcluster.Namespace), fixed: e.Hosts(harness.SecondPool, 1),
		deployment: "machinedeployments.cluster.x-k8s.io/" + devcluster.MachineDeployment(harness.SecondPool),
	}
	e.WaitEmpty(harness.SecondPool)
	s.cordonFixed(true)
	e.T.Cleanup(func() { s.cordonFixed(false) })
	require.NoError(e.T, e.Autoscale(e.T.Context(), harness.SecondPool, controllerArgs...))
	e.T.Cleanup(func() {
		assert.NoError(e.T, e.SetControllerArgs(context.Background(), harness.SecondPool))
		e.Kubectl("delete", "pods", "--all", "--force", "--grace-period=0")
		s.system.Kubectl("scale", s.deployment, "--replicas=0")
		s.system.Kubectl("wait", s.deployment, "--for=jsonpath={.status.replicas}=0", "--timeout=2m")
		for _, host := range s.members() {
			e.Kubectl("delete", "vmhost", host)
		}
	})
	return s
}

func (s scaledPool) cordonFixed(cordoned bool) {
	for _, host := range s.fixed {
		s.Kubectl("patch", "vmhost", host, "--type=merge", fmt.Sprintf(`--patch={"spec":{"unschedulable":%t}}`, cordoned))
	}
}

func (s scaledPool) replicas() string {
	return s.system.Kubectl("get", s.deployment, "--output=jsonpath={.spec.replicas}")
}

// members lists the pool's VMHosts that the MachineDeployment has made.
func (s scaledPool) members() []string {
	all := strings.Fields(s.Kubectl("get", "vmhosts", "--selector="+api.LabelPool+"="+harness.SecondPool, "--output=jsonpath={.items[*].metadata.name}"))
	return slices.DeleteFunc(all, func(host string) bool { return slices.Contains(s.fixed, host) })
}

func podOfCPUs(name, cpus string) *corev1.Pod {
	// A pod that started again would have another secret.
	pod := harness.OnPool(harness.Pod(name, "head -c 16 /dev/urandom | md5sum > /dev/shm/secret; "+harness.Idle), harness.SecondPool)
	pod.Spec.Containers[0].Resources.Requests = corev1.ResourceList{corev1.ResourceCPU: resource.MustParse(cpus)}
	return pod
}

func TestABurstGrowsThePoolAndTheQuietShrinksIt(t *testing.T) {
	s := scaleSecondPool(harness.Plain(t), "--autoscale-hold=2s", "--autoscale-headroom=0")
	s.system.Kubectl("patch", s.deployment, "--type=merge", `--patch={"spec":{"hostdArgs":["--cpu=2"]}}`)

	// Three pods take two hosts. kube-scheduler binds no pod of 64 CPUs, and no host would hold it.
	names := []string{"a", "b", "c"}
	s.Create(podOfCPUs("a", "1"), podOfCPUs("b", "1"), podOfCPUs("c", "1"), podOfCPUs("huge", "64"))
	byHost := map[string][]string{}
	for _, name := range names {
		host := harness.HostOf(s.WaitReady(name))
		byHost[host] = append(byHost[host], name)
	}
	require.Len(t, byHost, 2)
	awaitOutput(s.Env, "NoHostWouldFit", "get", "events", "--field-selector=involvedObject.name=huge")
	require.Equal(t, "2", s.replicas())

	// With a pod less on the fuller host, either host could hold the rest.
	before, secrets, surplus := map[string]*corev1.Pod{}, map[string]string{}, ""
	for _, pods := range byHost {
		before[pods[0]], secrets[pods[0]] = s.GetPod(pods[0]), s.WaitExec(pods[0], "grep . /dev/shm/secret")
		if len(pods) == 2 {
			surplus = pods[1]
		}
	}
	s.Kubectl("delete", "pod", surplus)
	var staying []string
	s.Eventually("a host to be removed", func() error {
		if staying = s.members(); len(staying) != 1 {
			return fmt.Errorf("the pool has %v", staying)
		}
		return nil
	})

	assert.Equal(t, "1", s.replicas())
	for host := range byHost {
		_, err := s.Machine(t.Context(), host)
		if host == staying[0] {
			assert.NoError(t, err)
			continue
		}
		assert.Error(t, err, "the machine of %s is still there", host)
		assert.Contains(t, s.Kubectl("get", "events", "--all-namespaces", "--field-selector=involvedObject.name="+host), "ScalingIn")
	}
	for name, old := range before {
		pod := s.WaitReady(name)
		assert.Equal(t, staying[0], harness.HostOf(pod))
		assert.Equal(t, old.UID, pod.UID)
		assert.Equal(t, old.Status.PodIP, pod.Status.PodIP)
		assert.Zero(t, pod.Status.ContainerStatuses[0].RestartCount)
		assert.Equal(t, secrets[name], s.Exec(name, "cat /dev/shm/secret"))
	}
}
