// Package lifecycle decides what a pod does next and what its status is, as the kubelet would.
// Its functions depend only on their arguments: they do no I/O and read no clock.
package lifecycle

import (
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

const (
	firstBackoff = 10 * time.Second
	maxBackoff   = 5 * time.Minute
	// A run this long wipes out the back-off.
	stableRun = 2 * maxBackoff
	// minGrace is what a container gets between its stop signal and SIGKILL, however late it is.
	minGrace = 2 * time.Second
	// evictionGrace is the grace period of a pod that is over a storage limit.
	evictionGrace = time.Second
	// RetryInterval is the time between attempts to create a container or set up a volume.
	RetryInterval = 10 * time.Second
)

// State is all that has happened to a pod in this VM.
type State struct {
	// SetUp is whether the pod's volumes and sandbox allow containers to start.
	SetUp bool
	// Eviction says which storage limit the pod has passed.
	Eviction string
	// Ending is set once no container is to start again.
	Ending     *Ending
	containers map[string]*Container
}

// Ending is the end of a pod, from its first sign until the last container has stopped.
type Ending struct {
	Deadline time.Time
	// With a reason the pod fails, whatever its exit codes.
	Reason, Message string
}

// Container is the history of one container.
type Container struct {
	// Run is the newest, or nil before the first.
	Run *Run
	// Refusal is why the last attempt to create it failed. The next is due at RetryAt.
	Refusal *podv1.Waiting
	RetryAt time.Time

	earlier     *podv1.Terminated
	backoff     time.Duration
	everStarted bool
}

// Run is one run of a container.
type Run struct {
	Number uint32
	// Reference is the image as the pod named it, Image and ImageID what that turned out to be.
	Reference, Image, ImageID string
	User                      *podv1.User
	StartedAt                 time.Time
	// InPostStart is set until the postStart hook has succeeded.
	InPostStart bool
	Ready       bool
	// Fault is a failed hook or probe, for which the run must be stopped.
	Fault *Fault
	Stop  *Stop

	started bool
	end     *podv1.Terminated
	// These two move on when the pod is frozen. StartedAt and end say what really happened.
	begunAt, endedAt time.Time
	// inherited marks a run in a VM that has crashed since.
	inherited bool
}

// Fault is a failure that ends a run.
type Fault struct {
	// Probe is "startup" or "liveness", or empty for the postStart hook.
	Probe string
	// Grace replaces the pod's grace period.
	Grace *time.Duration
}

// ProbeFault is the fault of a run whose probe of this name has failed.
func ProbeFault(name string, spec *podv1.Probe) *Fault {
	fault := &Fault{Probe: name}
	if spec.GracePeriod != nil {
		fault.Grace = new(spec.GracePeriod.AsDuration())
	}
	return fault
}

// Stop is the progress of stopping a run.
type Stop struct {
	Deadline time.Time
	// Restart is whether a new run follows, whatever the exit code.
	Restart     bool
	InPreStop   bool
	SignalledAt time.Time
	Killed      bool
}

// NewState returns the state of a pod that is new to this VM. If it has run in one that crashed,
// previous is its last status there.
func NewState(previous *podv1.Status) *State {
	state := &State{containers: map[string]*Container{}}
	for _, status := range previous.GetContainers() {
		end, earlier := status.GetTerminated(), status.LastTermination
		if end == nil {
			end, earlier = earlier, nil
		}
		if end != nil {
			state.containers[status.Name] = &Container{earlier: earlier, Run: &Run{
				Number: status.RestartCount, Image: status.Image, ImageID: status.ImageId, User: status.User,
				end: end, inherited: true,
			}}
		}
	}
	return state
}

// TakeOver is NewState for a pod whose running containers go on as its last status has them.
func TakeOver(last *podv1.Status) *State {
	state := NewState(last)
	for _, status := range last.GetContainers() {
		if running := status.GetRunning(); running != nil {
			at := running.StartedAt.AsTime()
			state.containers[status.Name] = &Container{earlier: status.LastTermination, everStarted: status.Started, Run: &Run{
				Number: status.RestartCount, Image: status.Image, ImageID: status.ImageId,
				StartedAt: at, begunAt: at, Ready: status.Ready, started: status.Started,
			}}
		}
	}
	return state
}

// Container returns a container's history, for the caller to add to.
func (s *State) Container(name string) *Container {
	if s.containers[name] == nil {
		s.containers[name] = &Container{}
	}
	return s.containers[name]
}

// peek is Container for those who only read.
func (s *State) peek(spec *podv1.Container) *Container {
	if container := s.containers[spec.Name]; container != nil {
		return container
	}
	return &Container{}
}

// Begin records a new run, and numbers it.
func (c *Container) Begin(run *Run) {
	if c.Run != nil {
		run.Number = c.Run.Number + 1
		c.earlier = c.Run.end
		c.backoff = min(max(2*c.delay(run.Reference), firstBackoff), maxBackoff)
	}
	run.begunAt = run.StartedAt
	c.Run, c.Refusal, c.RetryAt = run, nil, time.Time{}
}

// MarkStarted records that the newest run is past its postStart hook and its startup probe.
func (c *Container) MarkStarted() { c.Run.started, c.everStarted = true, true }

// Finish records the end of the newest run. An empty reason is taken from the exit code.
func (c *Container) Finish(code int32, reason, message string, now time.Time) {
	run := c.Run
	startedAt := run.StartedAt
	switch {
	case reason == ReasonStartError:
		startedAt = time.Unix(0, 0)
	case reason == "" && code == 0:
		reason = "Completed"
	case reason == "":
		reason = "Error"
	}
	run.endedAt = now
	run.end = &podv1.Terminated{
		ExitCode: code, Reason: reason, Message: message, Run: run.Number,
		StartedAt: timestamppb.New(startedAt), FinishedAt: timestamppb.New(now),
	}
}

// delay is how long after the end of its newest run a container must wait to run an image.
func (c *Container) delay(reference string) time.Duration {
	if c.Run == nil || c.Run.Reference != reference || c.Run.endedAt.Sub(c.Run.begunAt) > stableRun {
		return 0
	}
	return c.backoff
}

// Progress reports whether the newest run goes on, and whether it is past its startup probe.
func (c *Container) Progress() (alive, started bool) { return c.alive(), c.alive() && c.Run.started }

func (c *Container) alive() bool { return c.Run != nil && c.Run.end == nil }

func (c *Container) succeeded() bool {
	return c.Run != nil && c.Run.end != nil && c.Run.end.ExitCode == 0
}
