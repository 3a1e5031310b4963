package podspec

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"pgregory.net/rapid"
)

func TestSize(t *testing.T) {
	for name, test := range map[string]struct {
		spec                          string
		milliCPU, vcpus, memory, disk int64
	}{
		"defaults":             {`containers: [{}]`, 250, 1, 384, 1280},
		"a default for each":   {`containers: [{}, {}]`, 500, 1, 768, 1280},
		"limit before request": {`containers: [{resources: {limits: {cpu: 2, memory: 1Gi}, requests: {cpu: 1, memory: 1Mi}}}]`, 2000, 2, 1536, 1280},
		"request":              {`containers: [{resources: {requests: {cpu: 10m, memory: 16Mi, ephemeral-storage: 1Mi}}}]`, 10, 1, 256, 1280},
		"largest init":         {`initContainers: [{resources: {limits: {cpu: 3}}}, {resources: {limits: {cpu: 1}}}], containers: [{}]`, 3000, 3, 384, 1280},
		"sidecar and later init": {`initContainers: [{restartPolicy: Always, resources: {limits: {cpu: 1}}}, {resources: {limits: {cpu: 4}}}],
			containers: [{resources: {limits: {cpu: 1}}}]`, 5000, 6, 768, 1280},
		"pod-level limit":   {`resources: {limits: {cpu: 1, memory: 128Mi}}, containers: [{}, {}, {}]`, 1000, 1, 256, 1280},
		"pod-level request": {`resources: {requests: {cpu: 100m}}, containers: [{}]`, 100, 1, 384, 1280},
		"storage limit":     {`containers: [{resources: {limits: {ephemeral-storage: 50Mi}}}]`, 250, 1, 384, 256},
		"emptyDirs without limits": {`containers: [{}],
			volumes: [{emptyDir: {medium: Memory, sizeLimit: 1Gi}}, {emptyDir: {sizeLimit: 7Gi}}]`, 250, 1, 1536, 9472},
		"emptyDir of an unlimited init container": {`initContainers: [{}], containers: [{resources: {limits: {memory: 256Mi}}}],
			volumes: [{name: a, emptyDir: {medium: Memory, sizeLimit: 1Gi}}]`, 250, 1, 1536, 1280},
		"emptyDir within a limit": {`containers: [{resources: {limits: {memory: 256Mi}}}],
			volumes: [{emptyDir: {medium: Memory, sizeLimit: 1Gi}}]`, 250, 1, 384, 1280},
	} {
		machine := Size(podWith(t, test.spec), DefaultSizing())
		assert.Equal(t, []int64{test.milliCPU, test.vcpus, test.memory, test.disk},
			[]int64{machine.Charge.MilliCpu, int64(machine.Vcpus), machine.MemoryBytes / mib, machine.DiskBytes / mib}, name)
	}
}

func TestAVMHoldsItsPodAndWastesLittle(t *testing.T) {
	sizes := map[int64]bool{}
	rapid.Check(t, func(t *rapid.T) {
		memory := rapid.Int64Range(1, maxMemoryGiB*gib).Draw(t, "memory")
		milliCPU := rapid.Int64Range(1, maxCPUs*1000).Draw(t, "cpu")
		pod := &corev1.Pod{Spec: corev1.PodSpec{Containers: []corev1.Container{{Resources: corev1.ResourceRequirements{Limits: corev1.ResourceList{
			corev1.ResourceMemory: *resource.NewQuantity(memory, resource.BinarySI),
			corev1.ResourceCPU:    *resource.NewMilliQuantity(milliCPU, resource.DecimalSI),
		}}}}}}
		require.NoError(t, Check(pod))
		machine := Size(pod, DefaultSizing())
		require.GreaterOrEqual(t, machine.MemoryBytes, memory+guestMemory)
		require.LessOrEqual(t, machine.MemoryBytes, minMemory+memory*8/5)
		require.Zero(t, machine.MemoryBytes%mib)
		require.GreaterOrEqual(t, int64(machine.Vcpus)*1000, milliCPU)
		require.Greater(t, machine.Charge.MemoryBytes, machine.MemoryBytes)
		sizes[machine.MemoryBytes] = true
	})
	assert.LessOrEqual(t, len(sizes), 24)
}

func TestAResizeDoesNotChangeAPlacedPod(t *testing.T) {
	pod := podWith(t, `containers: [{name: main, resources: {limits: {memory: 128Mi}}}]`)
	before := DescribeSize(Size(pod, DefaultSizing()))
	assert.Contains(t, before, "1 vCPU, 256Mi of memory")

	pod.Status.ContainerStatuses = []corev1.ContainerStatus{{Name: "main", Resources: pod.Spec.Containers[0].Resources.DeepCopy()}}
	pod.Spec.Containers[0].Resources.Limits[corev1.ResourceMemory] = resource.MustParse("8Gi")
	assert.Equal(t, before, DescribeSize(Size(pod, DefaultSizing())))
}

// An API server without in-place resizing drops the resources in a container's status.
func TestLimitsHoldWhereTheStatusRecordsNone(t *testing.T) {
	pod := podWith(t, `containers: [{name: main, resources: {limits: {memory: 1Gi}}}]`)
	pod.Status = corev1.PodStatus{PodIP: "10.208.0.5", ContainerStatuses: []corev1.ContainerStatus{{Name: "main"}}}
	assert.Equal(t, pod.Spec.Containers[0].Resources, Resources(pod, &pod.Spec.Containers[0]))
}
