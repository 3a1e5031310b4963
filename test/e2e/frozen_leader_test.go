//go:build e2e

package e2e

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

func TestAFrozenLeaderThatThawsChangesNothing(t *testing.T) {
	e := harness.Plain(t)
	require.True(t, e.Options().AuditLog, "the cluster needs --audit-log")
	e.WaitEmpty(harness.DefaultPool)
	old, err := e.Leader(t.Context(), harness.DefaultPool)
	require.NoError(t, err)
	began := time.Now()
	e.Start(harness.Pod("deleted", harness.Idle))
	require.Contains(t, writesOf(e, old, began), "pods/status")

	t.Cleanup(func() {
		_, err := e.Thaw(context.Background(), harness.DefaultPool)
		assert.NoError(t, err)
	})
	frozen, err := e.FreezeLeader(t.Context(), harness.DefaultPool)
	require.NoError(t, err)
	require.Equal(t, old.Name, frozen)
	// It thaws to news of two pods to start and one to stop, all of which its successor has dealt with.
	e.Create(harness.Pod("running", harness.Idle), harness.Pod("finished", "true"))
	e.Kubectl("delete", "pod", "deleted")
	pods := []*corev1.Pod{e.WaitReady("running"), e.WaitPhase("finished", corev1.PodSucceeded)}
	hosts := e.Hosts(harness.DefaultPool, 1)
	vms, err := e.Cluster.Processes(t.Context(), devcluster.ProgramQEMU, hosts...)
	require.NoError(t, err)
	require.Len(t, vms, 1)

	thawed := time.Now()
	_, err = e.Thaw(t.Context(), harness.DefaultPool)
	require.NoError(t, err)
	e.Eventually("all the work of its term to stop", func() error {
		metrics, err := e.Get(t.Context(), devcluster.ControlPlane, "http://"+old.Address.String()+":9810/metrics")
		if err == nil && !strings.Contains(metrics, "\nvmpool_leader 0\n") {
			return errors.New("it still leads")
		}
		return err
	})

	assert.Empty(t, writesOf(e, old, thawed))
	after, err := e.Cluster.Processes(t.Context(), devcluster.ProgramQEMU, hosts...)
	require.NoError(t, err)
	assert.Equal(t, vms, after)
	for _, pod := range pods {
		assert.Equal(t, pod.Status, e.GetPod(pod.Name).Status)
	}
}

// writesOf lists, from the audit log, the resources that a replica has changed since a time.
func writesOf(e *harness.Env, replica devcluster.Controller, since time.Time) (resources []string) {
	log, err := os.ReadFile(e.Dir.AuditLog())
	require.NoError(e.T, err)
	for line := range bytes.Lines(log) {
		var event struct {
			SourceIPs                []string
			ObjectRef                struct{ Resource, Subresource string }
			ResponseStatus           struct{ Code int }
			RequestReceivedTimestamp time.Time
		}
		// The last line may be half written. Reviews of the kubelet API's callers store nothing.
		if json.Unmarshal(line, &event) == nil && slices.Contains(event.SourceIPs, replica.Address.String()) && event.RequestReceivedTimestamp.After(since) &&
			event.ResponseStatus.Code/100 == 2 && !strings.HasSuffix(event.ObjectRef.Resource, "reviews") {
			resources = append(resources, fmt.Sprint(event.ObjectRef.Resource, "/", event.ObjectRef.Subresource))
		}
	}
	return resources
}
