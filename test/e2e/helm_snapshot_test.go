//go:build e2e

package e2e

import (
	"testing"

	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

// Here hostd is in a container and QEMU is outside it, and the controller has only the chart's rights.
func TestHelmPodIsHibernatedMovedAndForked(t *testing.T) {
	e := harness.Helm(t)
	deleteSnapshotsAfter(e)
	hosts := e.Hosts(harness.DefaultPool, 2)
	pod := keeperPod("keeper", hosts[0])
	k := startKeeper(e, pod)

	k.askToSleep("true")
	k.awaitSleep()
	k.wakeOn(hosts[1], `"false"`)

	k.write(64)
	e.Move(k.name, hosts[0])
	k.assertKeptBy(k.name)

	createSnapshot(e, "saved", "podName: "+k.name)
	awaitSnapshotCondition(e, "saved", v1alpha1.SnapshotReady)
	e.Start(forkOf(pod, "fork", "saved", hosts[1]))
	k.assertKeptBy("fork")
}
