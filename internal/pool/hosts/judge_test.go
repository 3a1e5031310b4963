package hosts

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/pool/clusternodes"
	"github.com/vmpool/vmpool/internal/pool/moves"
	"github.com/vmpool/vmpool/scheduler"
)

func TestADrainEvictsOnlyAsALastResort(t *testing.T) {
	const evicted = "evicted"
	state := func(state moves.State) func(*lodger) { return func(l *lodger) { l.move.State = state } }
	var (
		pinned     = func(l *lodger) { l.incompatible = "0/1 hosts" }
		bare       = func(l *lodger) { l.controlled = false }
		forced     = func(l *lodger) { l.forced = true }
		impatient  = func(l *lodger) { l.giveUpAfter = time.Hour }
		fresh      = func(l *lodger) { l.waited = time.Second }
		unstarted  = func(l *lodger) { l.move.State, l.started = moves.Unsteady, false }
		silent     = func(l *lodger) { l.answers = false }
		autoscaler = func(l *lodger) { l.mayEvict = false }
		sleepy     = func(l *lodger) { l.sleepy = true }
		settling   = func(l *lodger) { l.settling = true }
	)
	type edits []func(*lodger)
	for name, c := range map[string]struct {
		edits edits
		want  string
	}{
		"no room, for ever":                  {nil, reasonNoRoom},
		"no compatible host":                 {edits{pinned, fresh}, evicted},
		"the same, without a controller":     {edits{pinned, bare}, reasonNeedsForce},
		"the same, forced":                   {edits{pinned, bare, forced}, evicted},
		"its hibernation has failed":         {edits{pinned, sleepy, impatient}, reasonUnmovable},
		"not yet given up":                   {edits{impatient, fresh}, reasonNoRoom},
		"given up":                           {edits{impatient}, evicted},
		"given up, without a controller":     {edits{impatient, bare}, reasonNeedsForce},
		"forced does not wait":               {edits{forced, fresh}, evicted},
		"a move is never cut short":          {edits{state(moves.Moving), forced, impatient}, ""},
		"unless its source has gone":         {edits{state(moves.Moving), forced, silent}, evicted},
		"nor is the wait for a turn":         {edits{state(moves.Queued), forced, impatient}, ""},
		"a failed move is tried again":       {edits{state(moves.Failed)}, reasonUnmovable},
		"a pod that is starting":             {edits{unstarted, fresh}, reasonUnmovable},
		"one that never starts":              {edits{unstarted}, evicted},
		"one that has run is waited for":     {edits{state(moves.Unsteady)}, reasonUnmovable},
		"a silent host may come back":        {edits{state(moves.Queued), silent}, ""},
		"but not for ever":                   {edits{state(moves.Queued), silent, impatient}, evicted},
		"the autoscaler never evicts":        {edits{autoscaler, pinned, forced, impatient}, reasonUnmovable},
		"a new leader first hears its hosts": {edits{settling, impatient}, ""},
	} {
		l := lodger{move: moves.Status{State: moves.NoTarget}, answers: true, controlled: true, started: true, mayEvict: true, waited: 24 * time.Hour}
		for _, edit := range c.edits {
			edit(&l)
		}
		evict, why := judge(l)
		if evict {
			assert.NotEmpty(t, why.message, name)
			why.reason = evicted
		}
		assert.Equal(t, c.want, why.reason, name)
	}
}

func TestAFullOrClosedHostIsStillCompatible(t *testing.T) {
	platform := scheduler.Platform{Architecture: "amd64", Accelerator: "kvm"}
	closed := scheduler.Host{Name: "b", Platform: platform, Cordoned: true, Labels: map[string]string{"zone": "west"}, Used: scheduler.Resources{Pods: 9}}
	others := surroundings{hosts: []scheduler.Host{closed}}
	assert.Empty(t, others.refuse(scheduler.Request{Platform: platform, Resources: scheduler.Resources{MemoryBytes: 1 << 40}}))

	east := scheduler.Request{Platform: platform, Selector: labels.SelectorFromSet(labels.Set{"zone": "east"})}
	assert.Equal(t, "0/1 hosts: 1 does not match the host selector", others.refuse(east))
	platform.Accelerator = "emulation"
	assert.Contains(t, others.refuse(scheduler.Request{Platform: platform}), "another accelerator")
	assert.NotEmpty(t, new(surroundings).refuse(east))
	assert.Empty(t, (&surroundings{grows: true}).refuse(east), "the autoscaler will add one")
	others.add(scheduler.Host{Name: "c", Architecture: "amd64"})
	assert.Empty(t, others.refuse(east), "a host that is still starting may be the one")
}

func TestTheWaitCountsFromTheOperatorsDrainAcrossLeaders(t *testing.T) {
	host, seen := &v1alpha1.VMHost{}, healthy()
	host.Annotations = map[string]string{api.AnnotationScaleIn: "true"}
	assert.Equal(t, causeScaleIn, drainCause(host, seen.standing))
	assert.Equal(t, "asked", drainCause(host, clusternodes.Standing{Drain: "asked"}))
	assert.Nil(t, statusOf(host, seen, time.Unix(1000, 0)).DrainingSince)

	host.Spec.Drain = true
	host.Status = statusOf(host, seen, time.Unix(2000, 0))
	assert.EqualValues(t, 2000, statusOf(host, seen, time.Unix(3000, 0)).DrainingSince.Unix())
	host.Spec.Drain = false
	assert.Nil(t, statusOf(host, seen, time.Unix(3000, 0)).DrainingSince)
}
