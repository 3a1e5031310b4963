package scheduler

// Nearest returns the host on which to keep room for a pod that fits nowhere: of those that lack
// only room and could hold it, the one that has least to free. It passes over hosts that keep room
// for another pod, and leaves the one that keeps room for this pod only for one that is much nearer.
func Nearest(hosts []Host, request Request) (name string, found bool) {
	t := survey(hosts, &request)
	var least float64
	for i := range hosts {
		host := &hosts[i]
		own := host.Kept.For != nil && request.Pod != nil && host.Kept.For.UID == request.Pod.UID
		if !misfit(host, &request, t).LacksRoom() || host.Offered.Lacks(request.Resources) != "" || host.Kept.For != nil && !own {
			continue
		}
		short := request.Resources.Sub(host.Offered.Sub(host.Used))
		need := request.Resources
		distance := max(share(short.MilliCPU, need.MilliCPU), share(short.MemoryBytes, need.MemoryBytes), share(short.DiskBytes, need.DiskBytes), share(short.Pods, need.Pods))
		if own {
			distance -= stickiness
		}
		if !found || distance < least || distance == least && host.Name < name {
			name, least, found = host.Name, distance, true
		}
	}
	return name, found
}

// stickiness is the share of a pod's needs by which another host must be nearer to take over.
const stickiness = 0.1

// Free returns the room that a host has for a new pod of no special standing. It is zero for a host
// that takes none.
func (h Host) Free() Resources {
	free := h.Offered.Sub(h.Used).Sub(h.Kept.against(nil))
	if !h.Ready || h.Cordoned || free.Lacks(Resources{Pods: 1}) != "" {
		return Resources{}
	}
	return free
}
