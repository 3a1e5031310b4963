package autoscale

import (
	"cmp"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/scheduler"
)

const gib = 1 << 30

var hostSize = scheduler.Resources{MilliCPU: 64_000, MemoryBytes: 8 * gib, DiskBytes: 1000 * gib, Pods: 100}

func podOf(name string, memoryGiB int64) tenant {
	return tenant{
		pod: &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name, UID: types.UID(name)}},
		request: scheduler.Request{
			Resources: scheduler.Resources{MilliCPU: 100, MemoryBytes: memoryGiB * gib, Pods: 1},
			Pod:       &scheduler.Pod{UID: name, Namespace: "team", Labels: map[string]string{"app": "web"}},
		},
	}
}

// A world is a pool and a target that act once a second, with the autoscaler's decisions between them.
type world struct {
	t require.TestingT
	Settings
	observer *observer
	now      time.Time

	replicas, made int
	machines       []machine
	hosts          []*sighting
	waiting        []tenant
	// broken machines never join, a stuck drain moves nothing, and a deaf target removes nothing.
	broken, stuck, deaf bool
	// forgetful gives the pool a new leader after each step, and flaky loses every other change of the replicas.
	forgetful, flaky, lost bool
	reasons                []string
	last                   *situation
}

func newWorld(t require.TestingT, removal Removal, hosts int) *world {
	w := &world{t: t, now: time.Unix(1e9, 0), replicas: hosts, Settings: Settings{
		Target: Target{Name: "vm"}, Removal: removal, Min: 1, Max: 5, Hold: time.Minute, JoinTimeout: 5 * time.Minute,
	}}
	for range hosts {
		w.addMachine()
	}
	w.join()
	return w
}

func (w *world) addMachine() {
	name := fmt.Sprint("vm-", w.made)
	if w.made++; w.Removal == ByOrdinal {
		name = fmt.Sprint("vm-", len(w.machines))
	}
	w.machines = append(w.machines, machine{name: name, created: w.now})
}

func (w *world) join() {
	for i, m := range w.machines {
		if m.host == "" && !w.broken && w.host(m.name) == nil {
			w.machines[i].host = m.name
			w.addHost(m.name)
		}
	}
}

func (w *world) addHost(name string) *sighting {
	w.hosts = append(w.hosts, &sighting{
		object: &v1alpha1.VMHost{ObjectMeta: metav1.ObjectMeta{Name: name, CreationTimestamp: metav1.NewTime(w.now)}},
		Host:   scheduler.Host{Name: name, Offered: hostSize, Ready: true},
	})
	return w.hosts[len(w.hosts)-1]
}

func (w *world) host(name string) *sighting {
	if i := slices.IndexFunc(w.hosts, func(h *sighting) bool { return h.Name == name }); i >= 0 {
		return w.hosts[i]
	}
	return nil
}

func (w *world) hostNames() (names []string) {
	for _, h := range w.hosts {
		names = append(names, h.Name)
	}
	return names
}

func (w *world) put(host string, t tenant) {
	h := w.host(host)
	h.Host, h.tenants = h.With(t.request), append(h.tenants, t)
}

func (w *world) take(h *sighting, t tenant) {
	h.Host = h.Without(t.request)
	h.tenants = slices.DeleteFunc(slices.Clone(h.tenants), func(other tenant) bool { return other.pod == t.pod })
}

func (w *world) place(t tenant) bool {
	var hosts []scheduler.Host
	for _, h := range w.hosts {
		hosts = append(hosts, h.Host)
	}
	name, err := scheduler.Place(hosts, t.request, scheduler.Pack)
	if err == nil {
		w.put(name, t)
	}
	return err == nil
}

// run lets time pass, and returns the reasons of the steps that were taken.
func (w *world) run(duration time.Duration) []string {
	w.reasons = nil
	for end := w.now.Add(duration); w.now.Before(end); w.now = w.now.Add(time.Second) {
		w.scale()
		w.drain()
		w.waiting = slices.DeleteFunc(largestFirst(w.waiting), w.place)
		if w.now.Unix()%20 == 0 {
			w.join()
			w.provide()
		}
	}
	return w.reasons
}

func (w *world) drain() {
	for _, h := range w.hosts {
		h.draining = leavingOf(h.object).stage != staying || h.held && h.draining
		h.Cordoned = h.draining || h.held
		if h.draining && len(h.tenants) > 0 && !w.stuck {
			if t := largestFirst(h.tenants)[0]; w.place(t) {
				w.take(h, t)
			}
		}
		h.empty, h.object.Status.Conditions = len(h.tenants) == 0 && (!h.unreachable || h.dead), nil
		if h.draining && len(h.tenants) == 0 {
			h.object.Status.Conditions = []metav1.Condition{{Type: v1alpha1.HostDrained, Status: metav1.ConditionTrue}}
		}
	}
}

// provide is the target's controller. Given no sign, it removes the oldest machine.
func (w *world) provide() {
	for len(w.machines) < w.replicas {
		w.addMachine()
	}
	for len(w.machines) > w.replicas && !w.deaf {
		victim := max(0, slices.IndexFunc(w.machines, func(m machine) bool {
			return m.marked || w.Removal == ByAnnotation && m.host != "" && leavingOf(w.host(m.host).object).stage >= removing
		}))
		if w.Removal == ByOrdinal {
			victim = len(w.machines) - 1
		}
		if h := w.host(w.machines[victim].host); h != nil {
			require.Empty(w.t, h.tenants, "host %s was removed with pods on it", h.Name)
			h.Ready, h.unreachable = false, true
		}
		w.machines = slices.Delete(w.machines, victim, victim+1)
	}
}

func (w *world) view() view {
	v := view{now: w.now, waiting: w.waiting, group: group{replicas: w.replicas, machines: slices.Clone(w.machines)}}
	var objects []*v1alpha1.VMHost
	for _, h := range w.hosts {
		v.hosts, objects = append(v.hosts, *h), append(objects, h.object)
	}
	switch w.Removal {
	case ByOrdinal:
		v.group.machines = ordinalMachines("vm", 0, w.replicas, time.Time{}, objects)
	case ByAnnotation, Never:
		v.group.machines = selectedMachines(nil, w.replicas, objects)
	}
	return v
}

func (w *world) scale() {
	w.observer = cmp.Or(w.observer, &observer{Settings: w.Settings, copies: 2, spared: map[string]time.Time{}})
	w.last = w.observer.observe(w.view())
	next := decide(w.last)
	if next.action == nothing {
		return
	}
	if i := slices.IndexFunc(w.machines, func(m machine) bool { return m.name == next.machine }); i >= 0 && w.Removal == ByMachine {
		w.machines[i].marked, w.machines[i].markedByUs = next.action == resize, next.action == resize
	}
	switch host := w.host(next.host); {
	case next.action == resize:
		if w.lost = w.flaky && !w.lost; w.lost {
			return
		}
		w.replicas = next.replicas
	case next.action == forget:
		w.hosts = slices.DeleteFunc(w.hosts, func(h *sighting) bool { return h == host })
	case host != nil:
		host.object.Annotations = map[string]string{api.AnnotationScaleIn: next.next.String()}
	}
	if next.reason != "" {
		w.reasons = append(w.reasons, next.reason)
	}
	if w.observer.took(next, w.now); w.forgetful {
		w.observer = nil
	}
}

func eachRemoval(t *testing.T, test func(t *testing.T, removal Removal)) {
	for _, removal := range []Removal{ByMachine, ByOrdinal, ByAnnotation} {
		t.Run(string(removal), func(t *testing.T) { test(t, removal) })
	}
}
