package fit

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"pgregory.net/rapid"

	"github.com/vmpool/vmpool/scheduler"
)

const mib = 1 << 20

func roomy(cpu, memoryMiB int64) scheduler.Host {
	return scheduler.Host{Ready: true, Offered: scheduler.Resources{MilliCPU: cpu, MemoryBytes: memoryMiB * mib, DiskBytes: 4096 * mib, Pods: 1}}
}

func TestTheLargestPodFitsAndNoneWithMoreMemoryDoes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		hosts := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) scheduler.Host {
			host := roomy(rapid.Int64Range(0, 4).Draw(t, "cpu")*500, rapid.Int64Range(0, 80).Draw(t, "memory")*100)
			host.Cordoned = rapid.IntRange(0, 4).Draw(t, "cordoned") == 4
			return host
		}), 0, 4).Draw(t, "hosts")
		fits := func(limits corev1.ResourceList) bool {
			request, err := Requester{}.Request(&corev1.Pod{Spec: corev1.PodSpec{Containers: []corev1.Container{{Resources: corev1.ResourceRequirements{Limits: limits}}}}})
			require.NoError(t, err)
			_, err = scheduler.Place(hosts, request, scheduler.Spread)
			return err == nil
		}
		largest := Largest(hosts)
		require.True(t, largest == nil || fits(largest))
		require.False(t, fits(corev1.ResourceList{
			corev1.ResourceCPU: resource.MustParse("1m"), corev1.ResourceMemory: *resource.NewQuantity(largest.Memory().Value()+mib, resource.BinarySI),
		}))
	})
}

func TestAmongHostsForTheSameVMTheOneWithMoreCPUIsShown(t *testing.T) {
	largest := Largest([]scheduler.Host{roomy(1000, 4000), roomy(2000, 3900), roomy(8000, 1000)})
	assert.Equal(t, "2", largest.Cpu().String())
	assert.Equal(t, "2885Mi", largest.Memory().String())
}
