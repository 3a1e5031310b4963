package lifecycle

import (
	"slices"
	"time"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// Resume gives every back-off and grace period the time that it had left when the pod was frozen.
// The pod's deadline is not among them: Kubernetes counts it by the wall clock.
func (s *State) Resume(frozenAt, now time.Time) {
	shift := func(moments ...*time.Time) {
		for _, moment := range moments {
			if !moment.IsZero() {
				*moment = now.Add(moment.Sub(frozenAt))
			}
		}
	}
	if s.Ending != nil {
		shift(&s.Ending.Deadline)
	}
	for _, container := range s.containers {
		shift(&container.RetryAt)
		if run := container.Run; run != nil {
			shift(&run.begunAt, &run.endedAt)
			if run.Stop != nil {
				shift(&run.Stop.Deadline, &run.Stop.SignalledAt)
			}
		}
	}
}

// Fork makes the state of a pod that of a copy, which has none of its ephemeral containers and
// does not share its end.
func (s *State) Fork(original *podv1.Pod) {
	for name, container := range s.containers {
		if slices.ContainsFunc(original.Containers, func(spec *podv1.Container) bool {
			return spec.Name == name && spec.Kind == ephemeralKind
		}) {
			delete(s.containers, name)
			continue
		}
		// Its message may name the original.
		container.Refusal, container.RetryAt = nil, time.Time{}
		switch run := container.Run; {
		case s.Ending == nil || run == nil || run.Stop == nil || run.Fault != nil:
		case container.alive() && !run.Stop.Killed:
			run.Stop = nil
		default:
			run.Stop.Restart = true
		}
	}
	s.Ending = nil
}
