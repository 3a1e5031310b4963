package podspec

import (
	"cmp"
	"fmt"
	"math/bits"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

const (
	mib = 1 << 20
	gib = 1 << 30

	maxCPUs      = 64
	maxMemoryGiB = 512
	maxDiskGiB   = 8192

	// The guest's kernel and agent take a fixed amount of RAM, and a share for keeping track of the rest.
	guestMemory      = 96 * mib
	guestMemoryShare = 32
	minMemory        = 256 * mib
	// On the host, QEMU and its code cache take a fixed amount too, and its page tables a share.
	vmmMemory      = 80 * mib
	vmmMemoryShare = 256

	// The disk is larger than the pod's limit, so that the pod is evicted before writes fail.
	diskHeadroom      = 128 * mib
	diskHeadroomShare = 8
	diskStep          = 256 * mib

	// maxAmount is past every limit, yet small enough that no sum over a pod overflows.
	maxAmount = 1 << 46
)

// Sizing holds the amounts that stand in for resources that a pod does not state.
type Sizing struct {
	// DefaultMilliCPU and DefaultMemoryBytes count once for each container.
	DefaultMilliCPU    int64
	DefaultMemoryBytes int64
	// DefaultDiskBytes is the least disk of a pod in which some container has no limit.
	DefaultDiskBytes int64
}

// DefaultSizing returns the sizing of a pool that was given none.
func DefaultSizing() Sizing {
	return Sizing{DefaultMilliCPU: 250, DefaultMemoryBytes: 256 * mib, DefaultDiskBytes: gib}
}

// Size returns the VM for a pod. CPUs and RAM come in few sizes, since each needs a template.
func Size(pod *corev1.Pod, sizing Sizing) *podv1.Machine {
	milliCPU := demand(pod, corev1.ResourceCPU, sizing.DefaultMilliCPU)
	if boot := DiskBoot(pod); boot != nil {
		return sizeFullVM(pod, sizing, milliCPU, boot)
	}

	memory := memoryDemand(pod, sizing.DefaultMemoryBytes)
	memory = roundToStep(max(memory+guestMemory+memory/guestMemoryShare, minMemory))

	disk := diskDemand(pod, sizing.DefaultDiskBytes)
	disk = ceilDiv(disk+diskHeadroom+disk/diskHeadroomShare, diskStep) * diskStep

	return &podv1.Machine{
		Vcpus:       uint32(roundToStep(min(ceilDiv(milliCPU, 1000), maxCPUs))),
		MemoryBytes: memory,
		DiskBytes:   disk,
		Charge:      &podv1.Resources{MilliCpu: milliCPU, MemoryBytes: memory + vmmMemory + ceilDiv(memory/vmmMemoryShare, mib)*mib, DiskBytes: disk, Pods: 1},
	}
}

// Requests returns what kube-scheduler counts against the Node for a pod.
func Requests(pod *corev1.Pod) *podv1.Resources {
	request := func(name corev1.ResourceName) int64 {
		amount := peak(pod, func(container *corev1.Container) int64 { return Amount(Resources(pod, container).Requests, name) })
		if whole := pod.Spec.Resources; whole != nil {
			amount = cmp.Or(Amount(whole.Requests, name), amount)
		}
		return amount + Amount(pod.Spec.Overhead, name)
	}
	return &podv1.Resources{
		MilliCpu: request(corev1.ResourceCPU), MemoryBytes: request(corev1.ResourceMemory), DiskBytes: request(corev1.ResourceEphemeralStorage), Pods: 1,
	}
}

// DescribeSize returns the text of the event that reports a VM's size.
func DescribeSize(machine *podv1.Machine) string {
	bytes := func(n int64) *resource.Quantity { return resource.NewQuantity(n, resource.BinarySI) }
	return fmt.Sprintf("The VM has %d vCPU, %s of memory and %s of disk; its host is charged %s CPU and %s of memory",
		machine.GetVcpus(), bytes(machine.GetMemoryBytes()), bytes(machine.GetDiskBytes()),
		resource.NewMilliQuantity(machine.GetCharge().GetMilliCpu(), resource.DecimalSI), bytes(machine.GetCharge().GetMemoryBytes()))
}

// Resources returns what a container was given. Once the pod's status records that, a resize of
// the spec no longer changes it.
func Resources(pod *corev1.Pod, container *corev1.Container) corev1.ResourceRequirements {
	for _, statuses := range [][]corev1.ContainerStatus{pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses} {
		for i := range statuses {
			if statuses[i].Name == container.Name && statuses[i].Resources != nil {
				return *statuses[i].Resources
			}
		}
	}
	return container.Resources
}

// Amount returns one entry of a list in bytes, or in thousandths for CPU. It is zero if unset.
func Amount(list corev1.ResourceList, name corev1.ResourceName) int64 {
	if name == corev1.ResourceCPU {
		quantity := list[name]
		if quantity.CmpInt64(maxAmount/1000) > 0 {
			return maxAmount
		}
		return quantity.MilliValue()
	}
	return Bytes(new(list[name]))
}

// Bytes returns a quantity as a number that is safe to add up. It is zero for nil.
func Bytes(quantity *resource.Quantity) int64 {
	switch {
	case quantity == nil:
		return 0
	case quantity.CmpInt64(maxAmount) > 0:
		return maxAmount
	}
	return quantity.Value()
}

// EphemeralStorageLimit returns the use past which the pod is evicted, or zero if it has no limit.
func EphemeralStorageLimit(pod *corev1.Pod) int64 {
	return peak(pod, func(container *corev1.Container) int64 {
		return Amount(Resources(pod, container).Limits, corev1.ResourceEphemeralStorage)
	})
}

func limitElseRequest(resources corev1.ResourceRequirements, name corev1.ResourceName) int64 {
	if limit := Amount(resources.Limits, name); limit > 0 {
		return limit
	}
	return Amount(resources.Requests, name)
}

func demand(pod *corev1.Pod, name corev1.ResourceName, fallback int64) int64 {
	var podRequest int64
	if whole := pod.Spec.Resources; whole != nil {
		if limit := Amount(whole.Limits, name); limit > 0 {
			return limit
		}
		if podRequest = Amount(whole.Requests, name); podRequest > 0 {
			fallback = 0
		}
	}
	return max(podRequest, peak(pod, func(container *corev1.Container) int64 {
		if stated := limitElseRequest(Resources(pod, container), name); stated > 0 {
			return stated
		}
		return fallback
	}))
}

// peak returns the most that the containers that run at one time need together.
func peak(pod *corev1.Pod, need func(*corev1.Container) int64) int64 {
	var running, highest int64
	for i := range pod.Spec.InitContainers {
		container := &pod.Spec.InitContainers[i]
		highest = max(highest, running+need(container))
		if IsSidecar(container) {
			running += need(container)
		}
	}
	for i := range pod.Spec.Containers {
		running += need(&pod.Spec.Containers[i])
	}
	return max(highest, running)
}

// An emptyDir counts against the pod's limits, so it adds to the VM only where there is none.
func memoryDemand(pod *corev1.Pod, fallback int64) int64 {
	memory := demand(pod, corev1.ResourceMemory, fallback)
	if !limited(pod, corev1.ResourceMemory) {
		memory += emptyDirLimits(pod, corev1.StorageMediumMemory)
	}
	return memory
}

func diskDemand(pod *corev1.Pod, fallback int64) int64 {
	disk := demand(pod, corev1.ResourceEphemeralStorage, 0)
	if !limited(pod, corev1.ResourceEphemeralStorage) {
		disk = max(disk, fallback+emptyDirLimits(pod, corev1.StorageMediumDefault))
	}
	return disk
}

func limited(pod *corev1.Pod, name corev1.ResourceName) bool {
	if pod.Spec.Resources != nil && Amount(pod.Spec.Resources.Limits, name) > 0 {
		return true
	}
	return !slices.ContainsFunc(slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers), func(container corev1.Container) bool {
		return Amount(Resources(pod, &container).Limits, name) == 0
	})
}

func emptyDirLimits(pod *corev1.Pod, medium corev1.StorageMedium) int64 {
	var total int64
	for _, volume := range pod.Spec.Volumes {
		if volume.EmptyDir != nil && volume.EmptyDir.Medium == medium {
			total += Bytes(volume.EmptyDir.SizeLimit)
		}
	}
	return total
}

// roundToStep rounds up to the next of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on.
func roundToStep(n int64) int64 {
	if n <= 1 {
		return 1
	}
	power := int64(1) << bits.Len64(uint64(n-1))
	if between := power / 4 * 3; n <= between {
		return between
	}
	return power
}

func ceilDiv(n, divisor int64) int64 { return (n + divisor - 1) / divisor }
