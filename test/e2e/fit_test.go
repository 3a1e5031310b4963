//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

const ofReplicas = `labelSelector: {matchLabels: {app: replica}}`

func replicaOn(name string, hosts ...string) *corev1.Pod {
	pod := harness.Pod(name, harness.Idle)
	pod.Labels = map[string]string{"app": "replica"}
	pod.Annotations = map[string]string{api.AnnotationHostSelector: corev1.LabelHostname + " in (" + strings.Join(hosts, ",") + ")"}
	return pod
}

func awaitPlaced(e *harness.Env, name string) (host string) {
	e.T.Helper()
	return harness.HostOf(e.WaitPod(name, "to be placed", func(pod *corev1.Pod) bool { return harness.HostOf(pod) != "" }))
}

func TestAntiAffinityRunsOneReplicaOnEachHost(t *testing.T) {
	e := harness.Plain(t)
	hosts := e.Hosts(harness.DefaultPool, 3)[:3]
	replica := func(name string) *corev1.Pod {
		return withSpec(t, replicaOn(name, hosts...), `affinity: {podAntiAffinity: {
  requiredDuringSchedulingIgnoredDuringExecution: [{topologyKey: kubernetes.io/hostname, `+ofReplicas+`}]}}`)
	}
	e.Create(replica("a"), replica("b"), replica("c"))
	taken := []string{harness.HostOf(e.WaitReady("a")), harness.HostOf(e.WaitReady("b")), harness.HostOf(e.WaitReady("c"))}
	require.ElementsMatch(t, hosts, taken)

	e.Create(replica("d"))
	awaitHeld(e, "d", "NoHostFits", "3 are ruled out by pod anti-affinity")
	e.Kubectl("delete", "pod", "b", "--now")
	assert.Equal(t, taken[1], awaitPlaced(e, "d"))
}

// The plain cluster has no webhook, so the rule is given as the webhook would leave it.
func TestReplicasSpreadOverZones(t *testing.T) {
	e := harness.Plain(t)
	hosts := e.Hosts(harness.DefaultPool, 3)[:3]
	zones := map[string]string{hosts[0]: "east", hosts[1]: "east", hosts[2]: "west"}
	for host, zone := range zones {
		e.Kubectl("label", "vmhost", host, "--overwrite", corev1.LabelTopologyZone+"="+zone)
		t.Cleanup(func() { e.Kubectl("label", "vmhost", host, corev1.LabelTopologyZone+"-") })
	}
	var replicas []*corev1.Pod
	for i := range 4 {
		pod := replicaOn(fmt.Sprint("replica-", i), hosts...)
		pod.Annotations[api.AnnotationHostRules] = `{"version": 1, "topologySpreadConstraints": [{"topologyKey": "topology.kubernetes.io/zone",
			"maxSkew": 1, "minDomains": 2, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": {"matchLabels": {"app": "replica"}}}]}`
		replicas = append(replicas, pod)
	}
	e.Create(replicas...)
	perZone := map[string]int{}
	for _, pod := range replicas {
		perZone[zones[awaitPlaced(e, pod.Name)]]++
	}
	assert.Equal(t, map[string]int{"east": 2, "west": 2}, perZone)
}

func TestWaitingPodsLeaveTheNodeToOthersAndStartInOrder(t *testing.T) {
	e := harness.Plain(t)
	hosts := e.Hosts(harness.DefaultPool, 2)
	e.WaitEmpty(harness.DefaultPool)
	awaitLargest := func(cpu *resource.Quantity) {
		awaitOutput(e, "cpu="+cpu.String()+",memory=", "get", "node", api.NodeName(harness.DefaultPool), `--output=jsonpath={.metadata.annotations.vmpool\.io/largest-pod}`)
	}
	hostCPU := resource.MustParse(e.Kubectl("get", "vmhost", hosts[0], "--output=jsonpath={.status.offered.cpu}"))
	awaitLargest(&hostCPU)
	asking := func(pod *corev1.Pod, milliCPU int64) *corev1.Pod {
		pod.Spec.Containers[0].Resources.Requests = corev1.ResourceList{corev1.ResourceCPU: *resource.NewMilliQuantity(milliCPU, resource.DecimalSI)}
		return pod
	}

	// Each asks for all of the Node, which no host has.
	all := int64(len(hosts)) * hostCPU.MilliValue()
	e.Create(asking(harness.Pod("huge", "true"), all), asking(harness.Pod("huger", "true"), all))
	awaitHeld(e, "huge", "NoHostFits", "")
	awaitHeld(e, "huger", "NoHostFits", "")

	most := hostCPU.MilliValue()/2 + 1
	e.Start(asking(replicaOn("running", hosts[0]), most))
	class := e.Namespace + "-urgent"
	e.Kubectl("create", "priorityclass", class, "--value=10", "--preemption-policy=Never")
	t.Cleanup(func() { e.Kubectl("delete", "priorityclass", class) })
	for _, pod := range []*corev1.Pod{replicaOn("old", hosts[0]), withSpec(t, replicaOn("urgent", hosts[0]), "priorityClassName: "+class)} {
		e.Create(asking(pod, most))
		awaitHeld(e, pod.Name, "NoHostFits", "1 lacks CPU")
	}
	e.Kubectl("delete", "pod", "running", "--now")
	awaitPlaced(e, "urgent")
	assert.Empty(t, harness.HostOf(e.GetPod("old")))
	e.Kubectl("delete", "pod", "urgent", "--now")
	awaitPlaced(e, "old")

	e.Kubectl("delete", "pods", "--all", "--now")
	e.Eventually("the Node to be the sum of its hosts again", func() error {
		if cpu := e.PoolNode(harness.DefaultPool).Status.Allocatable.Cpu(); cpu.MilliValue() != all {
			return fmt.Errorf("it has %s CPU", cpu)
		}
		return nil
	})
}
