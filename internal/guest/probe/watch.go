package probe

import (
	"cmp"
	"context"
	"time"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// Kind is what a probe is for, as events name it.
type Kind string

// The kinds of probe.
const (
	Startup   Kind = "Startup"
	Liveness  Kind = "Liveness"
	Readiness Kind = "Readiness"
)

// settleTime is how long after a thaw failures don't count: a restored VM starts with cold caches,
// and its programs with timers that have all run out.
const settleTime = 5 * time.Second

// pauseLateness is how long past its timeout a probe must end to suggest that the VM was paused.
const pauseLateness = 250 * time.Millisecond

// Watch repeats one probe of a run.
type Watch struct {
	Target Target
	Kind   Kind
	Probe  *podv1.Probe
	// StartedAt is by the target's clock.
	StartedAt time.Time
	// Suspended, if not nil, reports whether the probe is to be left out for now.
	Suspended func() bool
	// Warn gets an event's reason and message.
	Warn func(reason, message string)
}

// Run probes until ctx ends or settled returns false. It calls settled whenever as many results
// in a row as the probe's threshold asks for have agreed.
func (w Watch) Run(ctx context.Context, settled func(healthy bool) (goOn bool)) {
	period := cmp.Or(w.Probe.Period.AsDuration(), 10*time.Second)
	timeout := cmp.Or(w.Probe.Timeout.AsDuration(), time.Second)
	// The kubelet's timer is running before the container is, so a probe that can end the container
	// never fires at the instant of its start. Readiness it tries at once, and again soon after.
	next, early := w.StartedAt.Add(w.Probe.InitialDelay.AsDuration()), w.Kind == Readiness
	if w.Kind != Readiness && !next.After(w.StartedAt) {
		next = next.Add(period)
	}
	last, streak, excused := Errored, uint32(0), false
	for clock := w.Target.Clock; clock.SleepUntil(ctx, next) == nil; {
		began, calmSince := clock.Now(), time.Now().Add(-settleTime)
		if next = began.Add(period); w.suspended() {
			continue
		}
		result := w.Target.Check(ctx, w.Probe.Action, timeout)
		if ctx.Err() != nil {
			return
		}
		if early && result.Verdict != Passed {
			next = began.Add(min(period, time.Second))
		}
		early = false
		if w.suspended() || result.Verdict != Passed && !clock.RanSince(calmSince) {
			continue
		}
		// A VM that its host pauses is told nothing, and only finds its timers late. A probe that is
		// always late has another cause.
		if excused = !excused && result.Verdict != Passed && clock.Now().Sub(began) > timeout+pauseLateness; excused {
			continue
		}
		w.report(result)
		if result.Verdict == Errored {
			continue
		}
		if result.Verdict != last {
			last, streak = result.Verdict, 0
		}
		threshold := cmp.Or(w.Probe.FailureThreshold, 3)
		if last == Passed {
			threshold = cmp.Or(w.Probe.SuccessThreshold, 1)
		}
		if streak++; streak == threshold && !settled(last == Passed) {
			return
		}
	}
}

func (w Watch) suspended() bool { return w.Suspended != nil && w.Suspended() }

func (w Watch) report(result Result) {
	switch {
	case result.Verdict == Failed:
		w.Warn("Unhealthy", string(w.Kind)+" probe failed: "+result.Detail)
	case result.Verdict == Errored:
		w.Warn("Unhealthy", string(w.Kind)+" probe errored and resulted in unknown state: "+result.Detail)
	case result.Detail != "":
		w.Warn("ProbeWarning", string(w.Kind)+" probe warning: "+result.Detail)
	}
}
