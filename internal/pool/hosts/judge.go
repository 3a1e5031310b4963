package hosts

import (
	"fmt"
	"time"

	"github.com/vmpool/vmpool/internal/pool/moves"
	"github.com/vmpool/vmpool/scheduler"
)

const (
	// startPatience is how long a drain waits for a pod that has nothing to lose to become movable.
	startPatience = time.Minute
	// restartPatience keeps a restart of hostd from costing its pods an eviction.
	restartPatience = 30 * time.Second
)

// hindrance is why a pod is still on a draining host. The message follows the pod's name.
type hindrance struct{ reason, message string }

// hindrances are the reasons, from the one that most needs an operator.
var hindrances = []string{reasonNeedsForce, reasonBlocked, reasonNoRoom, reasonUnmovable}

// lodger is all that the fate of one pod on a draining host depends on.
type lodger struct {
	move moves.Status
	// answers is true while the pod's host does.
	answers bool
	// incompatible says why no other host could ever take the pod. It is empty if one might.
	incompatible string
	// settling is true while some host has yet to answer a new leader, or the pod's has only just fallen silent.
	settling bool
	// controlled is true if something will replace the pod, and started if any container has run.
	controlled, started bool
	// sleepy is true for a pod that is asked to hibernate, or is waking: its state is meant to last.
	sleepy bool

	mayEvict, forced    bool
	waited, giveUpAfter time.Duration
}

// stuck is false for a pod that is moving or only waits its turn, on a host that answers.
func (l lodger) stuck() bool {
	state := l.move.State
	return !l.answers || state == moves.NoTarget || state == moves.Unsteady || state == moves.Failed
}

// judge says whether to evict a pod, and why that is so or why it is still there.
func judge(l lodger) (evict bool, why hindrance) {
	if !l.stuck() || l.settling {
		return false, hindrance{}
	}
	due := l.forced || l.giveUpAfter > 0 && l.waited >= l.giveUpAfter
	switch {
	case !l.answers:
		why = hindrance{reasonUnconfirmed, "cannot be moved, since the host does not answer"}
	case l.incompatible != "":
		why, due = hindrance{reasonUnmovable, "can run on no other host (" + l.incompatible + ")"}, true
	case l.move.State == moves.NoTarget:
		why = hindrance{reasonNoRoom, "has no host to move to (" + l.move.Why + ")"}
	case l.move.State == moves.Failed:
		why = hindrance{reasonUnmovable, "could not be moved (" + l.move.Why + ")"}
	default:
		why = hindrance{reasonUnmovable, "cannot be moved yet (" + l.move.Why + ")"}
		due = due || !l.started && l.waited >= startPatience
	}

	switch {
	case l.sleepy && !l.forced && l.answers:
		return false, hindrance{why.reason, why.message + ", and is not evicted while it is waking or asked to hibernate"}
	case l.sleepy && !l.forced:
		return false, hindrance{}
	case due && l.mayEvict && (l.controlled || l.forced):
		return true, why
	case due && l.mayEvict:
		return false, hindrance{reasonNeedsForce, fmt.Sprintf("%s, and has no controller to replace it. Delete or hibernate it, or set spec.forceDrain", why.message)}
	case !l.answers:
		// The condition says that of the host as a whole.
		return false, hindrance{}
	}
	return false, why
}

// surroundings are the hosts other than one that is being drained.
type surroundings struct {
	// hosts have said in this term what they are. unknown is set if there are others too.
	hosts             []scheduler.Host
	unknown, settling bool
	// grows is set if a host is added for pods that have none.
	grows bool
}

// add notes a host. One that has yet to answer, or to boot its trial guest, has named no platform.
func (s *surroundings) add(host scheduler.Host) {
	if host.Platform.Architecture == "" {
		s.unknown = true
		return
	}
	s.hosts = append(s.hosts, host)
}

// refuse says why no host could take a pod even if all were open and had room. It is empty if one could.
func (s *surroundings) refuse(request scheduler.Request) string {
	if s.unknown || s.grows && len(s.hosts) == 0 {
		return ""
	}
	if len(s.hosts) == 0 {
		return "the pool has no other host"
	}
	// Neighbours come and go, so only what a host is counts.
	bare := make([]scheduler.Host, len(s.hosts))
	for i, host := range s.hosts {
		bare[i] = scheduler.Host{
			Name: host.Name, Architecture: host.Architecture, Labels: host.Labels, Platform: host.Platform, Offered: host.Offered, Ready: true,
		}
	}
	_, err := scheduler.Place(bare, scheduler.Request{Architecture: request.Architecture, Selector: request.Selector, Platform: request.Platform}, scheduler.Spread)
	if err != nil {
		return err.Error()
	}
	return ""
}
