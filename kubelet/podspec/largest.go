package podspec

import (
	"sort"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// Largest returns the highest limits of a pod whose VM is charged no more than room. It is nil if
// there is no such pod.
func Largest(room *podv1.Resources) corev1.ResourceList {
	// Each resource's charge grows with its own limit alone.
	most := func(name corev1.ResourceName, maxMiB int, fits func(charge *podv1.Resources) bool) int64 {
		return mib * int64(sort.Search(maxMiB, func(below int) bool {
			limits := corev1.ResourceList{name: *resource.NewQuantity(int64(below+1)*mib, resource.BinarySI)}
			pod := &corev1.Pod{Spec: corev1.PodSpec{Containers: []corev1.Container{{Resources: corev1.ResourceRequirements{Limits: limits}}}}}
			return !fits(Size(pod, Sizing{}).Charge)
		}))
	}
	cpu := min(room.GetMilliCpu(), maxCPUs*1000)
	memory := most(corev1.ResourceMemory, maxMemoryGiB*gib/mib, func(charge *podv1.Resources) bool { return charge.MemoryBytes <= room.GetMemoryBytes() })
	disk := most(corev1.ResourceEphemeralStorage, maxDiskGiB*gib/mib, func(charge *podv1.Resources) bool { return charge.DiskBytes <= room.GetDiskBytes() })
	if min(cpu, memory, disk, room.GetPods()) <= 0 {
		return nil
	}
	return corev1.ResourceList{
		corev1.ResourceCPU:              *resource.NewMilliQuantity(cpu, resource.DecimalSI),
		corev1.ResourceMemory:           *resource.NewQuantity(memory, resource.BinarySI),
		corev1.ResourceEphemeralStorage: *resource.NewQuantity(disk, resource.BinarySI),
	}
}
