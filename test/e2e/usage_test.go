//go:build e2e

package e2e

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vmpool/vmpool/internal/debs"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/internal/devcluster/images"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

const mebibyte = 1 << 20

// buildMetricsServer builds the pinned metrics-server, once for a machine, and returns its directory.
var buildMetricsServer = sync.OnceValues(func() (string, error) {
	module := filepath.Join(harness.Checkout(), "tools/metrics-server")
	pins, err := os.ReadFile(filepath.Join(module, "go.mod"))
	if err != nil {
		return "", err
	}
	ctx := context.Background()
	return debs.Cached(ctx, fmt.Sprintf("metrics-server/%.8x", sha256.Sum256(pins)), func(dir string) error {
		build := exec.CommandContext(ctx, "go", "-C", module, "build", "-ldflags=-s", "-o", dir, "tool")
		build.Env = append(os.Environ(), "CGO_ENABLED=0")
		// The signal comes when the thread that started the build ends.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		build.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
		if output, err := build.CombinedOutput(); err != nil {
			return fmt.Errorf("build metrics-server: %w\n%s", err, output)
		}
		return nil
	})
})

// startMetricsServer runs metrics-server on the stock kubelet.
func startMetricsServer(e *harness.Env) {
	built, err := buildMetricsServer()
	require.NoError(e.T, err)
	program, err := os.ReadFile(filepath.Join(built, "metrics-server"))
	require.NoError(e.T, err)
	image, err := images.Extend(empty.Image, nil, images.File{Path: "metrics-server", Content: program}, images.File{Path: "tmp/"})
	require.NoError(e.T, err)
	require.NoError(e.T, e.Push(e.T.Context(), devcluster.Registry+"/metrics-server:1", image))

	manifests, err := os.ReadFile("testdata/metrics-server.yaml")
	require.NoError(e.T, err)
	e.T.Cleanup(func() {
		e.Kubectl("delete", "--ignore-not-found",
			"apiservice/v1beta1.metrics.k8s.io", "clusterrole/e2e-metrics-server", "clusterrolebinding/e2e-metrics-server")
	})
	e.Apply(strings.ReplaceAll(string(manifests), "NAMESPACE", e.Namespace))
	e.WaitReady("metrics-server")
}

// The test is not parallel, because an APIService that is starting makes every kubectl print errors.
func TestMetricsServerFeedsTopAndTheAutoscaler(t *testing.T) {
	e := harness.Plain(t)
	applyTestdata(e, "autoscaled.yaml")
	startMetricsServer(e)

	// top returns the CPU and memory columns of the first line.
	top := func(cpuColumn, memoryColumn int, args ...string) (cpu, memory resource.Quantity, err error) {
		result := e.TryKubectl(slices.Concat([]string{"top"}, args, []string{"--no-headers"})...)
		columns := strings.Fields(result.Stdout)
		if result.Err != nil || len(columns) <= memoryColumn {
			return cpu, memory, errors.Join(result.Err, fmt.Errorf("kubectl top printed %q", result.Stdout))
		}
		cpu, cpuErr := resource.ParseQuantity(columns[cpuColumn])
		memory, memoryErr := resource.ParseQuantity(columns[memoryColumn])
		return cpu, memory, errors.Join(cpuErr, memoryErr)
	}
	e.Eventually("the busy pod's usage, within its limits", func() error {
		cpu, memory, err := top(1, 2, "pod", "--selector=app=busy")
		if err == nil && (cpu.MilliValue() < 20 || cpu.MilliValue() > 300 || memory.Value() < 20*mebibyte || memory.Value() > 64*mebibyte) {
			err = fmt.Errorf("it uses %s CPU and %s", &cpu, &memory)
		}
		return err
	})
	// A viewer has no other source of these figures.
	poolUser(e, harness.DefaultPool, "viewer").awaitText(`"used":`, "pods", "--output=json")
	e.Eventually("the pool's usage", func() error {
		cpu, memory, err := top(1, 3, "node", "vmpool-"+harness.DefaultPool)
		if err == nil && (cpu.MilliValue() < 20 || memory.Value() < 20*mebibyte) {
			err = fmt.Errorf("it uses %s CPU and %s", &cpu, &memory)
		}
		return err
	})
	e.Kubectl("wait", "deployment/busy", "--for=jsonpath={.status.readyReplicas}=2", "--timeout="+harness.Patience.String())
}

func TestUsageFiguresFollowWhatAPodDoes(t *testing.T) {
	t.Parallel()
	e := harness.Plain(t)
	e.Create(harness.Pod("server", "head -c 4194304 /dev/urandom > /tmp/blob; httpd -p 8080 -h /tmp; "+harness.Idle), harness.Pod("client", harness.Idle))
	server, client := e.WaitReady("server"), e.WaitReady("client")
	e.WaitExec("client", "wget -q -O /tmp/blob http://"+server.Status.PodIP+":8080/blob && dd if=/dev/zero of=/dev/shm/held bs=1M count=16 && sync")

	atLeast := func(what string, got *uint64, want uint64) error {
		if got == nil || *got < want {
			return fmt.Errorf("%s is missing or below %d", what, want)
		}
		return nil
	}
	e.Eventually("the client in /stats/summary", func() error {
		var summary stats.Summary
		require.NoError(t, json.Unmarshal([]byte(e.Kubectl("get", "--raw", "/api/v1/nodes/"+client.Spec.NodeName+"/proxy/stats/summary")), &summary))
		for _, pod := range summary.Pods {
			if pod.PodRef.UID == string(client.UID) && len(pod.Containers) == 1 {
				return errors.Join(
					atLeast("CPU time", pod.Containers[0].CPU.UsageCoreNanoSeconds, 1),
					atLeast("working set", pod.Containers[0].Memory.WorkingSetBytes, 16*mebibyte),
					atLeast("writable layer", pod.Containers[0].Rootfs.UsedBytes, 4*mebibyte),
					atLeast("ephemeral storage", pod.EphemeralStorage.UsedBytes, 4*mebibyte),
					atLeast("received bytes", pod.Network.RxBytes, 4*mebibyte),
				)
			}
		}
		return errors.New("it is not there")
	})

	metric := func(pod *corev1.Pod, name string) float64 {
		return e.HostMetric(harness.HostOf(pod), name, map[string]string{"namespace": pod.Namespace, "pod": pod.Name})
	}
	assert.Positive(t, metric(client, "vmpool_vm_cpu_seconds_total"))
	assert.Greater(t, metric(client, "vmpool_vm_memory_bytes"), 16.0*mebibyte)
	assert.Greater(t, metric(client, "vmpool_vm_disk_bytes"), 4.0*mebibyte)
	assert.Greater(t, metric(client, "vmpool_vm_network_receive_bytes_total"), 4.0*mebibyte)
	assert.Less(t, metric(client, "vmpool_vm_network_transmit_bytes_total"), 4.0*mebibyte)
	assert.Greater(t, metric(server, "vmpool_vm_network_transmit_bytes_total"), 4.0*mebibyte)
}

func TestEphemeralStorageLimitEvictsAPodThatNeverStopsWriting(t *testing.T) {
	t.Parallel()
	e := harness.Plain(t)
	pod := harness.Pod("writer", "cat /dev/zero > /fill")
	pod.Spec.RestartPolicy = corev1.RestartPolicyAlways
	pod.Spec.Containers[0].Resources.Limits = corev1.ResourceList{corev1.ResourceEphemeralStorage: resource.MustParse("16Mi")}
	e.Create(pod)

	pod = e.WaitPhase("writer", corev1.PodFailed)
	assert.Equal(t, "Evicted", pod.Status.Reason)
	assert.Contains(t, pod.Status.Message, "16Mi")
	e.Eventually("the host to free the pod's disk", func() error {
		if used := e.HostMetric(harness.HostOf(pod), "vmpool_vm_disk_bytes", map[string]string{"namespace": pod.Namespace}); used > 0 {
			return fmt.Errorf("it takes %.0f bytes", used)
		}
		return nil
	})
}
