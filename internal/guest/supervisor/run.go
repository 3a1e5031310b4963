package supervisor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/guest/container"
	"github.com/vmpool/vmpool/internal/guest/lifecycle"
	"github.com/vmpool/vmpool/internal/guest/probe"
	"github.com/vmpool/vmpool/internal/guest/security"
)

const (
	// keptRuns is for how many of a container's newest runs hostd asks for the log.
	keptRuns = 2

	startErrorCode = 128
	maxProbeOutput = 10 << 10
)

// run is a run that has or had a process.
type run struct {
	number    uint32
	spec      *podv1.Container
	container *container.Container
	target    probe.Target
	// startedAt is by the pod's clock.
	startedAt time.Time
	// alive ends with the run.
	alive context.Context
	// stopping suspends the probes that can end the run.
	stopping atomic.Bool
	// disowned marks an ephemeral container of a fork's original. It belongs to the loop.
	disowned bool
}

// newest returns nil for a container that has had no process in this VM.
func (s *Supervisor) newest(name string) *run {
	s.mu.Lock()
	defer s.mu.Unlock()
	if runs := s.runs[name]; len(runs) > 0 {
		return runs[len(runs)-1]
	}
	return nil
}

// pod is the newest description, for goroutines other than the loop.
func (s *Supervisor) pod() *podv1.Pod {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.desired.GetPod()
}

func (s *Supervisor) address() string { return s.pod().GetNetwork().GetAddress() }

func (s *Supervisor) start(step lifecycle.Start) {
	spec, history := step.Container, s.state.Container(step.Container.Name)
	started, err := s.startContainer(step)
	now := time.Now()
	if _, counts := errors.AsType[container.StartError](err); err != nil && !counts {
		history.Refusal = &podv1.Waiting{Reason: lifecycle.ReasonCreateError, Message: err.Error()}
		if _, ok := errors.AsType[container.ConfigError](err); ok {
			history.Refusal.Reason = lifecycle.ReasonConfigError
		}
		if subPath, ok := errors.AsType[container.SubPathError](err); ok {
			s.warn(spec, "Failed", fmt.Sprintf("Error: %v: %v", subPath, subPath.Cause))
		}
		history.RetryAt = now.Add(lifecycle.RetryInterval)
		return
	}

	record := &lifecycle.Run{Reference: spec.Image.GetReference(), Image: step.Image.Name, ImageID: step.Image.Id, StartedAt: now}
	history.Begin(record)
	s.emit(&podv1.Event{Container: spec.Name, Reason: "Created", Message: "Created container: " + spec.Name})
	if err != nil {
		history.Finish(startErrorCode, lifecycle.ReasonStartError, err.Error(), now)
		s.warn(spec, "Failed", "Error: "+err.Error())
		return
	}
	s.emit(&podv1.Event{Container: spec.Name, Reason: "Started", Message: "Started container " + spec.Name})
	if _, unknown := security.CapabilitiesOf(spec.Security); unknown != nil {
		s.warn(spec, "UnknownCapability", "These are not capabilities, and were not added: "+strings.Join(unknown, ", "))
	}
	record.StartedAt, record.User = started.StartedAt, started.User()
	record.InPostStart, record.Ready = spec.PostStart != nil, spec.ReadinessProbe == nil
	if spec.PostStart == nil && spec.StartupProbe == nil {
		history.MarkStarted()
	}

	r := &run{number: record.Number, spec: spec, container: started, startedAt: s.clock.Now().Add(-time.Since(started.StartedAt))}
	r.target = probe.Target{Address: s.address, Clock: &s.clock, Exec: r.exec}
	alive, end := context.WithCancel(context.Background())
	r.alive = alive
	s.keep(r)
	go s.attend(r)
	go func() {
		exit := started.Wait()
		s.changes <- func() {
			end()
			s.finish(r, exit)
		}
	}()
}

func (s *Supervisor) startContainer(step lifecycle.Start) (*container.Container, error) {
	spec := container.Spec{Pod: s.current.Pod, Container: step.Container, Image: step.Image}
	if name := step.Container.TargetContainer; name != "" {
		target := s.newest(name)
		if target == nil || !target.container.Running() {
			return nil, fmt.Errorf("target container %q is not running", name)
		}
		spec.Target = target.container
	}
	return s.runtime.Start(spec)
}

func (s *Supervisor) keep(r *run) {
	s.mu.Lock()
	defer s.mu.Unlock()
	runs := append(s.runs[r.spec.Name], r)
	for len(runs) > keptRuns {
		runs[0].container.Log.Discard()
		runs = slices.Delete(runs, 0, 1)
	}
	s.runs[r.spec.Name] = runs
	s.notify()
}

func (s *Supervisor) finish(r *run, exit container.Exit) {
	if r.disowned {
		go r.container.Remove()
		return
	}
	reason := ""
	if exit.OOMKilled {
		reason = lifecycle.ReasonOOMKilled
	}
	s.state.Container(r.spec.Name).Finish(exit.Code, reason, exit.Message, exit.FinishedAt)
	s.evictIfItFilledTheDisk(r)
	// The status goes out first, and the disk of a pod that is over goes as a whole.
	s.reconcile()
	if s.state.Ending == nil {
		go r.container.Remove()
	}
}

// record has the loop change a container's history, unless the run has ended by then.
func (s *Supervisor) record(r *run, change func(*lifecycle.Container)) {
	s.changes <- func() {
		if r.alive.Err() == nil && !r.disowned {
			change(s.state.Container(r.spec.Name))
		}
	}
}

// attend takes a run through its postStart hook and its startup probe, then keeps probing it.
func (s *Supervisor) attend(r *run) {
	if r.spec.PostStart != nil {
		if err := r.target.RunHook(r.alive, r.spec.PostStart); err != nil {
			s.warn(r.spec, "FailedPostStartHook", "PostStartHook failed")
			s.record(r, func(c *lifecycle.Container) { c.Run.Fault = &lifecycle.Fault{} })
			return
		}
		s.record(r, func(c *lifecycle.Container) {
			if c.Run.InPostStart = false; r.spec.StartupProbe == nil {
				c.MarkStarted()
			}
		})
	}
	probe.Series{
		Startup: r.spec.StartupProbe, Readiness: r.spec.ReadinessProbe, Liveness: r.spec.LivenessProbe,
		Watch:   func(kind probe.Kind, spec *podv1.Probe) probe.Watch { return s.watch(r, kind, spec) },
		Started: func() { s.record(r, (*lifecycle.Container).MarkStarted) },
		Ready:   func(ready bool) { s.record(r, func(c *lifecycle.Container) { c.Run.Ready = ready }) },
		Fault:   func(name string, spec *podv1.Probe) { s.fault(r, name, spec) },
	}.Run(r.alive)
}

func (s *Supervisor) watch(r *run, kind probe.Kind, spec *podv1.Probe) probe.Watch {
	return probe.Watch{
		Target: r.target, Kind: kind, Probe: spec, StartedAt: r.startedAt,
		Suspended: func() bool { return kind != probe.Readiness && r.stopping.Load() },
		Warn: func(reason, message string) {
			if r.container.Running() {
				s.warn(r.spec, reason, message)
			}
		},
	}
}

func (s *Supervisor) fault(r *run, name string, spec *podv1.Probe) {
	if !r.container.Running() {
		return // the probe failed because the run had ended, and its exit code decides what follows
	}
	s.record(r, func(c *lifecycle.Container) { c.Run.Fault = lifecycle.ProbeFault(name, spec) })
}

func (s *Supervisor) beginStop(step lifecycle.BeginStop) {
	r := s.newest(step.Container.Name)
	s.state.Container(r.spec.Name).Run.Stop = &step.Stop
	r.stopping.Store(true)
	s.emit(&podv1.Event{Container: r.spec.Name, Reason: "Killing", Message: step.Message})
	if !step.Stop.InPreStop {
		return
	}
	go func() {
		if err := r.target.RunHook(r.alive, step.Container.PreStop); err != nil && r.container.Running() && r.stopping.Load() {
			s.warn(r.spec, "FailedPreStopHook", "PreStopHook failed")
		}
		s.record(r, func(*lifecycle.Container) { step.Stop.InPreStop = false })
	}()
}

// exec runs the command of a probe or a hook.
func (r *run) exec(argv []string) (func(context.Context) (int32, string, error), error) {
	command, err := r.container.Exec(argv, false, false)
	if err != nil {
		return nil, err
	}
	return func(ctx context.Context) (int32, string, error) {
		var mu sync.Mutex
		var output []byte
		code, err := command.Wait(ctx, nil, func(_ container.Stream, data []byte) error {
			mu.Lock()
			defer mu.Unlock()
			output = append(output, data[:min(len(data), maxProbeOutput-len(output))]...)
			return nil
		})
		if err != nil {
			command.Kill()
			return 0, "", err
		}
		return code, string(output), nil
	}, nil
}
