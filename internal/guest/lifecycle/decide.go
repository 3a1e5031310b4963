package lifecycle

import (
	"fmt"
	"slices"
	"time"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

const (
	initKind      = podv1.ContainerKind_CONTAINER_KIND_INIT
	sidecarKind   = podv1.ContainerKind_CONTAINER_KIND_SIDECAR
	regularKind   = podv1.ContainerKind_CONTAINER_KIND_REGULAR
	ephemeralKind = podv1.ContainerKind_CONTAINER_KIND_EPHEMERAL
)

// Step is one thing to do. The caller does it, records it in the State, and asks again.
type Step interface{ step() }

type (
	// EndPod sets State.Ending.
	EndPod struct {
		Ending Ending
		Event  *podv1.Event
	}
	// Start starts a run.
	Start struct {
		Container *podv1.Container
		Image     *guestv1.ImageDisk
	}
	// BeginStop sets Run.Stop, and runs the preStop hook if that says so.
	BeginStop struct {
		Container *podv1.Container
		Stop      Stop
		Message   string
	}
	// Signal sends the stop signal.
	Signal struct{ Container *podv1.Container }
	// Kill kills the run.
	Kill struct{ Container *podv1.Container }
	// Wait does nothing until something changes, or until Until if that is not zero.
	Wait struct{ Until time.Time }
)

func (EndPod) step()    {}
func (Start) step()     {}
func (BeginStop) step() {}
func (Signal) step()    {}
func (Kill) step()      {}
func (Wait) step()      {}

// view is a pod at one moment.
type view struct {
	*State
	pod    *podv1.Pod
	images map[string]*guestv1.ContainerImage
	now    time.Time
	wake   time.Time
}

// Next returns the pod's next step.
func Next(desired *guestv1.Sync, state *State, now time.Time) Step {
	v := &view{State: state, pod: desired.Pod, images: desired.Images, now: now}
	if v.finished() {
		return Wait{}
	}
	if step := v.endPod(); step != nil {
		return step
	}
	for i, spec := range v.pod.Containers {
		if v.peek(spec).alive() {
			if step := v.stop(spec, v.pod.Containers[i+1:]); step != nil {
				return step
			}
		}
	}
	for _, spec := range v.due() {
		if image, _ := v.admit(spec); image != nil {
			return Start{Container: spec, Image: image}
		}
	}
	return Wait{Until: v.wake}
}

// reached reports whether a moment has come, and otherwise plans to wake up for it.
func (v *view) reached(moment time.Time) bool {
	if !v.now.Before(moment) {
		return true
	}
	if v.wake.IsZero() || moment.Before(v.wake) {
		v.wake = moment
	}
	return false
}

func (v *view) finished() bool {
	return v.Ending != nil && !slices.ContainsFunc(v.pod.Containers, func(spec *podv1.Container) bool { return v.peek(spec).alive() })
}

func (v *view) endPod() Step {
	grace := v.pod.GracePeriod.AsDuration()
	if stop := v.pod.Stop; stop != nil {
		ending := Ending{Deadline: v.now.Add(stop.GracePeriod.AsDuration()), Reason: stop.Reason, Message: stop.Message}
		if v.Ending != nil && v.Ending.Deadline.Before(ending.Deadline) {
			ending.Deadline = v.Ending.Deadline
		}
		if v.Ending != nil && v.Ending.Reason != "" {
			ending.Reason, ending.Message = v.Ending.Reason, v.Ending.Message
		}
		if v.Ending == nil || ending.Reason != v.Ending.Reason || ending.Deadline.Before(v.Ending.Deadline) {
			return EndPod{Ending: ending}
		}
	}
	switch {
	case v.Ending != nil:
		return nil
	case v.workIsOver():
		return EndPod{Ending: Ending{Deadline: v.now.Add(grace)}}
	case v.Eviction != "":
		return fail(v.now.Add(evictionGrace), &podv1.Event{Warning: true, Reason: "Evicted", Message: v.Eviction})
	case v.pod.Deadline != nil && v.reached(v.pod.Deadline.AsTime()):
		return fail(v.now.Add(grace), &podv1.Event{
			Reason: "DeadlineExceeded", Message: "Pod was active on the node longer than the specified deadline",
		})
	}
	return nil
}

func fail(deadline time.Time, why *podv1.Event) EndPod {
	return EndPod{Ending: Ending{Deadline: deadline, Reason: why.Reason, Message: why.Message}, Event: why}
}

// workIsOver reports whether an init container has failed for good, or no regular one will run again.
func (v *view) workIsOver() bool {
	for _, spec := range v.pod.Containers {
		container := v.peek(spec)
		over := !container.alive() && !v.wantsRun(spec)
		if spec.Kind == initKind && over && !container.succeeded() {
			return true
		}
		if spec.Kind == regularKind && !over {
			return false
		}
	}
	return true
}

// wantsRun applies the restart policy.
func (v *view) wantsRun(spec *podv1.Container) bool {
	container, policy := v.peek(spec), v.pod.RestartPolicy
	switch run := container.Run; {
	case v.Ending != nil || container.alive():
		return false
	case run == nil:
		return true
	case spec.Kind == ephemeralKind:
		return false
	case spec.Kind == sidecarKind, run.Stop != nil && run.Stop.Restart:
		return true
	case spec.Kind == initKind && run.inherited:
		return true // what it did outside the disk volumes went with the VM
	case container.succeeded():
		return spec.Kind == regularKind && policy == podv1.RestartPolicy_RESTART_POLICY_ALWAYS
	default:
		return policy != podv1.RestartPolicy_RESTART_POLICY_NEVER
	}
}

// holdsUpPod reports whether the containers after this one must wait for it.
func (v *view) holdsUpPod(spec *podv1.Container) bool {
	container := v.peek(spec)
	switch spec.Kind {
	case initKind:
		return !container.succeeded() || container.Run.inherited
	case sidecarKind:
		return !container.everStarted
	case regularKind:
		// The kubelet starts one after another, each with its pull and its postStart hook.
		return container.Run == nil && v.imageOf(spec) == nil || container.alive() && container.Run.InPostStart
	}
	return false
}

// due returns the containers that want to run and whose turn has come.
func (v *view) due() (due []*podv1.Container) {
	held := false
	for _, spec := range v.pod.Containers {
		if v.SetUp && (!held || spec.Kind == ephemeralKind) && v.wantsRun(spec) {
			due = append(due, spec)
		}
		held = held || v.holdsUpPod(spec)
	}
	return due
}

// imageOf returns the outcome of the pull for a container's next run, or nil while there is none.
func (v *view) imageOf(spec *podv1.Container) *guestv1.ContainerImage {
	image := v.images[spec.Name]
	if image.GetOutcome() == nil || image.Reference != spec.Image.GetReference() {
		return nil
	}
	if run := v.peek(spec).Run; run != nil && image.GetDisk() != nil && image.LastRun != nil && run.Number >= *image.LastRun {
		return nil
	}
	return image
}

// admit returns the image with which a due container starts now, or else why it waits. Both are
// nil during a pull.
func (v *view) admit(spec *podv1.Container) (*guestv1.ImageDisk, *podv1.Waiting) {
	container, image := v.peek(spec), v.imageOf(spec)
	switch delay := container.delay(spec.Image.GetReference()); {
	case delay > 0 && !v.reached(container.Run.endedAt.Add(delay)):
		return nil, &podv1.Waiting{
			Reason:  reasonBackOff,
			Message: fmt.Sprintf("back-off %s restarting failed container=%s pod=%s", delay, spec.Name, describe(v.pod)),
		}
	case image.GetDisk() == nil:
		return nil, image.GetWaiting()
	case spec.ConfigError != "":
		return nil, &podv1.Waiting{Reason: ReasonConfigError, Message: spec.ConfigError}
	case container.Refusal != nil && !v.reached(container.RetryAt):
		return nil, container.Refusal
	}
	return image.GetDisk(), nil
}

// stop returns the next step in stopping a live container, if it is to be stopped.
func (v *view) stop(spec *podv1.Container, later []*podv1.Container) Step {
	stop := v.peek(spec).Run.Stop
	if stop == nil {
		return v.beginStop(spec)
	}
	deadline := stop.Deadline
	if v.Ending != nil && v.Ending.Deadline.Before(deadline) {
		deadline = v.Ending.Deadline
	}
	switch {
	case stop.SignalledAt.IsZero():
		// When the pod ends, a sidecar serves until all that started after it have stopped.
		needed := v.Ending != nil && spec.Kind == sidecarKind && slices.ContainsFunc(later, func(other *podv1.Container) bool {
			return other.Kind != ephemeralKind && v.peek(other).alive()
		})
		if !stop.InPreStop && !needed || v.reached(deadline) {
			return Signal{spec}
		}
	case !stop.Killed && v.reached(deadline) && v.reached(stop.SignalledAt.Add(minGrace)):
		return Kill{spec}
	}
	return nil
}

func (v *view) beginStop(spec *podv1.Container) Step {
	run := v.peek(spec).Run
	step := BeginStop{Container: spec, Stop: Stop{Deadline: v.now.Add(v.pod.GracePeriod.AsDuration())}}
	switch {
	case v.Ending != nil:
		step.Stop.Deadline, step.Message = v.Ending.Deadline, "Stopping container "+spec.Name
	case run.Fault != nil && run.Fault.Probe == "":
		step.Message = "FailedPostStartHook"
	case run.Fault != nil:
		step.Message = fmt.Sprintf("Container %s failed %s probe", spec.Name, run.Fault.Probe)
		if spec.Kind == sidecarKind || v.pod.RestartPolicy != podv1.RestartPolicy_RESTART_POLICY_NEVER {
			step.Stop.Restart = true
			step.Message += ", will be restarted"
		}
		if run.Fault.Grace != nil {
			step.Stop.Deadline = v.now.Add(*run.Fault.Grace)
		}
	case run.Reference != spec.Image.GetReference() && (spec.Kind == regularKind || spec.Kind == sidecarKind):
		step.Stop.Restart = true
		step.Message = fmt.Sprintf("Container %s definition changed, will be restarted", spec.Name)
	default:
		return nil
	}
	step.Stop.InPreStop = spec.PreStop != nil && step.Stop.Deadline.After(v.now)
	return step
}

// describe names a pod as the kubelet's messages do.
func describe(pod *podv1.Pod) string {
	return fmt.Sprintf("%s_%s(%s)", pod.Name, pod.Namespace, pod.Uid)
}
