package ledger

import (
	"maps"
	"reflect"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vmpool/vmpool/scheduler"
)

// Candidates returns the hosts as placement sees them. The caller may change the slice and use
// With and Without, but must not write to a host's maps or its Pods.
func (l *Ledger) Candidates() []scheduler.Host {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.candidates)
}

// relabel leaves a host without labels until it has answered, since some would be missing.
func (h *host) relabel() {
	if h.info != nil {
		h.labels = labels.Merge(h.info.GetLabels(), h.spec.Labels)
		// Last, so that no host can pass for another.
		h.labels[corev1.LabelHostname], h.labels[corev1.LabelArchStable] = h.name, h.info.GetArchitecture()
	}
}

// Identify says what a pod is to the others on and around its host. Nil forgets the pod.
func (l *Ledger) Identify(uid types.UID, pod *scheduler.Pod) {
	l.mu.Lock()
	defer l.unlock()
	l.identify(uid, pod)
}

func (l *Ledger) identify(uid types.UID, pod *scheduler.Pod) {
	if reflect.DeepEqual(l.identities[uid], pod) {
		return
	}
	if l.identities[uid] = pod; pod == nil {
		delete(l.identities, uid)
	}
	for _, c := range []*claim{l.claims[uid], l.arrivals[uid]} {
		if c != nil && l.hosts[c.Host] != nil {
			l.candidates[l.hosts[c.Host].slot].SetPods(l.podsOn(c.Host))
		}
	}
}

// podsOn makes a new slice, since copies of the candidates share the old one.
func (l *Ledger) podsOn(name string) []*scheduler.Pod {
	booked := l.bookings[name]
	if booked == nil {
		return nil
	}
	pods := make([]*scheduler.Pod, 0, len(booked.claims))
	for uid := range booked.claims {
		if pod := l.identities[uid]; pod != nil {
			pods = append(pods, pod)
		}
	}
	return pods
}

// Keep keeps room on a host for a waiting pod, against all but pods of higher priority. It replaces
// the pod's earlier keep and the host's, and lasts until Unkeep or until the pod has a claim.
func (l *Ledger) Keep(uid types.UID, hostName string, request scheduler.Request) {
	l.mu.Lock()
	defer l.unlock()
	h := l.hosts[hostName]
	if h == nil || l.claims[uid] != nil || l.keptOn(uid) == h {
		return
	}
	l.unkeep(uid)
	owner := &scheduler.Pod{UID: string(uid)}
	if request.Pod != nil {
		owner.Priority = request.Pod.Priority
	}
	if displaced := l.candidates[h.slot].Kept.For; displaced != nil {
		l.unkeep(types.UID(displaced.UID))
	}
	l.candidates[h.slot].Kept, l.keeps[uid] = scheduler.Keep{For: owner, Resources: request.Resources}, h
	l.hostChanged(hostName)
}

// KeptFor lists the pods for which room is kept.
func (l *Ledger) KeptFor() []types.UID {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Collect(maps.Keys(l.keeps))
}

// KeptOn returns the host that keeps room for a pod, if any.
func (l *Ledger) KeptOn(uid types.UID) string {
	l.mu.Lock()
	defer l.mu.Unlock()
	if h := l.keptOn(uid); h != nil {
		return h.name
	}
	return ""
}

func (l *Ledger) keptOn(uid types.UID) *host {
	// A host that has left took its keep with it.
	if h := l.keeps[uid]; h != nil && l.hosts[h.name] == h {
		return h
	}
	return nil
}

// Unkeep gives the room that is kept for a pod back to all.
func (l *Ledger) Unkeep(uid types.UID) {
	l.mu.Lock()
	defer l.unlock()
	l.unkeep(uid)
}

func (l *Ledger) unkeep(uid types.UID) {
	if h := l.keptOn(uid); h != nil {
		l.candidates[h.slot].Kept = scheduler.Keep{}
		l.hostChanged(h.name)
		l.roomGrew()
	}
	delete(l.keeps, uid)
}
