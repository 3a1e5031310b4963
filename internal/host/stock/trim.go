package stock

import (
	"slices"
	"time"
)

// Why a VM was discarded, as the label of vmpool_host_warm_vms_discarded_total.
type cause string

const (
	causeRoom     cause = "room"
	causeUnwanted cause = "unwanted"
	causeDied     cause = "died"
)

type reject[V VM] struct {
	vm    V
	cause cause
}

// MakeRoom returns once the stock holds no memory that a pod has claimed. It must come before the
// start of every VM that has a pod.
func (s *Stock[V]) MakeRoom() {
	s.trimming.Lock()
	defer s.trimming.Unlock()
	s.mu.Lock()
	rejects := s.sweep()
	room := max(s.Unclaimed(), 0)
	var calledOff *order
	if s.making != nil && s.held() > room {
		calledOff, s.making = s.making, nil
		calledOff.cancel()
	}
	for _, sh := range slices.Backward(s.shelves) {
		for len(sh.vms) > 0 && s.held() > room {
			rejects, sh.vms = append(rejects, reject[V]{sh.vms[0], causeRoom}), slices.Delete(sh.vms, 0, 1)
		}
	}
	s.mu.Unlock()
	s.discard(rejects...)
	if calledOff != nil {
		<-calledOff.done
	}
}

// sweep takes out the VMs that have died or are no longer wanted. It needs s.mu.
func (s *Stock[V]) sweep() (rejects []reject[V]) {
	for rank, sh := range s.shelves {
		if rank >= maxSizes || time.Since(sh.lastAsked) >= keepFor {
			sh.wanted = 0
		} else if time.Since(sh.reviewedAt) >= keepFor {
			sh.wanted = min(max(sh.wanted-sh.unneeded, 1), s.PerSize)
			sh.unneeded, sh.reviewedAt = min(len(sh.vms), sh.wanted), time.Now()
		}
		var kept []V
		for _, vm := range sh.vms {
			switch {
			case isDead(vm):
				rejects, sh.failedAt = append(rejects, reject[V]{vm, causeDied}), time.Now()
			case len(kept) == sh.wanted:
				rejects = append(rejects, reject[V]{vm, causeUnwanted})
			default:
				kept = append(kept, vm)
			}
		}
		sh.vms = kept
	}
	s.shelves = slices.DeleteFunc(s.shelves, func(sh *shelf[V]) bool { return sh.wanted == 0 })
	return rejects
}

func (s *Stock[V]) close() {
	s.mu.Lock()
	for _, sh := range s.shelves {
		sh.lastAsked = time.Time{}
	}
	rejects := s.sweep()
	s.mu.Unlock()
	s.discard(rejects...)
}

func (s *Stock[V]) discard(rejects ...reject[V]) {
	for _, r := range rejects {
		s.metrics.discards.WithLabelValues(string(r.cause)).Inc()
		if err := r.vm.Discard(); err != nil {
			s.Logger.Error("cannot remove a warm VM", "error", err)
		}
	}
}
