// Package inject carries a schedule of faults out on a dev cluster, and records them.
package inject

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/vmpool/vmpool/internal/ctxtime"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/test/chaos/history"
	"github.com/vmpool/vmpool/test/chaos/schedule"
)

const (
	pollEvery = 200 * time.Millisecond
	// patience bounds a wait for the pool. The checkers say whether it was too long.
	patience = 3 * time.Minute
	// mostSilent leaves every host half of its witnesses, and the leader most of its hosts.
	mostSilent = 2
)

// An Injector lets faults overlap, within the bounds in which the pool promises to go on: one at a
// time on each host, one on the controllers and the API server, and two hosts silent. A fault waits its turn.
type Injector struct {
	Cluster *devcluster.Cluster
	Log     *history.Log
	// Report is called with each fault once it is healed.
	Report func(history.Fault)

	mu sync.Mutex
	// struck has the fault on each host, and under controlPlane that on the controllers or the API server.
	struck map[string]history.Kind
}

const controlPlane = ""

// A strike is one fault on its way. Each kind's function injects it, and says how to heal it.
type strike struct {
	*Injector
	step  schedule.Fault
	host  string
	fault history.Fault
	// cures are carried out in order.
	cures []func(context.Context) error
}

// errNoVictim makes a fault wait, and try again.
var errNoVictim = errors.New("nothing to strike")

// Run injects the faults at their times, counted from now, and returns when all are healed. One that
// has not had its turn by lastStart is left out.
func (i *Injector) Run(ctx context.Context, faults []schedule.Fault, lastStart time.Duration) error {
	i.struck = map[string]history.Kind{}
	ctx, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	start := i.Log.Now()
	var running sync.WaitGroup
	for _, step := range faults {
		ctxtime.Sleep(ctx, start+step.At-i.Log.Now())
		running.Go(func() {
			for ; ctx.Err() == nil && i.Log.Now() < start+lastStart; ctxtime.Sleep(ctx, pollEvery) {
				if err := i.try(ctx, step); !errors.Is(err, errNoVictim) {
					if err != nil {
						abort(fmt.Errorf("%s: %w", step.Kind, err))
					}
					return
				}
				step.Choice = step.Choice.Next()
			}
		})
	}
	running.Wait()
	return context.Cause(ctx)
}

func (i *Injector) try(ctx context.Context, step schedule.Fault) error {
	host, ok := i.claim(step)
	if !ok {
		return errNoVictim
	}
	defer i.release(host)
	s := &strike{Injector: i, step: step, host: host, fault: i.Log.NewFault(step.Kind)}
	begin := controlFaults[step.Kind]
	if host != controlPlane {
		begin, s.fault.Machines = hostFaults[step.Kind], []string{host}
	}
	if err := begin(s, ctx); err != nil {
		return err
	}
	s.fault.Began = i.Log.Now()
	i.Log.Add(history.Entry{Fault: new(s.fault)})

	ctxtime.Sleep(ctx, step.For)
	if step.UntilGivenUp {
		_ = poll(ctx, s.givenUp) // If it is not, a checker says so.
	}
	s.fault.Healing = i.Log.Now()
	for _, cure := range s.cures {
		if err := cure(ctx); err != nil {
			return fmt.Errorf("heal %s: %w", s.fault, err)
		}
	}
	s.fault.To = i.Log.Now()
	i.Log.Add(history.Entry{Fault: &s.fault})
	i.Report(s.fault)
	return nil
}

// claim returns a host that may be struck now, or controlPlane.
func (i *Injector) claim(step schedule.Fault) (target string, ok bool) {
	i.mu.Lock()
	defer i.mu.Unlock()
	kinds := slices.Collect(maps.Values(i.struck))
	silent := len(slices.DeleteFunc(kinds, func(kind history.Kind) bool { return !kind.Has(history.Silences) }))
	candidates := []string{controlPlane}
	if controlFaults[step.Kind] == nil {
		candidates = inviting(i.Log.History(), step)
	}
	candidates = slices.DeleteFunc(candidates, func(name string) bool { return i.struck[name] != "" })
	target, ok = schedule.Pick(step.Choice, candidates)
	if !ok || step.Kind.Has(history.Silences) && silent >= mostSilent {
		return "", false
	}
	i.struck[target] = step.Kind
	return target, true
}

func (i *Injector) release(target string) {
	i.mu.Lock()
	defer i.mu.Unlock()
	delete(i.struck, target)
}

// inviting lists each host once for every reason to strike it: its pods, and far more those that are
// in the middle of something.
func inviting(h history.History, step schedule.Fault) (hosts []string) {
	const busyWeight = 8
	for _, host := range h.HostsNow() {
		if host.Lease != "Held" {
			continue
		}
		weight := 1
		if step.UntilGivenUp {
			weight = 0 // There must be something to give up.
		}
		for _, pod := range h.PodsNow() {
			switch {
			case pod.Ended(), pod.Host != host.Name && pod.MovingTo != host.Name:
			case pod.Ready && pod.MovingTo == "" && pod.Sleep == "" && !pod.Deleting:
				weight++
			case !step.UntilGivenUp:
				weight += busyWeight
			}
		}
		hosts = append(hosts, slices.Repeat([]string{host.Name}, weight)...)
	}
	return hosts
}

func (s *strike) givenUp(context.Context) error {
	h := s.Log.History()
	if slices.ContainsFunc(h.HostsNow(), func(host history.Host) bool { return host.Name == s.host && host.Lease != "Expired" }) {
		return errors.New("its lease has not expired")
	}
	if slices.ContainsFunc(h.PodsNow(), func(pod history.Pod) bool { return pod.Host == s.host && !pod.Ended() }) {
		return errors.New("it has a pod")
	}
	return nil
}

// poll calls try until it succeeds, as through an outage of the API server.
func poll(ctx context.Context, try func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for {
		err := try(ctx)
		if err == nil || ctx.Err() != nil {
			return err
		}
		ctxtime.Sleep(ctx, pollEvery)
	}
}

// healedBy takes the result of one of the cluster's faults, and has that healed with this one.
func (s *strike) healedBy(fault devcluster.Fault, err error) error {
	s.cures = append(s.cures, func(ctx context.Context) error { return s.Cluster.Heal(ctx, fault) })
	return err
}

// process returns a run of a program on a machine.
func (s *strike) process(ctx context.Context, program devcluster.Program, machine string) (devcluster.Process, error) {
	processes, err := s.Cluster.Processes(ctx, program, machine)
	picked, ok := schedule.Pick(s.step.Choice.Next(), processes)
	if err == nil && !ok {
		err = errNoVictim
	}
	return picked, err
}

// untilReplaced makes the fault last until a process has a successor.
func (s *strike) untilReplaced(old devcluster.Process) {
	s.cures = append(s.cures, func(ctx context.Context) error {
		return poll(ctx, func(ctx context.Context) error {
			next, err := s.process(ctx, old.Program, old.Machine)
			if err == nil && next.PID == old.PID {
				return fmt.Errorf("the %s on %s has not been replaced", old.Program, old.Machine)
			}
			return err
		})
	})
}
