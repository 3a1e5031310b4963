package autoscale

import (
	"fmt"
	"slices"
	"time"
)

// patience is how long a want of room must last before it is acted on. It gathers a burst into one
// request, and sits out the moments in which a pod is counted twice.
const patience = 3 * time.Second

// situation is all that the next step depends on.
type situation struct {
	Settings
	group    group
	estimate estimate
	// needed is the replicas that the estimate comes to, and peak the most that were needed during the hold.
	needed, peak int
	// lacking is how long more have been needed than there are.
	lacking time.Duration
	// going is the host whose removal is furthest on, short of removed. It is nil if there is none.
	going *departure
	// removed are the hosts that only wait for their machines to go.
	removed []departure
	// overdue are the machines that have not joined in time.
	overdue []machine
	// unready are the hosts that have joined and answer, but have not become ready in that time.
	unready []string
	// strangers are when the pool's other hosts, which belong to no machine, joined.
	strangers []time.Time
	// dead are the target's hosts that were declared dead, and may be removed.
	dead []string
	// steady is true when every host of the target answers or is dead.
	steady bool
}

// A departure is a host that is being removed.
type departure struct {
	leaving
	host string
	// drained is true when the VMHost and the ledger agree that it is empty.
	drained, unreachable, dead bool
	// age is how long it has been at this stage, and needed how long the estimate has wanted to keep it.
	age, needed time.Duration
}

type action int

const (
	nothing action = iota
	// resize sets the replicas, having marked the machine if there is one.
	resize
	// advance records a host's next stage.
	advance
	// callOff unmarks a host and its machine.
	callOff
	// forget deletes the VMHost of a machine that is gone.
	forget
)

// A step is one change. Its reason and message are those of its event.
type step struct {
	action
	host, machine   string
	replicas        int
	next            leaving
	reason, message string
	// stuck is set when a host is not worth another try for a while.
	stuck bool
}

func (s step) because(reason, format string, args ...any) step {
	s.reason, s.message = reason, fmt.Sprintf(format, args...)
	return s
}

func decide(s *situation) step {
	for _, d := range s.removed {
		if s.gone(&d) {
			return forgetting(&d)
		}
	}
	if s.going != nil && s.going.stage == removing {
		// Nothing else may change the replicas meanwhile: they tell whether the lowering has happened.
		return s.remove(s.going)
	}
	// A dead host's drain may be waiting for a new one to take its snapshots.
	if s.going != nil && (!s.going.dead || !s.growing()) {
		return s.drain(s.going)
	}
	// It joined just as it was being given up, before the replicas were lowered.
	late := slices.IndexFunc(s.group.machines, func(m machine) bool { return m.markedByUs && m.host != "" && !m.deleting })
	if late >= 0 && len(s.removed) == 0 && len(s.live()) <= s.group.replicas {
		return step{action: callOff, machine: s.group.machines[late].name}
	}
	if m, ok := s.abandoned(); ok {
		return step{action: resize, machine: m.name, replicas: s.group.replicas - 1}.
			because("MachineAbandoned", "Removing machine %s of %s, which never joined", m.name, s.Target)
	}
	dead := slices.IndexFunc(s.dead, s.settled)
	switch replicas := s.group.replicas; {
	case s.growing():
		return step{action: resize, replicas: s.needed}.because("ScaledOut", "Scaling %s from %d to %d hosts", s.Target, replicas, s.needed)
	case dead >= 0 && s.removal() != Never:
		return step{action: advance, host: s.dead[dead], next: leaving{stage: draining}}.
			because("RemovingDeadHost", "Removing host %s from %s, since it was declared dead", s.dead[dead], s.Target)
	case len(s.estimate.spare) > 0 && s.peak < replicas && s.removal() != Never && s.settled(s.estimate.spare[0]):
		host := s.estimate.spare[0]
		return step{action: advance, host: host, next: leaving{stage: draining}}.
			because("ScalingIn", "Draining host %s, since the pool needs %d of the %d hosts of %s", host, s.needed, replicas, s.Target)
	}
	return step{}
}

func (s *situation) growing() bool {
	return s.needed > s.group.replicas && s.lacking >= patience && !s.shedding()
}

func (s *situation) drain(d *departure) step {
	off := step{action: callOff, host: d.host, machine: s.machineOf(d.host).name}
	switch spare := d.dead || slices.Contains(s.estimate.spare, d.host); {
	case s.removal() == Never:
		return off.because(reasonCalledOff, "Host %s stays, since the settings remove no host", d.host)
	case d.needed >= patience && !d.dead:
		return off.because(reasonCalledOff, "Host %s stays, since the pool can no longer do without it", d.host)
	case spare && d.drained && s.settled(d.host):
		return step{action: advance, host: d.host, next: leaving{removing, s.group.replicas}}
	case d.age >= s.JoinTimeout:
		off.stuck = true
		return off.because(reasonCalledOff, "Host %s stays, since it could not be drained and removed in %s", d.host, s.JoinTimeout)
	}
	return step{}
}

func (s *situation) remove(d *departure) step {
	m := s.machineOf(d.host)
	lowered := s.group.replicas < d.from
	switch {
	case lowered && s.gone(d):
		return forgetting(d)
	// Growth before the target has chosen its victim would only undo the lowering.
	case m.deleting, lowered && d.age >= s.JoinTimeout:
		return step{action: advance, host: d.host, next: leaving{stage: removed}}
	case lowered:
		return step{}
	case s.group.replicas == d.from && d.drained && s.settled(d.host):
		return step{action: resize, host: d.host, machine: m.name, replicas: d.from - 1}.
			because("ScaledIn", "Scaling %s from %d to %d hosts, to remove the drained host %s", s.Target, d.from, d.from-1, d.host)
	}
	// Someone else has changed the target, so it is all decided afresh.
	return step{action: advance, host: d.host, next: leaving{stage: draining}}
}

func forgetting(d *departure) step {
	return step{action: forget, host: d.host}.because("HostRemoved", "The machine of host %s is gone", d.host)
}

// deadRemoval is how long a target whose machines are not listed is given to remove a dead one.
const deadRemoval = time.Minute

func (s *situation) gone(d *departure) bool {
	if s.removal() == ByMachine {
		return d.unreachable && s.machineOf(d.host).name == ""
	}
	// A dead host was silent before, so its silence does not show that the target has acted.
	return d.unreachable && (!d.dead || d.age >= deadRemoval)
}

// machineOf returns the zero machine for a host that has none.
func (s *situation) machineOf(host string) machine {
	if i := slices.IndexFunc(s.group.machines, func(m machine) bool { return m.host == host }); i >= 0 {
		return s.group.machines[i]
	}
	return machine{}
}

// settled reports whether one replica less would remove this host and no other. Cluster API also
// favours machines without a node, and makes spare ones during a rollout.
func (s *situation) settled(host string) bool {
	live := s.live()
	other := func(m machine) bool { return m.host == "" || m.marked && m.host != host }
	i := slices.IndexFunc(live, func(m machine) bool { return m.host == host })
	return s.steady && i >= 0 && len(live) == s.group.replicas && !slices.ContainsFunc(live, other) && (s.removal() != ByOrdinal || i == len(live)-1)
}

func (s *situation) live() []machine {
	return slices.DeleteFunc(slices.Clone(s.group.machines), func(m machine) bool { return m.deleting })
}

// shedding reports whether the target has yet to act on a machine that was given up.
func (s *situation) shedding() bool {
	live := s.live()
	return len(live) > s.group.replicas && slices.ContainsFunc(live, func(m machine) bool { return m.markedByUs && m.host == "" })
}

// abandoned returns an overdue machine that can be removed without any risk to a host.
func (s *situation) abandoned() (machine, bool) {
	live := s.live()
	if len(live) != s.group.replicas || slices.ContainsFunc(live, func(m machine) bool { return m.marked && m.host != "" }) {
		return machine{}, false
	}
	for _, m := range s.overdue {
		// It may have joined after all, under a name that does not give it away, and run pods.
		disguised := slices.ContainsFunc(s.strangers, func(joined time.Time) bool { return !joined.Before(m.created) })
		if !disguised && (s.removal() == ByMachine || s.removal() == ByOrdinal && m.name == live[len(live)-1].name) {
			return m, true
		}
	}
	return machine{}, false
}
