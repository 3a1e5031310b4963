//go:build e2e

package bench

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

const (
	rounds       = 7
	maxSentBytes = 8_000_000
	// maxWakeShare is of a cold boot's time.
	maxWakeShare = 0.4
	coldPool     = "cold"
)

// Each round hibernates a new pod on one host, wakes it on the other, and boots a pod on a third.
func TestWakingAnIdlePod(t *testing.T) {
	e := harness.Private(t, "--pools="+harness.DefaultPool+","+coldPool, "--hosts=0", "--controllers=1")
	hosts := e.Hosts(harness.DefaultPool, 2)
	coldHost, err := e.AddOutsideHost(t.Context(), coldPool, "--cold-boot", "--warm-vms=0")
	require.NoError(t, err)
	// These leave each host with the image, and the first two with the template.
	for pool, names := range map[string][]string{harness.DefaultPool: hosts, coldPool: {coldHost}} {
		for _, host := range names {
			e.Start(idlePod(host, pool, host))
			e.Kubectl("delete", "pod", host)
		}
	}

	var (
		sent                 []int64
		sleeps, wakes, boots []time.Duration
	)
	for round := range rounds {
		name := fmt.Sprint("idle-", round)
		e.Start(idlePod(name, harness.DefaultPool, hosts[0]))
		before := receivedBytes(e, hosts[1])
		sleeps = append(sleeps, timeUntil(e, name, api.ConditionHibernated, func() { hibernate(e, name, true, hosts[1]) }))
		wakes = append(wakes, timeUntil(e, name, corev1.PodReady, func() { hibernate(e, name, false, hosts[1]) }))
		sent = append(sent, receivedBytes(e, hosts[1])-before)
		require.Equal(t, hosts[1], harness.HostOf(e.GetPod(name)))
		require.Equal(t, "alive", e.Exec(name, "echo alive"))
		e.Kubectl("delete", "pod", name)

		cold := idlePod(fmt.Sprint("cold-", round), coldPool, coldHost)
		boots = append(boots, timeUntil(e, cold.Name, corev1.PodReady, func() {
			_, err := e.Kube.CoreV1().Pods(e.Namespace).Create(t.Context(), cold, metav1.CreateOptions{})
			require.NoError(t, err)
		}))
		e.Kubectl("delete", "pod", cold.Name)
	}

	t.Logf("bytes that the second host received: %v", sent)
	t.Logf("hibernate: median %v of %v", median(sleeps), sleeps)
	t.Logf("wake:      median %v of %v", median(wakes), wakes)
	t.Logf("cold boot: median %v of %v", median(boots), boots)
	share := median(wakes).Seconds() / median(boots).Seconds()
	t.Logf("a wake takes %.2f of a cold boot", share)
	assert.LessOrEqual(t, slices.Max(sent), int64(maxSentBytes))
	assert.LessOrEqual(t, share, maxWakeShare)
}

// idlePod is bound already, so that a boot's time has no more of kube-scheduler in it than a wake's.
func idlePod(name, pool, host string) *corev1.Pod {
	pod := harness.OnPool(harness.Pod(name, harness.Idle), pool)
	pod.Annotations = map[string]string{api.AnnotationHostSelector: corev1.LabelHostname + "=" + host}
	pod.Spec.NodeName = api.NodeName(pool)
	pod.Spec.Containers[0].Resources.Limits = corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("256Mi")}
	return pod
}

func hibernate(e *harness.Env, name string, asleep bool, nextHost string) {
	patch := fmt.Appendf(nil, `{"metadata": {"annotations": {%q: "%t", %q: "%s=%s"}}}`,
		api.AnnotationHibernate, asleep, api.AnnotationHostSelector, corev1.LabelHostname, nextHost)
	_, err := e.Kube.CoreV1().Pods(e.Namespace).Patch(e.T.Context(), name, types.MergePatchType, patch, metav1.PatchOptions{})
	require.NoError(e.T, err)
}

// timeUntil returns how long after the start of an action a pod's condition is true.
func timeUntil(e *harness.Env, name string, condition corev1.PodConditionType, action func()) time.Duration {
	ctx, cancel := context.WithTimeout(e.T.Context(), harness.Patience)
	defer cancel()
	// Without a version the API server first waits for its cache to pass etcd's newest, and may give up.
	changes, err := e.Kube.CoreV1().Pods(e.Namespace).Watch(ctx, metav1.ListOptions{FieldSelector: "metadata.name=" + name, ResourceVersion: "0"})
	require.NoError(e.T, err)
	defer changes.Stop()
	began := time.Now()
	action()
	for change := range changes.ResultChan() {
		require.NotEqual(e.T, watch.Error, change.Type, change.Object)
		if pod, ok := change.Object.(*corev1.Pod); ok && harness.Condition(pod, condition).Status == corev1.ConditionTrue {
			return time.Since(began).Round(time.Millisecond)
		}
	}
	e.T.Fatalf("pod %s never became %s", name, condition)
	return 0
}

// receivedBytes counts all that has reached a host's network card, headers and gossip too.
func receivedBytes(e *harness.Env, host string) int64 {
	for line := range strings.Lines(e.On(host, "cat", "/proc/net/dev")) {
		if counters, found := strings.CutPrefix(strings.TrimSpace(line), "eth0:"); found {
			bytes, err := strconv.ParseInt(strings.Fields(counters)[0], 10, 64)
			require.NoError(e.T, err)
			return bytes
		}
	}
	e.T.Fatalf("%s has no eth0", host)
	return 0
}
