package lifecycle

import (
	"fmt"
	"slices"
	"strconv"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// Storage is what a pod has on its writable disk, in bytes by name.
type Storage struct {
	Volumes, Containers map[string]int64
}

// SmallestStorageLimit returns zero for a pod that can't be evicted.
func SmallestStorageLimit(pod *podv1.Pod) int64 {
	limits := []int64{pod.EphemeralStorageLimitBytes}
	for _, volume := range pod.Volumes {
		if dir := volume.GetEmptyDir(); dir != nil && !dir.InMemory {
			limits = append(limits, dir.SizeLimitBytes)
		}
	}
	for _, container := range pod.Containers {
		limits = append(limits, container.Limits.GetEphemeralStorageBytes())
	}
	if limits = slices.DeleteFunc(limits, func(limit int64) bool { return limit <= 0 }); len(limits) == 0 {
		return 0
	}
	return slices.Min(limits)
}

// Eviction returns the kubelet's message for the first limit that a pod has passed, or nothing.
func Eviction(pod *podv1.Pod, used Storage) string {
	var total int64
	for _, volume := range pod.Volumes {
		total += used.Volumes[volume.Name]
		if limit := volume.GetEmptyDir().GetSizeLimitBytes(); limit > 0 && used.Volumes[volume.Name] > limit {
			return fmt.Sprintf("Usage of EmptyDir volume %q exceeds the limit %q. ", volume.Name, quantity(limit))
		}
	}
	for _, bytes := range used.Containers {
		total += bytes
	}
	if limit := pod.EphemeralStorageLimitBytes; limit > 0 && total > limit {
		return fmt.Sprintf("Pod ephemeral local storage usage exceeds the total limit of containers %s. ", quantity(limit))
	}
	for _, container := range pod.Containers {
		if limit := container.Limits.GetEphemeralStorageBytes(); limit > 0 && used.Containers[container.Name] > limit {
			return fmt.Sprintf("Container %s exceeded its local ephemeral storage limit %q. ", container.Name, quantity(limit))
		}
	}
	return ""
}

// quantity writes a positive size as its author probably did: in the shortest Kubernetes notation.
func quantity(bytes int64) string {
	shortest := strconv.FormatInt(bytes, 10)
	for _, notation := range []struct {
		base     int64
		suffixes []string
	}{{1024, []string{"Ki", "Mi", "Gi", "Ti"}}, {1000, []string{"k", "M", "G", "T"}}} {
		value := bytes
		for _, suffix := range notation.suffixes {
			if value%notation.base != 0 {
				break
			}
			value /= notation.base
			if text := strconv.FormatInt(value, 10) + suffix; len(text) < len(shortest) {
				shortest = text
			}
		}
	}
	return shortest
}
