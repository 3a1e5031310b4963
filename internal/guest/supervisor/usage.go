package supervisor

import (
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/guest/container"
	"github.com/vmpool/vmpool/internal/guest/system"
	"github.com/vmpool/vmpool/internal/guest/volume"
)

// A directory's size is reused for this many times as long as it took to add up, which bounds
// the share of CPU that a pod with many files loses to being measured.
const treeReuseFactor = 20

// ReadUsage measures the pod.
func (s *Supervisor) ReadUsage() (*podv1.Usage, error) {
	pod := s.pod()
	disk := system.FilesystemUsage(container.DiskDir)
	usage := &podv1.Usage{
		Time:          timestamppb.Now(),
		Total:         s.runtime.Cgroup.Usage(),
		Processes:     s.runtime.Cgroup.Tasks(),
		WritableDisk:  disk,
		ReceivedBytes: networkCounter("rx_bytes"),
		SentBytes:     networkCounter("tx_bytes"),
	}
	onDisk := func(dir string) *podv1.FilesystemUsage {
		tree := s.trees.measure(dir)
		return &podv1.FilesystemUsage{
			UsedBytes: tree.bytes, InodesUsed: tree.inodes, AvailableBytes: disk.AvailableBytes, CapacityBytes: disk.CapacityBytes,
		}
	}
	for _, spec := range pod.GetContainers() {
		if running, err := s.running(spec.Name); err == nil {
			usage.Containers = append(usage.Containers, &podv1.ContainerUsage{
				Name: spec.Name, StartedAt: timestamppb.New(running.StartedAt), Compute: running.Usage(), WritableLayer: onDisk(running.Dir()),
			})
		}
	}
	for _, v := range pod.GetVolumes() {
		if !isMounted(pod, v) {
			continue
		}
		measure := system.FilesystemUsage
		if volume.OnDisk(v) {
			measure = onDisk
		}
		usage.Volumes = append(usage.Volumes, &podv1.VolumeUsage{Name: v.Name, Filesystem: measure(s.runtime.Volumes.Path(v))})
	}
	return usage, nil
}

func networkCounter(name string) uint64 {
	text, _ := os.ReadFile("/sys/class/net/" + system.Interface + "/statistics/" + name)
	count, _ := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64)
	return count
}

// treeCache remembers the sizes of directories.
type treeCache struct {
	mu    sync.Mutex
	sizes map[string]treeSize
}

type treeSize struct {
	bytes, inodes uint64
	expires       time.Time
}

func (c *treeCache) measure(dir string) treeSize {
	c.mu.Lock()
	defer c.mu.Unlock()
	began := time.Now()
	for known, size := range c.sizes {
		if size.expires.Before(began) {
			delete(c.sizes, known)
		}
	}
	size, ok := c.sizes[dir]
	if !ok {
		size.bytes, size.inodes = system.TreeUsage(dir)
		size.expires = time.Now().Add(treeReuseFactor * time.Since(began))
		if c.sizes == nil {
			c.sizes = map[string]treeSize{}
		}
		c.sizes[dir] = size
	}
	return size
}
