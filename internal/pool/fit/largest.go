package fit

import (
	"cmp"
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/kubelet/podspec"
	"github.com/vmpool/vmpool/scheduler"
)

// largestInterval bounds how often the Node is written for this, since many controllers watch it.
const largestInterval = 2 * time.Second

// Largest returns the limits of the largest pod that some host has room for, by memory and then by
// CPU, or nil. They are those of one host, so a pod can have them all at once.
func Largest(hosts []scheduler.Host) corev1.ResourceList {
	rooms := make([]scheduler.Resources, len(hosts))
	for i, host := range hosts {
		rooms[i] = host.Free()
	}
	slices.SortFunc(rooms, func(a, b scheduler.Resources) int {
		return cmp.Or(cmp.Compare(b.MemoryBytes, a.MemoryBytes), cmp.Compare(b.MilliCPU, a.MilliCPU), cmp.Compare(b.DiskBytes, a.DiskBytes))
	})
	var best corev1.ResourceList
	for _, room := range slices.Compact(rooms) {
		if room.MilliCPU <= best.Cpu().MilliValue() {
			continue
		}
		limits := podspec.Largest(&podv1.Resources{MilliCpu: room.MilliCPU, MemoryBytes: room.MemoryBytes, DiskBytes: room.DiskBytes, Pods: room.Pods})
		// VMs come in few sizes, so a host with a little less memory may do as well.
		if limits != nil && limits.Memory().Cmp(*best.Memory()) >= 0 {
			best = limits
		}
	}
	return best
}

// ShowLargest tells show of the largest pod every so often, until ctx ends.
func ShowLargest(ctx context.Context, hosts func() []scheduler.Host, show func(corev1.ResourceList)) {
	ticks := time.NewTicker(largestInterval)
	defer ticks.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticks.C:
			show(Largest(hosts()))
		}
	}
}
