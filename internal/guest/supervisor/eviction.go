package supervisor

import (
	"context"
	"time"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/guest/container"
	"github.com/vmpool/vmpool/internal/guest/lifecycle"
	"github.com/vmpool/vmpool/internal/guest/system"
	"github.com/vmpool/vmpool/internal/guest/volume"
)

const (
	storageCheckInterval = 5 * time.Second
	nearlyFullBytes      = 16 << 20
)

// enforceStorageLimits polls, so it runs only for a pod that has a limit.
func (s *Supervisor) enforceStorageLimits() {
	for s.clock.Sleep(context.Background(), storageCheckInterval) == nil {
		pod := s.pod()
		if system.FilesystemUsage(container.DiskDir).UsedBytes <= uint64(lifecycle.SmallestStorageLimit(pod)) {
			continue
		}
		if message := lifecycle.Eviction(pod, s.storageUsed(pod)); message != "" {
			s.changes <- func() { s.state.Eviction = message }
			return
		}
	}
}

// evictIfItFilledTheDisk catches a run that passed its limit and died of a full disk between two polls.
func (s *Supervisor) evictIfItFilledTheDisk(ended *run) {
	if s.state.Eviction != "" || system.FilesystemUsage(container.DiskDir).AvailableBytes > nearlyFullBytes {
		return
	}
	pod := s.pod()
	used := s.storageUsed(pod)
	layer, _ := system.TreeUsage(ended.container.Dir())
	used.Containers[ended.spec.Name] = int64(layer)
	s.state.Eviction = lifecycle.Eviction(pod, used)
}

func (s *Supervisor) storageUsed(pod *podv1.Pod) lifecycle.Storage {
	used := lifecycle.Storage{Volumes: map[string]int64{}, Containers: map[string]int64{}}
	for _, v := range pod.Volumes {
		if volume.OnDisk(v) {
			used.Volumes[v.Name] = int64(s.trees.measure(s.runtime.Volumes.Path(v)).bytes)
		}
	}
	for _, spec := range pod.Containers {
		if running, err := s.running(spec.Name); err == nil {
			used.Containers[spec.Name] = int64(s.trees.measure(running.Dir()).bytes)
		}
	}
	return used
}
