//go:build e2e

package e2e

import (
	"crypto/rand"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

func TestHelmUpgradeDisturbsNoVM(t *testing.T) {
	e := harness.Helm(t)
	system, release, mark := e.In(devcluster.Namespace), api.NodeName(harness.DefaultPool), rand.Text()
	before := e.Start(harness.Pod("survivor", harness.Idle))
	e.Exec("survivor", "echo "+mark+" > /dev/shm/mark")
	ours := "--selector=app.kubernetes.io/component in (controller,hostd)," + api.LabelPool + "=" + harness.DefaultPool
	replaced := strings.Fields(system.Kubectl("get", "pods", ours, "--output=jsonpath={.items[*].metadata.name}"))
	assert.Greater(t, len(replaced), 1)

	e.Helm("upgrade", release, e.Chart(), "--reuse-values",
		"--set-string=hostd.podAnnotations.rollout="+mark+",controller.podAnnotations.rollout="+mark)
	system.Kubectl("rollout", "status", "deployment/"+release)
	system.Kubectl("rollout", "status", "daemonset/"+release+"-hostd")
	for _, name := range replaced {
		system.WaitGone(name)
	}

	assert.Equal(t, mark, e.WaitExec("survivor", "cat /dev/shm/mark"))
	after := e.WaitReady("survivor")
	assert.Equal(t, before.Status.PodIP, after.Status.PodIP)
	assert.Equal(t, before.Status.ContainerStatuses[0].State, after.Status.ContainerStatuses[0].State)

	// The upgrade has also left the webhook its CA.
	labelled := e.In(e.NewNamespace(map[string]string{api.LabelPool: harness.DefaultPool}))
	awaitWebhook(labelled)
	assert.Equal(t, release, labelled.Start(harness.Untargeted(harness.Pod("newcomer", harness.Idle))).Spec.NodeName)
}
