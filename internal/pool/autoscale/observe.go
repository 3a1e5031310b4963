package autoscale

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/scheduler"
)

// outageGrace is how long a host that has stopped answering is counted on, as for a restart of hostd.
const outageGrace = 2 * time.Minute

// A sighting is one host, as Kubernetes and the leader see it.
type sighting struct {
	object *v1alpha1.VMHost
	// Host has all that the host offers, also before its node has reserved that.
	scheduler.Host
	unreachable bool
	// givenUp is set once its pods are being replaced, and dead if that is on the operator's word.
	givenUp, dead bool
	// held is set when someone other than the autoscaler has cordoned or drained it.
	held, draining bool
	// empty is set when it answers, and has neither pod nor VM.
	empty     bool
	snapshots int
	// tenants are its pods, but for those that are half-way through a move, which make it busy.
	tenants []tenant
	busy    bool
}

// A view is a pool at one moment.
type view struct {
	hosts   []sighting
	waiting []tenant
	group   group
	now     time.Time
}

// An observer turns views into situations. It remembers only how long things have been so.
type observer struct {
	Settings
	// copies is how many hosts should hold each snapshot.
	copies int
	clocks clocks
	peaks  peaks
	// fresh outlasts the last host, so that a pool at zero still knows what would fit.
	fresh    *scheduler.Host
	wasReady map[string]bool
	// spared are hosts whose removal was called off, and until when they are left alone.
	spared map[string]time.Time
}

func (o *observer) observe(v view) *situation {
	defer o.clocks.endRound()
	s := &situation{Settings: o.Settings, group: v.group, steady: true}
	d := o.demandOf(v, s)
	s.estimate = estimateOf(d)
	replicas := v.group.replicas
	s.needed = max(replicas+s.estimate.add-len(s.estimate.spare), o.Min)
	if o.peaks == nil {
		// What the last leader saw is unknown, so the hold starts afresh.
		o.peaks.note(replicas, v.now, o.Hold)
	}
	s.peak = o.peaks.note(s.needed, v.now, o.Hold)
	if s.needed > replicas {
		s.lacking = o.clocks.lasted("lacking", v.now)
	}
	if s.going != nil && !slices.Contains(s.estimate.spare, s.going.host) {
		s.going.needed = o.clocks.lasted("needed "+s.going.host, v.now)
	}
	for _, m := range s.live() {
		if m.host == "" && o.clocks.lasted("missing "+m.name, v.now) >= o.JoinTimeout {
			s.overdue = append(s.overdue, m)
		}
	}
	return s
}

// took notes a step that has been taken.
func (o *observer) took(taken step, now time.Time) {
	if taken.stuck {
		o.spared[taken.host] = now.Add(o.JoinTimeout + o.Hold)
	}
}

// demandOf also fills in what the situation says of single hosts.
func (o *observer) demandOf(v view, s *situation) demand {
	replicas := v.group.replicas
	d := demand{
		tenants: map[string][]tenant{}, homeless: slices.Clone(v.waiting), headroom: o.Headroom, inOrder: o.removal() == ByOrdinal,
		mayAdd: max(0, cmp.Or(o.Max, replicas+maxAdded)-replicas), mayRemove: replicas - o.Min, coming: replicas,
	}
	machines := map[string]machine{}
	for _, m := range v.group.machines {
		machines[m.host] = m
	}
	var members []sighting
	wasReady := map[string]bool{}
	for _, h := range v.hosts {
		m, member := machines[h.Name]
		going := leavingOf(h.object)
		s.noteDeparture(h, going, o.clocks.lasted(fmt.Sprintf("stage %s %s", h.Name, going), v.now))
		if !member && going.stage == staying {
			s.strangers = append(s.strangers, h.object.CreationTimestamp.Time)
		}
		wasReady[h.Name] = h.Ready || o.wasReady[h.Name]
		doomed := m.deleting || going.past(replicas)
		h.Cordoned = h.held || doomed
		if h.draining && h.held || m.deleting {
			d.homeless = append(d.homeless, h.tenants...)
		}
		if member && !doomed {
			s.steady = s.steady && (h.Ready || h.dead)
			if _, spared := o.spared[h.Name]; h.dead && !h.held && !spared {
				s.dead = append(s.dead, h.Name)
			}
			if h.Offered == (scheduler.Resources{}) && o.expected(h, v.now) {
				continue // It is still coming.
			}
			if h.empty && !wasReady[h.Name] && !h.givenUp && !h.dead && !h.held && !o.expected(h, v.now) {
				// Another machine of its kind would do no better, so this one goes on counting as coming.
				s.unready = append(s.unready, h.Name)
				continue
			}
			d.coming--
			members = append(members, h)
		}
		h.Ready = h.Ready || o.expected(h, v.now)
		d.hosts = append(d.hosts, h.Host)
	}
	d.coming, o.wasReady = max(0, d.coming), wasReady
	o.learnFresh(members)
	d.fresh = o.fresh
	o.listRemovable(&d, v, members)
	return d
}

func (s *situation) noteDeparture(h sighting, going leaving, age time.Duration) {
	d := departure{
		leaving: going, host: h.Name, unreachable: h.unreachable, dead: h.dead, age: age,
		drained: h.draining && h.empty && meta.IsStatusConditionTrue(h.object.Status.Conditions, v1alpha1.HostDrained),
	}
	switch {
	case going.stage == removed:
		s.removed = append(s.removed, d)
	case going.stage != staying && (s.going == nil || going.stage > s.going.stage):
		s.going = &d
	}
}

// expected reports whether a host that is not ready is counted on all the same.
func (o *observer) expected(h sighting, now time.Time) bool {
	if h.Ready || h.givenUp {
		return false
	}
	starting := !o.wasReady[h.Name] && now.Sub(h.object.CreationTimestamp.Time) < o.JoinTimeout
	return o.clocks.lasted("not ready "+h.Name, now) < outageGrace || starting
}

// learnFresh takes the newest host for a model of the next, since the target's template may have changed.
func (o *observer) learnFresh(members []sighting) {
	members = slices.DeleteFunc(slices.Clone(members), func(h sighting) bool { return h.Offered == scheduler.Resources{} })
	if len(members) == 0 {
		return
	}
	newest := slices.MaxFunc(members, func(a, b sighting) int {
		return cmp.Or(a.object.CreationTimestamp.Compare(b.object.CreationTimestamp.Time), cmp.Compare(a.Name, b.Name))
	})
	o.fresh = &scheduler.Host{Architecture: newest.Architecture, Labels: maps.Clone(newest.Labels), Platform: newest.Platform, Offered: newest.Offered, Ready: true}
	// A new machine has neither this one's name nor the labels that an operator gave its VMHost.
	maps.DeleteFunc(o.fresh.Labels, func(key, _ string) bool {
		_, given := newest.object.Labels[key]
		return key == corev1.LabelHostname || given && key != api.LabelPool
	})
}

// listRemovable puts first the host that is draining already, and then the emptiest.
func (o *observer) listRemovable(d *demand, v view, members []sighting) {
	holders, snapshots := 0, 0
	for _, h := range v.hosts {
		if snapshots += h.snapshots; h.Ready && (!h.held || !h.draining) && !leavingOf(h.object).past(v.group.replicas) {
			holders++
		}
	}
	if snapshots > 0 {
		d.mayRemove = min(d.mayRemove, holders-o.copies)
	}
	maps.DeleteFunc(o.spared, func(_ string, until time.Time) bool { return !v.now.Before(until) })

	ordinals := map[string]int{}
	for i, m := range v.group.machines {
		ordinals[m.host] = i
	}
	slices.SortFunc(members, func(a, b sighting) int {
		if d.inOrder {
			return cmp.Compare(ordinals[b.Name], ordinals[a.Name])
		}
		return cmp.Or(
			cmp.Compare(leavingOf(b.object).stage, leavingOf(a.object).stage),
			cmp.Compare(a.Used.MemoryBytes, b.Used.MemoryBytes), cmp.Compare(a.Used.Pods, b.Used.Pods), cmp.Compare(a.snapshots, b.snapshots),
			cmp.Compare(b.Name, a.Name),
		)
	})
	for _, h := range members {
		_, spared := o.spared[h.Name]
		if h.Ready && !h.held && (leavingOf(h.object).stage != staying || !h.busy && !spared) {
			d.removable, d.tenants[h.Name] = append(d.removable, h.Name), h.tenants
		} else if d.inOrder {
			break
		}
	}
}
