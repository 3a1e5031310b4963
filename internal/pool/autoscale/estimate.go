package autoscale

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/scheduler"
)

const (
	// maxAdded bounds an estimate that has no other bound.
	maxAdded = 1000
	// maxMisses is how many hosts may turn out to be needed before the fuller ones are not tried.
	maxMisses = 8
)

// A tenant is a pod that needs room.
type tenant struct {
	pod     *corev1.Pod
	request scheduler.Request
}

// demand is a pool as it would be with every host that is on its way.
type demand struct {
	hosts []scheduler.Host
	// tenants has the pods of each host that could be removed.
	tenants map[string][]tenant
	// removable are those hosts, in the order in which to try them.
	removable []string
	// inOrder is set when a host can go only after those before it.
	inOrder bool
	// homeless are the pods that wait for a host, or for another one.
	homeless []tenant
	// fresh is what a new host looks like. It is nil when the target has never shown one.
	fresh *scheduler.Host
	// coming is how many machines have been asked for and have yet to join.
	coming int
	// mayAdd and mayRemove are how far the bounds are away.
	mayAdd, mayRemove int
	headroom          int
}

// An estimate says how a pool should change. It never both adds and removes.
type estimate struct {
	add int
	// spare are hosts that can all go, in order.
	spare []string
	// unfit are the pods that no number of hosts would help.
	unfit []misfit
	// short is set when more would be added but for the bound.
	short bool
}

type misfit struct {
	pod *corev1.Pod
	why scheduler.Reason
}

// estimateOf plays placement through on a copy of the hosts.
func estimateOf(d demand) estimate {
	m := &model{hosts: slices.Clone(d.hosts), tenants: maps.Clone(d.tenants), fresh: d.fresh}
	for i, host := range m.hosts {
		// Room that is being saved up for a waiting pod would be counted besides the room that it gets here.
		if kept := host.Kept.For; kept != nil && slices.ContainsFunc(d.homeless, func(t tenant) bool { return string(t.pod.UID) == kept.UID }) {
			m.hosts[i].Kept = scheduler.Keep{}
		}
	}
	var e estimate
	if d.fresh == nil {
		// Only a first host can show what the target's machines are like.
		lacking := slices.ContainsFunc(largestFirst(d.homeless), func(t tenant) bool { return !m.place(t) })
		if lacking && d.coming == 0 {
			e.add = min(1, d.mayAdd)
		}
		return e
	}
	for range d.coming {
		m.hosts = append(m.hosts, m.newHost())
	}
	grow := func() bool {
		if e.short = e.short || e.add >= d.mayAdd; !e.short {
			m.hosts = append(m.hosts, m.newHost())
			e.add++
		}
		return !e.short
	}
	for _, t := range largestFirst(d.homeless) {
		if m.place(t) {
			continue
		}
		if why := m.misfitOnNewHost(t); why != "" {
			e.unfit = append(e.unfit, misfit{t.pod, why})
		} else if grow() {
			m.place(t)
		}
	}
	for !m.hasHeadroom(d.headroom) {
		if !grow() {
			break
		}
	}
	if e.add == 0 && !e.short && d.coming == 0 {
		e.spare = m.shed(d)
	}
	return e
}

// largestFirst packs well, and gives the same answer for the same pods.
func largestFirst(tenants []tenant) []tenant {
	return slices.SortedFunc(slices.Values(tenants), func(a, b tenant) int {
		x, y := a.request.Resources, b.request.Resources
		return cmp.Or(cmp.Compare(y.MemoryBytes, x.MemoryBytes), cmp.Compare(y.MilliCPU, x.MilliCPU), cmp.Compare(a.pod.UID, b.pod.UID))
	})
}

type model struct {
	hosts   []scheduler.Host
	tenants map[string][]tenant
	fresh   *scheduler.Host
}

// newHost has a name that no real host can have.
func (m *model) newHost() scheduler.Host {
	host := *m.fresh
	host.Name = fmt.Sprintf("new host %d", len(m.hosts))
	return host
}

func (m *model) index(name string) int {
	return slices.IndexFunc(m.hosts, func(host scheduler.Host) bool { return host.Name == name })
}

func (m *model) place(t tenant) bool {
	name, err := scheduler.Place(m.hosts, t.request, scheduler.Pack)
	if err != nil {
		return false
	}
	i := m.index(name)
	m.hosts[i] = m.hosts[i].With(t.request)
	if held, removable := m.tenants[name]; removable {
		m.tenants[name] = append(slices.Clip(held), t)
	}
	return true
}

func (m *model) misfitOnNewHost(t tenant) scheduler.Reason {
	added := m.newHost()
	return scheduler.Misfits(append(slices.Clip(m.hosts), added), t.request)[added.Name]
}

// hasHeadroom passes over a resource of which another host would bring none.
func (m *model) hasHeadroom(percent int) bool {
	var offered, used scheduler.Resources
	for _, host := range m.hosts {
		if host.Ready && !host.Cordoned {
			offered, used = offered.Add(host.Offered), used.Add(host.Used)
		}
	}
	enough := func(used, offered, fresh int64) bool {
		return percent == 0 || fresh == 0 || float64(used)*100 <= float64(offered)*float64(100-percent)
	}
	fresh := m.fresh.Offered
	return enough(used.MilliCPU, offered.MilliCPU, fresh.MilliCPU) && enough(used.MemoryBytes, offered.MemoryBytes, fresh.MemoryBytes) &&
		enough(used.DiskBytes, offered.DiskBytes, fresh.DiskBytes) && enough(used.Pods, offered.Pods, fresh.Pods)
}

// shed takes hosts away for as long as their pods fit on the others.
func (m *model) shed(d demand) (spare []string) {
	misses := 0
	for _, name := range d.removable {
		if len(spare) >= d.mayRemove || misses == maxMisses || misses > 0 && d.inOrder {
			break
		}
		if smaller := m.without(name); smaller != nil && smaller.hasHeadroom(d.headroom) {
			*m, spare = *smaller, append(spare, name)
		} else {
			misses++
		}
	}
	return spare
}

// without returns nil if one of the host's pods could not move.
func (m *model) without(name string) *model {
	smaller := &model{hosts: slices.Clone(m.hosts), tenants: maps.Clone(m.tenants), fresh: m.fresh}
	i := smaller.index(name)
	// As in a drain, the host and its other pods still count for affinity and spread.
	smaller.hosts[i].Cordoned = true
	leaves := func(t tenant) bool {
		before := smaller.hosts[i]
		if smaller.hosts[i] = before.Without(t.request); smaller.place(t) {
			return true
		}
		smaller.hosts[i] = before
		return false
	}
	// A pod may be able to go only after the one that it has to be near.
	for left := largestFirst(m.tenants[name]); len(left) > 0; {
		before := len(left)
		if left = slices.DeleteFunc(left, leaves); len(left) == before {
			return nil
		}
	}
	smaller.hosts = slices.Delete(smaller.hosts, i, i+1)
	return smaller
}
