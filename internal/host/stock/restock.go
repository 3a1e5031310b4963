package stock

import (
	"context"
	"errors"
	"slices"
	"time"
)

// Run makes VMs, one at a time, until ctx ends. It then discards them all.
func (s *Stock[V]) Run(ctx context.Context) {
	defer s.close()
	for ctx.Err() == nil {
		s.MakeRoom()
		wait := s.restock(ctx)
		select {
		case <-ctx.Done():
		case <-s.wake:
		case <-time.After(wait):
		}
	}
}

// restock makes a VM if one is due, and returns when to look again.
func (s *Stock[V]) restock(ctx context.Context) time.Duration {
	ctx, cancel := context.WithTimeout(ctx, makeTimeout)
	defer cancel()
	placed := &order{cancel: cancel, done: make(chan struct{})}
	sh, wait := s.place(placed)
	if sh == nil {
		return wait
	}
	defer close(placed.done)
	began := time.Now()
	vm, err := s.Make(ctx, sh.size)
	calledOff := errors.Is(ctx.Err(), context.Canceled)

	s.mu.Lock()
	stillWanted := s.making == placed && slices.Contains(s.shelves, sh)
	s.making = nil
	if err == nil && stillWanted {
		sh.vms = append(sh.vms, vm)
	} else if err != nil && !calledOff {
		sh.failedAt = time.Now()
	}
	s.mu.Unlock()

	switch {
	case err == nil:
		s.metrics.makes.WithLabelValues("ok").Observe(time.Since(began).Seconds())
		if !stillWanted {
			s.discard(reject[V]{vm, causeRoom})
		}
	case !calledOff:
		s.metrics.makes.WithLabelValues("error").Observe(time.Since(began).Seconds())
		s.Logger.Warn("cannot make a warm VM", "vcpus", sh.size.Vcpus, "memoryMiB", sh.size.MemoryBytes>>20, "error", err)
	}
	return 0
}

// place returns the shelf that an order is for, or else how long to wait.
func (s *Stock[V]) place(o *order) (*shelf[V], time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if wait := time.Until(s.restockAt); wait > 0 {
		return nil, wait
	}
	room := s.Unclaimed() - s.held()
	for _, sh := range s.shelves {
		if len(sh.vms) < sh.wanted && sh.bytesEach() <= room && time.Since(sh.failedAt) >= retryAfter {
			o.bytes, s.making = sh.bytesEach(), o
			return sh, 0
		}
	}
	return nil, lookEvery
}
