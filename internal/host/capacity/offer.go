package capacity

import (
	"fmt"
	"runtime"

	"golang.org/x/sys/unix"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// Share says how much of one resource goes to VMs.
type Share struct {
	// Fixed is the amount. When it is zero, the amount is the machine's less Reserve.
	Fixed   int64
	Reserve int64
	// Overcommit multiplies the amount.
	Overcommit float64
}

// Policy says how much of a machine goes to VMs. CPU is in thousandths of a core.
type Policy struct {
	CPU, Memory, Disk Share
	MaxPods           int64
}

// Offer is the part of a machine that goes to VMs.
type Offer struct {
	// SetAside is before overcommit, and Offered after.
	SetAside, Offered *podv1.Resources
}

// Offer applies the policy to a machine.
func (p Policy) Offer(machine *podv1.Resources) (Offer, error) {
	aside, offered := &podv1.Resources{Pods: p.MaxPods}, &podv1.Resources{Pods: p.MaxPods}
	for _, resource := range []struct {
		name, unit     string
		scale, total   int64
		share          Share
		aside, offered *int64
	}{
		{"cpu", "m", 1, machine.GetMilliCpu(), p.CPU, &aside.MilliCpu, &offered.MilliCpu},
		{"memory", "Mi", 1 << 20, machine.GetMemoryBytes(), p.Memory, &aside.MemoryBytes, &offered.MemoryBytes},
		{"disk", "Mi", 1 << 20, machine.GetDiskBytes(), p.Disk, &aside.DiskBytes, &offered.DiskBytes},
	} {
		amount := resource.share.Fixed
		if amount == 0 {
			amount = resource.total - resource.share.Reserve
		}
		if amount <= 0 {
			return Offer{}, fmt.Errorf("the machine has %[2]d%[4]s of %[1]s and %[3]d%[4]s is reserved, which leaves none for VMs: lower reserve-%[1]s, or set %[1]s",
				resource.name, resource.total/resource.scale, resource.share.Reserve/resource.scale, resource.unit)
		}
		*resource.aside = amount
		*resource.offered = int64(float64(amount) * resource.share.Overcommit)
	}
	return Offer{SetAside: aside, Offered: offered}, nil
}

// Detect measures this machine, with the file system that holds dir as its disk. It ignores
// hostd's own cgroup, since VMs run outside it.
func Detect(dir string) (*podv1.Resources, error) {
	var info unix.Sysinfo_t
	if err := unix.Sysinfo(&info); err != nil {
		return nil, fmt.Errorf("measure memory: %w", err)
	}
	disk, err := Filesystem(dir)
	if err != nil {
		return nil, err
	}
	return &podv1.Resources{
		MilliCpu:    int64(runtime.NumCPU()) * 1000,
		MemoryBytes: int64(info.Totalram) * int64(info.Unit),
		DiskBytes:   int64(disk.CapacityBytes),
	}, nil
}

// Filesystem measures the file system that holds dir. Its capacity leaves out the blocks that are
// kept for root, as df's percentage does.
func Filesystem(dir string) (*podv1.FilesystemUsage, error) {
	var stat unix.Statfs_t
	if err := unix.Statfs(dir, &stat); err != nil {
		return nil, fmt.Errorf("measure the file system of %s: %w", dir, err)
	}
	used, available := (stat.Blocks-stat.Bfree)*uint64(stat.Frsize), stat.Bavail*uint64(stat.Frsize)
	return &podv1.FilesystemUsage{
		UsedBytes:      used,
		AvailableBytes: available,
		CapacityBytes:  used + available,
		InodesUsed:     stat.Files - stat.Ffree,
	}, nil
}
