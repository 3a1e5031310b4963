package ledger

import (
	"errors"
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/scheduler"
)

// A moving pod has a second claim, its arrival, on the target. That holds room and no address: the
// address goes to the target when the target reports the pod running, or the pod is placed there.

// ReserveMove picks a target for a pod that has a host, and holds room there until RecordMove or
// ReleaseMove. only, if set, is the one host that will do. It fails with *scheduler.Unschedulable,
// which leaves out the hosts that were not considered.
func (l *Ledger) ReserveMove(uid types.UID, request scheduler.Request, only string) (string, error) {
	l.mu.Lock()
	defer l.unlock()
	l.dropArrival(uid)
	var barred []string
	for name := range l.hosts {
		if own := l.claims[uid]; own != nil && name == own.Host || only != "" && name != only {
			barred = append(barred, name)
		}
	}
	request.Exclude = slices.Concat(request.Exclude, barred)
	name, err := scheduler.Place(l.candidates, request, l.config.Policy)
	if misfit, ok := errors.AsType[*scheduler.Unschedulable](err); ok {
		maps.DeleteFunc(misfit.Reasons, func(name string, _ scheduler.Reason) bool { return slices.Contains(barred, name) })
	}
	if err != nil {
		return "", err
	}
	l.addArrival(uid, &claim{Placement: placement.Placement{Host: name}, charge: request.Resources})
	return name, nil
}

// RecordMove notes the target that a pod's status holds.
func (l *Ledger) RecordMove(uid types.UID, move placement.Move, charge scheduler.Resources) {
	l.mu.Lock()
	defer l.unlock()
	if existing := l.arrivals[uid]; existing != nil && existing.Host == move.To {
		if existing.Generation = move.Generation; l.settle(uid, existing) {
			l.refreshByName(move.To)
		}
		return
	}
	l.dropArrival(uid)
	if own := l.claims[uid]; own == nil || own.Host != move.To {
		l.addArrival(uid, &claim{Placement: placement.Placement{Host: move.To, Generation: move.Generation}, charge: charge})
	}
}

// ReleaseMove drops a pod's claim on its target. It must come before the pod is recorded there.
func (l *Ledger) ReleaseMove(uid types.UID) {
	l.mu.Lock()
	defer l.unlock()
	l.dropArrival(uid)
}

func (l *Ledger) addArrival(uid types.UID, added *claim) {
	if l.bookings[added.Host] == nil {
		l.bookings[added.Host] = &booking{claims: map[types.UID]*claim{}}
	}
	l.arrivals[uid], l.bookings[added.Host].claims[uid] = added, added
	l.settle(uid, added)
	l.refreshByName(added.Host)
}

func (l *Ledger) dropArrival(uid types.UID) {
	dropped := l.arrivals[uid]
	if dropped == nil {
		return
	}
	delete(l.arrivals, uid)
	l.unbook(uid, dropped)
	l.refreshByName(dropped.Host)
}

// Excludes reports whether a host is known not to match a selector.
func (l *Ledger) Excludes(name string, selector labels.Selector) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	h := l.hosts[name]
	return h != nil && h.info != nil && !selector.Matches(labels.Set(h.labels))
}
