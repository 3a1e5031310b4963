//go:build e2e

package bench

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/stretchr/testify/require"
	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

// takeOver kills the leader for good, and creates a pod. It returns how long after its successor had won
// the lease that pod was placed, and the other pods and hosts that were written until it had been over them all.
func (p *simulatedPool) takeOver(pods int) (took time.Duration, rewritten []string) {
	old, before, requests := p.leader(), p.resourceVersions(), p.apiMetrics()
	p.Devcluster("fault", "down", "controller", old.Name)
	standbys, err := p.Controllers(p.T.Context(), harness.DefaultPool)
	require.NoError(p.T, err)
	p.profileCPU("takeover", standbys[0], 10*time.Second)
	next := p.nextPod(byRuntimeClass)
	goal := p.pods.readyCount() + 1
	require.NoError(p.T, p.createPod(next))
	wonAt := p.awaitSuccessor(old)
	p.pods.awaitReady(goal)
	took = p.pods.timePlaced(next.Name).Sub(wonAt)
	p.T.Logf("the next pod was placed %s after the lease was won", took)

	p.Eventually("the new leader to send every pod again", func() error {
		if _, accepted, _ := p.podOrders(); accepted <= float64(pods) {
			return fmt.Errorf("it has sent %.0f", accepted)
		}
		return nil
	})
	p.T.Logf("the new leader had sent every pod again after %s, with at most %.0f MiB", time.Since(wonAt).Round(time.Second), p.peakMemory(p.leader())/mebibytes.size)
	p.awaitRest()
	delete(before, "vmhost/"+harness.HostOf(p.GetPod(next.Name)))
	after := p.resourceVersions()
	for name, version := range before {
		if after[name] != version {
			rewritten = append(rewritten, name)
		}
	}
	// A write that changes nothing leaves the version as it was. The new pod has two of its own.
	for range int(p.apiMetrics().changesOf("pods")-requests.changesOf("pods")) - 2 - len(rewritten) {
		rewritten = append(rewritten, "a pod, with no change")
	}
	return took, rewritten
}

func (p *simulatedPool) resourceVersions() map[string]string {
	versions := p.pods.resourceVersions()
	for _, host := range p.hosts.List() {
		versions["vmhost/"+host.Name] = host.ResourceVersion
	}
	return versions
}

// awaitSuccessor returns the time at which another replica took the lease, as that replica recorded it.
func (p *simulatedPool) awaitSuccessor(old devcluster.Controller) time.Time {
	ctx, cancel := context.WithTimeout(p.T.Context(), harness.Patience)
	defer cancel()
	changes, err := p.Kube.CoordinationV1().Leases(devcluster.Namespace).Watch(ctx, metav1.ListOptions{
		FieldSelector: "metadata.name=" + api.NodeName(harness.DefaultPool), ResourceVersion: "0",
	})
	require.NoError(p.T, err)
	defer changes.Stop()
	for change := range changes.ResultChan() {
		lease, ok := change.Object.(*coordinationv1.Lease)
		require.True(p.T, ok, change.Object)
		if holder := *lease.Spec.HolderIdentity; holder != "" && !strings.HasPrefix(holder, old.Name+"_") {
			return lease.Spec.AcquireTime.Time
		}
	}
	p.T.Fatal("no replica took the lease")
	return time.Time{}
}
