package server

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/kubelet/podspec"
)

const (
	// usageTimeout is under metrics-server's ten seconds, so one slow host costs only its own pods.
	usageTimeout = 7 * time.Second
	// usageLife is how long one round of asking the hosts serves all callers.
	usageLife = time.Second
	// maxClockSkew is how far a guest's clock may be off before its timestamps are replaced.
	maxClockSkew = 30 * time.Second
	// hostMemory is how long a silent host's CPU counter is remembered.
	hostMemory = 10 * time.Minute
)

// usageReader adds the hosts' figures up to those of one node.
type usageReader struct {
	backend  Backend
	nodeName string
	now      func() time.Time
	started  metav1.Time

	mu       sync.Mutex
	latest   *stats.Summary
	latestAt time.Time
	// nodeCPU only rises, though hosts come, go and restart.
	nodeCPU uint64
	hostCPU map[string]cpuSample
	// Rates come from the difference between a round's samples and those of the round before.
	samples, earlier map[string]cpuSample
}

type cpuSample struct {
	at          time.Time
	nanoseconds uint64
}

func newUsageReader(backend Backend, nodeName string) *usageReader {
	return &usageReader{backend: backend, nodeName: nodeName, now: time.Now, started: metav1.Now(), hostCPU: map[string]cpuSample{}}
}

// summary returns figures that the caller must not change.
func (u *usageReader) summary(ctx context.Context) *stats.Summary {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.latest != nil && u.now().Sub(u.latestAt) < usageLife {
		return u.latest
	}
	// The answer is shared, so one caller's leaving must not cut it short.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), usageTimeout)
	defer cancel()
	hosts := u.backend.Usage(ctx)
	now := u.now()
	u.samples, u.earlier = map[string]cpuSample{}, u.samples

	byUID := map[string]*podv1.Usage{}
	for _, host := range hosts {
		for uid, usage := range host.GetPods() {
			byUID[uid] = usage
		}
	}
	summary := &stats.Summary{Node: u.node(hosts, now), Pods: []stats.PodStats{}}
	for _, pod := range u.backend.Pods() {
		if usage := byUID[string(pod.UID)]; usage != nil {
			summary.Pods = append(summary.Pods, u.pod(pod, usage, now))
		}
	}
	slices.SortFunc(summary.Pods, func(a, b stats.PodStats) int {
		return cmp.Or(cmp.Compare(a.PodRef.Namespace, b.PodRef.Namespace), cmp.Compare(a.PodRef.Name, b.PodRef.Name))
	})
	u.latest, u.latestAt = summary, now
	return summary
}

func (u *usageReader) node(hosts map[string]*hostv1.ReadUsageResponse, now time.Time) stats.NodeStats {
	total, disk := &podv1.ComputeUsage{}, &podv1.FilesystemUsage{}
	for name, host := range hosts {
		vms := host.GetVms()
		// A host that appears later brings its past with it, which would look like a burst.
		if last, known := u.hostCPU[name]; (known || u.latest == nil) && vms.GetCpuNanoseconds() > last.nanoseconds {
			u.nodeCPU += vms.GetCpuNanoseconds() - last.nanoseconds
		}
		u.hostCPU[name] = cpuSample{now, vms.GetCpuNanoseconds()}
		total.MemoryBytes += vms.GetMemoryBytes()
		total.WorkingSetBytes += vms.GetWorkingSetBytes()
		total.RssBytes += vms.GetRssBytes()
		total.PageFaults += vms.GetPageFaults()
		total.MajorPageFaults += vms.GetMajorPageFaults()
		disk.UsedBytes += host.GetStateFilesystem().GetUsedBytes()
		disk.AvailableBytes += host.GetStateFilesystem().GetAvailableBytes()
		disk.CapacityBytes += host.GetStateFilesystem().GetCapacityBytes()
		disk.InodesUsed += host.GetStateFilesystem().GetInodesUsed()
	}
	for name, last := range u.hostCPU {
		if now.Sub(last.at) > hostMemory {
			delete(u.hostCPU, name)
		}
	}
	return stats.NodeStats{
		NodeName:  u.nodeName,
		StartTime: u.started,
		CPU:       u.cpu("", cpuSample{now, u.nodeCPU}, time.Time{}),
		Memory:    memoryStats(total, 0, now),
		Fs:        filesystemStats(disk, now),
	}
}

// pod goes by the spec, so that a guest cannot make up containers or volumes.
func (u *usageReader) pod(pod *corev1.Pod, usage *podv1.Usage, now time.Time) stats.PodStats {
	at := usage.GetTime().AsTime()
	if now.Sub(at).Abs() > maxClockSkew {
		at = now
	}
	started := *cmp.Or(pod.Status.StartTime, &pod.CreationTimestamp)
	network := stats.InterfaceStats{Name: "eth0", RxBytes: new(usage.GetReceivedBytes()), TxBytes: new(usage.GetSentBytes())}
	out := stats.PodStats{
		PodRef:           stats.PodReference{Name: pod.Name, Namespace: pod.Namespace, UID: string(pod.UID)},
		StartTime:        started,
		CPU:              u.cpu(string(pod.UID), cpuSample{at, usage.GetTotal().GetCpuNanoseconds()}, started.Time),
		Memory:           memoryStats(usage.GetTotal(), 0, at),
		Network:          &stats.NetworkStats{Time: metav1.NewTime(at), InterfaceStats: network, Interfaces: []stats.InterfaceStats{network}},
		EphemeralStorage: filesystemStats(usage.GetWritableDisk(), at),
		ProcessStats:     &stats.ProcessStats{ProcessCount: new(usage.GetProcesses())},
	}
	limits := map[string]int64{}
	for _, container := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		limits[container.Name] = podspec.Amount(podspec.Resources(pod, &container).Limits, corev1.ResourceMemory)
	}
	for _, name := range containerNames(pod) {
		container, found := named(usage.GetContainers(), name)
		if !found {
			continue
		}
		started := validTime(container.GetStartedAt(), started.Time)
		out.Containers = append(out.Containers, stats.ContainerStats{
			Name:      name,
			StartTime: metav1.NewTime(started),
			CPU:       u.cpu(string(pod.UID)+"/"+name, cpuSample{at, container.GetCompute().GetCpuNanoseconds()}, started),
			Memory:    memoryStats(container.GetCompute(), uint64(limits[name]), at),
			Rootfs:    filesystemStats(container.GetWritableLayer(), at),
		})
	}
	for _, volume := range pod.Spec.Volumes {
		if used, found := named(usage.GetVolumes(), volume.Name); found {
			out.VolumeStats = append(out.VolumeStats, stats.VolumeStats{
				Name: volume.Name, FsStats: *filesystemStats(used.GetFilesystem(), at), PVCRef: claimOf(pod, volume.Name),
			})
		}
	}
	return out
}

func named[T interface{ GetName() string }](list []T, name string) (item T, found bool) {
	if i := slices.IndexFunc(list, func(item T) bool { return item.GetName() == name }); i >= 0 {
		return list[i], true
	}
	return item, false
}

func validTime(stamp *timestamppb.Timestamp, fallback time.Time) time.Time {
	if !stamp.IsValid() {
		return fallback
	}
	return stamp.AsTime()
}

// cpu gives the rate since the last round, or since the start if that came later.
func (u *usageReader) cpu(key string, sample cpuSample, started time.Time) *stats.CPUStats {
	u.samples[key] = sample
	base := u.earlier[key]
	if base.at.Before(started) {
		base = cpuSample{at: started}
	}
	out := &stats.CPUStats{Time: metav1.NewTime(sample.at), UsageCoreNanoSeconds: new(sample.nanoseconds)}
	if !base.at.IsZero() && sample.at.After(base.at) && sample.nanoseconds >= base.nanoseconds {
		out.UsageNanoCores = new(uint64(float64(sample.nanoseconds-base.nanoseconds) / sample.at.Sub(base.at).Seconds()))
	}
	return out
}

func memoryStats(usage *podv1.ComputeUsage, limit uint64, at time.Time) *stats.MemoryStats {
	out := &stats.MemoryStats{
		Time:            metav1.NewTime(at),
		UsageBytes:      new(usage.GetMemoryBytes()),
		WorkingSetBytes: new(usage.GetWorkingSetBytes()),
		RSSBytes:        new(usage.GetRssBytes()),
		PageFaults:      new(usage.GetPageFaults()),
		MajorPageFaults: new(usage.GetMajorPageFaults()),
	}
	if limit > 0 {
		out.AvailableBytes = new(limit - min(limit, usage.GetWorkingSetBytes()))
	}
	return out
}

func filesystemStats(usage *podv1.FilesystemUsage, at time.Time) *stats.FsStats {
	return &stats.FsStats{
		Time:           metav1.NewTime(at),
		UsedBytes:      new(usage.GetUsedBytes()),
		AvailableBytes: new(usage.GetAvailableBytes()),
		CapacityBytes:  new(usage.GetCapacityBytes()),
		InodesUsed:     new(usage.GetInodesUsed()),
	}
}

// claimOf returns nil for a volume that is no claim.
func claimOf(pod *corev1.Pod, volume string) *stats.PVCReference {
	for _, claim := range podspec.Claims(pod) {
		if claim.Volume == volume {
			return &stats.PVCReference{Namespace: pod.Namespace, Name: claim.Name}
		}
	}
	return nil
}
