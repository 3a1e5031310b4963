//go:build e2e

package e2e

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

func TestHelmNodeIsScaledOutAndIn(t *testing.T) {
	e := harness.Helm(t)
	system := e.In(devcluster.Namespace)
	node := e.Devcluster("machine", "add", "--node")
	t.Cleanup(func() {
		e.Kubectl("delete", "pods", "--all", "--force", "--grace-period=0")
		e.Devcluster("machine", "remove", node)
		e.Kubectl("delete", "vmhost", node, "--ignore-not-found")
	})
	isolateHost(e, node)
	guard := fmt.Sprintf("%s-guard-%s", api.NodeName(harness.DefaultPool), node)
	hostdLabel := func() string {
		return e.Kubectl("get", "node", node, `--output=jsonpath={.metadata.labels.vmpool\.io/hostd-of}`)
	}
	step := func(name string, test func(*testing.T, scaleIn)) {
		require.True(t, t.Run(name, func(t *testing.T) { test(t, scaleIn{Env: e.For(t), host: node}) }))
	}

	step("a labelled node takes pods only on reserved memory", func(t *testing.T, s scaleIn) {
		hog := harness.Untargeted(harness.Pod("hog", harness.Idle))
		hog.Spec.NodeName = node
		allocatable := resource.MustParse(s.Kubectl("get", "node", node, "--output=jsonpath={.status.allocatable.memory}"))
		// It leaves room for hostd, but not for the guard, which must not preempt it either.
		allocatable.Sub(resource.MustParse("768Mi"))
		hog.Spec.Containers[0].Resources.Requests = corev1.ResourceList{corev1.ResourceMemory: allocatable}
		hog.Spec.PriorityClassName = "system-node-critical"
		s.Start(hog)

		s.Kubectl("label", "node", node, api.LabelHostOf+"="+harness.DefaultPool)
		awaitOutput(s.Env, "Insufficient memory", "get", "vmhost", node, `--output=jsonpath={.status.conditions[?(@.type=="Ready")].message}`)
		s.Kubectl("delete", "pod", "hog")
		s.awaitState(node, "Ready")
		offered := s.vmHost().Status.Offered
		assert.Equal(t, offered.Memory().Value(), system.For(t).GetPod(guard).Spec.Containers[0].Resources.Requests.Memory().Value())
		s.startProtected()
	})

	step("a cordon moves nothing, and kubectl drain waits for Drained", func(t *testing.T, s scaleIn) {
		s.Kubectl("cordon", node)
		s.awaitState(node, "Ready,Cordoned")

		drain := make(chan harness.Result, 1)
		go func() { drain <- s.TryKubectl("drain", node, "--ignore-daemonsets", "--delete-emptydir-data") }()
		s.awaitBlockedThenAllow(func() { assert.Empty(t, drain, "kubectl drain has returned") })
		require.NoError(t, (<-drain).Err)
		assert.True(t, meta.IsStatusConditionTrue(s.vmHost().Status.Conditions, v1alpha1.HostDrained))
	})

	step("uncordon brings the host back, but not against spec.drain", func(t *testing.T, s scaleIn) {
		s.setSpec(node, "drain", true)
		s.Kubectl("uncordon", node)
		system.For(t).WaitReady(fmt.Sprintf("%s-tripwire-%s", api.NodeName(harness.DefaultPool), node))
		host := s.vmHost()
		assert.True(t, host.Spec.Drain)
		assert.True(t, meta.IsStatusConditionTrue(host.Status.Conditions, v1alpha1.HostDrained))

		s.setSpec(node, "drain", false)
		s.awaitState(node, "Ready")
		s.startProtected()
	})

	step("without the label the host is drained before hostd leaves", func(t *testing.T, s scaleIn) {
		s.Kubectl("label", "node", node, api.LabelHostOf+"-")
		s.awaitBlockedThenAllow(func() { assert.Equal(t, harness.DefaultPool, hostdLabel()) })
		s.Kubectl("wait", "--for=delete", "vmhost/"+node, "--timeout="+harness.Patience.String())
		assert.Empty(t, hostdLabel())
		system.For(t).WaitGone(guard)
		awaitOutput(s.Env, "<>", "get", "pods", "--all-namespaces", "--field-selector=spec.nodeName="+node,
			"--selector=app.kubernetes.io/component in (hostd,guard,tripwire)", "--output=jsonpath=<{.items[*].metadata.name}>")
	})
}
