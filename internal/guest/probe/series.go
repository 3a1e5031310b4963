package probe

import (
	"context"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// Series is the probes of one run, any of which may be nil.
type Series struct {
	Startup, Readiness, Liveness *podv1.Probe

	Watch func(Kind, *podv1.Probe) Watch
	// Started is called once the startup probe has passed.
	Started func()
	Ready   func(bool)
	// Fault is called with the name of a probe that ends the run.
	Fault func(name string, spec *podv1.Probe)
}

// Run takes a run through its startup probe, and then keeps probing it until ctx ends.
func (s Series) Run(ctx context.Context) {
	if s.Startup != nil {
		started := false
		s.Watch(Startup, s.Startup).Run(ctx, func(healthy bool) bool {
			if started = healthy; !healthy {
				s.Fault("startup", s.Startup)
			}
			return false
		})
		if !started {
			return
		}
		s.Started()
	}
	if s.Readiness != nil {
		go s.Watch(Readiness, s.Readiness).Run(ctx, func(healthy bool) bool {
			s.Ready(healthy)
			return true
		})
	}
	if s.Liveness != nil {
		s.Watch(Liveness, s.Liveness).Run(ctx, func(healthy bool) bool {
			if !healthy {
				s.Fault("liveness", s.Liveness)
			}
			return healthy
		})
	}
}
